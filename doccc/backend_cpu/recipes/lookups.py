"""Takes a chain of dependent lookups one level at a time, as in the descent of a decision tree.

Each gather of a chain waits for the one before it, so a core that follows one point to the end is mostly
idle. The same level of different points is independent work, whose loads and cache misses overlap.
"""

from dataclasses import replace
from itertools import groupby

from doccc.ir.addressing import extents, volume
from doccc.ir.expr import Apply, Buffer, Expr, Gather, Space
from doccc.ir.index import Axis, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Stmt
from doccc.ir.traversal import accesses, replace_nodes

_LONGEST_REDUCTION = 1 << 16  # whose positions are all kept in scratch


def in_levels(nest: Stmt) -> list[Stmt]:
    """Statements that do what `nest` does. Each level but the last moves the positions in a local on."""
    if not isinstance(nest, Nest) or not (levels := levels_of(nest)):
        return [nest]
    *moves, last = levels
    statements: list[Stmt] = []
    for move, equal in groupby(moves):
        count = len(list(equal))
        statements.append(move if count == 1 else Loop(Axis("level", count), LoopKind.SERIAL, (move,)))
    return [*statements, last]


def levels_of(nest: Nest) -> list[Nest]:
    """A nest for each level of the chain in `nest`, or none if it has no chain."""
    if nest.update or nest.primitive or upper(volume(nest.over)) > _LONGEST_REDUCTION:
        return []
    axes, levels = nest.all_axes, [nest]
    while position := _last_position(levels[-1].value):
        local = Buffer(f"{nest.buffer.name}_at_{position.dtype}", extents(axes), position.dtype, Space.LOCAL)
        levels[-1] = replace(levels[-1], value=replace_nodes(levels[-1].value, {position: local[axes]}))
        levels.append(Nest(axes, local, axes, position, guard=nest.guard))
    return levels[::-1] if len(levels) > 1 else []


def _last_position(value: Expr) -> Expr | None:
    """The last gather's position that takes several gathers to find, none of which has another use."""
    for gather in reversed(_gathers(value)):
        position = gather.position
        if isinstance(position, Apply) and position.op is Op.CAST:
            (position,) = position.arguments
        earlier = _gathers(position)
        stand_in = Buffer("position", (), position.dtype, Space.LOCAL)[()]
        if len(earlier) > 2 and set(earlier).isdisjoint(_gathers(replace_nodes(value, {position: stand_in}))):
            return position
    return None


def _gathers(value: Expr) -> list[Gather]:
    return [read for read in accesses(value) if isinstance(read, Gather)]
