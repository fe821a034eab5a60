"""The recipe for sorts and top-k. Its microkernels are in device/sort.cuh and device/radix_sort.cuh.

A row that fits one block goes through a bitonic network. If only the first few of a longer row are wanted,
radix selection shortens it until it fits. Any other row takes a radix sort.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import power_of_two
from doccc.backend_cuda.recipes.primitives import THREADS, Matched, PrimitiveSchedule, shared_room
from doccc.ir.expr import Buffer
from doccc.ir.index import Index, ceil_div, upper
from doccc.ir.kinds import Kind
from doccc.ir.nests import Nest
from doccc.ir.program import Region, Stmt
from doccc.ir.threads import WARP
from doccc.ir.types import DType
from doccc.schedule.legality import one_of
from doccc.schedule.primitives import DIGIT_VALUES, match_primitive, words

_WORD_BYTES, _COUNT_BYTES = DType.U64.size, DType.U32.size
_WORDS_OF_A_BLOCK = 8192  # the entries that it holds at once, in 64 KiB of shared memory
_NETWORK_ITEMS = 8
_FEWEST_NETWORK_THREADS = 128
_LONGEST_UNSELECTED = 1024  # the network sorts so many as fast as a second kernel starts
_SELECTION_GAIN = 4  # a tile is at least so many times as long as the entries that are selected from it
_RADIX_THREADS = 512
_ITEMS = (4, 8, 16)


@dataclass(frozen=True)
class Sort(PrimitiveSchedule):
    """In a radix sort, each thread holds up to so many `items`."""

    recipe = "sort"
    items: int

    @classmethod
    def match(cls, region: Region, chip: Chip) -> Matched:
        return match_primitive(region, chip, Kind.SORT)

    @classmethod
    def default(cls, problem: Matched) -> Self:
        """The largest tiles that leave few multiprocessors idle."""
        elements = upper(problem.rows.outer * problem.rows.length)
        each = ceil_div(elements, problem.chip.multiprocessors * _RADIX_THREADS)
        items = next((items for items in _ITEMS if items >= each), _ITEMS[-1])
        return cls(_ITEMS[0] if _ends_in_network(problem) else items, quick=False)

    def check(self, problem: Matched) -> None:
        super().check(problem)
        one_of("items", self.items, _ITEMS[:1] if _ends_in_network(problem) else _ITEMS)

    def apply(self, problem: Matched) -> tuple[Stmt, ...]:
        return tuple(self._in_blocks(problem) if _ends_in_network(problem) else self._radix_sort(problem))

    def _in_blocks(self, problem: Matched) -> Iterator[Stmt]:
        rows, size = problem.rows, problem.rows.length
        candidates: list[Buffer] = []
        level = 0
        while upper(size) > _LONGEST_UNSELECTED and _selects(problem, upper(size)):
            length = min(power_of_two(upper(size)), _capacity(problem))
            threads = max(length * problem.entry_words // _ITEMS[-1], THREADS)
            tiles = 1 if upper(size) <= length else ceil_div(size, length)
            chosen = words(f"candidates{level}", rows.outer * tiles * rows.count * problem.entry_words)
            scratch = [shared_room("counts", DIGIT_VALUES * _COUNT_BYTES), chosen, *candidates]
            tile = problem.call(
                "select_in_tiles", [threads, length // threads], scratch, size=size, tiles=tiles
            )
            yield self.kernel(rows.outer * tiles, tile, threads)
            size, candidates, level = tiles * rows.count, [chosen], level + 1
        yield self._network(problem, size, candidates)

    def _network(self, problem: Matched, size: Index, candidates: list[Buffer]) -> Stmt:
        length = power_of_two(upper(size))
        items = min(length, _NETWORK_ITEMS)
        per_row = length // items
        threads = max(per_row, _FEWEST_NETWORK_THREADS)
        # Within a warp only the positions go through shared memory, and those with some padding.
        room = shared_room(
            "room", threads * items * _WORD_BYTES * (problem.entry_words if per_row > WARP else 1)
        )
        tile = problem.call("sort_rows", [threads, per_row, items], [room, *candidates], size=size)
        return self.kernel(ceil_div(problem.rows.outer, threads // per_row), tile, threads)

    def _radix_sort(self, problem: Matched) -> Iterator[Stmt]:
        rows, threads = problem.rows, _RADIX_THREADS
        items = min(self.items, _capacity(problem) // threads)
        tiles = ceil_div(rows.length, threads * items)
        flags = words(
            "flags", DIGIT_VALUES * (1 + rows.outer * problem.passes * (1 + tiles)), dtype=DType.U32
        )
        lists = words("lists", 2 * rows.outer * rows.length * problem.entry_words)
        yield self.clearing(flags)

        counts = shared_room("counts", problem.passes * DIGIT_VALUES * _COUNT_BYTES)
        tile = problem.call("count_digits", [threads, items], [counts, flags], tiles=tiles)
        yield self.kernel(rows.outer * tiles, tile, threads)

        entry_bytes = threads * items * problem.entry_words * _WORD_BYTES
        room = shared_room("room", entry_bytes + (threads // WARP + 1) * DIGIT_VALUES * _COUNT_BYTES)
        for digit in range(problem.passes):
            tile = problem.call("scatter_digits", [threads, items, digit], [room, flags, lists], tiles=tiles)
            yield self.kernel(rows.outer * tiles, tile, threads)


def in_default_sort(nest: Nest, chip: Chip) -> tuple[Stmt, ...]:
    """The kernels of a sort that another recipe needs."""
    problem = Sort.match(Region((nest,)), chip)
    return Sort.default(problem).apply(problem)


def _capacity(problem: Matched) -> int:
    return _WORDS_OF_A_BLOCK // problem.entry_words


def _selects(problem: Matched, size: int) -> bool:
    return _SELECTION_GAIN * upper(problem.rows.count) <= min(size, _capacity(problem))


def _ends_in_network(problem: Matched) -> bool:
    length = upper(problem.rows.length)
    return length <= _capacity(problem) or _selects(problem, length)
