"""How a kernel's threads share out a tile.

In a scheduled region the axis named `i` runs over a tile's rows, and those named `j` and `e` over its
columns. Both are spread over the threads. A LOCAL buffer is then a few registers of each thread, and any
other axis of a nest is a plain loop.
"""

from abc import abstractmethod
from dataclasses import dataclass, field, replace

from doccc.backend_cuda.chip import Chip
from doccc.ir.index import Axis, Index, ceil_div, upper
from doccc.ir.operations import Op
from doccc.ir.program import Loop, Region
from doccc.schedule.legality import require
from doccc.schedule.recipe import Schedule

ROW = "i"
COLUMNS = ("j", "e")
RANK = "rank"  # a block's place in its cluster
WARP = 32
WARPGROUP = 128
REGISTERS = 65536
PRODUCER_REGISTERS = 40
QUICK_FUNCTIONS = (Op.EXP, Op.ERF, Op.TANH)


@dataclass(frozen=True)
class ThreadLayout:
    """`per_row` neighbouring threads share each row, and take turns at `vector` neighbouring columns.

    `matrix` lays rows out as the tensor cores do. `producers` are further threads that only drive the copy
    engine. With those, each of the `resident` blocks on a multiprocessor goes on from tile to tile, unless it
    is one of the `split` blocks of a cluster. A pipeline has `stages` buffers, and may be `unrolled`.
    No thread has more than `max_registers`, unless that is zero.
    """

    threads: int
    per_row: int
    vector: int
    matrix: bool = False
    stages: int = 1
    producers: int = 0
    resident: int = 1
    split: int = 1
    unrolled: bool = False
    max_registers: int = 0

    @property
    def block_threads(self) -> int:
        return self.threads + self.producers

    @property
    def is_persistent(self) -> bool:
        return bool(self.producers) and self.split == 1

    @property
    def entry_registers(self) -> int:
        """The most that each thread may have as the kernel starts."""
        warps_per_scheduler = ceil_div(self.block_threads * self.resident, WARPGROUP)
        return min(REGISTERS // WARPGROUP // warps_per_scheduler // 8 * 8, self.max_registers or 248)

    @property
    def registers(self) -> int:
        """The most that each of `threads` may use. A whole warpgroup of producers hands over its own."""
        if self.producers != WARPGROUP:
            return self.entry_registers
        groups = self.threads // WARPGROUP
        return min((self.entry_registers * (groups + 1) - PRODUCER_REGISTERS) // groups // 8 * 8, 240)

    @property
    def of_fragments(self) -> "ThreadLayout":
        """The same threads, with a tile's elements shared out as the tensor cores hold their sums."""
        return replace(self, per_row=4, vector=2, matrix=True, split=1)

    def row(self, thread: Index, turn: Index) -> Index:
        """The row that `thread` has on its `turn`."""
        if self.matrix:
            return turn // 2 * (self.threads // 2) + thread // WARP * 16 + turn % 2 * 8 + thread % WARP // 4
        owner = Axis(RANK, self.split) % owners(self.split)
        return (turn + owner) * (self.threads // self.per_row) + thread // self.per_row

    def turns(self, axis: Axis) -> int:
        """How many rows, or vectors of columns, each thread has along `axis`."""
        rows_at_once = self.threads // self.per_row * owners(self.split)
        at_once = rows_at_once if axis.name == ROW else self.per_row * self.vector
        assert upper(axis.extent) % at_once == 0, "a tile is a whole number of turns"
        return upper(axis.extent) // at_once


def owners(split: int) -> int:
    """How many of a cluster's blocks receive the sums of some rows, and run their epilogue."""
    return 1 << split.bit_length() - 1


def cluster_slot_bytes(rows: int, columns: int, split: int) -> int:
    """The shared memory in which an owner receives them, as `doccc::ClusterSum` lays it out."""
    return split * rows // owners(split) * (columns + 16) * 4 if split > 1 else 0


@dataclass(frozen=True)
class CudaSchedule(Schedule[Chip]):
    """`quick` lets exp, erf, tanh and sigmoid err as much as rounding a contraction's factors does."""

    quick: bool = field(kw_only=True)

    @property
    @abstractmethod
    def layout(self) -> ThreadLayout: ...

    def layout_for(self, loop: Loop) -> ThreadLayout:
        """The layout of one of the region's kernels."""
        return self.layout

    def check(self, region: Region, chip: Chip) -> None:
        is_rounded = any(nest.multiply for nest in region.nests)
        require(
            is_rounded or not self.quick, "quick must be false where no factor is rounded to tf32 or 16 bits"
        )

    def spare_registers(self, region: Region, wanted: int) -> int:
        """As many of `wanted` as the limit leaves over."""
        if not self.max_registers:
            return wanted
        return min(wanted, max(self.max_registers - self.registers_needed(region), 0))
