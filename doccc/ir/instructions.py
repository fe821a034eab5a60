"""What recipes, emitters, cost models and remarks know of a matrix instruction.

Each back end lists its own in `instructions.py`. A tile that names one still means what its nest means.
"""

from dataclasses import dataclass
from enum import Enum

from doccc.ir.types import DType


class Fragment(Enum):
    """Which registers hold one instruction's accumulators."""

    VECTOR = "vector"  # one vector of a CPU thread holds neighbouring columns of a row
    WARP = "warp"  # a warp holds 16 rows: each lane has two of them, and two columns in every eight
    WARPGROUP = "warpgroup"  # four warps hold 16 rows each in that way, and multiply asynchronously


@dataclass(frozen=True)
class MatrixInstruction:
    """It adds the product of an M by K and a K by N matrix to M by N accumulators."""

    name: str  # as remarks give it
    left: DType
    right: DType
    accumulator: DType
    shape: tuple[int, int, int]  # M, N and K
    packing: int  # how many consecutive elements along K lie side by side in one lane
    fragment: Fragment
    microkernel: str  # its name in C++
    rate: float  # the instructions that a core or a multiprocessor starts in each cycle
    latency: int = 0  # the cycles until the next can use its accumulators, where a cost model needs that
    registers: int = 0  # the fewest that a GPU thread must have to issue it; on a CPU, its temporaries

    @property
    def label(self) -> str:
        """What the IR's text calls it."""
        if self.left.is_integer and self.left is not self.right:
            return f"{self.name}_{self.left}_{self.right}"
        return f"{self.name}_{self.right}"

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def columns(self) -> int:
        return self.shape[1]

    @property
    def depth(self) -> int:
        return self.shape[2]
