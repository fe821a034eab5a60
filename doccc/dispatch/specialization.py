"""One library of a function from `doccc.jit`: which calls it serves, and how they reach it.

A call may take only microseconds, so whatever does not depend on the call's own arrays is worked out before.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import starmap
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from doccc.api import checked_bounds, compile
from doccc.dispatch.keys import key_of
from doccc.errors import InputError
from doccc.frontend.numpy.importer import Traced, layout_of, trace
from doccc.frontend.numpy.inputs import ArrayPort, Layout, Leaf, overlapping
from doccc.frontend.numpy.results import Argument, Choice, Output
from doccc.frontend.numpy.surroundings import is_array, rebuilt
from doccc.frontend.numpy.values import are_same, dtype_of
from doccc.frontend.numpy.values import leaves as leaves_in
from doccc.ir.transform import may_fault
from doccc.options import ImportOptions
from doccc.runtime.arrays import HOST, GpuFramework
from doccc.runtime.library import Context, Function, ffi
from doccc.runtime.model import Model
from doccc.runtime.session import locate

Assembler = Callable[[Sequence[Any], Sequence[Any]], Any]
"""Makes a function's result from the leaves and the outputs."""

_FIRST_FIELDS = ffi.cast("uintptr_t *", object.__basicsize__)  # of all objects, by their addresses in words


class IndexOutOfRangeError(InputError, IndexError):
    """It is also the error that NumPy would raise."""


