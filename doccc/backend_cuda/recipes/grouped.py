"""Grouped GEMM on a GPU. With one row in a tile it is a GEMV for each choice, as decoding wants."""

from dataclasses import dataclass, replace
from typing import Any, Self

from doccc.backend_cuda.recipes.common import is_quick
from doccc.backend_cuda.recipes.gemv import Gemv
from doccc.backend_cuda.recipes.packed import PackedTiles
from doccc.backend_cuda.recipes.warp import WarpTiles
from doccc.backend_cuda.schedule import CudaRecipe
from doccc.ir.index import ceil_div, upper
from doccc.schedule.grouped import Grouped, GroupedProblem
from doccc.schedule.recipe import Schedule


@dataclass(frozen=True)
class GpuGrouped(Grouped, CudaRecipe[GroupedProblem]):
    recipes = (PackedTiles, Gemv, WarpTiles)
    heights = (1, 16, 32, 64)  # A taller tile's two sets of sums leave no room for a second block.
    rows_to_repay = 64

    @classmethod
    def of(cls, rows: int, problem: GroupedProblem) -> Self:
        return cls(rows, quick=is_quick(problem.region))

    def check(self, problem: GroupedProblem) -> None:
        CudaRecipe.check(self, problem)
        super().check(problem)

    def delegate(self, problem: GroupedProblem) -> tuple[Schedule[Any], Any]:
        """One tile has only its share of the multiprocessors to fill."""
        region = problem.of_one_tile(self.rows)
        share = ceil_div(problem.chip.multiprocessors, upper(problem.tiles(self.rows).extent))
        default = self.first_default(region, replace(problem.chip, multiprocessors=share))
        record, tile = replace(default, max_registers=self.max_registers), default.match(region, problem.chip)
        if isinstance(record, WarpTiles):
            record = record.by_warpgroups(tile) or record
        record.check(tile)
        return record, tile
