"""Attention on Hopper, in the manner of FlashAttention-3.

A producer warp brings queries, keys and values by TMA. Each warpgroup has 64 queries, and starts two products
at once: a step's scores, and the values of the step before. The warpgroups take turns at that, so each one's
softmax runs while the tensor cores work on its own values and on another's products.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.instructions import LEFT_FRAGMENTS, warpgroup_instruction
from doccc.backend_cuda.recipes.attention_tiles import QueryTile
from doccc.backend_cuda.recipes.common import filled, local, preloaded, round_up
from doccc.backend_cuda.recipes.promotion import would_drift
from doccc.backend_cuda.recipes.tensor_maps import as_box
from doccc.backend_cuda.recipes.tma import tma_copy
from doccc.ir.addressing import is_multiple, unravel, volume
from doccc.ir.expr import Expr, Load, Space
from doccc.ir.index import Axis, Index, axes_of, bounds, maximum, upper
from doccc.ir.kinds import Attention
from doccc.ir.program import Loop, LoopKind, Stmt, Tile
from doccc.ir.threads import ThreadLayout
from doccc.ir.transform import result_of
from doccc.ir.types import DType
from doccc.schedule.masks import Logits, heads_and_queries
from doccc.schedule.split_keys import KeySplit
from doccc.schedule.tiling import Span, tile_count

_HEAD_UNIT = 32  # narrower panels would cost TMA more than the padding costs
_CACHED_BYTES = 32 << 20  # of keys and values that are in use at once, and are to stay in L2
_MOST_CACHED_HEADS = 64


@dataclass(frozen=True)
class TmaOperands:
    """TMA reads a tile's rows at one stride, so heads that share their keys may have to stay `heads`."""

    heads: tuple[Axis, ...]
    queries: tuple[Axis, ...]
    depth: int  # of a tile of queries or keys
    columns: int  # of a tile of values


def tma_operands(attention: Attention, chip: Chip) -> TmaOperands | None:
    """None unless queries, keys and values are stored halves, each with its head innermost."""
    scores, values = attention.scores, attention.values
    dtype, keys = scores.nest.multiply, values.depth

    def is_readable(factor: Expr, rows: Sequence[Axis], inner: Sequence[Axis]) -> bool:
        if not isinstance(factor, Load) or factor.buffer.dtype is not dtype:
            return False
        return as_box(factor, rows, inner) is not None

    are_halves = dtype in (DType.F16, DType.BF16) and values.nest.multiply is dtype
    if not (chip.is_hopper and are_halves) or would_drift(values.nest) or bounds(volume(keys))[0] == 0:
        return None
    if not (
        is_readable(scores.right, keys, scores.depth) and is_readable(values.right, keys, values.columns)
    ):
        return None
    heads, queries = heads_and_queries(attention)
    longest = sorted(queries, key=lambda axis: -upper(axis.extent))
    for rows in (queries, *((axis,) for axis in longest)):
        if rows and is_readable(scores.left, rows, scores.depth):
            sizes = (round_up(upper(volume(axes)), _HEAD_UNIT) for axes in (scores.depth, values.columns))
            return TmaOperands((*heads, *(axis for axis in queries if axis not in rows)), rows, *sizes)
    return None


