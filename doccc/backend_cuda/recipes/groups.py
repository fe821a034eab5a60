"""Joins the narrow groups of a grouped convolution into wider ones, whose weights are zero between them.

A tile is at least 32 columns wide, and TMA takes as long over a short row as over a full one. So
the products with those zeros cost nothing that a narrow group would not have wasted.

A zero weight does turn another group's infinity or NaN into a NaN. So a sum that is NaN is taken again from
its own group alone.
"""

from dataclasses import replace
from typing import NamedTuple

from doccc.backend_cuda.recipes.contraction import COLUMN_UNIT, has_weights, tiled_contraction
from doccc.ir.addressing import stride
from doccc.ir.expr import Load, apply, where
from doccc.ir.index import Axis, upper
from doccc.ir.operations import Op
from doccc.ir.program import Nest, Region, Stmt, Tile
from doccc.ir.transform import define, guarded, restate, result_of
from doccc.ir.traversal import substitute_axes

MASKED_SUM = "masked_sum"  # the instruction for a sum that a thread skips if its mask is all false


class Joined(NamedTuple):
    """`own_sums` computes what the region's anchor does, with no zeros between the groups."""

    region: Region
    own_sums: Nest


def joined_groups(region: Region) -> Joined | None:
    """None unless the region's anchor has weights for narrow groups."""
    found = tiled_contraction(region)
    if not (found and found.batch and has_weights(found)) or region.row_axes:
        return None
    group, column, channel = found.batch[-1], found.columns[-1], found.depth[-1]
    most = COLUMN_UNIT // max(upper(column.extent), upper(channel.extent), 1)
    count = next((n for n in range(most, 1, -1) if group.extent % n == 0), 1)
    lie_together = isinstance(found.left, Load) and stride(found.left.address, group) == channel.extent
    if count == 1 or len(found.columns) > 1 or not lie_together:
        return None

    wide_group = Axis(group.name, group.extent // count)
    wide_column, wide_channel = (Axis(axis.name, axis.extent * count) for axis in (column, channel))
    first = wide_group * count if wide_group.extent != 1 else 0
    writing, reading = wide_column // column.extent, wide_channel // channel.extent
    results = {group: first + writing, column: wide_column % column.extent}
    within = {channel: wide_channel % channel.extent}
    left = substitute_axes(found.left, {group: first + reading, **within})
    right = guarded(substitute_axes(found.right, results | within), [writing - reading, reading - writing], 0)

    renamed = {group: wide_group, column: wide_column}
    order = [renamed.get(axis, axis) for axis in dict.fromkeys(a for n in region.nests for a in n.all_axes)]
    anchor, *rest = (restate(nest, results, order) for nest in region.nests)
    wide_anchor = replace(anchor, value=left * right, over=(*anchor.over[:-1], wide_channel))
    return Joined(Region((wide_anchor, *rest)), anchor)


def repair_of(own_sums: Nest) -> tuple[Stmt, ...]:
    """Replaces each of a tile's sums that is NaN by the one of `own_sums`, which fills the same local."""
    sums = result_of(own_sums)
    spoiled = define("spoiled", own_sums.axes, apply(Op.NOT, apply(Op.EQ, sums, sums)))
    cleared = Nest(own_sums.axes, own_sums.buffer, own_sums.indices, where(result_of(spoiled), 0, sums))
    terms = where(result_of(spoiled), own_sums.value, 0)
    return spoiled, cleared, Tile(MASKED_SUM, replace(own_sums, value=terms, accumulates=True, multiply=None))
