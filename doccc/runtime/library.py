"""The C ABI of one loaded library, through cffi."""

import os
import platform
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import cffi

from doccc.errors import DeviceError, InputError
from doccc.runtime.forks import Locking
from doccc.runtime.metadata import Metadata, SignatureRecord
from doccc.runtime.signals import POLL_ADDRESS, exception_of_handler

# These mirror abi.h and entry.h, with addresses as integers so that a call needs no casts.
ffi = cffi.FFI()
ffi.cdef("""
    typedef struct { size_t size; int32_t threads, device; } doccc_options;
    typedef struct {
        size_t size; const int64_t *dims; uintptr_t stream; int64_t **output_shapes; int64_t host_memory;
        void *state; const uint64_t *seed; void *function;
    } doccc_call;
    typedef struct { int64_t region; const size_t *slots; size_t bytes; uintptr_t data; } peek;
    typedef struct {
        int32_t version, region_count;
        int (*time_regions)(void *, uintptr_t *, uintptr_t *, doccc_call *, int, double *);
        int (*peek)(void *, uintptr_t *, uintptr_t *, doccc_call *, peek *);
        void (*poll_on)(void *, uintptr_t thread, uintptr_t poll);
    } private_table;

    void *dlopen(const char *, int);
    void *dlsym(void *, const char *);
    int dlclose(void *);
    const char *dlerror(void);
""")
_loader: Any = ffi.dlopen("libdl.so.2")
_dlerror = _loader.dlerror  # looking it up would clear the message that it is asked for

# Later versions of the private table only add members at its end.
_VERSION_WITH_PEEK, _VERSION_WITH_POLL = 2, 3
_STATE_FUNCTIONS = {
    "create": "int (*)(void *, void **)",
    "reset": "int (*)(void *)",
    "copy": "int (*)(void *, void *)",
    "length": "int (*)(void *, int, int64_t *)",
    "read": "int (*)(void *, int, uintptr_t)",
    "write": "int (*)(void *, int, uintptr_t)",
    "destroy": "void (*)(void *)",
}
_CALLERS_FAULT = (1, 2)  # DOCCC_INVALID_ARGUMENT and DOCCC_INVALID_DATA


class Library:
    """A library in memory. It is unloaded when the last reference to it, or to a context of it, goes.

    `signature` is that of the function that its contexts call unless they are told another.
    """

    def __init__(self, metadata: Metadata) -> None:
        self.signature = metadata.signature
        self._path = metadata.path
        self._handle = _open(metadata)
        weakref.finalize(self, _loader.dlclose, self._handle).atexit = False

        self.create = self._symbol("create", "int (*)(void **, doccc_options *)")
        self.run = self._symbol("run", "int (*)(void *, uintptr_t *, uintptr_t *, doccc_call *)")
        self.synchronize = self._symbol("synchronize", "int (*)(void *)")
        self.destroy = self._symbol("destroy", "void (*)(void *)")
        self.private = self._symbol("private", "private_table *")
        self._last_error = self._symbol("last_error", "const char *(*)(void)")
        # An earlier library has no state, and lacks these.
        wanted = _STATE_FUNCTIONS if self.signature.state else {}
        self.state_functions = {
            verb: self._symbol(f"state_{verb}", c_type) for verb, c_type in wanted.items()
        }

    def error(self, status: int) -> BaseException:
        """The exception for a status that this thread was just given."""
        if raised := exception_of_handler():
            return raised
        return (InputError if status in _CALLERS_FAULT else DeviceError)(_text(self._last_error()))

    def check(self, status: int) -> None:
        if status:
            raise self.error(status)

    def _symbol(self, suffix: str, c_type: str) -> Any:
        name = f"{self.signature.name}_{suffix}"
        address = _loader.dlsym(self._handle, name.encode())
        if not address:
            raise InputError(f"{self._path} is damaged: it does not export {name}")
        return ffi.cast(c_type, address)


class Function:
    """One function of a library. `handle` selects it in a call."""

    def __init__(self, library: Library, signature: SignatureRecord) -> None:
        self.library, self.signature = library, signature
        if signature.function == signature.functions[0]:
            self.handle = ffi.NULL
            self._output_shape = library._symbol("output_shape", "int (*)(int64_t *, int, int64_t *)")
        else:
            self.handle = library._symbol("function", "void *(*)(const char *)")(signature.function.encode())
            shape = library._symbol("function_output_shape", "int (*)(void *, int64_t *, int, int64_t *)")
            self._output_shape = partial(shape, self.handle)

    def output_shape(self, dims: Any, output: int) -> tuple[int, ...]:
        shape = ffi.new("int64_t[]", len(self.signature.outputs[output].shape))
        self.library.check(self._output_shape(dims, output, shape))
        return tuple(shape)


