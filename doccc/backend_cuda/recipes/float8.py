"""Contractions of 8-bit floats on Hopper, at twice the rate of 16-bit ones."""

from dataclasses import dataclass, replace

from doccc.backend_cuda.recipes.deep import DeepTiles
from doccc.backend_cuda.recipes.operands import Operands, operands_of
from doccc.ir.addressing import volume
from doccc.ir.expr import Load
from doccc.ir.index import upper
from doccc.ir.kinds import Contraction
from doccc.ir.program import Region
from doccc.ir.types import DType

_LEAST_DEPTH = 128  # one step. Shallower products gain nothing for their coarser sums


@dataclass(frozen=True)
class Float8Tiles(DeepTiles):
    """The tensor cores keep only 14 bits of these sums, so each step's are promoted at any depth."""

    recipe = "warpgroup_fp8"
    needs = f"two factors stored as e4m3 that TMA can read, and a depth of at least {_LEAST_DEPTH}"

    @classmethod
    def operands_of(cls, region: Region, contraction: Contraction) -> Operands | None:
        factors = (contraction.left, contraction.right)
        if not all(isinstance(factor, Load) and factor.buffer.dtype is DType.E4M3 for factor in factors):
            return None
        if upper(volume(contraction.depth)) < _LEAST_DEPTH:
            return None
        anchor, *epilogue = region.nests
        return operands_of(Region((replace(anchor, multiply=DType.E4M3), *epilogue)))
