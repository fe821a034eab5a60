"""Splits attention's keys among several workers, where the queries are too few to give each one work.

Each worker runs the online softmax over its part of the keys, and stores what it has for each row: the
maximum, the total and the weighted sums. A second kernel scales all parts to the largest maximum, adds them
up in order, and runs the epilogue. This is also known as split-KV, or flash decoding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from doccc.ir.addressing import extents, guard_of, ravel, volume
from doccc.ir.expr import Buffer, Expr
from doccc.ir.index import Axis, Index, ceil_div, maximum, minimum, upper
from doccc.ir.kinds import Attention
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import define, replace_buffers, result_of
from doccc.schedule.online_softmax import epilogue_after, softmax_weight
from doccc.schedule.tiling import Span

MOST_SPLITS = 256
SHORTEST_PART = 128  # keys
_MOST_PARTIAL_ROWS = 1 << 14


@dataclass(frozen=True)
class KeySplit:
    """Into at most `splits` parts. `rows` are the axes of the heads and then of the queries."""

    attention: Attention
    rows: tuple[Axis, ...]
    splits: int

    @property
    def count(self) -> Index:
        """Few keys take fewer parts. So do many rows, which keeps the workspace near the result's size."""
        by_rows = _MOST_PARTIAL_ROWS // maximum(volume(self.rows), 1)
        by_keys = ceil_div(volume(self.attention.values.depth), SHORTEST_PART)
        return maximum(minimum(self.splits, minimum(by_rows, by_keys)), 1)

    @property
    def is_split(self) -> bool:
        return upper(self.count) > 1

    def stores(
        self, part: Index, heads: Span, queries: Span, columns: Span, results: Sequence[Expr]
    ) -> list[Nest]:
        """Stores a tile's `results` for one part: its rows' maxima and totals, and its sums.

        Where several of the tile's rows share out a query's columns, the first stores its maximum and total.
        """
        assert queries.inner
        assert columns.inner
        row = part * volume(self.rows) + heads.position * volume(queries.axes) + queries.position
        maxima, totals, accumulators = self._partials
        everywhere, guard = (queries.inner, columns.inner), guard_of((*queries.guard, *columns.guard))
        is_first = guard_of((*queries.guard, -columns.start))
        return [
            Nest((queries.inner,), maxima, (row,), results[0], guard=is_first),
            Nest((queries.inner,), totals, (row,), results[1], guard=is_first),
            Nest(everywhere, accumulators, (row, columns.position), results[2], guard=guard),
        ]

    def merge(self, scale: float) -> list[Nest]:
        """The second kernel's nests, over the region's own axes."""
        attention, part = self.attention, Axis("part", self.count)
        total, values = attention.total, attention.values
        row = part * volume(self.rows) + ravel(self.rows, extents(self.rows))
        column = ravel(values.columns, extents(values.columns))
        maxima, totals, accumulators = self._partials
        row_max = define("merged_max", total.axes, maxima[row], over=(part,), combiner=Op.MAX)
        weight = softmax_weight(maxima[row], result_of(row_max), scale)
        nests = [
            row_max,
            replace(total, value=weight * totals[row], over=(part,)),
            replace(values.nest, value=weight * accumulators[row, column], over=(part,), multiply=None),
            *epilogue_after(attention, result_of(row_max), scale),
        ]
        merged = {b.name: replace(b, name=f"merged_{b.name}") for b in (total.buffer, values.nest.buffer)}
        return [replace_buffers(nest, merged) for nest in nests]

    @property
    def _partials(self) -> tuple[Buffer, Buffer, Buffer]:
        rows, dtype = upper(volume(self.rows)), self.attention.total.buffer.dtype
        room = min(upper(self.count) * rows, max(_MOST_PARTIAL_ROWS, rows))
        return (
            Buffer("partial_maxima", (room,), dtype),
            Buffer("partial_totals", (room,), dtype),
            Buffer("partial_accumulators", (room, volume(self.attention.values.columns)), dtype),
        )
