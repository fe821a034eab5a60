"""Decides when the narrow groups of a convolution are joined, and repairs the sums that joining spoils.

A tile is at least 32 columns wide, and TMA takes as long over a short row as over a full one. So
the products with those zeros cost nothing that a narrow group would not have wasted.

A zero weight does turn another group's infinity or NaN into a NaN. So a sum that is NaN is taken again from
its own group alone.
"""

from dataclasses import replace

from doccc.backend_cuda.recipes.contraction import COLUMN_UNIT, has_weights, tiled_contraction
from doccc.ir.addressing import stride
from doccc.ir.expr import Load, apply, where
from doccc.ir.index import upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Region, Stmt, Tile
from doccc.ir.transform import define, result_of
from doccc.schedule.groups import Joined, groups_that_fit, join_groups

MASKED_SUM = "masked_sum"  # the instruction for a sum that a thread skips if its mask is all false


def joined_groups(region: Region) -> Joined | None:
    """None unless the region's anchor has weights for narrow groups."""
    found = tiled_contraction(region)
    if not (found and found.batch and has_weights(found)) or region.row_axes:
        return None
    group, column, channel = found.batch[-1], found.columns[-1], found.depth[-1]
    count = groups_that_fit(found, COLUMN_UNIT // max(upper(column.extent), upper(channel.extent), 1))
    lie_together = isinstance(found.left, Load) and stride(found.left.address, group) == channel.extent
    return join_groups(region, found, count) if count > 1 and lie_together else None


def repair_of(own_sums: Nest) -> tuple[Stmt, ...]:
    """Replaces each of a tile's sums that is NaN by the one of `own_sums`, which fills the same local."""
    accumulator = result_of(own_sums)
    spoiled = define("spoiled", own_sums.axes, apply(Op.NOT, apply(Op.EQ, accumulator, accumulator)))
    cleared = Nest(
        own_sums.axes, own_sums.buffer, own_sums.indices, where(result_of(spoiled), 0, accumulator)
    )
    terms = where(result_of(spoiled), own_sums.value, 0)
    return spoiled, cleared, Tile(MASKED_SUM, replace(own_sums, value=terms, accumulates=True, multiply=None))
