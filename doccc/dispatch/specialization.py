"""One library of a function from `doccc.jit`: which calls it serves, and how they reach it.

A call may take only microseconds, so whatever does not depend on the call's own arrays is worked out before.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import starmap
from types import FunctionType
from typing import Any

import numpy as np

from doccc.api import checked_bounds, compile
from doccc.dispatch import marshalling
from doccc.dispatch.matching import Matcher
from doccc.errors import InputError
from doccc.frontend.numpy.importer import Traced, layout_of, trace
from doccc.frontend.numpy.inputs import ArrayPort, Layout, Leaf, overlapping
from doccc.frontend.numpy.results import Choice, Output
from doccc.frontend.numpy.surroundings import is_array
from doccc.frontend.numpy.values import leaves as leaves_in
from doccc.ir.transform import may_fault
from doccc.options import ImportOptions
from doccc.runtime.arrays import HOST, GpuFramework
from doccc.runtime.library import Context, Function, ffi
from doccc.runtime.model import Model
from doccc.runtime.session import locate


class IndexOutOfRangeError(InputError, IndexError):
    """It is also the error that NumPy would raise."""


@lru_cache(maxsize=256)
def _dims_array(*values: int) -> Any:
    return ffi.new("int64_t[]", [abs(int(value)) for value in values])


def specialize(
    function: FunctionType, arguments: Sequence[Any], keywords: Mapping[str, Any], options: dict[str, Any]
) -> Specialization:
    traced = trace(function, arguments, keywords, ImportOptions(bounds=checked_bounds(options.get("bounds"))))
    matcher = Matcher(traced, arguments, keywords)
    framework, device = locate([leaf for leaf in matcher.leaves if not isinstance(leaf, np.generic)])
    options = {"target": "cpu" if device == HOST else "cuda", **options}
    if device != HOST and options["target"] == "cpu":
        raise InputError(f"{function.__name__} is compiled for the CPU, but was given arrays on a GPU")
    model = compile(traced.program, **options)
    if isinstance(framework, GpuFramework) and device != HOST:
        return GpuSpecialization(traced, model, matcher, framework, device)
    return Specialization(traced, model, matcher)


class Specialization:
    """For arrays in the host's memory, which a library for a GPU copies there and back."""

    _addressing: marshalling.Addressing = staticmethod(marshalling.on_host)
    _empty: Any = staticmethod(np.empty)

    def __init__(self, traced: Traced, model: Model, matcher: Matcher) -> None:
        self.model, self._match = model, matcher.match
        self._contexts = model._instance.bind(matcher.leaves)
        self._function = Function(self._contexts.library, self._contexts.library.signature)
        inputs = traced.inputs
        self._names = [leaf.name for leaf in traced.leaves]
        self._dims = list(inputs.dims)
        self._written = sorted(inputs.written)
        self._groups = [p for p in inputs.bindings if isinstance(p, ArrayPort) and len(p.leaves) > 1]
        self._numbers = marshalling.Numbers(inputs.bindings, matcher.leaves)

        outputs = sorted(set(_outputs_in(traced.result)), key=lambda output: output.position)
        ports = traced.program.signature.outputs
        self._dtypes = [output.dtype for output in outputs]
        self._are_sizes_fixed = all(isinstance(size, int) for port in ports for size in port.shape)
        self._outputs = self._described([port.shape for port in ports])
        self._addresses = marshalling.addresser(inputs.bindings, self._numbers, len(ports), self._addressing)
        self._assemble = marshalling.assembler(traced.result)

    def call(self, arguments: Sequence[Any], keywords: Mapping[str, Any], is_checked: bool = True) -> Any:
        """The function's result, or `NotImplemented` if this library does not serve the call."""
        try:
            leaves = self._match(arguments, keywords, is_checked)
        except (LookupError, AttributeError, TypeError, ValueError):  # A name that it was built with is gone.
            return NotImplemented
        if leaves is None or (self._groups and not self._lie_as_traced(leaves)):
            return NotImplemented
        try:
            return self._run(leaves)
        except InputError as error:
            if is_checked and self._has_other_overlaps(leaves):  # which the library refuses before it runs
                return NotImplemented
            if "out of range" in str(error):
                raise IndexOutOfRangeError(*error.args) from None
            raise

    def _lie_as_traced(self, leaves: Sequence[Any]) -> bool:
        """Whether the arrays that share a port are still as far apart."""
        for port in self._groups:
            addresses = [_address_of(leaves[leaf]) for leaf in port.leaves]
            if tuple(address - addresses[0] for address in addresses) != port.distances:
                return False
        return True

    def _run(self, leaves: Sequence[Any]) -> Any:
        for leaf in self._written:
            if not leaves[leaf].flags.writeable:
                raise InputError(f"the function writes to {self._names[leaf]!r}, which is read-only")
        numbers = self._numbers.packed(leaves)
        return self._assemble(leaves, self._launch(leaves, id(numbers) + marshalling.BYTES_OFFSET, 0, True))

    def _launch(self, leaves: Sequence[Any], numbers: int, stream: int, is_on_host: bool) -> list[Any]:
        dims = _dims_array(*map(leaves.__getitem__, self._dims)) if self._dims else ffi.NULL
        wanted = self._outputs if self._are_sizes_fixed else self._room(dims)
        outputs = list(starmap(self._empty, wanted)) if wanted else []
        sources, targets = self._addresses(leaves, numbers, outputs)
        context = self._contexts.take()
        try:
            context.run(sources, targets, dims, stream, is_on_host)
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

    def _has_other_overlaps(self, leaves: Sequence[Any]) -> bool:
        described = [Leaf("", layout_of("", x) if is_array(x) else x) for x in leaves]
        groups = [set(port.leaves) for port in self._groups]
        return any(group not in groups for group in overlapping(described, set(self._written)))


