"""Split-K across the whole GPU, for products too narrow for the eight blocks of a cluster to fill it."""

from dataclasses import dataclass
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.columns import Columns
from doccc.backend_cuda.recipes.common import is_quick
from doccc.backend_cuda.recipes.contraction import tiled_contraction
from doccc.backend_cuda.recipes.deep import DeepTiles
from doccc.backend_cuda.recipes.elements import Elements
from doccc.backend_cuda.recipes.rows import Rows
from doccc.backend_cuda.recipes.split_factors import streams_weights
from doccc.backend_cuda.recipes.warp import WarpTiles
from doccc.backend_cuda.recipes.warpgroup import WarpgroupTiles
from doccc.backend_cuda.schedule import CudaRecipe
from doccc.ir.addressing import volume
from doccc.ir.index import ceil_div, upper
from doccc.ir.nests import Nest
from doccc.schedule.problems import ContractionProblem
from doccc.schedule.split_k import SplitK
from doccc.schedule.tiling import tile_count

_TILE = 64  # rows and columns
_SHALLOWEST = 8192  # below which a further kernel costs more than it gains
_SHORTEST_PART = 256
_FEWEST_PARTS = 4
# Where Hopper's own recipes can share out the depth within a cluster, which takes no further kernel.
_FEWEST_PARTS_BEYOND_CLUSTERS = 16
_DEPTH_OF_A_CLUSTER = 8 * 64


class _WarpTilesOfParts(WarpTiles):
    def promotes(self, product: Nest) -> bool:
        """Like parts drift alike, so in float32 their errors would not cancel."""
        return not product.multiply or super().promotes(product)


@dataclass(frozen=True)
class GpuSplitK(SplitK, CudaRecipe[ContractionProblem[Chip]]):
    """Narrow factors are used too few times to repay being split, so `warpgroup_fp32` takes no part."""

    recipes = (WarpgroupTiles, DeepTiles, _WarpTilesOfParts, Columns, Rows, Elements)

    @classmethod
    def default(cls, problem: ContractionProblem[Chip]) -> Self | None:
        found, chip = problem.contraction, problem.chip
        depth = upper(volume(found.depth))
        is_streamed = streams_weights(found)
        if not tiled_contraction(problem.region) or (depth < _SHALLOWEST and not is_streamed):
            return None
        tiles = upper(volume(found.batch) * tile_count(found.rows, _TILE) * tile_count(found.columns, _TILE))
        # A block of `warp` has few threads, so a multiprocessor needs two of them to stay busy.
        blocks = chip.multiprocessors * (1 if chip.is_hopper and found.nest.multiply else 2)
        parts = min(blocks // max(tiles, 1), depth // _SHORTEST_PART)
        has_clusters = chip.is_hopper and not is_streamed and volume(found.depth) % _DEPTH_OF_A_CLUSTER == 0
        if parts < (_FEWEST_PARTS_BEYOND_CLUSTERS if has_clusters else _FEWEST_PARTS):
            return None
        return cls(ceil_div(depth, parts), quick=is_quick(problem.region))

    @classmethod
    def candidates(cls, problem: ContractionProblem[Chip]) -> list[Self]:
        halves = cls(upper(volume(problem.contraction.depth)) // 2, quick=is_quick(problem.region))
        return [cls.default(problem) or halves]

    def check(self, problem: ContractionProblem[Chip]) -> None:
        CudaRecipe.check(self, problem)
        super().check(problem)
