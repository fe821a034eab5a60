"""Contractions for every GPU and every operand: all threads copy, and each warp multiplies its own rows.

An operand may be any expression, since a thread can compute what it cannot copy.
"""

from dataclasses import dataclass
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import (
    filled,
    is_quick,
    preloaded,
    round_up,
    shared_copy,
)
from doccc.backend_cuda.recipes.contraction import (
    COLUMN_UNIT,
    Depth,
    Tiling,
    epilogue_vector,
    has_weights,
    operand_row,
    tiled_contraction,
)
from doccc.backend_cuda.team import WARP, CudaSchedule, Team
from doccc.ir.addressing import stride, volume
from doccc.ir.expr import Expr, Load, Space
from doccc.ir.index import Axis, upper
from doccc.ir.program import Loop, LoopKind, Nest, Region, Stmt, Tile
from doccc.ir.types import DType
from doccc.passes.classify import Contraction, row_axes
from doccc.schedule.tiling import tile_count

_STEP_BYTES = 128
_LONGEST_SINGLE_STEP = 200
_PRELOAD_REGISTERS = 48


@dataclass(frozen=True)
class WarpTiles(CudaSchedule):
    """A tile has 16 rows for each warp and slab. A step takes `depth` elements, `stages` steps in flight."""

    recipe = "warp"

    warps: int
    slabs: int
    columns: int
    depth: int
    stages: int
    vector: int
    resident: int

    @property
    def team(self) -> Team:
        return Team(
            self.warps * WARP, 4, self.vector, matrix=True, stages=self.stages, resident=self.resident
        )

    @classmethod
    def default(cls, region: Region, chip: Chip) -> Self | None:
        contraction = tiled_contraction(region)
        if contraction is None:
            return None
        size = (contraction.nest.multiply or contraction.nest.value.dtype).size
        length = max(upper(volume(contraction.depth)), 1)
        width = round_up(upper(volume(contraction.columns)), COLUMN_UNIT)
        widest = {2: 128, 4: 128 if contraction.nest.multiply else 64, 8: 32}[size]
        tiles = [(4, 2, 128), (4, 2, 64), (4, 1, 64), (4, 1, 32), (2, 1, 32)]
        tiles = [(w, s, width if row_axes(region) else min(n, width)) for w, s, n in tiles if n <= widest]
        tiles = [tile for tile in tiles if tile[1] == 1 or tile[2] <= widest]
        depth = min(_STEP_BYTES // size, round_up(length, 32 // size))

        # A short depth of scattered elements is one step with a row to each thread. Every offset from the row's
        # first element is then a constant.
        is_scattered = not _runs_along(contraction.left, contraction.depth[-1], 16 // size)
        whole = round_up(length, 32 // size)
        if is_scattered and length <= _LONGEST_SINGLE_STEP and tiles[0][1] == 2:
            tile = (4, 2, width if row_axes(region) else min(width, 64))
            if (128 + tile[2]) * whole * size <= chip.shared_bytes_for(1):
                tiles, depth = [tile], whole

        def blocks(tile: tuple[int, int, int]) -> int:
            counts = tile_count(contraction.rows, 16 * tile[0] * tile[1]) * tile_count(
                contraction.columns, tile[2]
            )
            return upper(volume(contraction.batch) * counts)

        warps, slabs, columns = next(
            (t for t in tiles if blocks(t) >= chip.multiprocessors * 3 // 4), tiles[-1]
        )
        stage_bytes = (16 * warps * slabs + columns) * depth * size
        stages = max(min(-(-length // depth) + 1, 4, (96 << 10) // stage_bytes), 2)
        return cls(
            warps,
            slabs,
            columns,
            depth,
            stages,
            epilogue_vector(region, contraction),
            1,
            quick=is_quick(region),
        )

    def apply(self, region: Region, chip: Chip) -> tuple[Stmt, ...]:
        contraction = tiled_contraction(region)
        assert contraction
        tiling = Tiling(region, contraction, 16 * self.warps * self.slabs, self.columns, self.vector)
        depth = Depth((), contraction.depth, self.depth)
        step = Axis("step", depth.steps)
        i, j, k, spans = tiling.i, tiling.j, depth.axis, depth.spans(step if step.extent != 1 else 0)
        dtype = staged_type(contraction.nest)

        left = shared_copy("left", (i, k), tiling.left(spans), dtype)
        packing: tuple[Nest, ...] = ()
        if has_weights(contraction):
            nest, packed = tiling.packed_weights(depth, contraction.nest.multiply or dtype)
            packing = (nest,)
            right = shared_copy("right", (j, k), tiling.weights(packed, depth, step), packed.dtype)
            right_factor = right.buffer[operand_row(j, self.vector), k]
        else:
            axes = (k, j) if _has_columns_last(contraction) else (j, k)
            right = shared_copy("right", axes, tiling.right(spans), dtype)
            right_factor = right.buffer[axes]
        product = Tile(instruction_for(contraction.nest), tiling.product(left.buffer[i, k], right_factor, k))

        early, epilogue = preloaded(tiling.epilogue, self.team, _PRELOAD_REGISTERS, [Space.CONSTANT])
        steps = Loop(step, LoopKind.PIPELINED, (right, left, product))
        body = (*early, filled(tiling.sums, (i, j), 0), steps, *epilogue)
        return (*packing, Loop(tiling.block, LoopKind.PARALLEL, body))


def instruction_for(nest: Nest) -> str:
    return "mma" if nest.multiply else "fma"


def staged_type(nest: Nest) -> DType:
    """Float32 is copied as it is, and rounded to tf32 on its way to the tensor cores."""
    return nest.multiply if nest.multiply in (DType.F16, DType.BF16) and nest.multiply else nest.value.dtype


def _runs_along(factor: Expr, axis: Axis, length: int) -> bool:
    return isinstance(factor, Load) and stride(factor.address, axis) == 1 and axis.extent % length == 0


def _has_columns_last(contraction: Contraction) -> bool:
    return _runs_along(contraction.right, contraction.columns[-1], 1)
