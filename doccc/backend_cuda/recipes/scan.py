"""The recipes for scans and compactions. Their microkernels are in device/scan.cuh."""

from dataclasses import dataclass
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.constants import COMPACTION_VECTOR, SCAN_VECTOR
from doccc.backend_cuda.recipes.common import power_of_two
from doccc.backend_cuda.recipes.primitives import THREADS, Matched, PrimitiveSchedule, shared_room
from doccc.ir.index import Index, ceil_div, maximum, upper
from doccc.ir.kinds import Kind
from doccc.ir.primitives import RowFunction
from doccc.ir.program import Region, Stmt
from doccc.ir.threads import WARP
from doccc.schedule.legality import one_of, within
from doccc.schedule.primitives import match_primitive, words

_LONGEST_WARP_ROW = 1024  # unless there are enough rows to fill the chip with one warp for each
_WARPS_THAT_FILL = 32  # a multiprocessor
_MOST_PARTS = 256
_SHORTEST_PART = 64


@dataclass(frozen=True)
class Scan(PrimitiveSchedule):
    """Along the last axis, each thread holds `vectors` vectors at a time.

    Along another axis each thread goes down one column, which is cut into at most so many `parts`.
    """

    recipe = "scan"
    vectors: int
    parts: int

    @classmethod
    def match(cls, region: Region, chip: Chip) -> Matched:
        return match_primitive(region, chip, Kind.SCAN)

    @classmethod
    def default(cls, problem: Matched) -> Self:
        rows = problem.rows
        vectors = 1 if rows.function is RowFunction.LOGCUMSUMEXP else 4  # It is bound by arithmetic.
        wanted = problem.chip.multiprocessors * _WARPS_THAT_FILL * WARP // 2
        parts = wanted // max(upper(rows.outer * rows.inner), 1)
        # Parts read the operand twice, which a few more threads do not make up for.
        is_divided = rows.inner != 1 and parts >= 4
        return cls(vectors, min(power_of_two(parts), _MOST_PARTS) if is_divided else 1, quick=False)

    def check(self, problem: Matched) -> None:
        super().check(problem)
        one_of("vectors", self.vectors, (1, 2, 4))
        within("parts", self.parts, 1, 1 if problem.rows.inner == 1 else _MOST_PARTS)

    def apply(self, problem: Matched) -> tuple[Stmt, ...]:
        if problem.rows.inner != 1:
            return self._columns(problem)
        fills_chip = problem.fewest_outer >= problem.chip.multiprocessors * _WARPS_THAT_FILL
        if fills_chip or upper(problem.rows.length) <= _LONGEST_WARP_ROW:
            return self._rows(problem)
        return self._tiles(problem)

    def _rows(self, problem: Matched) -> tuple[Stmt, ...]:
        needed = power_of_two(ceil_div(upper(problem.rows.length), SCAN_VECTOR))
        lanes = min(needed, WARP)
        tile = problem.call("scan_rows", [THREADS, lanes, min(needed // lanes, self.vectors)])
        return (self.kernel(ceil_div(problem.rows.outer, THREADS // lanes), tile),)

    def _tiles(self, problem: Matched) -> tuple[Stmt, ...]:
        rows = problem.rows
        tiles = _tile_count(rows.length, THREADS * self.vectors * SCAN_VECTOR)
        # A ticket counter, and then a word for each half of a word of each tile's total.
        flags = [] if tiles == 1 else [words("flags", 1 + rows.outer * tiles * 2 * problem.total_words)]
        tile = problem.call("scan_tiles", [THREADS, self.vectors], [shared_room("room"), *flags], tiles=tiles)
        return (*map(self.clearing, flags), self.kernel(rows.outer * tiles, tile))

    def _columns(self, problem: Matched) -> tuple[Stmt, ...]:
        parts = problem.parts(self.parts, _SHORTEST_PART)
        workers = problem.rows.outer * parts * problem.rows.inner
        totals = [] if parts == 1 else [words("totals", workers * problem.total_words)]
        return tuple(
            self.kernel(
                ceil_div(workers, THREADS),
                problem.call("scan_columns", [THREADS, stores], totals, parts=parts),
            )
            for stores in ((False, True) if totals else (True,))
        )


@dataclass(frozen=True)
class Compact(PrimitiveSchedule):
    """A block has so many `warps`, and each thread tests one vector of flags."""

    recipe = "compact"
    warps: int

    @classmethod
    def match(cls, region: Region, chip: Chip) -> Matched:
        return match_primitive(region, chip, Kind.COMPACTION)

    @classmethod
    def default(cls, problem: Matched) -> Self:
        return cls(16, quick=False)

    def check(self, problem: Matched) -> None:
        super().check(problem)
        one_of("warps", self.warps, (4, 8, 16, 32))

    def apply(self, problem: Matched) -> tuple[Stmt, ...]:
        threads = self.warps * WARP
        length = threads * COMPACTION_VECTOR
        tiles = _tile_count(problem.rows.length, length)
        flags = [] if tiles == 1 else [words("flags", 1 + 2 * tiles)]
        tile = problem.call(
            "compact_tiles", [threads], [shared_room("room", 2 * length), *flags], tiles=tiles
        )
        return (*map(self.clearing, flags), self.kernel(tiles, tile, threads))


def _tile_count(length: Index, size: int) -> Index:
    """An empty row has a tile too, since a compaction stores a count even for that."""
    return 1 if upper(length) <= size else maximum(ceil_div(length, size), 1)
