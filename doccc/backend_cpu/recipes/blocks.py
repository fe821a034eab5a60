"""The recipe for maps, reductions and stencils. It accepts any region."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.cutting import block_counts, block_sizes, block_spans, even_size, inner_axes
from doccc.backend_cpu.recipes.transposes import with_transposes
from doccc.ir.addressing import guard_of, ravel, stride, volume
from doccc.ir.expr import Load, Space, const
from doccc.ir.index import Axis, upper
from doccc.ir.operations import identity
from doccc.ir.program import Loop, LoopKind, Nest, Region, Stmt
from doccc.ir.transform import reindex
from doccc.schedule.recipe import Schedule
from doccc.schedule.tiling import Span, element_axes, grid, mapping_of, tiled

_LEAST_POINTS, _MOST_POINTS = 1 << 12, 1 << 15  # in one step of the parallel loop
_WANTED_STEPS = 64
_LONG_REDUCTION = 64
_STRIP = 8


@dataclass(frozen=True)
class Blocks(Schedule[Chip]):
    """Each step does one block of the axes that all nests range over, with the `sizes` given.

    A long reduction down columns goes `strip` rows at a time, so that memory is read along its rows.
    """

    recipe = "blocks"
    sizes: tuple[int, ...]
    strip: int = 0

    @classmethod
    def default(cls, region: Region, chip: Chip) -> Self:
        order = _axis_order(region)
        axes = _independent(region, order)
        work = max(upper(volume(nest.all_axes)) for nest in region.nests)
        points = min(max(work // _WANTED_STEPS, _LEAST_POINTS), _MOST_POINTS)
        if any(nest.over and set(nest.over) <= set(order) for nest in region.nests):
            points = chip.l1 // 16  # whole rows pass through a few locals
        points = max(points * upper(volume(axes)) // max(work, 1), 1)
        if not axes or axes[-1] is not order[-1]:
            return cls(block_sizes(axes, points))

        *outer, last = axes
        is_long = any(_goes_down_columns(nest, last) for nest in region.nests)
        is_transposing = bool(outer) and _unit_strides(region, outer[-1]) > 0
        least = 4 * chip.vector_bytes // 4 if _unit_strides(region, last, reads_only=True) else 1
        least = min(max(upper(last.extent) // 16, least), 1024) if is_long else least
        limit = 64 if is_transposing else max(points, least)
        size = (
            upper(last.extent)
            if upper(last.extent) <= limit
            else even_size(upper(last.extent), limit, min(limit, 16))
        )
        size = max(size, 1)
        return cls((*block_sizes(outer, points // size), size), _STRIP * is_long)

    def apply(self, region: Region, chip: Chip) -> tuple[Stmt, ...]:
        order = _axis_order(region)
        axes = _independent(region, order)
        step, numbers = grid("step", *block_counts(axes, self.sizes))
        cut = dict(zip(axes, block_spans(axes, self.sizes, numbers), strict=True))
        spans = [cut.get(axis) or Span((axis,), 0, axis) for axis in order]
        body = with_transposes(tiled(region.nests, spans), chip)
        if self.strip:
            body = [part for statement in body for part in _in_strips(statement, self.strip)]
        return (Loop(step, LoopKind.PARALLEL, tuple(body)),)


def in_advance(nest: Nest, chip: Chip) -> tuple[Stmt, ...]:
    """A nest that prepares an operand: as it is if it runs at build time, or else in a parallel loop."""
    if nest.buffer.space is Space.CONSTANT:
        return (nest,)
    return Blocks.default(Region((nest,)), chip).apply(Region((nest,)), chip)


def _axis_order(region: Region) -> list[Axis]:
    """The axes that the region ranges over, with those along which memory is contiguous last."""
    axes = dict.fromkeys((*element_axes(region), *(axis for nest in region.nests for axis in nest.axes)))
    return sorted(axes, key=lambda axis: _unit_strides(region, axis))


def _independent(region: Region, order: Sequence[Axis]) -> list[Axis]:
    return [axis for axis in order if all(axis in nest.axes for nest in region.nests)]


def _unit_strides(region: Region, axis: Axis, reads_only: bool = False) -> float:
    """How many accesses to memory would fill vectors along `axis`. Stores count for more."""
    count = 0.0
    for nest in region.nests:
        loads = (read for read in nest.reads if isinstance(read, Load) and not read.buffer.is_private)
        weight = sum(stride(read.address, axis) == 1 for read in loads) * upper(volume(nest.all_axes))
        if (
            not (reads_only or nest.buffer.is_private)
            and stride(ravel(nest.indices, nest.buffer.shape), axis) == 1
        ):
            weight += 3 * upper(volume(nest.axes)) // 2
        count += weight
    return count * min(upper(axis.extent), 16)


def _goes_down_columns(nest: Nest, last: Axis) -> bool:
    is_long = nest.buffer.is_private and nest.over and upper(nest.over[-1].extent) >= _LONG_REDUCTION
    loads = [read for read in nest.reads if isinstance(read, Load) and read.buffer.space is Space.GLOBAL]
    return bool(is_long) and any(stride(read.address, last) == 1 for read in loads)


def _in_strips(nest: Stmt, rows: int) -> list[Stmt]:
    if not (isinstance(nest, Nest) and nest.axes and _goes_down_columns(nest, nest.axes[-1])):
        return [nest]
    assert nest.combiner
    sizes = (*[1] * (len(nest.over) - 1), rows)
    strip, numbers = grid("strip", *block_counts(nest.over, sizes))
    spans = block_spans(nest.over, sizes, numbers)
    part = reindex(replace(nest, accumulates=True), mapping_of(spans), nest.axes, inner_axes(spans))
    part = replace(part, guard=guard_of((*part.guard, *spans[-1].guard)))
    start = const(identity(nest.combiner, nest.value.dtype), nest.value.dtype)
    return [Nest(nest.axes, nest.buffer, nest.indices, start), Loop(strip, LoopKind.SERIAL, (part,))]
