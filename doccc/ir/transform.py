"""Rewrites of whole nests, which passes and recipes share."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from doccc.ir.addressing import extents, guard_of, ravel, unravel
from doccc.ir.expr import Apply, Buffer, Expr, Gather, Load, Space, holds, load, primitive, where
from doccc.ir.index import Axis, Dim, Index, axes_of, product, substitute
from doccc.ir.nests import Nest, Source
from doccc.ir.operations import Op, identity
from doccc.ir.primitives import RowFunction
from doccc.ir.program import Loop, Program, Region, Stmt, Tile
from doccc.ir.traversal import indices_in, postorder, rewrite, substitute_axes
from doccc.ir.types import DType


class Names:
    """Hands out buffer names that a program does not use yet."""

    def __init__(self, program: Program) -> None:
        used = (buffer.name for region in program.regions for buffer in region.buffers)
        subviews = (buffer.name for subview in program.subviews for buffer in (subview.buffer, subview.base))
        self._taken = {*used, *subviews, *program.signature.storages}
        self._counter = itertools.count()

    def fresh(self, prefix: str) -> str:
        while (name := f"{prefix}{next(self._counter)}") in self._taken:
            pass
        return name


def axes_for(shape: Iterable[Index], prefix: str = "i") -> tuple[Axis, ...]:
    return tuple(Axis(f"{prefix}{n}", size) for n, size in enumerate(shape))


def define(
    name: str,
    axes: Sequence[Axis],
    value: Expr,
    space: Space = Space.LOCAL,
    dtype: DType | None = None,
    over: Sequence[Axis] = (),
    combiner: Op | None = None,
    sources: tuple[Source, ...] = (),
) -> Nest:
    """The nest that fills a new buffer, with one dimension for each of `axes`."""
    buffer = Buffer(name, extents(axes), dtype or value.dtype, space)
    return Nest(tuple(axes), buffer, tuple(axes), value, tuple(over), combiner, sources=sources)


def primitive_nest(function: RowFunction, operand: Buffer, result: Buffer) -> Nest:
    """Both buffers have three dimensions, and the rows lie along the middle one."""
    axes = axes_for(result.shape)
    return Nest(axes, result, axes, primitive(function, operand, axes))


def result_of(nest: Nest) -> Expr:
    """A load of the element that `nest` stores."""
    return nest.buffer[nest.indices]


def indices_of(nest: Nest) -> list[Index]:
    """Every index in the nest: its store's, its guard's and its value's."""
    return [*nest.indices, *nest.guard, *(i for node in postorder(nest.value) for i in indices_in(node))]


def may_fault(nest: Nest) -> bool:
    """Whether the value must not be computed at points that the model does not compute."""
    for node in postorder(nest.value):
        if isinstance(node, Gather) or (isinstance(node, Apply) and node.can_fault):
            return True
    return False


def reindex(nest: Nest, mapping: Mapping[Axis, Index], axes: Iterable[Axis], over: Iterable[Axis]) -> Nest:
    """The nest over new axes, where `mapping` gives the old ones in terms of them."""
    over = tuple(over)
    return replace(
        nest,
        axes=tuple(axes),
        over=over,
        combiner=nest.combiner if over or nest.accumulates else None,
        allows_tf32=nest.allows_tf32 and bool(over),
        indices=tuple(substitute(index, mapping) for index in nest.indices),
        guard=guard_of(substitute(condition, mapping) for condition in nest.guard),
        value=substitute_axes(nest.value, mapping),
    )


