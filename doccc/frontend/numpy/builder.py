"""Adds statements to a trace: new arrays, stores, checks, and the nests of the shared operators."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn, TypeVar

import numpy as np

from doccc.analysis.facts import Facts
from doccc.errors import InputError
from doccc.frontend.definitions import Definitions
from doccc.frontend.graph import Graph, Point, Tensor
from doccc.frontend.numpy.assumptions import DATA, Assumptions, Cause
from doccc.frontend.numpy.places import Draft, OpenIf, Place
from doccc.frontend.numpy.values import (
    INT,
    Array,
    Element,
    NumpyType,
    Scalar,
    Storage,
    Value,
    converted,
    dims_of,
    joined,
    leaves,
    number_of,
    part_type,
    parts_of,
    plane_count,
)
from doccc.frontend.ops import scalar
from doccc.frontend.scopes import Construct, Scopes
from doccc.frontend.sizes import is_empty, require
from doccc.ir.addressing import dims_in
from doccc.ir.control import Define
from doccc.ir.expr import Buffer, Const, Expr, Holds, IndexValue, Load, apply, holds, index_value
from doccc.ir.imperative import Let, allocate, assign
from doccc.ir.index import Dim, Index, minimum
from doccc.ir.nests import Nest, Source
from doccc.ir.operations import Op
from doccc.ir.traversal import accesses
from doccc.ir.types import Array as Values
from doccc.ir.types import DType

T = TypeVar("T")


class PathEndsError(Exception):
    """No run gets past this point without a fault."""


class Builder:
    """`place` is where the next statement goes. `examples` has the value of each integer argument.

    Its names and its constants are those of the graph `host`, so that its statements can join that.
    """

    def __init__(self, assumptions: Assumptions, host: Graph) -> None:
        self.assumptions = assumptions
        self.place = Place([])
        self.graph = _OperatorGraph(self, host)
        self.examples: dict[Dim, int] = {}
        self.causes: dict[Dim | str, frozenset[Cause]] = {}  # by dimension, or by a scalar buffer's name
        self.last_write = 0
        self.largest_operand = 0  # in elements
        self._times = itertools.count(1)

    @property
    def source(self) -> Source | None:
        return self.graph.source

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source,) if self.source else ()

    @property
    def facts(self) -> Facts:
        return self.place.facts

    def now(self) -> int:
        return next(self._times)

    def add(self, statement: Draft) -> None:
        self.place.statements.append(statement)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """What `compute` gives, which is not run again where every path has run it for this key."""
        if key not in self.place.found:
            result = compute()
            self.place = replace(self.place, found={**self.place.found, key: result})
        found: T = self.place.found[key]
        return found

    # Arrays

    def uninitialized(self, shape: Sequence[Index], dtype: NumpyType) -> Array:
        """A new array, which no statement has touched yet."""
        buffers = [self.graph.buffer(shape, part_type(dtype)) for _ in range(plane_count(dtype))]
        return Array.over(Storage(self.now()), dtype, buffers)

    def empty(self, shape: Sequence[Index], dtype: NumpyType) -> Array:
        array = self.uninitialized(shape, dtype)
        for buffer, _ in () if is_empty(shape) else array.planes:
            self.add(allocate(buffer, self.source))
        return array

    def array(self, shape: Sequence[Index], dtype: NumpyType, value: Callable[[Point], Element]) -> Array:
        """A new array that holds `value(i)` at each point i."""
        array = self.uninitialized(shape, dtype)
        self.fill(array, value)
        return array

    def copy(self, x: Array, dtype: NumpyType | None = None) -> Array:
        if dtype is None or dtype == x.dtype:
            return self.array(x.shape, x.dtype, x.at)
        return self.array(x.shape, dtype, lambda i: converted(x.at(i), dtype))

    def constant(self, values: Values) -> Array:
        """A new array with these values."""
        part_type(values.dtype)
        parts = (values.real, values.imag) if values.dtype.kind == "c" else (values,)
        tensors = [self.graph.constant(np.array(part, order="C")) for part in parts]
        return self.array(values.shape, values.dtype, lambda i: joined([x[i] for x in tensors]))

    def fill(self, target: Array, value: Callable[[Point], Element]) -> None:
        """Stores `value(i)` at each point i. Every value is found before any is stored."""
        if is_empty(target.shape):
            return
        parts = parts_of(value(target.axes))
        if len(parts) == 2 and any(
            read.buffer.name == target.planes[0].buffer.name for read in accesses(parts[1])
        ):
            parts = parts_of(self.array(target.shape, target.dtype, value).at(target.axes))
        for (buffer, indices), part in zip(target.planes, parts, strict=True):
            self.add(Nest(target.axes, buffer, indices, part, sources=self.sources))

    def write(self, target: Array, value: Callable[[Point], Element]) -> None:
        """As `fill`, for a store that the function itself makes."""
        self.note_write(target)
        self.fill(target, value)

    def note_write(self, target: Array) -> None:
        require(target.is_writable, "it writes to an array that is read-only")
        if target.storage.on_write:
            raise target.storage.on_write()
        target.storage.written = self.last_write = self.now()

    # Scalars

    def read(self, x: Array, point: Sequence[Index] = ()) -> Value:
        """An element as it is now, whatever is stored there later."""
        element = x.at(point)
        return number_of(self.once((element, x.storage.written), lambda: self.held(element)), x.dtype)

    def held(self, element: Element) -> Element:
        """The element's present value, in temporaries of its own."""
        return joined([self._held(part) for part in parts_of(element)])

    def _held(self, value: Expr) -> Expr:
        if isinstance(value, Const):
            return value
        buffer = self.graph.buffer((), value.dtype)
        self.causes[buffer.name] = self.causes_of(Scalar(value, INT))
        self.add(assign(buffer, value, self.source))
        return buffer[()]

    def computed(self, value: Value) -> Value:
        """The same value. If it is a scalar, its arithmetic is done here, and not at each of its uses."""
        if not isinstance(value, Scalar):
            return value
        parts = (
            part if _is_cheap(part) else self.once(part, partial(self._held, part))
            for part in parts_of(value.element)
        )
        return replace(value, element=joined(list(parts)))

    def integer(self, index: Index) -> Value:
        """An index as a Python int."""
        return number_of(index_value(index), INT, is_python=True)

    def new_dim(self, role: str, low: int, high: int, causes: Iterable[Cause] = (DATA,)) -> Dim:
        dim = self.graph.inner_dim(role, low, high)
        self.causes[dim] = frozenset(causes)
        return dim

    def let(self, value: Expr, low: int, high: int) -> Index:
        """The nearest index to `value` from `low` to `high`."""
        if low >= high or isinstance(value, Const):
            return max(low, min(int(value.value), high)) if isinstance(value, Const) else low

        def defined() -> Dim:
            dim = self.new_dim("found", low, high, self.causes_of(Scalar(value, INT)))
            self.define(dim, value)
            return dim

        return self.once((value, low, high), defined)

    def define(self, dim: Dim, value: Expr) -> None:
        self.add(Let(dim, value, self.source))
        self.declare(dim)

    def declare(self, dim: Dim) -> None:
        """Says that the dimension has a value from here on."""
        self.place = replace(self.place, dims=self.place.dims | {dim})

    def causes_of(self, value: Value) -> frozenset[Cause]:
        """Why the value is not known at build time."""
        parts = [
            part for leaf in leaves(value) if isinstance(leaf, Scalar) for part in parts_of(leaf.element)
        ]
        keys: list[Dim | str] = [*dims_of(value), *(read.buffer.name for read in accesses(*parts))]
        return frozenset[Cause]().union(*(self.causes.get(key, [DATA]) for key in keys))

    def need_known(self, value: Value, what: str) -> NoReturn:
        """Starts again, with whatever makes the value known at build time."""
        self.assumptions.make_known(self.causes_of(value))
        raise InputError(f"{what} must be known at build time, but it depends on the data or on an open size")

    # Checks

    def assume(self, *conditions: Index) -> bool:
        """Whether none is negative here. It starts again if narrower ranges of the arguments make that so."""
        if self.facts.proves(*conditions):
            return True
        self.assumptions.narrow(conditions, self.facts, self.examples)
        return False

    def take_for_granted(self, condition: Index) -> None:
        """Goes on inside a branch that only a fault can bypass, so that the passes know this fact too."""
        if not self.facts.proves(condition):
            arm = self.place.arm(condition)
            self.add(OpenIf(holds([condition]), arm.statements, [], self.source))
            self.place = arm

    def check(self, condition: Expr, complaint: str) -> None:
        """A fault unless the condition is true. The statements that follow must be safe even so."""
        if not (isinstance(condition, Const) and condition.value):
            source = self.source and replace(self.source, name=f"{self.source.name}: {complaint}")
            self.add(assign(self.graph.buffer((), DType.BOOL), apply(Op.CHECK, condition), source))

    def require(self, condition: Index, complaint: str) -> None:
        """A fault if the index is negative."""
        if not self.assume(condition):
            self.check(holds([condition]), complaint)

    def same_size(self, a: Index, b: Index, complaint: str) -> Index:
        """A size that stands for both, and that is never larger than either."""
        if a == b or self.assume(a - b, b - a):
            return min(a, b, key=lambda size: len(dims_in(size)))
        require(dims_in(a, b), complaint)
        self.check(scalar.equal(index_value(a), index_value(b)), complaint)
        return minimum(a, b)

    # The shared operators

    def tensors(self, x: Array, dtype: NumpyType | None = None) -> list[Tensor]:
        """The planes of `x` in this type, as operands for one of the shared operators."""
        is_whole = all(buffer.shape == x.shape and indices == x.axes for buffer, indices in x.planes)
        if not is_whole or (dtype is not None and dtype != x.dtype):
            x = self.copy(x, dtype)
        return [Tensor(self.graph, buffer) for buffer, _ in x.planes]

    def result(self, *planes: Tensor) -> Array:
        """The new array that shared operators have made."""
        stored = planes[0].dtype.numpy
        dtype = np.result_type(stored, np.complex64) if len(planes) == 2 else stored
        array = Array.over(Storage(self.now()), dtype, [plane.buffer for plane in planes])
        are_new = [self.graph.definitions.forget(plane.buffer.name) for plane in planes]
        return array if all(are_new) else self.copy(array)

    def unwrapped(self, x: Array) -> Value:
        """NumPy's functions give a scalar in place of an array with no axes."""
        return x if x.rank else self.read(x)


