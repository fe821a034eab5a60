"""Reductions along rows, which neighbouring threads share: softmax, normalization, sums and dot products."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import (
    contiguous_types,
    is_quick,
    power_of_two,
    preloaded,
    widest_vector,
    with_some,
)
from doccc.backend_cuda.recipes.elements import SMALL_WINDOW, can_reduce_in_parts
from doccc.backend_cuda.recipes.limits import VECTORS, words
from doccc.backend_cuda.recipes.running_totals import RunningTotal, in_one_loop
from doccc.backend_cuda.recipes.sums import in_short_chains
from doccc.backend_cuda.recipes.transposes import without_transposed_stores
from doccc.backend_cuda.schedule import CudaSchedule
from doccc.ir.addressing import stride, volume
from doccc.ir.expr import Load, Space
from doccc.ir.index import Axis, axes_of, ceil_div, upper
from doccc.ir.kinds import Contraction, exponentiates, is_window
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.threads import WARP, ThreadLayout
from doccc.ir.transform import may_fault, result_of
from doccc.schedule.legality import multiple, one_of, require, within
from doccc.schedule.problems import Problem
from doccc.schedule.summation import into_local, longest_chain, rounded_terms
from doccc.schedule.tiling import Span, element_axes, tile_count, tiled

_WIDEST_ROW = 16384  # that a block holds in registers
_MOST_THREADS = 512
_MOST_VECTORS = 4
_MOST_VALUES = 128  # of one thread
_SHARERS = tuple(1 << n for n in range(11))  # how many threads can share a row
_SCATTERED_LOADS = 8  # that a thread has in flight
_MOST_REQUESTS = 1400  # to one multiprocessor's cache: that many take as long as a second kernel


@dataclass(frozen=True)
class RowsProblem(Problem[Chip]):
    """`columns` are the axes that the region reduces."""

    columns: tuple[Axis, ...]


@dataclass(frozen=True)
class Rows(CudaSchedule[RowsProblem]):
    """A block has `rows` rows of `per_row` threads. Each thread holds `vectors` vectors at a time."""

    recipe = "rows"
    has_tiles = False
    preload_registers: ClassVar[int] = 64

    rows: int
    per_row: int
    vector: int
    vectors: int

    @property
    def layout(self) -> ThreadLayout:
        return ThreadLayout(self.rows * self.per_row, self.per_row, self.vector)

    @classmethod
    def holds_rows(cls, anchor: Contraction | None, width: int, chip: Chip) -> bool:
        if anchor is None:
            return width <= _WIDEST_ROW
        # A large window gains more by sharing its loads with its neighbours.
        is_small_filter = not anchor.columns and upper(volume(anchor.depth)) <= SMALL_WINDOW
        return is_small_filter and width <= _WIDEST_ROW

    @classmethod
    def match(cls, region: Region, chip: Chip) -> RowsProblem:
        columns = region.row_axes or region.nests[0].over
        require(columns and not region.attention, "it needs a reduction")
        return RowsProblem(region, chip, columns)

    @classmethod
    def default(cls, problem: RowsProblem) -> Self | None:
        region, chip, columns = problem.region, problem.chip, problem.columns
        width = max(upper(volume(columns)), 1)
        count = upper(volume(axis for axis in element_axes(region) if axis not in columns))
        dtypes = contiguous_types(region.nests, columns[-1])
        is_contiguous = bool(dtypes) and width >= WARP and not _reads_across(region.nests[0], columns[-1])
        if not is_contiguous and can_reduce_in_parts(region):
            return cls._across_results(region, count, width, chip)
        has_few_results = count < chip.multiprocessors * WARP and width >= 8 * WARP
        if not (region.row_axes or is_contiguous or has_few_results):
            return None

        vector = widest_vector(columns[-1].extent, dtypes)
        needed = ceil_div(width, vector)
        per_row = min(power_of_two(needed), WARP)
        if needed > WARP * _MOST_VECTORS and (region.row_axes or count < chip.multiprocessors * 16):
            per_row = min(power_of_two(ceil_div(needed, _MOST_VECTORS)), _MOST_THREADS)
        vectors = (
            ceil_div(needed, per_row) if region.row_axes else min(ceil_div(needed, per_row), _MOST_VECTORS)
        )
        threads = 2 * WARP if count * per_row >= chip.multiprocessors * 4 * WARP else WARP
        return cls(max(threads // per_row, 1), per_row, vector, vectors, quick=is_quick(region))

    @classmethod
    def _across_results(cls, region: Region, count: int, width: int, chip: Chip) -> Self | None:
        """A row's threads then load from far apart. If few do, that beats a long loop or two kernels."""
        per_row = min(power_of_two(ceil_div(width, _SCATTERED_LOADS)), _MOST_THREADS)
        requests = ceil_div(count, chip.multiprocessors) * width * min(per_row, WARP) // WARP
        is_slow_in_series = exponentiates(region.nests[0])
        if per_row < 4 or requests > _MOST_REQUESTS * (3 if is_slow_in_series else 1):
            return None
        vectors = min(ceil_div(width, per_row), _SCATTERED_LOADS)
        return cls(max(4 * WARP // per_row, 1), per_row, 1, vectors, quick=is_quick(region))

    @classmethod
    def candidates(cls, problem: RowsProblem) -> list[Self]:
        """After the default, ever more threads share a row."""
        region, columns = problem.region, problem.columns
        vector = widest_vector(columns[-1].extent, contiguous_types(region.nests, columns[-1]))
        records = [default] if (default := cls.default(problem)) else []
        for lanes in (n for n in reversed(VECTORS) if n <= vector):
            for per_row in (*_SHARERS[5:], *reversed(_SHARERS[:5])):
                needed = max(ceil_div(upper(volume(columns)), per_row * lanes), 1)
                vectors = needed if region.row_axes else min(needed, _MOST_VECTORS)
                records.append(cls(max(WARP // per_row, 1), per_row, lanes, vectors, quick=is_quick(region)))
        return records

    def check(self, problem: RowsProblem) -> None:
        super().check(problem)
        one_of("per_row", self.per_row, _SHARERS)
        multiple("rows times per_row", self.rows * self.per_row, WARP, _SHARERS[-1])
        one_of("vector", self.vector, VECTORS)
        within("vectors", self.vectors, 1, _MOST_VALUES // self.vector)
        width = upper(volume(problem.region.row_axes))
        is_whole = self.per_row * self.vector * self.vectors >= width
        require(is_whole, f"it holds whole rows, so per_row times vector times vectors must cover {width}")

    def registers_needed(self, problem: RowsProblem) -> int:
        return 20 + 2 * self.vector * self.vectors * words(problem.region)

    def apply(self, problem: RowsProblem) -> tuple[Stmt, ...]:
        region, transposing = without_transposed_stores(
            problem.region, problem.columns[-1], problem.chip, self.max_registers
        )
        return self.kernel(replace(problem, region=region)), *transposing

    def kernel(self, problem: RowsProblem) -> Loop:
        region, columns = problem.region, problem.columns
        width = self.per_row * self.vector * self.vectors
        rows, nests = with_some([axis for axis in element_axes(region) if axis not in columns], region.nests)
        block, part = Axis("block", tile_count(rows, self.rows)), Axis("part", tile_count(columns, width))
        is_whole = upper(volume(columns)) <= width
        row, column, lane = Axis("i", self.rows), Axis("j", width), Axis("e", self.per_row * self.vector)
        layout = self.bind(rows=[row], columns=[column, lane])
        row_span = Span.tile(rows, block, row)
        if not is_whole and _are_siblings(nests):
            together = self._together(nests, row_span, columns, lane, part)
            return Loop(block, LoopKind.PARALLEL, together, layout=layout)

        spans = [row_span, Span.tile(columns, 0 if is_whole else part, column)]
        chain = longest_chain(region)
        body: list[Nest] = []
        for nest in nests:
            (tile,) = tiled([nest], spans)
            if is_whole or not nest.over:
                body.append(tile)
            elif rounded_terms(nest) > chain * self.per_row:
                body += self._lane_by_lane(nest, row_span, columns, lane)
            else:
                body.append(replace(tile, over=(part, *tile.over)))
        early, body = preloaded(
            body, layout, self.spare_registers(problem, self.preload_registers), [Space.CONSTANT]
        )
        blocked = (statement for nest in body for statement in in_short_chains(nest, chain, layout))
        return Loop(block, LoopKind.PARALLEL, (*early, *blocked), layout=layout)

    def _together(
        self, nests: Sequence[Nest], rows: Span, columns: Sequence[Axis], lane: Axis, part: Axis
    ) -> tuple[Stmt, ...]:
        """A long row would have left the cache before a second reduction came to it."""
        assert rows.inner
        turns = [Span.tile(columns, part * self.vectors + turn, lane) for turn in range(self.vectors)]
        accumulators = [
            RunningTotal.of(nest, (rows.inner, lane), rows, turns, part) for nest in nests if nest.over
        ]
        ending = [
            *(each.rounded(each.of_block()) for each in accumulators),
            *(n for n in nests if not n.over),
        ]
        return *in_one_loop(accumulators, part), *tiled(ending, [rows])

    def _lane_by_lane(self, nest: Nest, row_span: Span, columns: Sequence[Axis], lane: Axis) -> list[Nest]:
        """A long sum in two steps: each lane of each thread sums its own terms, and then the row sums those.

        The first step involves no other thread, so it can go in blocks.
        """
        turn = Axis("turn", tile_count(columns, self.per_row * self.vector))
        (tile,) = tiled([nest], [row_span, Span.tile(columns, turn, lane)])
        lanes = into_local(f"{nest.buffer.name}_lanes", replace(tile, axes=(*tile.axes, lane), over=(turn,)))
        return [lanes, replace(tile, value=result_of(lanes), guard=(), multiply=None)]


def _are_siblings(nests: Sequence[Nest]) -> bool:
    """Whether there are several reductions, over the same terms in memory, and none needs another."""
    reductions = [nest for nest in nests if nest.over]
    needs_local = any(read.buffer.is_private for nest in reductions for read in nest.reads)
    is_plain = not (needs_local or any(map(may_fault, reductions)))
    return len(reductions) > 1 and is_plain and len({nest.over for nest in reductions}) == 1


def _reads_across(nest: Nest, axis: Axis) -> bool:
    """Whether it is a window, or its largest operand runs along its results instead, as in `x @ matrix`."""
    loads = [read for read in nest.reads if isinstance(read, Load) and axis in axes_of(read.address)]
    largest = max(loads, key=lambda read: upper(read.buffer.size), default=None)
    is_across = largest and nest.axes and axis in nest.over and stride(largest.address, nest.axes[-1]) == 1
    return bool(is_across) or is_window(nest.value)