def restate(nest: Nest, mapping: Mapping[Axis, Index], order: Sequence[Axis]) -> Nest:
    """A region's nest over the axes in `order`, where `mapping` gives the old ones in terms of them.

    A local has one dimension for each axis of the nest that fills it, so it is reshaped along. Axes that
    the mapping uses and `order` lacks belong to enclosing loops.
    """

    def moved(indices: Iterable[Index]) -> tuple[Axis, ...]:
        used = axes_of(*(substitute(index, mapping) for index in indices))
        return tuple(axis for axis in order if axis in used)

    def reshape(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        if not buffer.is_private:
            return buffer, indices
        axes = tuple(axis for axis in order if axis in axes_of(*indices))
        return replace(buffer, shape=extents(axes)), axes

    return map_accesses(reindex(nest, mapping, moved(nest.axes), moved(nest.over)), reshape)


def map_loads(nest: Nest, rule: Callable[[Load], Expr]) -> Nest:
    value = rewrite(nest.value, lambda node: rule(node) if isinstance(node, Load) else node)
    return nest if value is nest.value else replace(nest, value=value)


def map_accesses(
    nest: Nest, rule: Callable[[Buffer, tuple[Index, ...]], tuple[Buffer, tuple[Index, ...]]]
) -> Nest:
    """Redirects the store and every load. A gather's table may change its name or type, but not its shape."""

    def redirect(node: Expr) -> Expr:
        if isinstance(node, Load):
            return load(*rule(node.buffer, node.indices), node.guard, node.fill.value)
        if isinstance(node, Gather):
            return Gather(
                *rule(node.buffer, node.indices), node.dimension, node.step, node.limit, node.position
            )
        return node

    buffer, indices = rule(nest.buffer, nest.indices)
    return replace(nest, buffer=buffer, indices=indices, value=rewrite(nest.value, redirect))


def replace_buffers(nest: Nest, buffers: Mapping[str, Buffer]) -> Nest:
    """Gives the named buffers another name, type or space. Each view keeps its own shape."""
    if all(access.buffer.name not in buffers for access in (nest, *nest.reads)):
        return nest
    return map_accesses(nest, lambda b, at: (replace(buffers.get(b.name, b), shape=b.shape), at))


def flag_test(flag: Load) -> Nest:
    """A loop's test of its flag, as a nest that copies the flag onto itself. Rules for nests then apply."""
    return Nest((), flag.buffer, flag.indices, flag, guard=flag.guard)


def map_nests(body: Iterable[Stmt], change: Callable[[Nest], Nest]) -> tuple[Stmt, ...]:
    def changed(statement: Stmt) -> Stmt:
        if isinstance(statement, Loop):
            flag = statement.only_if and change(flag_test(statement.only_if)).value
            assert flag is None or isinstance(flag, Load)
            return replace(statement, body=map_nests(statement.body, change), only_if=flag)
        return (
            replace(statement, body=change(statement.body))
            if isinstance(statement, Tile)
            else change(statement)
        )

    return tuple(map(changed, body))


def substitute_in(body: Iterable[Stmt], mapping: Mapping[Axis, Index]) -> tuple[Stmt, ...]:
    """The statements with other values for the axes of enclosing loops, on which no extent depends."""

    def with_arguments(statement: Stmt) -> Stmt:
        if isinstance(statement, Loop):
            return replace(statement, body=tuple(map(with_arguments, statement.body)))
        if isinstance(statement, Nest):
            return statement
        assert not statement.coordinates
        arguments = ((name, tuple(substitute(i, mapping) for i in own)) for name, own in statement.arguments)
        return replace(statement, arguments=tuple(arguments))

    return map_nests(map(with_arguments, body), lambda nest: reindex(nest, mapping, nest.axes, nest.over))


def at_sizes(region: Region, sizes: Mapping[Dim, int]) -> Region:
    """A region of plain nests at these sizes, with no axes of extent one. Its buffers keep their sizes."""
    mapping: dict[Any, Index] = dict(sizes.items())
    order = []
    for axis in dict.fromkeys(axis for nest in region.nests for axis in nest.all_axes):
        narrow = Axis(axis.name, substitute(axis.extent, mapping))
        mapping[axis] = 0 if narrow.extent == 1 else narrow
        order.append(narrow)
    return Region(tuple(restate(nest, mapping, order) for nest in region.nests))


def replace_buffers_in(body: Iterable[Stmt], buffers: Mapping[str, Buffer]) -> tuple[Stmt, ...]:
    def with_scratch(statement: Stmt) -> Stmt:
        if isinstance(statement, Loop):
            return replace(statement, body=tuple(map(with_scratch, statement.body)))
        if isinstance(statement, Tile) and statement.scratch:
            scratch = (replace(buffers.get(own.name, own), shape=own.shape) for own in statement.scratch)
            return replace(statement, scratch=tuple(scratch))
        return statement

    return map_nests(map(with_scratch, body), lambda nest: replace_buffers(nest, buffers))


def anonymous(body: Sequence[Stmt]) -> tuple[tuple[Stmt, ...], dict[str, Buffer]]:
    """`body` with the buffers outside it named p0, p1, ..., and the buffer that each name stands for."""
    outside = Region(tuple(body)).parameters
    originals = {f"p{position}": buffer for position, buffer in enumerate(outside)}
    renamed = {buffer.name: replace(buffer, name=name) for name, buffer in originals.items()}
    return replace_buffers_in(body, renamed), originals


def flatten_accesses(nest: Nest, chosen: Callable[[Buffer], bool]) -> Nest:
    """Views the chosen buffers as one-dimensional."""

    def flat(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        if not chosen(buffer):
            return buffer, indices
        return replace(buffer, shape=(buffer.size,)), (ravel(indices, buffer.shape),)

    def scale_step(node: Expr) -> Expr:
        if not (isinstance(node, Gather) and chosen(node.buffer)):
            return node
        step = node.step * product(node.buffer.shape[node.dimension + 1 :])
        return Gather(node.buffer, node.indices, 0, step, node.limit, node.position)

    return map_accesses(replace(nest, value=rewrite(nest.value, scale_step)), flat)


def guarded(value: Expr, guard: Iterable[Index], fill: float) -> Expr:
    """`value` where the guard holds; elsewhere `fill`, with none of its loads made."""
    guard = guard_of(guard)
    if not guard:
        return value

    def protect(node: Expr) -> Expr:
        if not isinstance(node, Load):
            return node
        return load(node.buffer, node.indices, node.guard + guard, node.fill.value if node.guard else fill)

    return where(holds(guard), rewrite(value, protect), fill)


def padded_terms(reduction: Nest, mapping: Mapping[Axis, Index], guard: Iterable[Index]) -> Expr:
    """A reduction's terms over the axes of its parts. Where the guard fails, they change nothing."""
    assert reduction.combiner
    neutral = identity(reduction.combiner, reduction.value.dtype)
    return guarded(substitute_axes(reduction.value, mapping), guard, neutral)


def inlined(producer: Nest, access: Load) -> Expr:
    """What `access` would read from the buffer that the map `producer` fills."""
    shape = producer.buffer.shape
    point = access.indices if access.buffer.shape == shape else unravel(access.address, shape)
    value = substitute_axes(producer.value, dict(zip(producer.axes, point, strict=True)))
    return guarded(value, access.guard, access.fill.value)
