"""Joins the narrow groups of a grouped contraction, so that their channels fill vectors."""

from dataclasses import replace

from doccc.ir.index import Axis, Index
from doccc.ir.kinds import Contraction
from doccc.ir.program import Region
from doccc.ir.transform import guarded, restate
from doccc.ir.traversal import substitute_axes

_WIDTH = 16


def groups_to_join(contraction: Contraction) -> int:
    if len(contraction.batch) != 1 or len(contraction.columns) != 1:
        return 1
    (group,), (column,) = contraction.batch, contraction.columns
    return max((n for n in range(2, _WIDTH) if _fits(n, group.extent, column.extent)), default=1)


def with_wide_groups(region: Region, contraction: Contraction) -> Region:
    """Neighbouring groups become one, whose weights are zero outside the blocks on its diagonal.

    The zeros cost nothing, since they fill lanes that would have stood empty. They turn an infinity or a NaN
    in one group into a NaN in the others, so the caller must compute the groups apart where it meets one.
    """
    count = groups_to_join(contraction)
    if count == 1:
        return region
    (group,), (column,), channel = contraction.batch, contraction.columns, contraction.depth[-1]
    wide = Axis("wide_group", group.extent // count)
    columns, channels = Axis("columns", column.extent * count), Axis("channels", channel.extent * count)
    made, read = columns // column.extent, channels // channel.extent

    left = substitute_axes(contraction.left, {group: wide * count + read})
    right = guarded(contraction.right, [read - group % count, group % count - read], 0)
    anchor = replace(contraction.nest, value=left * right)
    mapping = {
        group: wide * count + made,
        column: columns % column.extent,
        channel: channels % channel.extent,
    }
    order = [wide, *contraction.rows, columns, *contraction.depth[:-1], channels]
    return Region(tuple(restate(nest, mapping, order) for nest in (anchor, *region.nests[1:])))


def _fits(count: int, groups: Index, width: Index) -> bool:
    return isinstance(width, int) and count * width <= _WIDTH and groups % count == 0
