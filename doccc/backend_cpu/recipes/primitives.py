"""The recipes for sorts, scans and compactions. Their microkernels are in sort.h, scan.h and compact.h."""

from dataclasses import dataclass
from typing import Self, TypeAlias

from doccc.backend_cpu.chip import Chip
from doccc.ir.expr import Space
from doccc.ir.index import Axis, Index, ceil_div, upper
from doccc.ir.kinds import Kind
from doccc.ir.primitives import RowFunction
from doccc.ir.program import Loop, Region, Stmt, Tile
from doccc.ir.types import DType
from doccc.schedule.cutting import even_size
from doccc.schedule.legality import require, within
from doccc.schedule.primitives import DIGIT_VALUES, PrimitiveProblem, in_steps, match_primitive, words
from doccc.schedule.recipe import Schedule

_Problem: TypeAlias = PrimitiveProblem[Chip]

_MOST_ROWS = 1 << 20
_MOST_PARTS = 256
_STEPS_OF_A_CORE = 4  # so that a thread that is late can leave some of its steps to the others

_SORTED_IN_A_STEP = 1 << 12  # elements
_SHORTEST_SORTED_PART = 1 << 13
_LONGEST_UNDIVIDED_ROW = 1 << 20  # each thread has scratch memory for all of such a row
_SELECTION_GAIN = 16  # a part is at least so many times as long as the entries that are selected from it

_SCANNED_IN_A_STEP = 1 << 14
_MOST_COLUMNS = 1024  # kMostScannedColumns
_FEWEST_COLUMNS = 64
_SHORTEST_COMPACTED_PART = 1 << 15