def _is_cheap(value: Expr) -> bool:
    """Indices and tests of them must also stay as they are, for the facts that they give."""
    if isinstance(value, Const | IndexValue | Holds | Load):
        return True
    is_logic = value.dtype is DType.BOOL or all(isinstance(x, IndexValue) for x in value.operands)
    return is_logic and all(_is_cheap(x) and not x.operands for x in value.operands)


class _OperatorGraph(Graph):
    """What the shared operators build goes straight into the trace.

    It knows the definitions of their intermediate results alone, since any other buffer may be overwritten.
    """

    def __init__(self, builder: Builder, host: Graph) -> None:
        super().__init__(host.rules)
        self.scopes, self.source = _TraceScopes(builder), host.source
        self._numbers, self.inner_dims = host._numbers, host.inner_dims
        self.definitions = Definitions(host.definitions.arrays)
        self._builder, self._host = builder, host

    @property
    def given_dims(self) -> tuple[Dim, ...]:
        return (*self._host.given_dims, *self._builder.examples)


class _TraceScopes(Scopes):
    def __init__(self, builder: Builder) -> None:
        super().__init__()
        self._builder = builder

    def place(self, nest: Nest, stays: bool = False) -> None:
        if not is_empty([axis.extent for axis in nest.axes]):
            self._builder.add(nest)

    def add(self, construct: Construct, bases: Iterable[Buffer], dim: Dim | None = None) -> None:
        step = construct.step
        assert isinstance(step, Define), "loops over arrays are written in Python, and store in place"
        self._builder.define(step.dim, step.scalar[()])

    def proves(self, *conditions: Index) -> bool:
        return self._builder.facts.proves(*conditions)
