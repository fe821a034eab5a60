"""Grouped GEMM on the CPU."""

from dataclasses import dataclass, replace
from typing import Any

from doccc.backend_cpu.recipes.contraction import Panels
from doccc.backend_cpu.recipes.packed import Packed
from doccc.ir.addressing import volume
from doccc.ir.index import upper
from doccc.schedule.grouped import Grouped, GroupedProblem
from doccc.schedule.recipe import Schedule

_TYPICAL_ROWS = 12


@dataclass(frozen=True)
class CpuGrouped(Grouped):
    recipes = (Packed, Panels)
    heights = (1, 4, 12, 24, 48)
    rows_to_repay = 6

    def delegate(self, problem: GroupedProblem) -> tuple[Schedule[Any], Any]:
        """Float weights are packed for a typical height, and the others take the same panels."""
        region = problem.of_one_tile(self.rows)
        if isinstance(own := self.first_default(region, problem.chip), Packed):
            return own, own.match(region, problem.chip)
        typical = self.first_default(problem.of_one_tile(_TYPICAL_ROWS if problem.rows else 1), problem.chip)
        assert isinstance(typical, Panels)
        tile = typical.match(region, problem.chip)
        rows = min(upper(volume(tile.contraction.rows)), max(typical.rows, self.rows))
        record: Schedule[Any] = replace(typical, rows=rows, block_rows=min(typical.block_rows, rows))
        record.check(tile)
        return record, tile
