"""Moves work out of a loop: what does not change in it, and the matrix product that its iterations add up to.

A product over a triangle becomes one over the rectangle around it, under a mask. The microkernel does that
many times faster than the loop would do one row at a time, even where it does not skip the masked tiles.
"""

from dataclasses import replace

from doccc.analysis.liveness import (
    Place,
    dims_used,
    fills,
    guard_implied,
    is_allocation,
    names_read,
    names_written,
    nests_of,
)
from doccc.ir.addressing import extents, stride, volume
from doccc.ir.expr import Const, cast, load
from doccc.ir.imperative import UNBOUNDED, Body, For, If, Let, Statement, assign
from doccc.ir.index import Axis, Index, maximum, substitute, upper
from doccc.ir.nests import Nest
from doccc.ir.transform import may_fault, reindex
from doccc.ir.traversal import map_indices
from doccc.ir.types import DType
from doccc.passes.inline import with_inlined
from doccc.passes.loops.indices import stays_in_bounds
from doccc.passes.loops.reductions import matrix_products
from doccc.passes.loops.rewriting import Fresh, follows, slope, unused_axis

_LEAST_PRODUCT = 1 << 15  # multiplications


def hoist_invariants(loop: For, place: Place) -> tuple[Body, For]:
    hoisted: list[Statement] = []
    body = list(loop.body)
    private = place.private_to(loop)
    for nest in (statement for statement in loop.body if isinstance(statement, Nest)):
        name = nest.buffer.name
        is_own = name in private and _writers(name, loop.body) == 1
        is_invariant = is_own and loop.counter not in dims_used([nest]) and _reads_fixed_values(nest, body)
        if is_invariant and stays_in_bounds((nest,), place.facts):
            hoisted.append(nest)
            body.remove(nest)
    return tuple(hoisted), replace(loop, body=tuple(body))


def _writers(name: str, body: Body) -> int:
    return sum(nest.buffer.name == name for nest in nests_of(body))


def rotated(loop: For) -> Body:
    """A `while` whose test comes at the end of its body, so that the host reads one scalar and not two."""
    match loop.body:
        case (If(test, body, (Nest(buffer=flag, value=Const(value=0)),)) as branch,) if (
            flag == loop.condition
        ):
            is_plain = flag.name not in names_written(body) and loop.counter not in dims_used([If(test, ())])
            if is_plain and loop.count == UNBOUNDED and not guard_implied(test, True):
                first = assign(flag, flag[()] * cast(test, DType.I64), branch.source)
                return first, replace(loop, body=(*body, assign(flag, cast(test, DType.I64), branch.source)))
    return (loop,)


def _reads_fixed_values(nest: Nest, body: list[Statement]) -> bool:
    """Whether it fills its buffer from what no statement of the body sets, and cannot fault."""
    lets = {statement.dim for statement in body if isinstance(statement, Let)}
    if is_allocation(nest) or not fills(nest) or may_fault(nest):
        return False
    return lets.isdisjoint(dims_used([nest])) and names_read([nest]).isdisjoint(names_written(body))


def hoist_products(loop: For, place: Place, fresh: Fresh, most_elements: int) -> tuple[Body, For]:
    hoisted: list[Statement] = []
    body = list(loop.body)
    maps: dict[str, Nest] = {}  # that a factor may be made by
    for position, nest in enumerate(loop.body):
        if not isinstance(nest, Nest):
            continue
        nest, name = with_inlined(nest, maps), nest.buffer.name
        if not _reads_fixed_values(nest, list(loop.body)):
            continue
        is_map = not (nest.combiner or nest.primitive) and nest.indices == nest.axes
        if is_map and nest.buffer.dtype is nest.value.dtype and _writers(name, loop.body) == 1:
            maps[name] = nest
        found = _over_rectangle(nest, loop, place, fresh) if nest.combiner else None
        if found and upper(found[0].buffer.size) <= most_elements:
            hoisted += found[:-1]
            body[position] = found[-1]
    return tuple(hoisted), replace(loop, body=tuple(body))


def _over_rectangle(nest: Nest, loop: For, place: Place, fresh: Fresh) -> tuple[Nest, Nest, Nest] | None:
    """The product for all iterations, the part of it that any of them needs, and one iteration's part."""
    counter, last = loop.counter, loop.count - 1
    shifts: dict[Axis, Index] = {}
    wide: dict[Axis, Axis] = {}
    for axis in nest.axes:
        step = _step_along(nest, axis, loop)
        shifts[axis] = step * counter - (step * last if step < 0 else 0)
        end = shifts[axis] + axis.extent
        growth = slope(end, counter)
        if growth is None:
            return None
        wide[axis] = Axis(axis.name, substitute(end, {counter: last if growth > 0 else 0}))
    if follows(extents(nest.over), counter):
        return None
    row = unused_axis(nest, place.facts.simplified(maximum(loop.count, 0)))
    axes = (row, *wide.values())
    moved = reindex(nest, {axis: wide[axis] - shifts[axis] for axis in nest.axes}, axes, nest.over)
    value = map_indices(moved.value, lambda index: substitute(index, {counter: row}))
    buffer = fresh.buffer("rectangle", extents(axes), nest.buffer.dtype)
    whole = replace(moved, buffer=buffer, indices=axes, value=value)
    is_worth = matrix_products(whole) and upper(volume(whole.all_axes)) >= _LEAST_PRODUCT
    if not is_worth or counter in dims_used([whole]) or not stays_in_bounds((whole,), place.facts):
        return None
    ends = (c for a in nest.axes for c in (wide[a] - shifts[a], shifts[a] + a.extent - 1 - wide[a]))
    needed = load(buffer, axes, (substitute(condition, {counter: row}) for condition in ends))
    kept = Nest(
        axes, fresh.buffer("triangle", buffer.shape, buffer.dtype), axes, needed, sources=nest.sources
    )
    part = kept.buffer[(counter, *(axis + shifts[axis] for axis in nest.axes))]
    return whole, kept, Nest(nest.axes, nest.buffer, nest.indices, part, sources=nest.sources)


def _step_along(nest: Nest, axis: Axis, loop: For) -> int:
    """How far the start of the axis moves in the operands with each iteration, as in `a[:, i:]`."""
    along = (index for read in nest.reads for index in read.indices if stride(index, axis) == 1)
    return next((slope(index, loop.counter) or 0 for index in along), 0)
