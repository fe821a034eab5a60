"""A library bound to a device: checks a call's arrays, and hands their addresses to a free context.

A model on a GPU may take only tens of microseconds, so the path of a good call does little: what depends
only on shapes is cached, and messages are built only once something is wrong.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from doccc.errors import DeviceError, InputError
from doccc.runtime.arrays import ELSEWHERE, HOST, NUMPY, Framework, GpuFramework, framework_of
from doccc.runtime.library import Context, Function, Library, ffi
from doccc.runtime.metadata import SignatureRecord, TensorRecord
from doccc.runtime.numbers import as_input
from doccc.runtime.shapes import Resolver, Shape, spell_shape
from doccc.runtime.state import State

# Context.run, or another method that takes the same arguments.
Action = Callable[[Context, list[int], list[int], Any, int, bool], object]


def locate(arrays: Sequence[Any]) -> tuple[Framework, int]:
    """The framework and device of a call: those of its first array on a GPU, or else of its first array."""
    first = None
    for array in arrays:
        if framework := framework_of(array.__class__):
            if (device := framework.device(array)) >= 0:
                return framework, device
            first = first or framework
    return first or NUMPY, HOST


class Contexts:
    """A library's contexts on one device, which is HOST for a CPU. Each call under way has its own."""

    def __init__(self, library: Library, threads: int, device: int) -> None:
        self.library, self.device = library, device
        self._create = partial(Context, library, threads, device)
        self._all = [self._create()]
        # Popping and appending are atomic, so there is no shared lock to wait for, or to inherit in a fork.
        self._idle = list(self._all)
        self.give_back = self._idle.append

    def take(self) -> Context:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        self._all.append(context := self._create())
        return context

    def new_state(self) -> State:
        return State(self.library, self._all[0].create_state)

    def synchronize(self) -> None:
        """Wait for every context, even if one reports a fault. One that is busy may hold earlier calls."""
        if self.device == HOST:
            return
        with ExitStack() as waits:
            for context in self._all:
                waits.callback(context.synchronize)


