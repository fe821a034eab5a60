"""Attention for a few queries, as in decoding, where the warps of a block share out each step's keys.

One warp alone would take over a microsecond for 64 keys. So every warp has the same 16 queries, and runs the
online softmax over its own keys. At the end the warps pass their results through shared memory, and each adds
up all of them for some of the columns.
"""

from dataclasses import replace

from doccc.backend_cuda.recipes.attention_tiles import QueryTile
from doccc.backend_cuda.recipes.common import round_up
from doccc.ir.addressing import guard_of, volume
from doccc.ir.expr import Buffer, Expr, Space
from doccc.ir.index import Axis, Index, ceil_div, upper
from doccc.ir.kinds import Attention
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Stmt
from doccc.ir.threads import ROWS_OF_A_WARP
from doccc.ir.transform import define
from doccc.schedule.online_softmax import softmax_weight
from doccc.schedule.tiling import Span

_COLUMN_UNIT = 8  # of a warp's accumulators. As padding, it also moves each row to other banks.


def exchanged_elements(warps: int, columns: int) -> int:
    """Of the widest array through which the warps pass their results."""
    return warps * ROWS_OF_A_WARP * (columns + _COLUMN_UNIT)


def takes_columns_apart(attention: Attention) -> bool:
    """Whether a warp can run the epilogue on its own columns."""
    columns = set(attention.values.columns)
    stores = (nest for nest in attention.epilogue if not nest.buffer.is_private)
    reduces = any(nest.over for nest in attention.epilogue)
    return not reduces and all(columns <= set(nest.axes) for nest in stores)


class SharedKeysTile(QueryTile):
    """Each warp has 16 of the rows `i`, which stand for the same queries, and its own keys along `j`."""

    @property
    def keys_of_a_step(self) -> int:
        return self._warps * upper(self.j.extent)

    @property
    def query_row(self) -> Index:
        return self.i % ROWS_OF_A_WARP

    @property
    def key_row(self) -> Index:
        return self._warp * self.j.extent + self.j

    def finish(self) -> list[Stmt]:
        i, e, row_max, guard = self.i, self.e, self.softmax.row_max, self.queries.guard
        pitch = exchanged_elements(self._warps, upper(e.extent)) // upper(i.extent)
        maxima = self._passed("maxima", (i,), i, row_max[i], i.extent)
        totals = self._passed("totals", (i,), i, self.total[i], i.extent)
        sums = self._passed("accumulators", (i, e), i * pitch + e, self.accumulator[i, e], i.extent * pitch)

        width = round_up(ceil_div(upper(volume(self.columns.axes)), self._warps), _COLUMN_UNIT)
        own, other = Axis(e.name, width), Axis("other", self._warps)
        columns = Span(self.columns.axes, self._warp * width, own)
        row = other * ROWS_OF_A_WARP + self.query_row
        weight = softmax_weight(maxima.buffer[row], row_max[i], self.logits.scale)
        value = weight * sums.buffer[row * pitch + columns.position]
        merged = define("block_accumulator", (i, own), value, over=(other,), combiner=Op.ADD)
        return [
            maxima,
            totals,
            sums,
            Nest((i,), row_max, (i,), maxima.buffer[row], (other,), Op.MAX, guard=guard),
            Nest((i,), self.total, (i,), weight * totals.buffer[row], (other,), Op.ADD, guard=guard),
            replace(merged, guard=guard_of((*guard, *columns.guard))),
            *self._finish(columns, merged.buffer),
        ]

    @property
    def _warps(self) -> int:
        return upper(self.i.extent) // ROWS_OF_A_WARP

    @property
    def _warp(self) -> Index:
        return self.i // ROWS_OF_A_WARP

    def _passed(self, name: str, axes: tuple[Axis, ...], at: Index, value: Expr, size: Index) -> Nest:
        buffer = Buffer(f"warp_{name}", (size,), value.dtype, Space.SHARED)
        return Nest(axes, buffer, (at,), value, guard=self.queries.guard)
