"""Maps, stencils, and reductions with many results: each thread computes one vector of elements."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import contiguous_types, is_quick, round_up, widest_vector, with_some
from doccc.backend_cuda.recipes.filters import with_filter_in_order
from doccc.backend_cuda.recipes.limits import VECTORS, words
from doccc.backend_cuda.recipes.sums import in_short_chains
from doccc.backend_cuda.schedule import CudaSchedule, entry_registers
from doccc.ir.addressing import extents, volume
from doccc.ir.expr import Gather, apply, const
from doccc.ir.index import Axis, bounds, ceil_div, minimum, upper
from doccc.ir.kinds import is_window
from doccc.ir.nests import Nest
from doccc.ir.operations import identity
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.threads import ThreadLayout
from doccc.ir.transform import may_fault, replace_buffers, restate, result_of
from doccc.ir.traversal import axes_in, substitute_axes
from doccc.schedule.legality import one_of, require, within
from doccc.schedule.problems import Problem
from doccc.schedule.running_extremes import in_one_pass
from doccc.schedule.summation import across_kernels, longest_chain
from doccc.schedule.tiling import Span, element_axes, tile_count, tiled

SMALL_WINDOW = 9  # taps, which are all loaded at once
_LONGEST_WINDOW_ROW = 27
_LARGEST_WINDOW = 256
_THREADS = 128
_MOST_JAM = 16
_MOST_OVERLAP = 1.13
# From the best: a vector, a jam, and the fewest blocks for each multiprocessor at which they pay.
_WINDOW_TILES = ((4, 8, 4), (4, 7, 4), (4, 4, 2.5), (2, 4, 2.5), (4, 2, 2.5), (2, 2, 0.5))
_LARGE_WINDOW = 25  # taps. With more, registers are better spent on more blocks than on wider vectors.
_LARGE_WINDOW_TILES = ((2, 8, 0.25), (2, 7, 0.25), (2, 4, 0.5), (2, 2, 0.5))
_LARGE_WINDOW_BLOCKS = 6  # on each multiprocessor. ptxas would otherwise load the whole window ahead.
_FEW_LOADS = 3  # of a light map
_MANY_BLOCKS = 32  # for each multiprocessor, which holds 16 at once
_LINE = "line"
_SHORTEST_PART = 32
_MOST_PARTS = 64
_COMPARED_AT_ONCE = 10  # terms of an argmax, whose loads are in flight together


@dataclass(frozen=True)
class Elements(CudaSchedule[Problem[Chip]]):
    """With `jam` above one a thread computes that many neighbouring windows, which share their loads.

    With `parts` above one a first kernel reduces that many parts, so that few results still fill the chip.
    """

    recipe = "elements"
    has_tiles = False

    vector: int
    jam: int
    parts: int = 1

    @property
    def layout(self) -> ThreadLayout:
        return ThreadLayout(_THREADS, _THREADS, self.vector)

    @classmethod
    def match(cls, region: Region, chip: Chip) -> Problem[Chip]:
        require(not region.row_axes, "it cannot take a region that reduces rows and then ranges over them")
        require(not region.rows, f"it cannot take a {region.kind.value}")
        require(not region.nests[0].scatter, "it cannot take a scatter")
        return Problem(region, chip)

    @classmethod
    def default(cls, problem: Problem[Chip]) -> Self:
        region = problem.region
        axes, anchor = element_axes(region), region.nests[0]
        vector = widest_vector(axes[-1].extent, contiguous_types(region.nests, axes[-1])) if axes else 1
        count, enough = upper(volume(axes)), problem.chip.multiprocessors * _THREADS
        jam = 1
        if len(axes) > 1 and _unrolled_taps(anchor):
            vector = 1 if _gathers_along(anchor, axes[-1]) else vector
            vector, jam = _window_tile(anchor, axes[-2], vector, count / enough)
        parts = 1
        if vector > 1 and can_reduce_in_parts(region):
            parts = max(min(upper(volume(anchor.over)) // _SHORTEST_PART, 4 * enough * vector // count), 1)
            parts = min(parts, _MOST_PARTS) if parts >= 4 else 1
        while anchor.over and jam == 1 and vector > 1 and count * parts // vector < enough:
            vector //= 2
        return cls(vector, jam, parts, quick=is_quick(region))

    @classmethod
    def candidates(cls, problem: Problem[Chip]) -> list[Self]:
        """Fewer windows come before narrower vectors, which would waste bandwidth."""
        default = cls.default(problem)
        vectors = [n for n in reversed(VECTORS) if n <= default.vector]
        jams = [n for n in (8, 7, 4, 2, 1) if n <= default.jam]
        lighter = [replace(default, vector=vector, jam=jam) for vector in vectors for jam in jams]
        return [*lighter, replace(default, parts=1)]

    def check(self, problem: Problem[Chip]) -> None:
        region = problem.region
        super().check(problem)
        one_of("vector", self.vector, VECTORS)
        within("jam", self.jam, 1, _MOST_JAM)
        if self.jam > 1:
            axes = element_axes(region)
            require(len(axes) > 1, "jam must be 1, since the region has no second axis")
            require(_can_jam(axes[-2], self.jam), f"jam must not exceed the extent {axes[-2].extent}")
        within("parts", self.parts, 1, 4 * _MOST_PARTS)
        if self.parts > 1:
            require(can_reduce_in_parts(region), "parts must be 1, but for a reduction across its results")
            require(self.jam == 1, "jam and parts cannot both be above 1")

    def registers_needed(self, problem: Problem[Chip]) -> int:
        """Jammed windows hold their sums, one row of their inputs, and the weights that they share."""
        region = problem.region
        anchor = region.nests[0]
        taps = min(upper(volume(_unrolled_taps(anchor) or anchor.over)), SMALL_WINDOW)
        values = 2 * self.jam + 2 + taps if self.jam > 1 else 2 + 2 * taps // 3
        return 12 + taps + values * self.vector * words(region)

    def apply(self, problem: Problem[Chip]) -> tuple[Stmt, ...]:
        copy, region = with_filter_in_order(problem.region)
        before = [replace(self, vector=1)._kernel([copy], 0)] if copy else []
        nests = [part for nest in region.nests for part in _unrolled(nest)]
        if self.jam > 1:
            nests = _jammed(nests, element_axes(region), self.jam)
        chain = longest_chain(region)
        if self.parts == 1:
            return *before, self._kernel(
                nests, chain, self._turns(region, problem.chip), self._resident(problem)
            )
        shares, final = across_kernels(nests[0], self.parts)
        return *before, self._kernel(shares, chain), self._kernel([final, *nests[1:]], chain)

    def _resident(self, problem: Problem[Chip]) -> int:
        room = entry_registers(replace(self.layout, resident=_LARGE_WINDOW_BLOCKS))
        is_large = self.jam > 1 and _is_large(problem.region.nests[0])
        return _LARGE_WINDOW_BLOCKS if is_large and self.registers_needed(problem) <= room else 1

    def _turns(self, region: Region, chip: Chip) -> int:
        """The vectors of each thread. With one, a large and light map would wait for its blocks to start."""
        nests = region.nests
        loads = {read for nest in nests for read in nest.reads if not read.buffer.is_private}
        if self.max_registers or len(loads) > _FEW_LOADS or any(nest.over for nest in nests):
            return 1
        blocks = bounds(volume(element_axes(region)))[0] // (_THREADS * self.vector)
        return 2 if blocks >= _MANY_BLOCKS * chip.multiprocessors else 1

    def _kernel(self, nests: list[Nest], chain: int, turns: int = 1, resident: int = 1) -> Loop:
        axes, nests = with_some(nests[-1].axes, nests)
        width = _THREADS * self.vector * turns
        column, block = Axis("j", width), Axis("block", tile_count(axes, width))
        layout = replace(self.bind(rows=[], columns=[column]), resident=resident)
        body, nests = in_one_pass(tiled(nests, [Span.tile(axes, block, column)]), _COMPARED_AT_ONCE)
        for line, run in itertools.groupby(nests, _line_of):
            together = tuple(statement for nest in run for statement in in_short_chains(nest, chain, layout))
            body += [Loop(line, LoopKind.SERIAL, together)] if line else together
        return Loop(block, LoopKind.PARALLEL, tuple(body), layout=layout)


def can_reduce_in_parts(region: Region) -> bool:
    """Whether the region is a reduction across results that lie together, such as a mean over an image."""
    anchor, *rest = region.nests
    if not (anchor.over and anchor.axes) or region.row_axes or any(nest.over for nest in rest):
        return False
    return (
        not may_fault(anchor)
        and not _unrolled_taps(anchor)
        and bool(contiguous_types([anchor], anchor.axes[-1]))
    )


def _unrolled_taps(nest: Nest) -> tuple[Axis, ...]:
    """All the axes of a small window, and the innermost ones of a larger."""
    size = volume(nest.over)
    if not (nest.over and isinstance(size, int) and 0 < size <= _LARGEST_WINDOW and is_window(nest.value)):
        return ()
    endings = (nest.over[start:] for start in range(len(nest.over)))
    last = nest.over[-1:] if upper(nest.over[-1].extent) <= _LONGEST_WINDOW_ROW else ()
    return next((taps for taps in endings if upper(volume(taps)) <= SMALL_WINDOW), last)


def _unrolled(nest: Nest) -> list[Nest]:
    """A window as maps. Those that use the axis `_LINE` must run in a loop over it."""
    taps, combiner = _unrolled_taps(nest), nest.combiner
    if not (taps and combiner):
        return [nest]
    outer = nest.over[: -len(taps)]
    value = substitute_axes(nest.value, Span(outer, Axis(_LINE, volume(outer))).mapping)
    points = itertools.product(*(range(upper(size)) for size in extents(taps)))
    terms = [substitute_axes(value, dict(zip(taps, point, strict=True))) for point in points]
    as_map = partial(replace, nest, over=(), combiner=None, multiply=None)
    if not outer:
        return [as_map(value=reduce(partial(apply, combiner), terms))]
    start = const(identity(combiner, value.dtype), value.dtype)
    return [as_map(value=start), as_map(value=reduce(partial(apply, combiner), terms, result_of(nest)))]


def _line_of(nest: Nest) -> Axis | None:
    return next((axis for axis in axes_in(nest.value) if axis.name == _LINE), None)


def _gathers_along(window: Nest, axis: Axis) -> bool:
    """Whether each window has positions of its own, so that vectors of them would scatter a warp's loads."""
    return any(isinstance(read, Gather) and axis in axes_in(read.position) for read in window.reads)


