"""Attention's kernel where all threads both copy and compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from doccc.backend_cuda.recipes.attention_tiles import QueryTile
from doccc.backend_cuda.recipes.common import filled, preloaded, round_up, shared_copy
from doccc.backend_cuda.recipes.promotion import Promotion, would_drift
from doccc.backend_cuda.recipes.shared_keys import SharedKeysTile
from doccc.backend_cuda.recipes.warp import staged_type
from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, Expr, Space
from doccc.ir.index import Axis, upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Stmt, Tile
from doccc.ir.threads import ThreadLayout
from doccc.ir.transform import result_of
from doccc.schedule.masks import Logits
from doccc.schedule.split_keys import KeySplit
from doccc.schedule.tiling import Span, grid, tile_count, tiled_operand

HEAD_UNIT = 16


def padded_head(axes: Sequence[Axis]) -> int:
    return round_up(max(upper(volume(axes)), 1), HEAD_UNIT)


@dataclass(frozen=True)
class FlashKernel:
    """A block's scores have `rows` rows of `keys` keys. `sharers` of its warps have the same queries."""

    split: KeySplit
    heads: tuple[Axis, ...]
    queries: tuple[Axis, ...]
    rows: int
    keys: int
    sharers: int

    def kernel(
        self,
        layout: ThreadLayout,
        stages: int,
        instruction_for: Callable[[Nest], MatrixInstruction],
        spare_registers: int,
    ) -> Loop:
        attention = self.split.attention
        scores, values = attention.scores, attention.values
        block, all_queries, tile = self._tile()
        i, j, e, k = tile.i, tile.j, tile.e, Axis("k", padded_head(scores.depth))
        step = Axis("step", tile.steps)
        keys, depth = tile.keys(step), Span(scores.depth, 0, k)
        all_keys = Span(values.depth, tile.first_key(step), Axis("j", tile.keys_of_a_step))

        def copy(name: str, factor: Expr, original: Nest, rows: Span, columns: Span) -> Nest:
            axes = [span.inner for span in (rows, columns) if span.inner]
            value = tiled_operand(factor, [tile.heads, rows, columns])
            return shared_copy(name, axes, value, staged_type(original))

        def product(original: Nest, sums: Buffer, axes: tuple[Axis, Axis], value: Expr, over: Axis) -> Tile:
            nest = replace(original, axes=axes, buffer=sums, indices=axes, value=value, over=(over,))
            return Tile(instruction_for(original), replace(nest, accumulates=True))

        query = copy("query", scores.left, scores.nest, all_queries, depth)
        key = copy("key", scores.right, scores.nest, all_keys, depth)
        value = copy("value", values.right, values.nest, all_keys, tile.columns)

        total, accumulator = tile.total, tile.accumulator
        running = [filled(total, (i,), 0), filled(accumulator, (i, e), 0)]
        end_of_step: list[Nest] = []
        if would_drift(values.nest):
            promotions = [Promotion(each.buffer, each.axes, step.extent) for each in running]
            running += [promotion.start for promotion in promotions]
            end_of_step = [nest for promotion in promotions for nest in promotion.end_of_step]
            total, accumulator = (promotion.step_accumulator for promotion in promotions)
        softmax = replace(tile.softmax, total=total)
        online = softmax.step(tile.logit, {each.buffer: each.axes for each in running})
        early, logits = preloaded(
            tile.logit_nests(keys), layout, spare_registers, [Space.GLOBAL, Space.CONSTANT]
        )
        score = query.buffer[tile.query_row, k] * key.buffer[tile.key_row, k]
        weighted = result_of(online.weights) * value.buffer[tile.key_row, e]
        body: tuple[Stmt, ...] = (
            key,
            value,
            *early,
            filled(tile.scores, (i, j), 0),
            product(scores.nest, tile.scores, (i, j), score, k),
            *logits,
            *tile.mask(keys),
            online.save_maximum,
            *online.raise_maximum,
            online.weights,
            *online.update_accumulators,
            product(values.nest, accumulator, (i, e), weighted, j),
            *end_of_step,
        )
        steps = Loop(step, LoopKind.PIPELINED, body, stages=stages)
        return Loop(
            block, LoopKind.PARALLEL, (softmax.start, *running, query, steps, *tile.finish()), layout=layout
        )

    def _tile(self) -> tuple[Axis, Span, QueryTile]:
        """The axis of the blocks, one block's queries, and its work on them.

        Later tiles come first, since a causal mask gives them most keys.
        """
        attention, count = self.split.attention, self.rows // self.sharers
        i, j = Axis("i", self.rows), Axis("j", self.keys)
        e = Axis("e", padded_head(attention.values.columns))
        tiles = tile_count(self.queries, count)
        block, (head, number, part) = grid("block", volume(self.heads), tiles, self.split.count)
        if Logits.of(attention).visible:
            number = tiles - 1 - number
        all_queries = Span.tile(self.queries, number, Axis("i", count))
        queries = Span(self.queries, all_queries.start + i % count - i, i)
        kind = SharedKeysTile if self.sharers > 1 else QueryTile
        return block, all_queries, kind(attention, Span(self.heads, head), queries, j, e, self.split, part)