@dataclass(frozen=True)
class Sort(Schedule[_Problem]):
    """A step sorts `rows` whole rows. With several `parts`, so many steps share each long row instead.

    They then select from their parts if only a row's first few are wanted, and else share a radix sort.
    """

    recipe = "sort"
    has_tiles = False
    rows: int
    parts: int

    @classmethod
    def match(cls, region: Region, chip: Chip) -> _Problem:
        return match_primitive(region, chip, Kind.SORT)

    @classmethod
    def default(cls, problem: _Problem) -> Self:
        length, cores = upper(problem.rows.length), problem.chip.cores
        # Selecting in parts adds hardly any work, but a shared radix sort counts the digits in every pass.
        enough_rows = cores * (_STEPS_OF_A_CORE if _selects(problem) else 1)
        has_few_rows = cores > 1 and problem.fewest_outer < enough_rows
        if length >= 2 * _SHORTEST_SORTED_PART and (has_few_rows or length > _LONGEST_UNDIVIDED_ROW):
            parts = max(
                ceil_div(2 * enough_rows, problem.fewest_outer), ceil_div(length, _LONGEST_UNDIVIDED_ROW)
            )
            return cls(1, min(parts, _MOST_PARTS))
        return cls(max(_SORTED_IN_A_STEP // max(length, 1), 1), 1)

    def check(self, problem: _Problem) -> None:
        within("parts", self.parts, 1, _MOST_PARTS)
        within("rows", self.rows, 1, _MOST_ROWS)
        require(self.rows == 1 or self.parts == 1, "rows must be 1 where there are several parts")

    def apply(self, problem: _Problem) -> tuple[Stmt, ...]:
        if self.parts > 1:
            return self._selection(problem) if _selects(problem) else self._radix_sort(problem)
        rows = problem.rows
        room = words("room", 2 * upper(rows.length) * problem.entry_words, Space.LOCAL)
        tile = problem.call("sort_rows", scratch=[room], rows=self.rows)
        return (_kernel(ceil_div(rows.outer, self.rows), tile),)

    def _selection(self, problem: _Problem) -> tuple[Stmt, ...]:
        rows = problem.rows
        shortest = max(_SHORTEST_SORTED_PART, _SELECTION_GAIN * upper(rows.count))
        parts = problem.parts(self.parts, shortest)
        longest = max(2 * shortest, ceil_div(upper(rows.length), self.parts), self.parts * upper(rows.count))
        scratch = [
            words("candidates", rows.outer * parts * rows.count * problem.entry_words),
            words("room", 2 * longest * problem.entry_words, Space.LOCAL),
        ]
        return (
            _kernel(rows.outer * parts, problem.call("select_in_part", scratch=scratch, parts=parts)),
            _kernel(rows.outer, problem.call("sort_candidates", scratch=scratch, parts=parts)),
        )

    def _radix_sort(self, problem: _Problem) -> tuple[Stmt, ...]:
        rows, parts = problem.rows, problem.parts(self.parts, _SHORTEST_SORTED_PART)
        ranges = words("ranges", 2 * rows.outer * parts)
        scratch = [
            ranges,
            words("lists", 2 * rows.outer * rows.length * problem.entry_words),
            words("counts", rows.outer * parts * DIGIT_VALUES, dtype=DType.U32),
        ]
        passes = (
            problem.call(microkernel, scratch=scratch, parts=parts, digit=digit)
            for digit in range(problem.passes)
            for microkernel in ("count_digits", "scatter_digits")
        )
        tiles = (problem.call("find_range", scratch=[ranges], parts=parts), *passes)
        return tuple(_kernel(rows.outer * parts, tile) for tile in tiles)


def _selects(problem: _Problem) -> bool:
    return 2 * _SELECTION_GAIN * upper(problem.rows.count) <= upper(problem.rows.length)


@dataclass(frozen=True)
class Scan(Schedule[_Problem]):
    """A step takes `rows` indices of the axes before the scanned one, and `columns` of those after it.

    With several `parts` along the scanned axis, a kernel of its own first finds the total of each.
    """

    recipe = "scan"
    has_tiles = False
    rows: int
    columns: int
    parts: int

    @classmethod
    def match(cls, region: Region, chip: Chip) -> _Problem:
        return match_primitive(region, chip, Kind.SCAN)

    @classmethod
    def default(cls, problem: _Problem) -> Self:
        length, inner = (max(upper(size), 1) for size in (problem.rows.length, problem.rows.inner))
        cores, outer = problem.chip.cores, problem.fewest_outer
        widest = min(max(ceil_div(inner * outer, cores), _FEWEST_COLUMNS), _MOST_COLUMNS)
        columns = inner if inner <= widest else even_size(inner, widest, 16)
        steps = outer * ceil_div(inner, columns)
        is_divided = steps < cores and length * columns >= 4 * _SCANNED_IN_A_STEP and _may_divide(problem)
        if is_divided:
            return cls(1, columns, min(ceil_div(_STEPS_OF_A_CORE * cores, steps), _MOST_PARTS))
        return cls(max(_SCANNED_IN_A_STEP // (length * columns), 1), columns, 1)

    def check(self, problem: _Problem) -> None:
        within("rows", self.rows, 1, _MOST_ROWS)
        within("columns", self.columns, 1, _MOST_COLUMNS)
        within("parts", self.parts, 1, _MOST_PARTS if _may_divide(problem) else 1)

    def apply(self, problem: _Problem) -> tuple[Stmt, ...]:
        rows, parts = problem.rows, problem.parts(self.parts, max(_SCANNED_IN_A_STEP // self.columns, 1))
        steps = ceil_div(rows.outer, self.rows) * parts * ceil_div(rows.inner, self.columns)
        scratch = (
            [] if parts == 1 else [words("totals", rows.outer * parts * rows.inner * problem.total_words)]
        )
        return tuple(
            _kernel(
                steps,
                problem.call("scan", [stores], scratch, rows=self.rows, parts=parts, columns=self.columns),
            )
            for stores in ((False, True) if scratch else (True,))
        )


def _may_divide(problem: _Problem) -> bool:
    """A part's product can overflow, although a zero in an earlier part would have stopped that."""
    return not (problem.rows.function is RowFunction.CUMPROD and problem.rows.operand.dtype.is_float)


@dataclass(frozen=True)
class Compact(Schedule[_Problem]):
    """A step stores the positions in one of so many `parts`. A kernel of its own first counts them."""

    recipe = "compact"
    has_tiles = False
    parts: int

    @classmethod
    def match(cls, region: Region, chip: Chip) -> _Problem:
        return match_primitive(region, chip, Kind.COMPACTION)

    @classmethod
    def default(cls, problem: _Problem) -> Self:
        return cls(min(_STEPS_OF_A_CORE * problem.chip.cores, _MOST_PARTS))

    def check(self, problem: _Problem) -> None:
        within("parts", self.parts, 1, _MOST_PARTS)

    def apply(self, problem: _Problem) -> tuple[Stmt, ...]:
        parts = problem.parts(self.parts, _SHORTEST_COMPACTED_PART)
        scratch = [] if parts == 1 else [words("counts", self.parts)]
        return tuple(
            _kernel(parts, problem.call(microkernel, scratch=scratch, parts=parts))
            for microkernel in (("count_flags", "compact_flags") if scratch else ("compact_flags",))
        )


def _kernel(steps: Index, tile: Tile) -> Loop:
    return in_steps(Axis("step", steps), tile)