class GpuSpecialization(Specialization):
    """For CuPy's arrays. A call runs on CuPy's current stream, and waits only if it could meet a fault."""

    _addressing = staticmethod(marshalling.on_gpu)

    def __init__(
        self, traced: Traced, model: Model, matcher: Matcher, framework: GpuFramework, device: int
    ) -> None:
        super().__init__(traced, model, matcher)
        leaves = matcher.leaves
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

    def _run(self, leaves: Sequence[Any]) -> Any:
        stream, placed = self._framework.current_stream(self._device), list(leaves)
        with self._cupy.cuda.Device(self._device):
            for leaf, layout in self._on_host.items():
                start, size = layout.span.start - layout.address, len(layout.span)
                data: Any = ffi.buffer(ffi.cast("char *", _address_of(leaves[leaf]) + start), size)
                placed[leaf] = self._framework.upload(np.frombuffer(data, np.uint8), self._device)[-start:]
            numbers = self._uploaded_numbers(leaves, stream) if self._numbers.offsets else None
            outputs = self._launch(placed, 0 if numbers is None else numbers.data.ptr, stream, False)
            return self._assemble(leaves, outputs)

    def _uploaded_numbers(self, leaves: Sequence[Any], stream: int) -> Any:
        """Most calls repeat the numbers of the one before, and then nothing is copied."""
        key = self._numbers.packed(leaves), stream
        known, uploaded = self._uploaded
        if key != known:
            uploaded = self._framework.upload(np.frombuffer(key[0], np.uint8), self._device)
            self._uploaded = key, uploaded
        return uploaded

    def _finish(self, context: Context) -> None:
        if self._may_fault:
            context.synchronize()


def _address_of(array: Any) -> int:
    return marshalling.host_address(array) if isinstance(array, np.ndarray) else int(array.data.ptr)


def _outputs_in(result: Any) -> list[Output]:
    found: list[Output] = []
    for leaf in leaves_in(result):
        if isinstance(leaf, Choice):
            found += [leaf.which, *_outputs_in(leaf.options)]
        elif isinstance(leaf, Output):
            found.append(leaf)
    return found
