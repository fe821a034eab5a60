"""`State`: what a model keeps from call to call."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doccc.errors import InputError
from doccc.runtime.arrays import HOST, framework_of, numpy_dtype
from doccc.runtime.forks import Locking
from doccc.runtime.library import Library, ffi
from doccc.runtime.shapes import spell_shape


class State(Locking):
    """One conversation's or one stream's state, from `Model.new_state`. Threads that share it take turns."""

    def __init__(self, library: Library, create: Callable[[], Any]) -> None:
        super().__init__()
        self._library, self._create = library, create
        self._handle = create()
        self._length: Any = ffi.new("int64_t *")
        # Not at exit, when another thread may still be inside a call.
        weakref.finalize(self, _destroy, library, self._handle).atexit = False

    @property
    def tensors(self) -> "StateTensors":
        """Its tensors by name. Reading one gives a read-only NumPy copy, and assigning an array sets it."""
        return StateTensors(self)

    @property
    def dims(self) -> dict[str, int]:
        """The lengths of its caches, by the names of their dimensions."""
        caches = {
            t.length: n for n, t in reversed(list(enumerate(self._library.signature.state))) if t.length
        }
        with self._lock:
            return {name: self._length_of(tensor) for name, tensor in reversed(caches.items())}

    def reset(self) -> None:
        """Give it the values that a new state has."""
        self._call("reset")

    def copy(self) -> "State":
        """A new state with the same values, which goes its own way from here."""
        twin = State(self._library, self._create)
        with self._lock:
            twin._call("copy", self._handle)
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "State":
        return self.copy()

    def __reduce__(self) -> Any:
        raise InputError("a state cannot be pickled: save dict(state.tensors), and assign those to a new one")

    def _length_of(self, tensor: int) -> int:
        with self._lock:
            self._call("length", tensor, self._length)
            return int(self._length[0])

    def _call(self, function: str, *arguments: Any) -> None:
        with self._lock:
            self._library.check(self._library.state_functions[function](self._handle, *arguments))


class StateTensors(Mapping[str, NDArray[Any]]):
    def __init__(self, state: State) -> None:
        self._state = state
        self._records = {tensor.name: (n, tensor) for n, tensor in enumerate(state._library.signature.state)}

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Of a cache, only the part that is filled."""
        position, tensor = self._records[name]
        array = np.empty(tensor.shape, numpy_dtype(tensor.dtype))
        with self._state._lock:
            self._state._call("read", position, array.ctypes.data)
            if tensor.length:
                array = array.take(range(self._state._length_of(position)), tensor.axis)
        array.flags.writeable = False  # A write would not reach the state.
        return array

    def __setitem__(self, name: str, array: Any) -> None:
        if name not in self._records:
            raise InputError(f"the state has no tensor {name!r}; it has {', '.join(map(repr, self))}")
        position, tensor = self._records[name]
        framework = framework_of(array.__class__)
        if tensor.length:
            raise InputError(f"{name!r} is a cache, which only calls fill. Use copy() to keep one")
        if framework is None or framework.device(array) != HOST:
            raise InputError(f"the state tensor {name!r} takes a NumPy or torch array on the CPU")
        if (array.dtype, tuple(array.shape)) != (framework.dtype(tensor.dtype), tensor.shape):
            wanted = f"{tensor.dtype} {spell_shape(tensor.shape)}"
            raise InputError(
                f"the state tensor {name!r} is {wanted}, not {array.dtype} {spell_shape(array.shape)}"
            )
        dense = framework.dense_copy(array)
        self._state._call("write", position, framework.address(dense))


def _destroy(library: Library, handle: Any) -> None:
    """Holding `library` keeps its code loaded until this has run."""
    library.state_functions["destroy"](handle)
