"""The graph builder: tensors, each defined by one loop nest, and the program that they add up to."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from doccc.errors import InputError
from doccc.frontend import limits, symbolic
from doccc.frontend.definitions import Definitions
from doccc.frontend.routines import stand_in, with_routines
from doccc.frontend.scopes import Scopes, assemble
from doccc.frontend.size_rules import SizeRules
from doccc.frontend.sizes import Shape, broadcast, is_empty, require, require_equal, text
from doccc.ir import expr
from doccc.ir.addressing import dims_in, ravel
from doccc.ir.conditions import Condition, passing_sizes
from doccc.ir.control import dims_set_by
from doccc.ir.expr import Buffer, Expr, Load, Space, Update
from doccc.ir.imperative import Body
from doccc.ir.index import Axis, Dim, Index, upper
from doccc.ir.nests import Nest, Source
from doccc.ir.operations import Op, identity
from doccc.ir.program import Program, Remark
from doccc.ir.signature import Growth, Port, Role, Signature
from doccc.ir.transform import inlined
from doccc.ir.types import Array, DType
from doccc.ir.updates import updating

Point: TypeAlias = tuple[Index, ...]
Operand: TypeAlias = "Tensor | float"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of the model. Indexing it gives an expression; arithmetic on it adds a nest to its graph."""

    graph: Graph
    buffer: Buffer

    @property
    def shape(self) -> Shape:
        return self.buffer.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def __getitem__(self, point: Index | Sequence[Index]) -> Expr:
        return self.load(point if isinstance(point, Sequence) else (point,))

    def load(self, point: Sequence[Index], guard: Iterable[Index] = (), fill: float = 0) -> Expr:
        self._require_rank(len(point))
        if is_empty(self.shape):
            return expr.const(fill, self.dtype.value_type)
        return expr.load(self.buffer, point, guard, fill)

    def stretched(self, point: Sequence[Index]) -> Expr:
        """The element that broadcasting puts at `point`."""
        own = point[len(point) - self.rank :]
        return self[[0 if size == 1 else i for i, size in zip(own, self.shape, strict=True)]]

    def gather(self, point: Sequence[Index], axis: int, position: Expr) -> Expr:
        """The element at `point`, but at `position` along `axis`."""
        self._require_rank(len(point))
        require(not is_empty(self.shape), f"nothing can be gathered from the shape {text(self.shape)}")
        return expr.gather(self.buffer, (*point[:axis], 0, *point[axis + 1 :]), axis, position)

    def to(self, dtype: DType) -> Tensor:
        if dtype is self.dtype:
            return self
        return self.graph.map(self.shape, lambda i: expr.cast(self[i], dtype), dtype)

    def widened(self) -> Tensor:
        """This tensor in the type that arithmetic on it uses, so that the next steps do not round."""
        return self.to(self.dtype.value_type)

    def __add__(self, other: Operand) -> Tensor:
        return combine(Op.ADD, self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return combine(Op.SUB, self, other)

    def __mul__(self, other: Operand) -> Tensor:
        return combine(Op.MUL, self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return combine(Op.DIV, self, other)

    def _require_rank(self, rank: int) -> None:
        if rank != self.rank:
            raise InputError(f"expected a tensor of rank {rank}, not {text(self.shape)}")


def pointwise(function: Callable[..., Expr], *operands: Operand, dtype: DType | None = None) -> Tensor:
    """Applies `function` to the broadcast operands. Python numbers reach it as they are."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    axes = _axes("i", broadcast(*(tensor.shape for tensor in tensors)))
    value = function(*(x.stretched(axes) if isinstance(x, Tensor) else x for x in operands))
    stored = {tensor.dtype for tensor in tensors if tensor.dtype.value_type is value.dtype}
    return tensors[0].graph.define(axes, value, dtype or (stored.pop() if len(stored) == 1 else value.dtype))


def combine(op: Op, *operands: Operand) -> Tensor:
    return pointwise(lambda *values: expr.apply(op, *values), *operands)


class Graph:
    """Collects the nests of one model.

    `source` is the node that is being imported. `rules` say what an input's declared size stands for.
    """

    def __init__(self, rules: SizeRules | None = None) -> None:
        self.rules = rules or SizeRules()
        self.unified = self.rules.unified
        self.source: Source | None = None
        self.inputs: list[Port] = []
        self.inner_dims: list[Dim] = []
        self.measured: list[Dim] = []  # the inner dimensions that one scalar sets, which may be unified
        self.conditions: list[Condition] = []
        self.scopes = Scopes()
        self.definitions = Definitions({})
        # For each filled part of a cache, the whole and its axis.
        self.caches: dict[str, tuple[Tensor, int]] = {}
        # For each cache that a branch has made longer, the cache as it was and the new elements.
        self.appended: dict[str, tuple[Tensor, Tensor]] = {}
        self._seed: Tensor | None = None
        self._draws = itertools.count()
        self._successors: list[Port] = []
        self._counters: dict[tuple[int, int], Dim] = {}
        self._remarks: list[Remark] = []
        self._routines: dict[str, Body] = {}
        self._numbers = itertools.count()

    def input(
        self,
        name: str,
        shape: Sequence[Index],
        dtype: DType,
        role: Role = Role.READ,
        growth: Growth | None = None,
        initial: Array | None = None,
    ) -> Tensor:
        """Unless it is only read, `write` must give it its new value."""
        limits.check_tensor(shape, dtype.size)
        declared, storage = tuple(map(self.rules.declared, shape)), f"in{len(self.inputs)}"
        self.inputs.append(Port(name, declared, dtype, storage, role, growth, initial=initial))
        given, valid = Tensor(self, self.inputs[-1].buffer), tuple(map(self.unified, shape))
        return given if valid == given.shape else self.map(valid, given.__getitem__, dtype)

    def write(self, given: Tensor, new: Tensor, length: Index | None = None) -> None:
        """Has each call leave `new` in the input `given`, which is then filled up to `length` if it grows."""
        storage = self.before_reshaping(given).buffer.name
        found = [n for n, port in enumerate(self.inputs) if port.storage == storage]
        require(found, "an input that is written must be valid at all the sizes in its range")
        port = self.inputs[found[0]]
        before, after = (f"{x.dtype}{text(x.shape)}" for x in (given, new))
        complaint = f"{port.name!r} is {before}, and cannot become {after}"
        require(new.dtype is given.dtype and new.rank == given.rank, complaint)
        for own, other in zip(given.shape, new.shape, strict=True):
            require_equal(own, other, complaint)
        if port.growth and length is not None:
            self.inputs[found[0]] = replace(port, growth=replace(port.growth, next=length))
        self._successors.append(self._output(port.name, new, f"next{len(self._successors)}", storage))

    def next_draw(self) -> tuple[Tensor, int]:
        """The call's seed, and a number that no other random tensor has."""
        if self._seed is None:
            self._seed = self.input("(seed)", (), DType.U64, Role.SEED)
        return self._seed, next(self._draws)

    def constant(self, values: Any, dtype: DType | None = None) -> Tensor:
        array = np.asarray(values) if dtype is None else dtype.round(np.asarray(values))
        dtype = DType.of(array.dtype)
        if dtype is None:
            raise InputError(f"the element type {array.dtype} is not supported")
        buffer = Buffer(f"c{next(self._numbers)}", array.shape, dtype, Space.CONSTANT)
        limits.check_rank(array.ndim)
        self.definitions.add_constant(buffer.name, array)
        return Tensor(self, buffer)

    def full(self, shape: Sequence[Index], value: float, dtype: DType) -> Tensor:
        return self.map(shape, lambda _: expr.const(value, dtype), dtype)

    def size(self, size: Index, dtype: DType = DType.I64) -> Tensor:
        """A scalar that holds a size."""
        return self.map((), lambda _: expr.cast(expr.index_value(size), dtype), dtype)

    def map(self, shape: Sequence[Index], value: Callable[[Point], Expr], dtype: DType) -> Tensor:
        """The tensor that holds `value(i)` at each point i of `shape`."""
        axes = _axes("i", shape)
        return self.define(axes, expr.const(0, dtype) if is_empty(shape) else value(axes), dtype)

    def reduce(
        self,
        combiner: Op,
        shape: Sequence[Index],
        over: Sequence[Index],
        value: Callable[[Point, Point], Expr],
        dtype: DType,
        is_convolution: bool = False,
    ) -> Tensor:
        """The tensor that combines, at each point i of `shape`, `value(i, r)` for all points r of `over`."""
        if is_empty(shape) or is_empty(over):
            return self.full(shape, identity(combiner, dtype), dtype)
        axes, reduced = _axes("i", shape), _axes("r", over)
        term = value(axes, reduced)
        return self.define(axes, term, dtype, reduced, combiner if reduced else None, is_convolution)

    def define(
        self,
        axes: tuple[Axis, ...],
        value: Expr,
        dtype: DType,
        over: tuple[Axis, ...] = (),
        combiner: Op | None = None,
        is_convolution: bool = False,
    ) -> Tensor:
        require(value.dtype is dtype.value_type, f"expected {dtype} values, not {value.dtype}")
        buffer = self.buffer([axis.extent for axis in axes], dtype)
        nest = Nest(axes, buffer, axes, value, over, combiner, sources=self._sources)
        if nest.sums_products and (is_convolution or any(read.buffer.dtype.is_half for read in nest.reads)):
            nest = replace(nest, allows_tf32=True)
        return self.add(nest)

    def allow_int8(self, sums: Tensor) -> None:
        """Lets the product that defines `sums` round its rows to int8, if its weights are quantized."""
        nest = self.definitions.nests[sums.buffer.name]
        self.definitions.nests[sums.buffer.name] = replace(nest, allows_int8=nest.sums_products)

    def update(self, axes: tuple[Axis, ...], stores: Update) -> Tensor:
        """The destination of `stores`, once they have been made at each point of `axes`."""
        return self.add(updating(f"t{next(self._numbers)}", axes, stores, self._sources))

    def in_parts(self, shape: Sequence[Index], parts: Sequence[tuple[Point, Tensor]]) -> Tensor:
        """The tensor that the parts cover. Each comes with the point at which its first element lies."""
        written: Buffer | None = None
        for corner, part in parts:
            axes, buffer = _axes("i", part.shape), self.buffer(shape, part.dtype)
            point = tuple(start + axis for start, axis in zip(corner, axes, strict=True))
            stores = expr.update(written[point] if written else None, part[axes])
            self.add(Nest(axes, buffer, point, stores, sources=self._sources), stays=True)
            written = buffer
        assert written
        return Tensor(self, written)

    def stored(self, x: Tensor) -> Tensor:
        """A copy that is made at this very place, for a loop or a branch to take."""
        axes = _axes("i", x.shape)
        return self.add(
            Nest(axes, self.buffer(x.shape, x.dtype), axes, x[axes], sources=self._sources), stays=True
        )

    def buffer(self, shape: Sequence[Index], dtype: DType) -> Buffer:
        limits.check_tensor(shape, dtype.size)
        return Buffer(f"t{next(self._numbers)}", tuple(shape), dtype)

    def inner_dim(self, role: str, low: int, high: int) -> Dim:
        """A new dimension for the program to set, named unlike any of the caller's."""
        taken = {dim.name for dim in self.given_dims}
        name = f"{role}{len(self.inner_dims)}"
        while name in taken:
            name += "_"
        self.inner_dims.append(Dim(name, low, high))
        return self.inner_dims[-1]

    def counter(self, high: int) -> Dim:
        """The counter of a loop that starts here. Like loops share one, so that they can share kernels."""
        return self._counters.setdefault((self.scopes.depth, high), self.inner_dim("step", 0, high))

    def remark(self, message: str) -> None:
        self._remarks.append(Remark("analysis", "import", message, self.source))

    def require(self, test: Expr, reason: str) -> None:
        """Has each call refuse the sizes at which `test`, a bool of the caller's dimensions, is false."""
        if all(test is not condition.test for condition in self.conditions):
            self.conditions.append(Condition(test, reason))

    def known(self, tensor: Tensor) -> Array | None:
        """The tensor's values, if neither an input nor a named dimension changes them."""
        return self.definitions.known(tensor.buffer.name)

    def sizes(self, tensor: Tensor) -> list[Index] | None:
        """The integers of a small tensor, flattened, if they are functions of the named dimensions."""
        if (array := self.known(tensor)) is not None:
            return [int(value) for value in array.flat]
        elements = self.definitions.elements.get(tensor.buffer.name)
        return symbolic.as_indices(elements) if elements else None

    def element(self, tensor: Tensor, address: int) -> Expr | None:
        """One element of a small tensor, if it is a function of the named dimensions."""
        if upper(tensor.buffer.size) > symbolic.MOST_POINTS:
            return None
        if (array := self.known(tensor)) is not None:
            return expr.const(array.flat[address], tensor.dtype)
        elements = self.definitions.elements.get(tensor.buffer.name)
        return elements[address] if elements else None

    def given_bound(self) -> int | None:
        """What the user allows the sizes that the data decide at the node that is being imported."""
        return self.rules.bound_of(self.source.name) if self.source else None

    def definition(self, name: str) -> Nest | None:
        return self.definitions.nests.get(name)

    def before_reshaping(self, tensor: Tensor) -> Tensor:
        """The tensor that this one is a reshaping of, or else this one."""
        nest = self.definition(tensor.buffer.name)
        if nest is None or nest.over or not isinstance(source := nest.value, Load) or source.guard:
            return tensor
        is_whole = (source.buffer.size, source.buffer.dtype) == (nest.buffer.size, nest.buffer.dtype)
        is_in_order = source.address == ravel(nest.axes, tensor.shape)
        return Tensor(self, source.buffer) if is_whole and is_in_order else tensor

    def seen_through_views(self, element: Expr) -> Expr:
        """The element of a tensor that is no mere view, which `element` shows."""
        while isinstance(element, Load) and (nest := self.definition(element.buffer.name)):
            source = nest.value
            if nest.over or not isinstance(source, Load) or source.buffer.dtype is not nest.buffer.dtype:
                break
            element = inlined(nest, element)
        return element

    def inputs_behind(self, tensor: Tensor) -> list[str]:
        """The model's inputs on whose values the tensor depends."""
        needed = self.scopes.needed([tensor.buffer.name], self.definitions.nests)
        return [port.name for port in self.inputs if port.storage in needed]

    def finish(self, outputs: Iterable[tuple[str, Tensor]]) -> Program:
        """The program that computes `outputs`, without the nests that only served the import."""
        ports = [self._output(name, tensor, f"out{n}") for n, (name, tensor) in enumerate(outputs)]
        ports += self._successors
        require(ports, "the model has no outputs")
        growths = {(p.growth.length, p.growth.next) for p in self.inputs if p.growth and p.growth.length}
        require(len(growths) == len(dict(growths)), "two caches share a dimension, but do not grow alike")
        inputs = tuple(
            sorted(self.inputs, key=lambda port: (port.role is Role.SEED, port.role is Role.STATE))
        )
        wanted = [port.storage for port in ports if not is_empty(port.shape)]
        live = self.scopes.needed(
            [*wanted, *_dims_of(ports), *self.scopes.root.checks], self.definitions.nests
        )
        nests, control = assemble(self.scopes, self.definitions.nests, live)
        passing_sizes(self.conditions)  # This refuses the ranges if there are none.
        conditions = tuple(condition for condition in self.conditions if not condition.always_holds)
        signature = Signature(self.given_dims, inputs, tuple(ports), dims_set_by(control), conditions)
        subviews = tuple(subview for name, subview in self.scopes.subviews.items() if name in live)
        program = Program(signature, (), control=control, subviews=subviews)
        program = program.with_nests(nests, self.constants, self._remarks)
        return with_routines(program, self._routines, self.constants)

    def _output(self, name: str, tensor: Tensor, storage: str, replaces: str = "") -> Port:
        port = Port(name, tensor.shape, tensor.dtype, storage, replaces=replaces)
        axes, maker = _axes("i", tensor.shape), self.definition(tensor.buffer.name)
        sources = maker.sources if maker else (Source(name),)
        self.add(Nest(axes, port.buffer, axes, tensor[axes], sources=sources))
        return port

    @property
    def _sources(self) -> tuple[Source, ...]:
        return (self.source,) if self.source else ()

    @property
    def given_dims(self) -> tuple[Dim, ...]:
        return _dims_of(self.inputs)

    @property
    def constants(self) -> Mapping[str, Array]:
        return self.definitions.arrays

    def add(self, nest: Nest, stays: bool = False) -> Tensor:
        """The nest must fill a new buffer, or be an update."""
        self.definitions.add_nest(nest)
        self.scopes.place(nest, stays)
        return Tensor(self, nest.buffer)

    def add_routine(self, body: Body, operands: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        """Imperative statements, which read the operands and fill the results."""
        for result in results:
            self._routines[result.name] = body
            self.add(stand_in(result, operands, self._sources), stays=True)


def _axes(prefix: str, shape: Sequence[Index]) -> tuple[Axis, ...]:
    limits.check_rank(len(shape))
    require(all(upper(size) >= 0 for size in shape), f"the shape {text(shape)} has a negative size")
    return tuple(Axis(f"{prefix}{number}", size) for number, size in enumerate(shape))


def _dims_of(ports: Iterable[Port]) -> tuple[Dim, ...]:
    return dims_in(*(size for port in ports for size in port.sizes))
