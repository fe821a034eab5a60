"""Split-K on the CPU: each thread takes its own parts of a deep, narrow product, which stay in its cache."""

from dataclasses import dataclass
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.blocks import Blocks
from doccc.backend_cpu.recipes.contraction import Panels
from doccc.backend_cpu.recipes.operands import is_streamed
from doccc.ir.addressing import volume
from doccc.ir.index import ceil_div, upper
from doccc.ir.kinds import is_constant
from doccc.schedule.problems import ContractionProblem
from doccc.schedule.split_k import SplitK

_SHALLOWEST = 1 << 14
_MOST_RESULTS = 128 * 128
_SHORTEST_PART = 512
_MOST_PARTS = 256
_MANY_COLUMNS = 512


@dataclass(frozen=True)
class CpuSplitK(SplitK):
    recipes = (Panels, Blocks)

    @classmethod
    def default(cls, problem: ContractionProblem[Chip]) -> Self | None:
        """Packed weights stream well without it, and so does a factor that meets only one row."""
        found = problem.contraction
        depth, results = upper(volume(found.depth)), upper(volume(found.nest.axes))
        if depth < _SHALLOWEST or results > _MOST_RESULTS or is_constant(found.right) or not found.rows:
            return None
        if is_streamed(found) and upper(volume(found.columns)) >= _MANY_COLUMNS:
            return None  # Threads share its columns, and each packs its own.
        return cls(max(ceil_div(depth, _MOST_PARTS), _SHORTEST_PART))

    @classmethod
    def candidates(cls, problem: ContractionProblem[Chip]) -> list[Self]:
        return [cls.default(problem) or cls(upper(volume(problem.contraction.depth)) // 2)]
