"""The problem that the CPU's contraction recipes share."""

from dataclasses import dataclass
from functools import cached_property

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.microkernel import Microkernel
from doccc.backend_cpu.recipes.tile_model import GemmSizes
from doccc.schedule.problems import ContractionProblem


@dataclass(frozen=True)
class GemmProblem(ContractionProblem[Chip]):
    @cached_property
    def microkernel(self) -> Microkernel:
        return Microkernel.of(self.contraction.nest, self.chip)

    @cached_property
    def gemm(self) -> GemmSizes:
        """The contraction as the cost model sees it, if it is computed directly."""
        return GemmSizes.of(self.region, self.contraction, self.chip)
