"""Running totals, in time that is linear in the axis or nearly so."""

import numpy as np

from doccc.frontend.graph import Point, Tensor, combine, pointwise
from doccc.frontend.ops import scalar, views
from doccc.frontend.sizes import axis_of, is_empty, replaced
from doccc.ir.expr import Expr, apply, where
from doccc.ir.index import Index, ceil_div, upper
from doccc.ir.operations import Op, identity
from doccc.ir.types import DType

_LONGEST_DIRECT = 64
_BLOCK = 16
_RADIX = 8


def cumulative(combiner: Op, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    axis = axis_of(axis, x.rank)
    if reverse:
        return views.flip(cumulative(combiner, views.flip(x, axis), axis, exclusive), axis)
    return x if is_empty(x.shape) else _running(combiner, x.widened(), axis, int(exclusive)).to(x.dtype)


def _running(combiner: Op, x: Tensor, axis: int, lag: int) -> Tensor:
    """Each element combines its block up to itself with the running total of the blocks before."""
    graph, length, neutral = x.graph, x.shape[axis], identity(combiner, x.dtype)

    def element(point: Point, position: Index) -> Expr:
        return x.load(replaced(point, axis, position), [length - 1 - position], neutral)

    def up_to(last: Index, position: Index, value: Expr) -> Expr:
        """A choice rather than a guard, so that the load is the same for a whole vector of results."""
        is_due = scalar.less_equal(scalar.number(position + lag, DType.I32), scalar.number(last, DType.I32))
        return where(is_due, value, neutral)

    if upper(length) <= _LONGEST_DIRECT:
        return graph.reduce(
            combiner, x.shape, [length], lambda i, r: up_to(i[axis], r[0], element(i, r[0])), x.dtype
        )

    def in_block(i: Point, r: Point) -> Expr:
        return element(i, i[axis] * _BLOCK + r[0])

    def in_part(i: Point, r: Point) -> Expr:
        return up_to(i[axis + 1], r[0], in_block(replaced(i, axis + 1), r))

    blocks = ceil_div(length, _BLOCK)
    totals = graph.reduce(combiner, replaced(x.shape, axis, blocks), [_BLOCK], in_block, x.dtype)
    # The errors of all levels would add up, so those above this one, which are small, sum in float64.
    is_rounded_sum = combiner is Op.ADD and x.dtype.is_float
    before = _running(combiner, totals.to(DType.F64) if is_rounded_sum else totals, axis, 1).to(x.dtype)
    parts = graph.reduce(combiner, replaced(x.shape, axis, blocks, _BLOCK), [_BLOCK], in_part, x.dtype)
    whole = combine(combiner, views.unsqueeze(before, [axis + 1]), parts)
    return views.strided(views.flatten(whole, axis, axis + 1), axis, 0, length)


def within_groups(combiner: Op, x: Tensor, keys: Tensor, axis: int) -> Tensor:
    """Running totals that start again wherever the sorted `keys` change. These may broadcast."""
    neutral, reach = identity(combiner, x.dtype), 1

    def reaching(old: Tensor, stride: int) -> Tensor:
        def value(i: Point) -> Expr:
            own = [0 if size == 1 else j for j, size in zip(i, keys.shape, strict=True)]
            result = old[i]
            for back in (i[axis] - step * stride for step in range(1, _RADIX)):
                is_same = scalar.equal(keys.load(replaced(own, axis, back), [back]), keys[own])
                earlier = old.load(replaced(i, axis, back), [back], neutral)
                result = apply(combiner, where(is_same, earlier, neutral), result)
            return result

        return old.graph.map(old.shape, value, old.dtype)

    while reach < upper(x.shape[axis]):
        x, reach = reaching(x, reach), reach * _RADIX
    return x


def cumulative_log_sum_exp(x: Tensor, axis: int) -> Tensor:
    """Each pass joins every element with the one that lies twice as far back as in the pass before."""
    axis, totals, reach = axis_of(axis, x.rank), x.widened(), 1
    while reach < upper(x.shape[axis]):
        amounts = [reach * (number == axis) for number in range(x.rank)]
        earlier = views.pad(totals, amounts, [-amount for amount in amounts], -np.inf)
        totals, reach = pointwise(_log_add_exp, earlier, totals), reach * 2
    return totals.to(x.dtype)


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    largest = scalar.larger(a, b)
    return where(
        scalar.is_inf(largest), largest, largest + scalar.log1p(scalar.exp(scalar.smaller(a, b) - largest))
    )
