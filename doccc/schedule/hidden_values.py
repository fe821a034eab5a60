"""Keeps a NaN or an infinity in a hidden key's value from the rows that do not see that key.

A matrix instruction multiplies the value by the key's weight of zero, which gives a NaN. That is rare, so a
tile first takes the fast way. If it then finds a NaN among its sums, it takes those sums again one key at a
time, and leaves out the keys that weigh nothing.
"""

import math
from dataclasses import dataclass, replace

from doccc.ir.addressing import guard_of
from doccc.ir.expr import Buffer, Expr, Load, apply, cast, const, holds, where
from doccc.ir.index import Axis, maximum
from doccc.ir.kinds import Attention
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Stmt
from doccc.ir.transform import define, replace_buffers, result_of
from doccc.ir.types import DType
from doccc.schedule.masks import KeyRange, Logits
from doccc.schedule.online_softmax import OnlineSoftmax, softmax_weight
from doccc.schedule.tiling import Span, tiled, tiled_operand


@dataclass(frozen=True)
class AttentionTile:
    """Some `queries` of one of the `heads`, and the `columns` of their results, over a range of `keys`."""

    attention: Attention
    heads: Span
    queries: Span
    columns: Span
    keys: KeyRange


def without_hidden_values(tile: AttentionTile, softmax: OnlineSoftmax, accumulator: Buffer) -> list[Stmt]:
    """Mends `accumulator`, once the tile's keys are all weighed. Sums that are numbers keep their bits."""
    logits = Logits.of(tile.attention)
    if not logits.may_hide:
        return []
    row, column = tile.queries.inner, tile.columns.inner
    assert row
    assert column
    at, inside = (row, column), guard_of((*tile.queries.guard, *tile.columns.guard))
    zero, one = const(0, accumulator.dtype), const(1, accumulator.dtype)
    probe = replace(define("probe", (row,), accumulator[at], over=(column,), combiner=Op.ADD), guard=inside)
    # Where the weights themselves have a NaN, the results must have one.
    is_spoiled = where(_is_number(result_of(probe)), zero, where(_is_number(softmax.total[row]), one, zero))
    # A sum, because it is zero for a GPU's thread whose rows all lie past the last query.
    flag = define("is_spoiled", (), is_spoiled, over=(row,), combiner=Op.ADD)

    step = Axis("lone_key", maximum(tile.keys.last - tile.keys.first + 1, 0))
    key = Span(tile.attention.values.depth, tile.keys.first + step)
    *scores, logit = _logits_of_key(tile, logits, key)
    # These scores are summed in another order than those that gave the maximum, and may pass it.
    row_max = softmax.row_max[row]
    weight = softmax_weight(apply(Op.MIN, result_of(logit), row_max), row_max, logits.scale)
    value = tiled_operand(tile.attention.values.right, [tile.heads, key, tile.columns])
    again = define("accumulator_again", at, zero)
    added = replace(again, value=result_of(again) + where(apply(Op.EQ, weight, 0), 0, weight * value))
    keys = Loop(step, LoopKind.SERIAL, (*scores, logit, replace(added, guard=inside)))
    mended = Nest(
        at,
        accumulator,
        at,
        where(_is_number(accumulator[at]), accumulator[at], result_of(again)),
        guard=inside,
    )
    is_needed = result_of(flag)
    assert isinstance(is_needed, Load)
    repair = Loop(Axis("once", 1), LoopKind.SERIAL, (again, keys, mended), only_if=is_needed)
    return [probe, replace(flag, guard=tile.queries.guard), repair]


def _is_number(value: Expr) -> Expr:
    return apply(Op.EQ, value, value)


def _logits_of_key(tile: AttentionTile, logits: Logits, key: Span) -> list[Nest]:
    scores, spans = tile.attention.scores, [tile.heads, tile.queries, key]
    product = _rounded(scores.left, scores.nest.multiply) * _rounded(scores.right, scores.nest.multiply)
    nests = [
        replace(scores.nest, value=product, multiply=None),
        replace(logits.nest, value=where(holds(logits.visible), logits.nest.value, -math.inf)),
    ]
    renamed = {nest.buffer.name: replace(nest.buffer, name=f"lone_{nest.buffer.name}") for nest in nests}
    return [replace_buffers(nest, renamed) for nest in tiled(nests, spans)]


def _rounded(factor: Expr, multiply: DType | None) -> Expr:
    return cast(factor, multiply) if multiply and multiply.is_half else factor
