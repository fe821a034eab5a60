"""Fuses a map that reads a convolution's result without its border, as a transposed convolution's last does.

The map then runs at all of the convolution's points, under a guard that skips those that it does not read.
"""

from dataclasses import replace

from doccc.ir.addressing import guard_of, ravel, volume, within
from doccc.ir.expr import Load
from doccc.ir.index import Axis, Index, axes_of, upper
from doccc.ir.kinds import is_window
from doccc.ir.nests import Nest
from doccc.ir.program import Region
from doccc.ir.transform import map_loads, may_fault, reindex, result_of
from doccc.ir.traversal import axes_in
from doccc.passes.fusion.group import Group, Member


def cropped(group: Group, nest: Nest) -> Member | None:
    """`nest` over the group's axes, if it is such a map and keeps most of the points."""
    region = Region(group.nests)
    if not (region.contraction and is_window(region.contraction.left)) or region.row_axes:
        return None
    inside = [read for read in nest.reads if read.buffer.name in group.members]
    if nest.combiner or nest.update or may_fault(nest) or len(inside) != 1:
        return None
    (read,), axes = inside, region.nests[0].axes
    member = group.members[read.buffer.name]
    is_whole = not (member.crop or member.update)
    if not (isinstance(read, Load) and is_whole and read.buffer == member.buffer) or read.guard:
        return None
    mapping = _points(nest, read, member)
    is_most = upper(volume(nest.axes)) < upper(volume(axes)) <= 2 * upper(volume(nest.axes))
    if mapping is None or not is_most:
        return None
    guard = guard_of(within(list(mapping.values()), [axis.extent for axis in mapping]))
    moved, local = reindex(nest, mapping, axes, ()), result_of(member.nest)
    moved = map_loads(moved, lambda access: local if access.buffer == member.buffer else access)
    # Loads that need no guard, such as a bias's, are better off without: neighbouring points then share them.
    loads = (access for access in moved.reads if not access.buffer.is_private)
    needs_guard = not axes_in(*loads).isdisjoint(axes_of(*guard))
    return replace(Member.of(replace(moved, guard=guard if needs_guard else ())), crop=guard)


def _points(nest: Nest, read: Load, member: Member) -> dict[Axis, Index] | None:
    """The nest's point at each of the member's, if each axis runs along dimensions of its own, in order."""
    if any(len(axes_of(index)) != 1 for index in read.indices):
        return None
    mapping = {}
    for axis in nest.axes:
        own = [number for number, index in enumerate(read.indices) if axis in axes_of(index)]
        shape = [read.buffer.shape[number] for number in own]
        theirs, ours = (ravel([each[n] for n in own], shape) for each in (read.indices, member.indices))
        border = theirs - axis
        if axes_of(border):
            return None
        mapping[axis] = ours - border
    return mapping
