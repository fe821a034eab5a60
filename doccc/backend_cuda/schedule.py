"""What the CUDA recipes share: their base class, and the registers and shared memory of a thread layout."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.constants import CLUSTER_ROW_PADDING
from doccc.ir.index import Axis, ceil_div
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.products import BYTES
from doccc.ir.program import Region
from doccc.ir.threads import ThreadLayout, owners
from doccc.ir.types import DType
from doccc.schedule.legality import require
from doccc.schedule.problems import Problem
from doccc.schedule.recipe import Schedule

WARPGROUP = 128
REGISTERS = 65536  # of a multiprocessor
PRODUCER_REGISTERS = 40
SECTOR_BYTES = 32  # the least that the memory system moves
QUICK_FUNCTIONS = (Op.EXP, Op.ERF, Op.TANH)
_REGISTER_UNIT = 8  # in which the hardware hands them out
_MOST_ENTRY_REGISTERS = 248
_MOST_CONSUMER_REGISTERS = 240


def entry_registers(layout: ThreadLayout) -> int:
    """The most that each thread may have as the kernel starts."""
    warps_per_scheduler = ceil_div(layout.block_threads * layout.resident, WARPGROUP)
    share = REGISTERS // WARPGROUP // warps_per_scheduler
    return min(share - share % _REGISTER_UNIT, layout.max_registers or _MOST_ENTRY_REGISTERS)


def consumer_registers(layout: ThreadLayout) -> int:
    """The most that each thread that computes may use. A whole warpgroup of producers hands over its own."""
    if layout.producers != WARPGROUP:
        return entry_registers(layout)
    groups = layout.threads // WARPGROUP
    share = (entry_registers(layout) * (groups + 1) - PRODUCER_REGISTERS) // groups
    return min(share - share % _REGISTER_UNIT, _MOST_CONSUMER_REGISTERS)


def cluster_slot_bytes(rows: int, columns: int, split: int) -> int:
    """The shared memory in which a block of a cluster receives sums, as `doccc::ClusterSum` lays it out."""
    if split == 1:
        return 0
    owned_rows, pitch = rows // owners(split), columns + CLUSTER_ROW_PADDING
    return split * owned_rows * pitch * DType.F32.size


def is_inexact(nest: Nest, region: Region) -> bool:
    """Whether the nest is a product that rounds its factors, or of bytes with only narrow results."""
    if nest.multiplies_bytes:
        return all(buffer.dtype.is_half or buffer.dtype in BYTES for buffer in region.outputs)
    return nest.multiply is not None


Matched = TypeVar("Matched", bound=Problem[Chip])


@dataclass(frozen=True)
class CudaRecipe(Schedule[Matched]):
    """`quick` lets exp, erf, tanh and sigmoid err as much as rounding a contraction's factors does."""

    quick: bool = field(kw_only=True)

    def check(self, problem: Matched) -> None:
        is_rounded = any(is_inexact(nest, problem.region) for nest in problem.region.nests)
        require(
            is_rounded or not self.quick, "quick must be false where no factor is rounded to tf32 or 16 bits"
        )


@dataclass(frozen=True)
class CudaSchedule(CudaRecipe[Matched]):
    """A recipe that lays out a block's threads itself, rather than leave its kernels to other recipes."""

    @property
    @abstractmethod
    def layout(self) -> ThreadLayout:
        """The threads of a block, before any axis is bound to them."""

    def bind(self, rows: Sequence[Axis], columns: Sequence[Axis]) -> ThreadLayout:
        """The layout for the parallel loop of a kernel whose tiles have these axes."""
        return replace(
            self.layout,
            rows=tuple(axis.name for axis in rows),
            columns=tuple(axis.name for axis in columns),
            max_registers=self.max_registers,
        )

    def spare_registers(self, problem: Matched, wanted: int) -> int:
        """As many of `wanted` as the limit leaves over."""
        if not self.max_registers:
            return wanted
        return min(wanted, max(self.max_registers - self.registers_needed(problem), 0))