class PingPong:
    """Builds the kernel, for steps of `keys` keys."""

    def __init__(self, attention: Attention, operands: TmaOperands, layout: ThreadLayout, keys: int) -> None:
        self._attention, self._layout = attention, layout
        i, j = Axis("i", layout.threads // 2), Axis("j", keys)
        k, e = Axis("k", operands.depth), Axis("e", operands.columns)
        tiles = tile_count(operands.queries, upper(i.extent))
        self._block = Axis("block", volume(operands.heads) * tiles)
        head, number = self._order(operands, tiles)
        heads, queries = Span(operands.heads, head), Span.tile(operands.queries, number, i)
        self._tile = QueryTile(attention, heads, queries, j, e, KeySplit(attention, (), 1), 0)
        self._depth, self._k = Span(attention.scores.depth, 0, k), k
        self._instruction = warpgroup_instruction(attention.scores.nest)
        self._weights = local("weights", (i, j), self._instruction.left)

    def kernel(self, stages: int, query_stages: int, spare_registers: int) -> Loop:
        """`stages` are those of the keys and values. The first scores and the last values stand alone."""
        tile = self._tile
        steps = maximum(tile.steps, 1)  # a tile that sees no key hides all of one step
        step = Axis("step", steps - 1)
        query = self._copy("query", self._attention.scores.left, tile.queries, self._depth)
        start = (
            tile.softmax.start,
            filled(tile.total, (tile.i,), 0),
            filled(tile.accumulator, (tile.i, tile.e), 0),
        )
        softmax = tile.softmax.step(tile.logit, {tile.total: (tile.i,), tile.accumulator: (tile.i, tile.e)})
        weights = replace(softmax.weights, buffer=self._weights, value=result_of(softmax.weights))
        rounded = Tile(LEFT_FRAGMENTS, weights)
        add_to_total, rescale = softmax.update_accumulators
        weighing = (softmax.save_maximum, *softmax.raise_maximum, softmax.weights, add_to_total)

        def one_step(number: Index, earlier_values: Sequence[Tile]) -> tuple[Stmt, ...]:
            keys, memory = tile.keys(number), (Space.GLOBAL, Space.CONSTANT)
            early, logits = preloaded(tile.logit_nests(keys), self._layout, spare_registers, memory)
            products = (*self._scores(query, keys), *earlier_values)
            return (*early, *products, *logits, *tile.mask(keys), *weighing)

        body: list[Stmt] = [query, *start, *one_step(0, ()), rounded]
        if upper(step.extent):
            later = (*one_step(step + 1, self._values(tile.keys(step))), rescale, rounded)
            body.append(Loop(step, LoopKind.PIPELINED, later, stages=stages))
        body += (*self._values(tile.keys(steps - 1)), *tile.finish())
        return Loop(self._block, LoopKind.PARALLEL, tuple(body), layout=self._layout, stages=query_stages)

    def _order(self, operands: TmaOperands, tiles: Index) -> tuple[Index, Index]:
        """The head and the tile of queries of each step of the parallel loop.

        Under a mask such as the causal one, later tiles have more keys. So those come first, for as many
        heads at a time as L2 holds.
        """
        block, heads = self._block, volume(operands.heads)
        if axes_of(*Logits.of(self._attention).visible).isdisjoint(operands.queries):
            head, number = unravel(block, (heads, tiles))
            return head, number
        head_bytes = upper(volume(self._attention.values.depth)) * (operands.depth + operands.columns) * 2
        most = min(max(_CACHED_BYTES // head_bytes, 1), _MOST_CACHED_HEADS)
        together = max(n for n in range(1, most + 1) if is_multiple(heads, n))
        outer, number, inner = unravel(block, (heads // together, tiles, together))
        return outer * together + inner, tiles - 1 - number

    def _scores(self, query: Tile, keys: Span) -> tuple[Tile, Tile]:
        tile, scores = self._tile, self._attention.scores
        key = self._copy("key", scores.right, keys, self._depth)
        at, product = (tile.i, tile.j), result_of(query.nest) * result_of(key.nest)
        nest = replace(scores.nest, axes=at, buffer=tile.scores, indices=at, value=product, over=(self._k,))
        return key, Tile(self._instruction, nest)

    def _values(self, keys: Span) -> tuple[Tile, Tile]:
        tile, values = self._tile, self._attention.values
        value = self._copy("value", values.right, keys, tile.columns)
        at, product = (tile.i, tile.e), self._weights[tile.i, tile.j] * result_of(value.nest)
        nest = replace(
            values.nest, axes=at, buffer=tile.accumulator, indices=at, value=product, over=(tile.j,)
        )
        return value, Tile(self._instruction, replace(nest, accumulates=True))

    def _copy(self, name: str, factor: Expr, rows: Span, columns: Span) -> Tile:
        assert isinstance(factor, Load)
        tensor = as_box(factor, rows.axes, columns.axes)
        assert tensor
        return tma_copy(name, factor, tensor, factor.buffer.dtype, [self._tile.heads, rows, columns])
