"""What a block does with one tile of attention's queries, whichever way its operands arrive."""

import math
from collections.abc import Sequence
from functools import reduce

from doccc.backend_cuda.recipes.common import local, round_up
from doccc.ir.addressing import guard_of
from doccc.ir.expr import Buffer, Expr, holds, where
from doccc.ir.index import Axis, Index, extreme, maximum, minimum, substitute, upper
from doccc.ir.kinds import Attention
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Stmt
from doccc.ir.threads import WARP, ThreadLayout
from doccc.ir.transform import replace_buffers
from doccc.schedule.hidden_values import AttentionTile, without_hidden_values
from doccc.schedule.masks import KeyRange, Logits
from doccc.schedule.online_softmax import OnlineSoftmax
from doccc.schedule.split_keys import KeySplit
from doccc.schedule.tiling import Span, mapping_of, tile_count, tiled

_MERGE_THREADS = 128
_PARTS_OF_A_THREAD = 16
_FEWEST_SHARERS = 4


class QueryTile:
    """The `queries` of one of the `heads`. A step takes the keys along `j`, and the results lie along `e`.

    It goes through the keys that its queries may see, or through one `part` of them if they are `split`.
    """

    def __init__(
        self, attention: Attention, heads: Span, queries: Span, j: Axis, e: Axis, split: KeySplit, part: Index
    ) -> None:
        assert queries.inner
        self.attention, self.heads, self.queries = attention, heads, queries
        self.i, self.j, self.e = queries.inner, j, e
        self.columns = Span(attention.values.columns, 0, e)
        self.logits = Logits.of(attention)
        self._split, self._part = split, part

        keys, size = attention.values.depth, self.keys_of_a_step
        is_one_step = tile_count(keys, size) == 1
        seen = KeyRange.where(() if is_one_step else self.logits.visible, [heads, queries], keys)
        self._range = seen.part(part, split.count, size)
        self.steps = self._range.tiles(size)

        self.scores = self._local(attention.scores.nest.buffer, (self.i, j))
        self.total = self._local(attention.total.buffer, (self.i,))
        self.accumulator = self._local(attention.values.nest.buffer, (self.i, e))
        self.softmax = OnlineSoftmax(self.i, j, self.total, reduces_in_place=True, scale=self.logits.scale)

    @property
    def keys_of_a_step(self) -> int:
        return upper(self.j.extent)

    @property
    def query_row(self) -> Index:
        """Where the query of the row `i` lies in the block's tile of queries."""
        return self.i

    @property
    def key_row(self) -> Index:
        """Where the key of the column `j` lies in a step's tiles of keys and values."""
        return self.j

    def first_key(self, step: Index) -> Index:
        return (self._range.first // self.keys_of_a_step + step) * self.keys_of_a_step

    def keys(self, step: Index) -> Span:
        return Span(self.attention.values.depth, self.first_key(step) + self.key_row - self.j, self.j)

    def logit_nests(self, keys: Span) -> list[Nest]:
        """What lies between the scores and the mask."""
        if self.logits.are_scores(self.attention):
            return []
        return tiled([self.logits.nest], [self.heads, self.queries, keys])

    @property
    def logit(self) -> Expr:
        return self._logit_buffer[self.i, self.j]

    def mask(self, keys: Span) -> list[Stmt]:
        """Hides keys, but only in a step that lies on the edge of the mask or at the end of the keys."""
        mapping, at = mapping_of([self.heads, self.queries, keys]), (self.i, self.j)
        visible = guard_of((*keys.guard, *(substitute(each, mapping) for each in self.logits.visible)))
        if not visible:
            return []
        least = reduce(minimum, (extreme(extreme(each, False, self.i), False, self.j) for each in visible))
        edge = Axis("edge", minimum(maximum(-least, 0), 1))
        hidden = Nest(at, self._logit_buffer, at, where(holds(visible), self.logit, -math.inf))
        return [Loop(edge, LoopKind.SERIAL, (hidden,))]

    def finish(self) -> list[Stmt]:
        """What follows the last step: the epilogue, or else the stores of this part's results."""
        return self._finish(self.columns, self.accumulator)

    def _finish(self, columns: Span, accumulator: Buffer) -> list[Stmt]:
        assert columns.inner
        spans = self.heads, self.queries, columns
        tile = AttentionTile(self.attention, *spans, self._range)
        mending = without_hidden_values(tile, self.softmax, accumulator)
        if not self._split.is_split:
            epilogue = self.softmax.epilogue(self.attention, spans)
            sums = {self.accumulator.name: accumulator}
            return [*mending, *(replace_buffers(nest, sums) for nest in epilogue)]
        results = self.softmax.row_max[self.i], self.total[self.i], accumulator[self.i, columns.inner]
        return [*mending, *self._split.stores(self._part, *spans, results)]

    @property
    def _logit_buffer(self) -> Buffer:
        if self.logits.are_scores(self.attention):
            return self.scores
        return self._local(self.logits.nest.buffer, (self.i, self.j))

    @staticmethod
    def _local(buffer: Buffer, axes: Sequence[Axis]) -> Buffer:
        return local(buffer.name, axes, buffer.dtype)


def merging_kernel(split: KeySplit, max_registers: int) -> Loop:
    """A few threads share out the parts of each result, so that all of their loads are in flight at once."""
    parts, sharers = upper(split.count), _FEWEST_SHARERS
    while sharers < WARP and sharers * _PARTS_OF_A_THREAD < parts:
        sharers *= 2
    i, j = Axis("i", _MERGE_THREADS // sharers), Axis("j", round_up(parts, sharers))
    results = (*split.rows, *split.attention.values.columns)
    block = Axis("block", tile_count(results, upper(i.extent)))
    nests = split.merge(Logits.of(split.attention).scale)
    spans = [Span.tile(results, block, i), Span(nests[0].over, 0, j)]
    layout = ThreadLayout(_MERGE_THREADS, sharers, 1, (i.name,), (j.name,), max_registers=max_registers)
    return Loop(block, LoopKind.PARALLEL, tuple(tiled(nests, spans)), layout=layout)
