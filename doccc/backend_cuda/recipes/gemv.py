"""GEMV: one row times constant weights, whose time is that of reading the weights once.

Tensor cores would spend most of their shared memory on the 63 rows that are missing. Here the threads that
share a column load its weights into registers instead, before they wait for the kernel that gives the row.
"""

from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.instructions import LOAD_ONCE
from doccc.backend_cuda.recipes.common import is_quick, power_of_two, widest_vector
from doccc.backend_cuda.recipes.contraction import Depth, Tiling, epilogue_vector, has_weights, operand_row
from doccc.backend_cuda.recipes.rows import Rows, RowsProblem
from doccc.ir.addressing import extents, ravel, volume
from doccc.ir.expr import Load
from doccc.ir.index import ceil_div, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Region, Stmt, Tile
from doccc.ir.threads import WARP
from doccc.schedule.legality import Illegal, require

_STEP_BYTES = 128
_SHALLOWEST = 256
_MOST_VECTORS = 8  # of weights, that a thread holds
_THREADS, _MOST_THREADS = 128, 512
_THREADS_TO_FILL = 512  # one multiprocessor


@dataclass(frozen=True)
class GemvProblem(RowsProblem):
    """The region reads the weights that `packing` gives, once for each of at most `row_count` rows."""

    packing: Nest
    row_count: int


@dataclass(frozen=True)
class Gemv(Rows):
    """As for `rows`, where a row is the weights of one result.

    They are packed as for `warpgroup`, so that a product of many rows with the same weights shares them.
    """

    recipe = "gemv"
    preload_registers = 72

    @classmethod
    def match(cls, region: Region, chip: Chip) -> GemvProblem:
        found = region.contraction
        if found is None or not has_weights(found) or not found.nest.value.dtype.is_float:
            raise Illegal("it needs a product of floats with constant weights")
        require(not region.row_axes, "it cannot reduce its results")
        require(upper(volume(found.nest.all_axes)), "it cannot take an empty product")
        dtype, vector = found.nest.multiply or found.nest.value.dtype, epilogue_vector(region, found)
        require(dtype.size > 1, "it cannot take 8-bit floats")
        depth = Depth((), found.depth, _STEP_BYTES // dtype.size)
        packing, packed = Tiling(region, found, 1, 1, vector).packed_weights(depth, dtype)

        batch, column, k = (ravel(axes, extents(axes)) for axes in (found.batch, found.columns, found.depth))
        weight = packed[batch * depth.steps + k // depth.width, operand_row(column, vector), k % depth.width]
        anchor = replace(found.nest, value=found.left * weight)
        row_count = upper(volume(found.rows))
        return GemvProblem(Region((anchor, *region.nests[1:])), chip, found.depth, packing, row_count)

    @classmethod
    def default(cls, problem: GemvProblem) -> Self | None:  # type: ignore[override]
        depth, count = upper(volume(problem.columns)), upper(volume(problem.region.nests[0].axes))
        vector = widest_vector(problem.columns[-1].extent, [problem.packing.buffer.dtype])
        needed = ceil_div(depth, vector)
        if problem.row_count > 1 or depth < _SHALLOWEST or needed > _MOST_THREADS * _MOST_VECTORS:
            return None
        to_fill = min(problem.chip.multiprocessors * _THREADS_TO_FILL // count, needed // 2, WARP)
        per_row = min(power_of_two(max(ceil_div(needed, _MOST_VECTORS), to_fill, WARP // 4)), _MOST_THREADS)
        rows = max(_THREADS // per_row, 1)
        return cls(rows, per_row, vector, ceil_div(needed, per_row), quick=is_quick(problem.region))

    def apply(self, problem: GemvProblem) -> tuple[Stmt, ...]:  # type: ignore[override]
        def loaded_once(statement: Stmt) -> Stmt:
            match statement:
                case Nest(value=Load(buffer), over=()) if buffer.name == problem.packing.buffer.name:
                    return Tile(LOAD_ONCE, statement)
            return statement

        kernel = self.kernel(problem)
        return problem.packing, replace(kernel, body=tuple(map(loaded_once, kernel.body)))
