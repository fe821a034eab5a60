"""The recipe for maps, reductions and stencils. It accepts any region but a primitive."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.lookups import in_levels, levels_of
from doccc.backend_cpu.recipes.sums import cascaded
from doccc.backend_cpu.recipes.transposes import with_transposes
from doccc.backend_cpu.recipes.windows import run_length, slides_along
from doccc.ir.addressing import atoms_of, ravel, stride, volume
from doccc.ir.expr import Gather, Load, Space
from doccc.ir.index import Axis, Remainder, axes_of, bounds, upper
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.traversal import axes_in
from doccc.ir.types import DType
from doccc.schedule.cutting import block_counts, block_sizes, block_spans, even_size
from doccc.schedule.legality import require, within
from doccc.schedule.problems import Problem
from doccc.schedule.recipe import Schedule
from doccc.schedule.running_extremes import in_one_pass
from doccc.schedule.summation import longest_chain
from doccc.schedule.tiling import Span, element_axes, grid, tiled

_LEAST_POINTS, _MOST_POINTS = 1 << 12, 1 << 15  # in one step of the parallel loop
_LEAST_LOOKUPS = 256  # the points that go through a chain of lookups side by side
_WANTED_STEPS = 64
_WIDEST_ROW = 1 << 13  # longer rows are few, and their maps are better spread over the threads
_WIDEST_PRODUCT_ROW = 1024
_MANY_ROWS = 2048
_SIZE_SLACK = 64  # lets a block be whole vectors
_LONGEST_STRIP = 1024
_TRANSPOSED_WIDTH = 64
_STRIP = 9  # points of a reduction that one chain of instructions does
_FLOAT64_DOT_CHAIN = 1 << 12  # terms, whose additions still err by under 1e-12
_GATHER_COST = 8  # of an element that is gathered alone, where one that is loaded alone costs 2


@dataclass(frozen=True)
class Blocks(Schedule[Problem[Chip]]):
    """Each step does one block of the axes that all nests range over, with the `sizes` given.

    A long reduction whose vectors lie across it goes `strip` points at a time through the whole block. Memory
    is then read along its rows, and the sums of neighbouring vectors overlap in time.
    """

    recipe = "blocks"
    has_tiles = False
    sizes: tuple[int, ...]
    strip: int = 0

    @classmethod
    def holds_rows(cls, anchor: Contraction | None, width: int, chip: Chip) -> bool:
        if anchor is None:
            return width <= _WIDEST_ROW
        return not anchor.columns and can_reread_weights(anchor, width, chip)

    @classmethod
    def match(cls, region: Region, chip: Chip) -> Problem[Chip]:
        require(not region.rows, f"it cannot take a {region.kind.value}")
        require(not region.nests[0].scatter, "it cannot take a scatter")
        return Problem(region, chip)

    @classmethod
    def default(cls, problem: Problem[Chip]) -> Self:
        region, chip = problem.region, problem.chip
        order = _axis_order(region)
        axes = _independent(region, order)
        work = max(upper(volume(nest.all_axes)) for nest in region.nests)
        points = min(max(work // _WANTED_STEPS, _LEAST_POINTS), _MOST_POINTS)
        reduced_points = min(max(work // _WANTED_STEPS, points), 4 * _MOST_POINTS)
        if len(order) > 1 and order[-2] in axes and slides_along(region.nests[0], order[-2]):
            return cls(_whole_runs(axes, order, reduced_points * upper(volume(order)) // max(work, 1)))
        strip = _STRIP if order and any(_reduces_across(nest, order[-1]) for nest in region.nests) else 0
        if strip:
            points = reduced_points
        if levels := max(len(levels_of(nest)) for nest in region.nests):
            points = max(_MOST_POINTS // 2 // levels, _LEAST_LOOKUPS)
        if region.row_axes:
            # Whole rows pass through a few locals, which should stay in the first-level cache.
            points = min(points, chip.l1 // 16 * work // max(upper(volume(order)), 1))
        points = max(points * upper(volume(axes)) // max(work, 1), 1)
        if not axes or axes[-1] is not order[-1]:
            return cls(block_sizes(axes, points), strip)

        *outer, last = axes
        extent = upper(last.extent)
        if outer and 8 * _unit_strides(region, outer[-1]) > _unit_strides(region, last):
            limit = _TRANSPOSED_WIDTH
        elif strip and not outer and work > chip.l2:
            # Only these blocks can be shared out, and memory is fastest in runs of several pages.
            limit = min(max(extent // min(2 * chip.cores, 16), 64), 4096)
        elif _vector_loads(region.nests, last):
            limit = max(points, min(max(extent // 16, 64), 1024))  # long runs of memory, but enough steps
        else:
            limit = points
        size = max(extent if extent <= limit else even_size(extent, limit, min(limit, 16)), 1)
        return cls((*block_sizes(outer, points // size), size), strip)

    def check(self, problem: Problem[Chip]) -> None:
        region = problem.region
        ends = [upper(axis.extent) for axis in _independent(region, _axis_order(region))]
        require(len(self.sizes) == len(ends), f"sizes must have one size for each of the extents {ends}")
        for position, (size, end) in enumerate(zip(self.sizes, ends, strict=True)):
            within(f"sizes[{position}]", size, 1, end + _SIZE_SLACK)
        within("strip", self.strip, 0, _LONGEST_STRIP)

    def plainest(self, problem: Problem[Chip]) -> Self:
        return (
            self
            if any(upper(volume(nest.over)) > _STRIP for nest in problem.region.nests)
            else replace(self, strip=0)
        )

    def apply(self, problem: Problem[Chip]) -> tuple[Stmt, ...]:
        region, chip = problem.region, problem.chip
        order = _axis_order(region)
        axes = _independent(region, order)
        step, numbers = grid("step", *block_counts(axes, self.sizes))
        cut = dict(zip(axes, block_spans(axes, self.sizes, numbers), strict=True))
        spans = [cut.get(axis) or Span((axis,), 0, axis) for axis in order]
        is_dot = region.nests[0].sums_products and region.nests[0].value.dtype is DType.F64
        chain = _FLOAT64_DOT_CHAIN if is_dot and not region.row_axes else longest_chain(region)
        body: list[Stmt] = []
        nests = tiled(_siblings_first(region.nests), spans)
        if self.strip and _wants_strips(nests[0]):
            body, nests = in_one_pass(nests, min(self.strip, _STRIP))
        for statement in (level for each in with_transposes(nests, chip) for level in in_levels(each)):
            body += cascaded(statement, chain, chip, self.strip if _wants_strips(statement) else 0)
        return (Loop(step, LoopKind.PARALLEL, tuple(body)),)


def in_advance(nest: Nest, chip: Chip) -> tuple[Stmt, ...]:
    """A nest that prepares an operand: as it is if it runs at build time, or else in a parallel loop."""
    if nest.buffer.space is Space.CONSTANT:
        return (nest,)
    return in_default_blocks(Region((nest,)), chip)


def in_default_blocks(region: Region, chip: Chip) -> tuple[Stmt, ...]:
    problem = Blocks.match(region, chip)
    return Blocks.default(problem).apply(problem)


def can_reread_weights(anchor: Contraction, width: int, chip: Chip) -> bool:
    """A tile of whole rows reads all the weights, so they must stay in the cache or serve many rows."""
    size = 1 if anchor.nest.multiplies_bytes else (anchor.nest.multiply or DType.F32).size
    weight_bytes = width * upper(volume(anchor.depth)) * size
    fewest_rows, _ = bounds(volume(anchor.rows))
    return width <= _WIDEST_PRODUCT_ROW and (weight_bytes <= chip.l2 // 2 or fewest_rows >= _MANY_ROWS)


def _siblings_first(nests: Sequence[Nest]) -> list[Nest]:
    """The reductions that make the same pass as the first come right after it, to share its loop."""

    def is_sibling(nest: Nest) -> bool:
        is_alike = bool(nest.over) and (nest.axes, nest.over) == (nests[0].axes, nests[0].over)
        return is_alike and not any(read.buffer.is_private for read in nest.reads)

    return sorted(nests, key=lambda nest: not is_sibling(nest))


def _whole_runs(axes: Sequence[Axis], order: Sequence[Axis], points: int) -> tuple[int, ...]:
    """A stencil's block of about `points`, which has at least one run of windows to share their loads."""
    pixel, channel = order[-2:]
    length, width = upper(pixel.extent), max(upper(channel.extent), 1)
    run = run_length(length)
    if channel in axes:
        width = min(width, even_size(width, points // run, 16))
    pixels = max(min(length, even_size(length, points // width, run)), 1)
    outer = block_sizes(axes[: axes.index(pixel)], points // (width * pixels) if pixels == length else 1)
    return (*outer, pixels, width) if channel in axes else (*outer, pixels)


def _axis_order(region: Region) -> list[Axis]:
    """The axes that the region ranges over, with those along which memory is contiguous last."""
    axes = dict.fromkeys((*element_axes(region), *(axis for nest in region.nests for axis in nest.axes)))
    return sorted(axes, key=lambda axis: _unit_strides(region, axis))


def _independent(region: Region, order: Sequence[Axis]) -> list[Axis]:
    return [axis for axis in order if all(axis in nest.axes for nest in region.nests)]


def _unit_strides(region: Region, axis: Axis) -> int:
    """How many elements in memory would be accessed in vectors along `axis`. Stores count for more."""
    count = 0
    for nest in region.nests:
        count += 2 * _vector_loads([nest], axis) + _GATHER_COST * _gathered_rows(nest, axis)
        if _sums_phases(nest):
            count += _GATHER_COST * _vector_loads([nest], axis)
        if not nest.buffer.is_private and stride(ravel(nest.indices, nest.buffer.shape), axis) == 1:
            count += 3 * upper(volume(nest.axes))
    return count * min(upper(axis.extent), 16)


def _sums_phases(nest: Nest) -> bool:
    """Whether its window's guard divides, as in col2im. Testing that lane by lane costs as a gather does."""
    guards = (condition for read in nest.reads if isinstance(read, Load) for condition in read.guard)
    return bool(nest.over) and any(isinstance(atom, Remainder) for atom in atoms_of(*guards))


def _vector_loads(nests: Iterable[Nest], axis: Axis) -> int:
    """How many elements the loads that are contiguous along `axis` fetch, leaving out mere repeats."""
    loads = (read for nest in nests for read in nest.reads if isinstance(read, Load))
    chosen = (read for read in loads if not read.buffer.is_private and stride(read.address, axis) == 1)
    return sum(upper(volume(axes_of(read.address))) for read in chosen)


def _gathered_rows(nest: Nest, axis: Axis) -> int:
    """How many elements are gathered in rows that lie along `axis`."""
    gathers = (read for read in nest.reads if isinstance(read, Gather) and axis not in axes_in(read.position))
    count = sum(stride(ravel(read.indices, read.buffer.shape), axis) == 1 for read in gathers)
    return count * upper(volume(nest.all_axes))


def _wants_strips(nest: Stmt) -> bool:
    return isinstance(nest, Nest) and bool(nest.axes) and _reduces_across(nest, nest.axes[-1])


def _reduces_across(nest: Nest, last: Axis) -> bool:
    """Whether the nest is a long reduction whose vectors lie along the axis `last` of its results."""
    is_long = nest.buffer.is_private and upper(volume(nest.over)) > _STRIP and last in nest.axes
    return is_long and _vector_loads([nest], last) > _vector_loads([nest], nest.over[-1])
