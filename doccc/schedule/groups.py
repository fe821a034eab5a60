"""Joins the narrow groups of a grouped contraction into wider ones, so that they fill a tile or a vector.

The weights of a wide group are zero outside the blocks on its diagonal. Those zeros cost nothing, since they
fill lanes that would have stood empty. But they turn an infinity or a NaN in one group into a NaN in the
others, so a recipe must compute the groups apart where it meets one.
"""

from dataclasses import replace
from typing import NamedTuple

from doccc.ir.index import Axis
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest
from doccc.ir.products import multiplied
from doccc.ir.program import Region
from doccc.ir.transform import guarded, restate
from doccc.ir.traversal import substitute_axes


class Joined(NamedTuple):
    """`own_sums` computes what the region's anchor does, with no zeros between the groups."""

    region: Region
    own_sums: Nest


def groups_that_fit(contraction: Contraction, most: int) -> int:
    """How many neighbouring groups to join: at most `most`, and a number that leaves none over."""
    if not contraction.batch or len(contraction.columns) != 1:
        return 1
    groups = contraction.batch[-1].extent
    return next((count for count in range(most, 1, -1) if groups % count == 0), 1)


def join_groups(region: Region, contraction: Contraction, count: int) -> Joined:
    """The groups are the last axis of the batch, and their input channels the last of the depth."""
    group, column, channel = contraction.batch[-1], contraction.columns[-1], contraction.depth[-1]
    wide_group = Axis(group.name, group.extent // count)
    wide_column, wide_channel = (Axis(axis.name, axis.extent * count) for axis in (column, channel))
    first = wide_group * count if wide_group.extent != 1 else 0
    writing, reading = wide_column // column.extent, wide_channel // channel.extent
    results = {group: first + writing, column: wide_column % column.extent}
    within = {channel: wide_channel % channel.extent}
    left = substitute_axes(contraction.left, {group: first + reading, **within})
    on_diagonal = [writing - reading, reading - writing]
    right = guarded(substitute_axes(contraction.right, results | within), on_diagonal, 0)

    renamed = {group: wide_group, column: wide_column}
    axes = dict.fromkeys(axis for nest in region.nests for axis in nest.all_axes)
    order = [renamed.get(axis, axis) for axis in axes]
    anchor, *rest = (restate(nest, results, order) for nest in region.nests)
    wide_anchor = replace(anchor, value=multiplied(left, right), over=(*anchor.over[:-1], wide_channel))
    return Joined(Region((wide_anchor, *rest)), anchor)
