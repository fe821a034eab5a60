"""Contractions on Hopper that are too deep for the tensor cores' own accumulator."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from doccc.backend_cuda.recipes.operands import Operands, operands_of
from doccc.backend_cuda.recipes.promotion import Promotion, would_drift
from doccc.backend_cuda.recipes.warpgroup import WarpgroupTiles
from doccc.ir.index import Axis
from doccc.ir.kinds import Contraction
from doccc.ir.program import Loop, LoopKind, Region, Stmt, Tile


@dataclass(frozen=True)
class DeepTiles(WarpgroupTiles):
    """Each step's products are promoted, so a tile takes twice the registers."""

    recipe = "warpgroup_deep"
    accumulators = 2
    needs = "tf32 or 16-bit operands that TMA can read, and a depth too long for `warpgroup`"

    @classmethod
    def operands_of(cls, region: Region, contraction: Contraction) -> Operands | None:
        return operands_of(region) if would_drift(contraction.nest) else None

    def main_loop(self, step: Axis, copies: Sequence[Tile], products: Sequence[Tile]) -> tuple[Stmt, ...]:
        promotion = Promotion(products[0].nest.buffer, products[0].nest.axes, step.extent)
        own = (replace(tile, body=replace(tile.body, buffer=promotion.step_accumulator)) for tile in products)
        each_step: tuple[Stmt, ...] = (*copies, *own, *promotion.end_of_step)
        return promotion.start, Loop(step, LoopKind.PIPELINED, each_step, stages=self.stages)