def _host_address(array: Any) -> int:
    """What `PyArray_DATA` reads: the first field of an array. `array.ctypes.data` is far slower."""
    address: int = _FIRST_FIELDS[id(array) // 8]
    return address


@lru_cache(maxsize=256)
def _dims_array(*values: int) -> Any:
    return ffi.new("int64_t[]", [abs(int(value)) for value in values])


def specialize(
    function: FunctionType,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    leaves: list[Any],
    options: dict[str, Any],
) -> Specialization:
    traced = trace(function, arguments, keywords, ImportOptions(bounds=checked_bounds(options.get("bounds"))))
    leaves = [*leaves, *(getter() for getter in traced.getters)]
    framework, device = locate([leaf for leaf in leaves if not isinstance(leaf, np.generic)])
    options = {"target": "cpu" if device == HOST else "cuda", **options}
    if device != HOST and options["target"] == "cpu":
        raise InputError(f"{function.__name__} is compiled for the CPU, but was given arrays on a GPU")
    model = compile(traced.program, **options)
    if isinstance(framework, GpuFramework) and device != HOST:
        return GpuSpecialization(traced, model, leaves, framework, device)
    return Specialization(traced, model, leaves)


class Specialization:
    """For arrays in the host's memory, which a library for a GPU copies there and back."""

    _address: Callable[[Any], int] = staticmethod(_host_address)
    _empty: Any = staticmethod(np.empty)

    def __init__(self, traced: Traced, model: Model, leaves: Sequence[Any]) -> None:
        self.model = model
        self._contexts = model._instance.bind(leaves)
        self._function = Function(self._contexts.library, self._contexts.library.signature)
        inputs = traced.inputs
        self._names = [leaf.name for leaf in traced.leaves]
        self._guards, self._getters = traced.guards, traced.getters
        self._found_key = key_of(leaves[len(leaves) - len(traced.getters) :], [])
        self._ranges = [(leaf, low, high) for leaf, (low, high) in inputs.ranges.items()]
        self._fixed = [(leaf, leaves[leaf]) for leaf in traced.fixed]
        self._dims = list(inputs.dims)
        self._written = sorted(inputs.written)

        arrays = [port for port in inputs.bindings if isinstance(port, ArrayPort)]
        self._groups = [port for port in arrays if len(port.leaves) > 1]
        self._numbers = [port.leaf for port in inputs.bindings if not isinstance(port, ArrayPort)]
        self._record = np.dtype([(str(leaf), dtype_of(leaves[leaf])) for leaf in self._numbers], align=True)
        offsets = {int(name): field[1] for name, field in (self._record.fields or {}).items()}
        # The numbers lie in one record, which follows the leaves.
        self._sources = [
            (port.leaves[0], port.offset) if isinstance(port, ArrayPort) else (-1, offsets[port.leaf])
            for port in inputs.bindings
        ]

        outputs = sorted(set(_outputs_in(traced.result)), key=lambda output: output.position)
        ports = traced.program.signature.outputs
        self._dtypes = [output.dtype for output in outputs]
        self._are_sizes_fixed = all(isinstance(size, int) for port in ports for size in port.shape)
        self._outputs = self._described([port.shape for port in ports])
        self._assemble = self._assembler(traced.result)

    def call(self, leaves: list[Any], is_checked: bool = True) -> Any:
        """The function's result, or `NotImplemented` if this library does not serve the call."""
        try:
            if is_checked and not self._is_current(leaves):
                return NotImplemented
            if self._getters:
                found = [getter() for getter in self._getters]
                if key_of(found, []) != self._found_key:
                    return NotImplemented
                leaves = leaves + found
        except (LookupError, AttributeError, TypeError, ValueError):  # A name that it was built with is gone.
            return NotImplemented
        for port in self._groups:
            addresses = [self._address(leaves[leaf]) for leaf in port.leaves]
            if tuple(address - addresses[0] for address in addresses) != port.distances:
                return NotImplemented
        try:
            return self._run(leaves)
        except InputError as error:
            if is_checked and self._has_other_overlaps(leaves):  # which the library refuses before it runs
                return NotImplemented
            if "out of range" in str(error):
                raise IndexOutOfRangeError(*error.args) from None
            raise

    def _is_current(self, leaves: list[Any]) -> bool:
        for guard in self._guards:
            if not guard():
                return False
        for leaf, low, high in self._ranges:
            if not low <= leaves[leaf] <= high:
                return False
        for leaf, value in self._fixed:
            if not (are_same(leaves[leaf], value) if isinstance(value, float) else leaves[leaf] == value):
                return False
        return True

    def _run(self, leaves: list[Any]) -> Any:
        for leaf in self._written:
            if not leaves[leaf].flags.writeable:
                raise InputError(f"the function writes to {self._names[leaf]!r}, which is read-only")
        if self._numbers:
            leaves = [*leaves, np.array(tuple(map(leaves.__getitem__, self._numbers)), self._record)]
        return self._assemble(leaves, self._launch(leaves, 0, True))

    def _launch(self, leaves: list[Any], stream: int, is_on_host: bool) -> list[Any]:
        address = self._address
        sources = [address(leaves[leaf]) + offset for leaf, offset in self._sources]
        dims = _dims_array(*map(leaves.__getitem__, self._dims)) if self._dims else ffi.NULL
        wanted = self._outputs if self._are_sizes_fixed else self._room(dims)
        outputs = list(starmap(self._empty, wanted))
        context = self._contexts.take()
        try:
            context.run(sources, list(map(address, outputs)), dims, stream, is_on_host)
            if not is_on_host:
                self._finish(context)
            return outputs if self._are_sizes_fixed else self._filled_parts(outputs, context)
        finally:
            self._contexts.give_back(context)

    def _finish(self, context: Context) -> None:
        """After a call that may still be running on a GPU."""

    def _described(self, shapes: Sequence[Any]) -> list[tuple[Any, np.dtype[Any]]]:
        """The shape and the type of each output's array, from the shape of its port."""
        pairs = zip(shapes, self._dtypes, strict=True)
        return [(shape and shape[:-1] if dtype.kind == "c" else shape, dtype) for shape, dtype in pairs]

    def _room(self, dims: Any) -> list[tuple[Any, np.dtype[Any]]]:
        return self._described([self._function.output_shape(dims, n) for n in range(len(self._dtypes))])

    def _filled_parts(self, outputs: list[Any], context: Context) -> list[Any]:
        """An output that the data size lies at the start of its room, which is not kept alive for it."""
        found = zip(outputs, self._described(context.found_shapes()), strict=True)
        return [
            x if shape is None else x.ravel()[: math.prod(shape)].reshape(shape).copy()
            for x, (shape, _) in found
        ]

    def _has_other_overlaps(self, leaves: list[Any]) -> bool:
        described = [Leaf("", layout_of("", x) if is_array(x) else x) for x in leaves]
        groups = [set(port.leaves) for port in self._groups]
        return any(group not in groups for group in overlapping(described, set(self._written)))

    def _assembler(self, result: Any) -> Assembler:
        if isinstance(result, tuple | list | dict):
            parts = [
                self._assembler(part) for part in (result.values() if isinstance(result, dict) else result)
            ]
            return lambda leaves, outputs: rebuilt(result, [part(leaves, outputs) for part in parts])
        match result:
            case Output(position, is_python=True):
                return lambda leaves, outputs: outputs[position].item()
            case Output(position, is_number=True):
                return lambda leaves, outputs: outputs[position][()]
            case Output(position):
                return lambda leaves, outputs: outputs[position]
            case Argument(leaf, None):
                return lambda leaves, outputs: leaves[leaf]
            case Argument(leaf, view):
                return lambda leaves, outputs: view_of(leaves[leaf], *view)  # type: ignore[misc]
            case Choice(which, options):
                each = [self._assembler(option) for option in options]
                return lambda leaves, outputs: each[outputs[which.position].item()](leaves, outputs)
        return lambda leaves, outputs: result


class GpuSpecialization(Specialization):
    """For CuPy's arrays. A call runs on CuPy's current stream, and waits only if it could meet a fault."""

    _address = staticmethod(lambda array: array.data.ptr)

    def __init__(
        self, traced: Traced, model: Model, leaves: Sequence[Any], framework: GpuFramework, device: int
    ) -> None:
        super().__init__(traced, model, leaves)
        self._cupy, self._framework, self._device = sys.modules["cupy"], framework, device
        self._empty = self._cupy.empty
        self._may_fault = any(map(may_fault, traced.program.nests))
        self._uploaded: tuple[object, Any] = None, None
        arrays = {n: leaf for n, leaf in enumerate(traced.leaves) if isinstance(leaf.example, Layout)}
        self._on_host = {n: leaf.example for n, leaf in arrays.items() if isinstance(leaves[n], np.ndarray)}
        for number, leaf in arrays.items():
            if number in self._on_host and number in self._written:
                raise InputError(f"{leaf.name!r} is written, so it must be on the GPU like the other arrays")
            if number not in self._on_host and framework.device(leaves[number]) != device:
                raise InputError(f"{leaf.name!r} is on another GPU than the arrays before it")

    def _run(self, leaves: list[Any]) -> Any:
        stream, placed = self._framework.current_stream(self._device), list(leaves)
        with self._cupy.cuda.Device(self._device):
            for leaf, layout in self._on_host.items():
                start, size = layout.span.start - layout.address, len(layout.span)
                data: Any = ffi.buffer(ffi.cast("char *", _host_address(leaves[leaf]) + start), size)
                placed[leaf] = self._framework.upload(np.frombuffer(data, np.uint8), self._device)[-start:]
            if self._numbers:
                placed.append(self._uploaded_numbers(leaves, stream))
            return self._assemble(leaves, self._launch(placed, stream, False))

    def _uploaded_numbers(self, leaves: list[Any], stream: int) -> Any:
        """Most calls repeat the numbers of the one before, and then nothing is copied."""
        record = np.zeros(1, self._record)
        record[0] = tuple(map(leaves.__getitem__, self._numbers))
        key = record.tobytes(), stream
        known, uploaded = self._uploaded
        if key != known:
            uploaded = self._framework.upload(np.frombuffer(key[0], np.uint8), self._device)
            self._uploaded = key, uploaded
        return uploaded

    def _finish(self, context: Context) -> None:
        if self._may_fault:
            context.synchronize()


def view_of(array: Any, offset: int, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    if not isinstance(array, np.ndarray):
        return type(array)(shape, dtype, array.data + offset, strides)
    place = (_host_address(array) + offset, not array.flags.writeable)
    interface = {"version": 3, "data": place, "typestr": dtype.str, "shape": shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface, base=array))


def _outputs_in(result: Any) -> list[Output]:
    found: list[Output] = []
    for leaf in leaves_in(result):
        if isinstance(leaf, Choice):
            found += [leaf.which, *_outputs_in(leaf.options)]
        elif isinstance(leaf, Output):
            found.append(leaf)
    return found
