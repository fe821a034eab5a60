"""Reductions down columns: the results lie side by side in memory, and the terms of each lie far apart.

Examples are the statistics of a table's columns, and those of an image whose channels lie together.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import VECTOR_BYTES, is_quick, power_of_two, preloaded, widest_vector
from doccc.backend_cuda.recipes.elements import Elements
from doccc.backend_cuda.recipes.limits import VECTORS, words
from doccc.backend_cuda.recipes.running_totals import RunningTotal, in_one_loop
from doccc.backend_cuda.recipes.transposes import Transposes, without_transposed_stores
from doccc.backend_cuda.schedule import SECTOR_BYTES, CudaSchedule
from doccc.ir.addressing import stride, volume
from doccc.ir.expr import Load, Space
from doccc.ir.index import Axis, axes_of, ceil_div, upper
from doccc.ir.kinds import is_window
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.threads import WARP, ThreadLayout
from doccc.ir.transform import may_fault, restate, result_of
from doccc.ir.types import DType
from doccc.schedule.delegation import delegated, into_memory
from doccc.schedule.legality import multiple, one_of, require, within
from doccc.schedule.problems import Problem
from doccc.schedule.stages import in_stages
from doccc.schedule.tiling import Span, grid, tile_count, tiled

_ACROSS = (1, 2, 4, 8, 16, 32)
_THREADS, _MOST_THREADS = 256, 512
_LINE_BYTES = 128
_LOADS_IN_FLIGHT = 8
_MOST_TURNS = 16
_MOST_HELD_VALUES = 64  # of one thread
_FEW_STEPS = 4  # which take less time than a second kernel
_BLOCKS = 8  # for each multiprocessor
_LITTLE_BYTES, _MOST_CACHED_BYTES = 8 << 20, 16 << 20
_MOST_OF_A_LONE_BLOCK = 1 << 14  # results. For more, further kernels are quicker than a few blocks.
_MOST_PARTS = 4096
_MOST_PARTIAL_RESULTS = 1 << 23

# Below any of these, `rows` or `elements` are done sooner.
_FEWEST_TERMS = 64
_FEWEST_ELEMENTS = 1 << 19
_FEWEST_STORED = 1 << 17  # where each term gives a result too, which `rows` would store far from the next


@dataclass(frozen=True)
class ColumnsProblem(Problem[Chip]):
    """Every reduction of the region gives the same `results`, over the same `terms`."""

    results: tuple[Axis, ...]
    terms: tuple[Axis, ...]

    @property
    def length(self) -> int:
        return max(upper(volume(self.terms)), 1)

    @property
    def reductions(self) -> list[Nest]:
        return [nest for nest in self.region.nests if nest.over]

    @property
    def table(self) -> Load | None:
        """The largest of the operands that have terms and the most axes."""
        reads = (read for nest in self.region.nests for read in nest.reads if isinstance(read, Load))
        tables = (r for r in reads if not r.buffer.is_private and axes_of(r.address) & set(self.terms))
        return max(tables, key=lambda r: (len(axes_of(r.address)), upper(r.buffer.size)), default=None)


@dataclass(frozen=True)
class Columns(CudaSchedule[ColumnsProblem]):
    """A block has `across` threads along the results, and `down` along the terms, each with `turns` at once.

    If that covers the terms, one kernel does all. Otherwise each stage of the region takes a kernel, and with
    `parts` above one it takes two: so many blocks share each result's terms, and the second combines them.
    """

    recipe = "columns"
    has_tiles = False

    across: int
    down: int
    vector: int
    turns: int
    parts: int

    @property
    def layout(self) -> ThreadLayout:
        return ThreadLayout(self.across * self.down, self.across, self.vector)

    @classmethod
    def match(cls, region: Region, chip: Chip) -> ColumnsProblem:
        reductions = [nest for nest in region.nests if nest.over]
        require(reductions and reductions[0].axes, "it needs a reduction with several results")
        results, terms = reductions[0].axes, reductions[0].over
        are_whole = all(set(nest.all_axes) in ({*results}, {*results, *terms}) for nest in region.nests)
        require(are_whole, "each nest must range over the results, or over all their terms")
        require(all(nest.over == terms for nest in reductions), "its reductions must have the same terms")
        require(not any(map(may_fault, region.nests)), "it cannot take a gather or an integer division")
        return ColumnsProblem(region, chip, results, terms)

    @classmethod
    def default(cls, problem: ColumnsProblem) -> Self | None:
        table, count = problem.table, upper(volume(problem.results))
        if table is None or stride(table.address, problem.results[-1]) != 1:
            return None
        if problem.length < _FEWEST_TERMS or any(is_window(nest.value) for nest in problem.reductions):
            return None
        has_one_pass = len(problem.reductions) == 1 and not problem.region.row_axes
        fills_chip = (
            count * table.buffer.dtype.size >= problem.chip.multiprocessors * _MOST_THREADS * VECTOR_BYTES
        )
        if has_one_pass and (fills_chip or count * problem.length < _FEWEST_ELEMENTS):
            return None
        if problem.region.row_axes and count * problem.length < _FEWEST_STORED:
            return None
        return cls._fitted(problem)

    @classmethod
    def candidates(cls, problem: ColumnsProblem) -> list[Self]:
        fitted = cls._fitted(problem)
        return [fitted, replace(fitted, vector=1, turns=1, parts=1)]

    @classmethod
    def _fitted(cls, problem: ColumnsProblem, may_split: bool = True) -> Self:
        """One kernel if it can hold the terms, or is short. Otherwise enough parts to fill the chip."""
        length, count, table = problem.length, max(upper(volume(problem.results)), 1), problem.table
        dtype = table.buffer.dtype if table else DType.F32
        vector = widest_vector(problem.results[-1].extent, [dtype])
        record = partial(cls, vector=vector, quick=is_quick(problem.region))

        def covering(run: int) -> int:
            """The threads that load so many bytes of a row, if it has as many."""
            return min(power_of_two(ceil_div(min(run // dtype.size, count), vector)), WARP)

        across = covering(_LINE_BYTES)
        tiles, wanted = ceil_div(count, across * vector), _BLOCKS * problem.chip.multiprocessors
        down = power_of_two(ceil_div(length, min(_MOST_HELD_VALUES // vector, _MOST_TURNS)))
        if across * down <= _MOST_THREADS and tiles >= problem.chip.multiprocessors:
            down = max(down, _THREADS // 2 // across)
            return record(across=across, down=down, turns=ceil_div(length, down), parts=1)

        # Short runs suit only what lies in the cache. Half a sector wastes half of that cache's bandwidth,
        # but for little data idle multiprocessors would waste more.
        size = count * length * dtype.size
        has_few_tiles = 2 * count * dtype.size <= problem.chip.multiprocessors * SECTOR_BYTES
        narrow = covering(VECTOR_BYTES if has_few_tiles and size <= _LITTLE_BYTES else SECTOR_BYTES)
        down = max(
            min(power_of_two(ceil_div(length, _LOADS_IN_FLIGHT)), _MOST_THREADS // narrow), WARP // narrow
        )
        is_short = length <= down * _LOADS_IN_FLIGHT * (1 if problem.region.row_axes else _FEW_STEPS)
        if problem.region.row_axes and length * narrow * vector > _MOST_OF_A_LONE_BLOCK:
            is_short &= 2 * ceil_div(count, narrow * vector) >= problem.chip.multiprocessors
        if tiles < wanted and ((is_short and size <= _MOST_CACHED_BYTES) or not may_split):
            turns = min(ceil_div(length, down), _LOADS_IN_FLIGHT)
            return record(across=narrow, down=down, turns=turns, parts=1)

        down = _THREADS // across
        steps = ceil_div(length, down * _LOADS_IN_FLIGHT)
        parts = ceil_div(steps, ceil_div(steps, ceil_div(wanted, tiles))) if may_split else 1
        return record(across=across, down=down, turns=_LOADS_IN_FLIGHT, parts=parts)

    def check(self, problem: ColumnsProblem) -> None:
        super().check(problem)
        one_of("across", self.across, _ACROSS)
        multiple("across times down", self.across * self.down, WARP, _MOST_THREADS)
        one_of("vector", self.vector, VECTORS)
        within("turns", self.turns, 1, _MOST_TURNS)
        most = min(_MOST_PARTS, _MOST_PARTIAL_RESULTS // max(upper(volume(problem.results)), 1))
        within("parts", self.parts, 1, max(min(most, ceil_div(problem.length, self.down * self.turns)), 1))

    def registers_needed(self, problem: ColumnsProblem) -> int:
        return 24 + self.vector * (self.turns + 2 * len(problem.reductions) * words(problem.region))

    def apply(self, problem: ColumnsProblem) -> tuple[Stmt, ...]:
        if problem.length <= self.down * self.turns:
            region, transposing = without_transposed_stores(
                problem.region, problem.results[-1], problem.chip, self.max_registers
            )
            return self._holding(replace(problem, region=region)), *transposing
        body: list[Stmt] = []
        for stage in in_stages(problem.region, set(problem.terms)):
            if stage.nests[0].over:
                body += self._streaming(replace(problem, region=stage))
            else:
                order = (*problem.results[:-1], *problem.terms, problem.results[-1])
                maps = Region(tuple(restate(nest, {}, order) for nest in stage.nests))
                body += delegated([maps], (Transposes, Elements), problem.chip, self.max_registers)
        return tuple(body)

    @property
    def _width(self) -> int:
        """The results of one block."""
        return self.across * self.vector

    def _holding(self, problem: ColumnsProblem) -> Loop:
        """A block holds all the terms of its results."""
        row, column = Axis("i", self.down * self.turns), Axis("j", self._width)
        block = Axis("block", tile_count(problem.results, self._width))
        spans = [Span(problem.terms, 0, row), Span.tile(problem.results, block, column)]
        layout, body = self.bind(rows=[row], columns=[column]), tiled(problem.region.nests, spans)
        # Its runs are too short and too many for L1 to keep them from one reduction to the next.
        registers = self.spare_registers(problem, _MOST_HELD_VALUES) if problem.region.row_axes else 0
        early, body = preloaded(body, layout, registers, [Space.GLOBAL])
        return Loop(block, LoopKind.PARALLEL, (*early, *body), layout=layout)

    def _streaming(self, stage: ColumnsProblem) -> Iterator[Stmt]:
        """Each thread goes over its terms once for all the reductions, and then the block combines those."""
        row, column = Axis("i", self.down), Axis("j", self._width)
        block, (part, tile) = grid("block", self.parts, tile_count(stage.results, self._width))
        step = Axis("step", ceil_div(volume(stage.terms), self.parts * self.down * self.turns))
        first = (part * step.extent + step) * self.down * self.turns
        turns = [Span(stage.terms, first + turn * self.down, row) for turn in range(self.turns)]
        results = Span.tile(stage.results, tile, column)

        accumulators = [
            RunningTotal.of(nest, (row, column), results, turns, step) for nest in stage.reductions
        ]
        reducing = in_one_loop(accumulators, step)
        maps = stage.region.nests[len(accumulators) :]
        layout = self.bind(rows=[row], columns=[column])
        if self.parts == 1:
            ending = [*(each.rounded(each.of_block()) for each in accumulators), *maps]
            yield Loop(block, LoopKind.PARALLEL, (*reducing, *tiled(ending, [results])), layout=layout)
            return

        share = Axis("share", self.parts)
        stores = [into_memory(f"{each.name}_shares", each.of_block(share)) for each in accumulators]
        ending = tiled(stores, [Span((share,), part), results])
        yield Loop(block, LoopKind.PARALLEL, (*reducing, *ending), layout=layout)

        totals = [
            each.of_shares(result_of(store), share) for each, store in zip(accumulators, stores, strict=True)
        ]
        rounded = (each.rounded(total) for each, total in zip(accumulators, totals, strict=True))
        rest = replace(stage, region=Region((*totals, *rounded, *maps)), terms=(share,))
        yield from replace(self._fitted(rest, may_split=False), max_registers=self.max_registers).apply(rest)