class Session:
    """Calls one function. The sessions of a library's functions share its contexts."""

    def __init__(self, contexts: Contexts, signature: SignatureRecord) -> None:
        self._contexts, self._device = contexts, contexts.device
        self._signature, self._inputs, self._outputs = signature, signature.inputs, signature.outputs
        self._function = Function(contexts.library, signature)
        self._has_bounded = any(tensor.is_bounded for tensor in self._outputs)
        self._resolver = Resolver(self._function)
        self._written = [n for n, tensor in enumerate(self._inputs) if tensor.is_written]

    def call(
        self,
        inputs: Sequence[Any],
        out: Sequence[Any] | None,
        stream: int | None,
        action: Action = Context.run,
        state: State | None = None,
        seed: int | None = None,
    ) -> Sequence[Any]:
        """Do `action` on these inputs, and return the outputs: `out`, or else new arrays.

        A model with state that is given none gets a new one, for this call alone.
        """
        if not self._signature.uses_state:
            return self._call_on_stream(inputs, out, stream, action, None, seed)
        state = state or self._contexts.new_state()
        with state._lock:
            return self._call_on_stream(inputs, out, stream, action, state, seed)

    def prepare(self, examples: Sequence[Any]) -> Callable[[list[int], int | None], Sequence[Any]]:
        """A call that takes the inputs' addresses and a seed, for a function without state.

        It checks no array: each must be dense, and have the type, shape and device of its example.
        """
        framework, device = locate(examples)
        dims, shapes = self._resolver(tuple(array.shape for array in examples), None)
        gpu = framework if device != HOST and isinstance(framework, GpuFramework) else None

        def call(sources: list[int], seed: int | None) -> Sequence[Any]:
            try:
                out, targets = self._allocate(shapes, framework, device)
            except (MemoryError, RuntimeError) as error:
                raise DeviceError(f"cannot allocate the call's outputs: {error}") from error
            stream = gpu.current_stream(device) if gpu else 0
            return self._run(Context.run, sources, out, targets, dims, device, stream, None, seed)

        return call

    def _call_on_stream(
        self,
        inputs: Sequence[Any],
        out: Sequence[Any] | None,
        stream: int | None,
        action: Action,
        state: State | None,
        seed: int | None,
    ) -> Sequence[Any]:
        framework, device = locate(inputs if out is None else (*inputs, *out))
        if device == HOST:
            return self._call(inputs, out, framework, device, stream or 0, action, state, seed)
        assert isinstance(framework, GpuFramework)
        current = framework.current_stream(device)
        if stream is None or stream == current:
            return self._call(inputs, out, framework, device, current, action, state, seed)
        # The framework must order its own copies, and the reuse of their memory, by the same stream.
        with framework.using_stream(stream, device):
            return self._call(inputs, out, framework, device, stream, action, state, seed)

    def _call(
        self,
        inputs: Sequence[Any],
        out: Sequence[Any] | None,
        framework: Framework,
        device: int,
        stream: int,
        action: Action,
        state: State | None,
        seed: int | None,
    ) -> Sequence[Any]:
        if len(inputs) != len(self._inputs):
            raise InputError(_wrong_count("input", self._inputs, len(inputs)))
        shapes = []
        sources: list[Any] = []  # None for an input that must be copied, once its shape is known to be right
        for tensor, array in zip(self._inputs, inputs, strict=True):
            try:
                place, address = self._check("input", tensor, array)
            except InputError:
                if as_input(tensor, array) is array:
                    raise
                inputs = list(map(as_input, self._inputs, inputs))
                return self._call(inputs, out, framework, device, stream, action, state, seed)
            sources.append(address if place == device else None)
            shapes.append(array.shape)
        for position in self._written:
            if sources[position] is None or not _is_writable(inputs[position]):
                raise InputError(
                    f"input {self._inputs[position].name!r} is written, so it must be contiguous, aligned, "
                    "writable, and on the same device as the other arrays"
                )
        dims, output_shapes = self._resolver(tuple(shapes), state._length_of if state else None)
        try:
            copies = []  # keeps them alive until the call has been made
            while None in sources:
                position = sources.index(None)
                copy, sources[position] = _copy(inputs[position], framework, device)
                copies.append(copy)
            if out is None:
                out, targets = self._allocate(output_shapes, framework, device)
            else:
                targets = self._output_addresses(out, output_shapes, device)
        except (MemoryError, RuntimeError) as error:  # torch reports a failed allocation as the latter
            raise DeviceError(f"cannot allocate or copy the call's arrays: {error}") from error
        return self._run(action, sources, out, targets, dims, device, stream, state, seed)

    def _run(
        self,
        action: Action,
        sources: list[int],
        out: Sequence[Any],
        targets: list[int],
        dims: Any,
        device: int,
        stream: int,
        state: State | None,
        seed: int | None,
    ) -> Sequence[Any]:
        context = self._contexts.take()
        try:
            context.use_function(self._function)
            if state:
                context.use_state(state._handle)
            if self._signature.is_random:
                context.use_seed(seed)
            action(context, sources, targets, dims, stream, device == HOST)
            return list(map(_filled_part, out, context.found_shapes())) if self._has_bounded else out
        finally:
            self._contexts.give_back(context)

    def _check(self, role: str, tensor: TensorRecord, array: Any) -> tuple[int, int | None]:
        """The array's device, and its address if a kernel can use it as it is."""
        framework = framework_of(array.__class__)
        if framework is None:
            kind = type(array).__name__
            raise InputError(f"{role} {tensor.name!r} must be a NumPy, torch or CuPy array, not {kind}")
        if array.dtype != framework.dtype(tensor.dtype):
            raise InputError(f"{role} {tensor.name!r} has type {array.dtype}, but must have {tensor.dtype}")
        device = framework.device(array)
        if device != self._device and device != HOST:
            place = array.device if device == ELSEWHERE else _spell_device(device)
            raise InputError(
                f"{role} {tensor.name!r} is on {place}, but the model is on {_spell_device(self._device)}"
            )
        try:
            return device, framework.address(array)
        except RuntimeError as error:  # as for a nested tensor, or one inside torch.vmap
            raise InputError(f"{role} {tensor.name!r} is not a plain array: {error}") from error

    def _allocate(
        self, shapes: list[Shape], framework: Framework, device: int
    ) -> tuple[list[Any], list[int]]:
        arrays, addresses = [], []
        for tensor, shape in zip(self._outputs, shapes, strict=True):
            array, address = framework.allocate(shape, tensor.dtype, device)
            arrays.append(array)
            addresses.append(address)
        return arrays, addresses

    def _output_addresses(self, out: Sequence[Any], shapes: list[Shape], device: int) -> list[int]:
        if len(out) != len(self._outputs):
            raise InputError(_wrong_count("output", self._outputs, len(out)))
        addresses = []
        for tensor, array, shape in zip(self._outputs, out, shapes, strict=True):
            place, address = self._check("output", tensor, array)
            if place != device:
                raise InputError(f"output {tensor.name!r} is on the CPU, but other arrays are on a GPU")
            if array.shape != shape:
                raise InputError(
                    f"output {tensor.name!r} has shape {spell_shape(array.shape)}, "
                    f"but must have {spell_shape(shape)}"
                )
            if address is None or not _is_writable(array):
                raise InputError(f"output {tensor.name!r} must be contiguous, aligned and writable")
            addresses.append(address)
        return addresses


def _is_writable(array: Any) -> bool:
    return not isinstance(array, np.ndarray) or array.flags.writeable


def _copy(array: Any, caller: Framework, device: int) -> tuple[Any, int]:
    """A dense copy on the call's device, and its address."""
    framework = framework_of(array.__class__)
    assert framework is not None
    if framework.address(array) is None:
        array = framework.dense_copy(array)
    address = _fresh_address(framework, array)
    if framework.device(array) == device:
        return array, address
    assert isinstance(caller, GpuFramework)
    data: Any = ffi.buffer(ffi.cast("char *", address), array.nbytes)
    uploaded = caller.upload(np.frombuffer(data, np.uint8), device)
    return uploaded, _fresh_address(caller, uploaded)


def _filled_part(array: Any, shape: Shape | None) -> Any:
    """A bounded output lies densely at the start of its array, in the shape that the call found."""
    return array if shape is None else array.reshape(-1)[: math.prod(shape)].reshape(shape)


def _fresh_address(framework: Framework, array: Any) -> int:
    address = framework.address(array)
    assert address is not None, "a framework's new arrays are dense"
    return address


def _spell_device(device: int) -> str:
    return "the CPU" if device == HOST else f"cuda:{device}"


def _wrong_count(role: str, tensors: Sequence[TensorRecord], count: int) -> str:
    names = ", ".join(repr(tensor.name) for tensor in tensors)
    return f"the model has {len(tensors)} {role}{'s' * (len(tensors) != 1)} ({names}), but got {count}"