class Context(Locking):
    """One context of a library. It serves one call at a time, and is destroyed with its last reference."""

    def __init__(self, library: Library, threads: int, device: int) -> None:
        options = ffi.new("doccc_options *", (ffi.sizeof("doccc_options"), threads, device))
        created = ffi.new("void **")
        library.check(library.create(created, options))
        self._library = library
        self._handle = created[0]
        self._call: Any = ffi.new("doccc_call *", {"size": ffi.sizeof("doccc_call")})
        self._function: Function | None = None
        self.use_function(Function(library, library.signature))
        self._seed: Any = ffi.new("uint64_t *")
        # Not at exit, when another thread may still be inside a call.
        weakref.finalize(self, _destroy, library, self._handle).atexit = False
        # Any thread may synchronize while another makes a call. The lock comes last, so that the child of a
        # fork never finds a context that is half made.
        super().__init__()
        self._let_signals_in()

    def run(self, inputs: Sequence[int], outputs: Sequence[int], dims: Any, stream: int, host: bool) -> None:
        with self._lock:
            status = self._library.run(self._handle, inputs, outputs, self._describe(dims, stream, host))
        if status:
            raise self._library.error(status)

    def create_state(self) -> Any:
        """The handle of a new state on this context's device."""
        created = ffi.new("void **")
        self._library.check(self._library.state_functions["create"](self._handle, created))
        return created[0]

    def use_function(self, function: Function) -> None:
        """For the calls that follow."""
        if function is self._function:
            return
        self._function = function
        # Room for the shape of each output that the data size, and NULL for the others.
        self._shapes = [
            ffi.new("int64_t[]", len(tensor.shape)) if tensor.is_bounded else ffi.NULL
            for tensor in function.signature.outputs
        ]
        self._shape_table = ffi.new("int64_t *[]", self._shapes) if any(self._shapes) else ffi.NULL
        self._call.function, self._call.output_shapes = function.handle, self._shape_table

    def use_state(self, handle: Any) -> None:
        """For the calls that follow."""
        self._call.state = handle

    def use_seed(self, seed: int | None) -> None:
        """For the calls that follow. With None, each draws anew."""
        self._seed[0] = seed or 0
        self._call.seed = ffi.NULL if seed is None else self._seed

    def found_shapes(self) -> list[tuple[int, ...] | None]:
        """The shapes that the last call gave the outputs that the data size."""
        return [tuple(shape) if shape else None for shape in self._shapes]

    def time_regions(
        self, inputs: Sequence[int], outputs: Sequence[int], dims: Any, stream: int, host: bool, repeats: int
    ) -> list[float]:
        table = self._private_table()
        seconds = ffi.new("double[]", table.region_count)
        with self._lock:
            call = self._describe(dims, stream, host)
            self._library.check(table.time_regions(self._handle, inputs, outputs, call, repeats, seconds))
        return list(seconds)

    def peek(
        self, inputs: Sequence[int], outputs: Sequence[int], dims: Any, stream: int, host: bool, request: Any
    ) -> None:
        table = self._private_table()
        with self._lock:
            call = self._describe(dims, stream, host)
            self._library.check(table.peek(self._handle, inputs, outputs, call, request))

    def synchronize(self) -> None:
        with self._lock:
            self._library.check(self._library.synchronize(self._handle))

    def _after_fork(self) -> None:
        super()._after_fork()
        self._let_signals_in()  # the thread that forked is now the main one

    def _let_signals_in(self) -> None:
        if self._library.private.version >= _VERSION_WITH_POLL:
            self._library.private.poll_on(self._handle, threading.main_thread().ident, POLL_ADDRESS)

    def _private_table(self) -> Any:
        if self._library.private.version < _VERSION_WITH_PEEK:
            raise InputError(
                "another version of doccc built this library: compile it again to look inside it"
            )
        return self._library.private

    def _describe(self, dims: Any, stream: int, host: bool) -> Any:
        call = self._call
        call.dims, call.stream, call.host_memory = dims, stream, host
        return call


def _destroy(library: Library, handle: Any) -> None:
    """Holding `library` keeps its code loaded until this has run."""
    library.destroy(handle)


def _open(metadata: Metadata) -> Any:
    path, machine = metadata.path, metadata.signature.machine
    if machine != platform.machine():
        raise DeviceError(f"{path} was built for {machine}, and this machine is {platform.machine()}")
    # dlopen answers a name that it has seen with the library that it loaded then, even if the file has
    # been rebuilt since. Spelling the inode into the name, in steps that go nowhere, tells the two apart.
    detour = "".join("./" if bit == "1" else "/" for bit in f"{metadata.inode:b}")
    with _plain_name(path) as plain:
        name = f"{plain.parent}/{detour}{plain.name}"
        handle = _loader.dlopen(os.fsencode(name), os.RTLD_NOW | os.RTLD_LOCAL)
        if not handle:
            raise DeviceError(f"cannot load {path}: {_text(_dlerror()).removeprefix(f'{name}: ')}")
    with suppress(OSError):
        if path.stat().st_ino == metadata.inode:
            return handle
    _loader.dlclose(handle)
    raise InputError(f"{path} was replaced while it was being loaded: load it again")


@contextmanager
def _plain_name(path: Path) -> Iterator[Path]:
    """dlopen expands $ORIGIN, $LIB and $PLATFORM, and would then load a file that was never checked."""
    if "$" not in str(path):
        yield path
        return
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    with file:
        yield Path(f"/proc/self/fd/{file.fileno()}")


def _text(pointer: Any) -> str:
    text = ffi.string(pointer)
    assert isinstance(text, bytes)
    return text.decode(errors="replace")
