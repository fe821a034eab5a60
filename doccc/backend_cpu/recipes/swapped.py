"""Products of few rows with weights that arrive with the call, which would cost more to pack than to use."""

from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.contraction import Panels
from doccc.backend_cpu.recipes.problems import GemmProblem
from doccc.ir.addressing import stride, volume
from doccc.ir.expr import Load, Space
from doccc.ir.index import upper
from doccc.ir.program import Region
from doccc.schedule.legality import require

_FEWEST_ROWS, _MOST_ROWS = 3, 256
_COLUMNS_FOR_EACH_ROW = 2
_FEWEST_WEIGHTS = 1 << 16


@dataclass(frozen=True)
class SwappedPanels(Panels):
    """As `panels`, with the factors swapped: the rows are packed, and the weights stay where they lie."""

    recipe = "panels_swapped"

    @classmethod
    def match(cls, region: Region, chip: Chip) -> GemmProblem:
        problem = super().match(region, chip)
        found, right = problem.contraction, problem.contraction.right
        is_given = isinstance(right, Load) and right.buffer.space is Space.GLOBAL and right.dtype.is_float
        require(is_given and found.rows, "it needs several rows, and a right factor of floats in memory")
        require(not region.row_axes, "it cannot reduce its results")
        return replace(problem, contraction=found.transposed)

    @classmethod
    def default(cls, problem: GemmProblem) -> Self | None:
        """Weights that lie along their depth would be transposed as they are packed."""
        given = problem.contraction.transposed
        weights, depth = given.right, given.depth
        assert isinstance(weights, Load)
        rows, columns = upper(volume(given.rows)), upper(volume(given.columns))
        has_few_rows = _FEWEST_ROWS <= rows <= min(_MOST_ROWS, columns // _COLUMNS_FOR_EACH_ROW)
        is_large = columns * upper(volume(depth)) >= _FEWEST_WEIGHTS
        is_plain = weights.buffer.dtype is problem.microkernel.left and not weights.guard
        lies_along_depth = any(stride(weights.address, axis) == 1 for axis in depth)
        return (
            super().default(problem) if has_few_rows and is_large and is_plain and lies_along_depth else None
        )
