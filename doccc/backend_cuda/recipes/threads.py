"""Deals out the points of some nests to a block's threads, whatever their number."""

from collections.abc import Sequence
from dataclasses import replace

from doccc.ir.addressing import guard_of, volume
from doccc.ir.expr import Buffer, Space
from doccc.ir.index import Axis, Index, ceil_div, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Stmt
from doccc.ir.transform import map_accesses, reindex
from doccc.schedule.tiling import Span


def spread(nests: Sequence[Nest], axes: Sequence[Axis], threads: int, most_turns: int) -> list[Stmt]:
    """The nests over one axis `j`, which runs through `axes` with neighbouring threads along the last.

    A thread holds up to `most_turns` points at once, and a serial loop goes over the rest.
    """
    turns = ceil_div(upper(volume(axes)), threads)
    rounds = ceil_div(turns, most_turns)
    column, part = Axis("j", ceil_div(turns, rounds) * threads), Axis("part", rounds)
    long = [axis for axis in axes if axis.extent != 1]
    span = Span.tile(long, part if rounds > 1 else 0, column)
    mapping = dict.fromkeys(axes, 0) | span.mapping

    def in_registers(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        if buffer.space is not Space.LOCAL:
            return buffer, indices
        return replace(buffer, shape=(column.extent,)), (column,)

    moved = (map_accesses(reindex(nest, mapping, (column,), nest.over), in_registers) for nest in nests)
    body = tuple(replace(nest, guard=guard_of((*nest.guard, *span.guard))) for nest in moved)
    return [Loop(part, LoopKind.SERIAL, body)] if rounds > 1 else list(body)
