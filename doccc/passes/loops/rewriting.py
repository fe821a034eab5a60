"""Rewrites of whole statements, which the passes over loops share."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from doccc.analysis.liveness import Place
from doccc.ir.addressing import NEVER, dims_in
from doccc.ir.expr import Buffer, Expr, Gather, Holds, IndexValue, Load, holds, index_value, load
from doccc.ir.imperative import Body, For, If, Let, Statement, bodies_of
from doccc.ir.index import Atom, Axis, Dim, Index, substitute, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Program
from doccc.ir.transform import Names, map_accesses
from doccc.ir.traversal import rewrite
from doccc.ir.types import DType

Redirection = Callable[[Buffer, tuple[Index, ...]], tuple[Buffer, tuple[Index, ...]]]


class Fresh:
    """Hands out buffers and dimensions that the program does not have yet."""

    def __init__(self, program: Program) -> None:
        self.names = Names(program)
        self._dims = {dim.name for dim in program.signature.all_dims}
        self._numbers = itertools.count()

    def name(self, prefix: str) -> str:
        return self.names.fresh(prefix)

    def buffer(self, prefix: str, shape: Iterable[Index], dtype: DType) -> Buffer:
        return Buffer(self.name(prefix), tuple(shape), dtype)

    def dim(self, prefix: str, low: int, high: int) -> Dim:
        while (name := f"{prefix}{next(self._numbers)}") in self._dims:
            pass
        return Dim(name, low, high)

    def counter(self, count: Index) -> Dim:
        return self.dim("loop", 0, max(upper(count) - 1, 0))


def with_bodies(statement: Statement, change: Callable[..., Body], *beside: Iterable[Place]) -> Statement:
    """Changes the body of a loop, or the arms of a branch. As in `map`, `beside` has further arguments."""
    bodies = list(map(change, bodies_of(statement), *beside))
    if isinstance(statement, For):
        return replace(statement, body=bodies[0])
    if isinstance(statement, If):
        return replace(statement, then=bodies[0], otherwise=bodies[1])
    return statement


def from_inside_out(body: Body, place: Place, change: Callable[[Body, Place], Body]) -> Body:
    """Changes each body, after those inside it."""

    def inner(own: Body, at: Place) -> Body:
        return from_inside_out(own, at, change)

    pairs = zip(body, place.of_each(body), strict=True)
    return change(tuple(with_bodies(each, inner, at.of_bodies(each)) for each, at in pairs), place)


def map_own(statement: Statement, change: Callable[[Nest], Nest]) -> Statement:
    """Changes a nest, or what another statement itself evaluates, which is shown as a nest with no axes."""

    def changed(value: Expr) -> Expr:
        return change(Nest((), Buffer("", (), value.dtype), (), value)).value

    if isinstance(statement, Nest):
        return change(statement)
    if isinstance(statement, If):
        return replace(statement, condition=changed(statement.condition))
    return replace(statement, value=changed(statement.value)) if isinstance(statement, Let) else statement


def map_nests(body: Iterable[Statement], change: Callable[[Nest], Nest]) -> Body:
    """As `map_own`, at any depth."""
    inner = partial(map_nests, change=change)
    return tuple(map_own(with_bodies(statement, inner), change) for statement in body)


def redirected(body: Iterable[Statement], rule: Redirection) -> Body:
    return map_nests(body, lambda nest: map_accesses(nest, rule))


def with_leading_index(nest: Nest, buffers: Mapping[str, str], size: Index, index: Index) -> Nest:
    """Each of the `buffers` gets a new name and a first dimension, in which the nest stays at `index`."""

    def shifted(node: Expr) -> Expr:
        if not (isinstance(node, Gather) and node.buffer.name in buffers):
            return node
        return replace(node, dimension=node.dimension + 1)

    def widened(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        if buffer.name not in buffers:
            return buffer, indices
        return replace(buffer, name=buffers[buffer.name], shape=(size, *buffer.shape)), (index, *indices)

    return map_accesses(replace(nest, value=rewrite(nest.value, shifted)), widened)


def map_nest_indices(nest: Nest, change: Callable[[Index], Index], resize: Callable[[Index], Index]) -> Nest:
    """Changes every index. The extents of its axes and the shapes of its buffers go to `resize`."""
    axes: dict[Axis, Axis] = {axis: Axis(axis.name, resize(axis.extent)) for axis in nest.all_axes}
    moved: dict[Axis, Index] = {old: new for old, new in axes.items() if new is not old}

    def at(indices: Iterable[Index]) -> tuple[Index, ...]:
        return tuple(change(substitute(index, moved) if moved else index) for index in indices)

    def sized(buffer: Buffer) -> Buffer:
        return replace(buffer, shape=tuple(map(resize, buffer.shape)))

    def rule(node: Expr) -> Expr:
        match node:
            case Load():
                return load(sized(node.buffer), at(node.indices), at(node.guard), node.fill.value)
            case Gather():
                step, limit = change(node.step), resize(node.limit)
                return Gather(
                    sized(node.buffer), at(node.indices), node.dimension, step, limit, node.position
                )
            case Holds():
                return holds(at(node.guard))
            case IndexValue():
                return index_value(*at([node.index]))
        return node

    return replace(
        nest,
        axes=tuple(axes[axis] for axis in nest.axes),
        over=tuple(axes[axis] for axis in nest.over),
        buffer=sized(nest.buffer),
        indices=at(nest.indices),
        value=rewrite(nest.value, rule),
        guard=NEVER if nest.guard == NEVER else at(nest.guard),
    )


def nest_at(nest: Nest, values: Mapping[Atom, Index]) -> Nest:
    """The nest with other indices in the place of some dimensions."""

    def moved(index: Index) -> Index:
        return substitute(index, values)

    return map_nest_indices(nest, moved, moved)


def body_at(body: Iterable[Statement], values: Mapping[Atom, Index]) -> Body:
    def changed(statement: Statement) -> Statement:
        statement = with_bodies(statement, partial(body_at, values=values))
        if isinstance(statement, For):
            return replace(statement, count=substitute(statement.count, values))
        return map_own(statement, lambda nest: nest_at(nest, values))

    return tuple(map(changed, body))


def slope(index: Index, dim: Dim) -> int | None:
    """How much the index grows with each step of the dimension, if that is a fixed number."""
    start = substitute(index, {dim: 0})
    step = substitute(index, {dim: 1}) - start
    return step if isinstance(step, int) and index == start + step * dim else None


def follows(indices: Iterable[Index], dim: Dim) -> bool:
    return dim in dims_in(*indices)


def unused_axis(nest: Nest, extent: Index) -> Axis:
    taken = {axis.name for axis in nest.all_axes}
    return next(Axis(name, extent) for n in itertools.count() if (name := f"k{n}") not in taken)