def _can_jam(axis: Axis, count: int) -> bool:
    return axis.extent % count == 0 or bounds(axis.extent)[0] >= count


def _is_large(window: Nest) -> bool:
    return upper(volume(window.over)) > _LARGE_WINDOW


def _window_tile(window: Nest, along: Axis, widest: int, fill: float) -> tuple[int, int]:
    """The vector and the jam. `fill` is the results for each thread, with one block on each multiprocessor.

    Narrow vectors leave registers for more windows, which saves more loads. A large window has so many to
    save that it is worth leaving the chip fewer blocks.
    """
    size, is_small = upper(along.extent), upper(volume(window.over)) <= SMALL_WINDOW
    for vector, jam, blocks in _LARGE_WINDOW_TILES if _is_large(window) else _WINDOW_TILES:
        lanes = min(vector, widest)
        is_even = _can_jam(along, jam) and round_up(size, jam) <= (1 if jam % 2 else _MOST_OVERLAP) * size
        if is_even and fill / lanes / jam >= (blocks if is_small else min(blocks, 1)):
            return lanes, jam
    return min(widest, 4), 1


def _jammed(nests: Sequence[Nest], axes: Sequence[Axis], count: int) -> list[Nest]:
    """A copy of each nest for each of `count` neighbours along the last axis but one.

    A last group that would pass the end overlaps the one before it instead, so that no load needs a guard.
    """
    along = axes[-2]
    group = Axis(along.name, ceil_div(along.extent, count))
    first = minimum(group * count, along.extent - count)
    order = [*axes[:-2], group, axes[-1], *dict.fromkeys(axis for nest in nests for axis in nest.over)]
    private = [nest.buffer for nest in nests if nest.buffer.is_private]

    def copy(nest: Nest, neighbour: int) -> Nest:
        own = {buffer.name: replace(buffer, name=f"{buffer.name}_{neighbour}") for buffer in private}
        return restate(replace_buffers(nest, own), {along: first + neighbour}, order)

    return [copy(nest, neighbour) for nest in nests for neighbour in range(count)]
