"""Histograms, and indices that repeat by counts."""

from doccc.frontend.found_sizes import sizes_in
from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.ops import checks, prefix, reductions, scalar, updates, views
from doccc.frontend.torch.call import Call, translates
from doccc.frontend.torch.operators.numbers import most_of
from doccc.ir.expr import Expr, cast, index_value, where
from doccc.ir.index import Index
from doccc.ir.operations import Op
from doccc.ir.types import DType


def _totals(places: Tensor, count: Index, weights: Tensor | None = None) -> Tensor:
    """The sum of the weights, or else the number, of the elements at each of `count` places."""
    weights = weights or places.graph.full(places.shape, 1, DType.I64)
    return updates.scatter(places.graph.full([count], 0, weights.dtype), places, weights, 0, Op.ADD)


@translates("bincount")
def _bincount(call: Call, x: Tensor, weights: Tensor | None, least: Index) -> Tensor:
    x = x.to(DType.I64)
    largest = reductions.reduce(Op.MAX, x, [0], keep=False)
    (count,) = sizes_in(pointwise(lambda top: scalar.larger(top + 1, index_value(least)), largest))
    return _totals(x, count, weights and call.tensor(weights))


@translates("histc")
def _histc(call: Call, x: Tensor, bins: int, low: float, high: float) -> Tensor:
    """With equal ends the data give them. What lies outside is counted in a spare bin."""
    x = views.flatten(x.widened() if x.dtype.is_float else x.to(DType.F64))
    ends = [call.tensor(end, x.dtype) for end in (low, high)]
    if low == high:
        ends = [reductions.reduce(op, x, [0], keep=False) for op in (Op.MIN, Op.MAX)]

    def place(value: Expr, low: Expr, high: Expr) -> Expr:
        margin = cast(scalar.equal(low, high), value.dtype)
        low, high = low - margin, high + margin
        is_inside = scalar.both(scalar.less_equal(low, value), scalar.less_equal(value, high))
        return cast(
            where(is_inside, scalar.smaller((value - low) * bins / (high - low), bins - 1), bins), DType.I64
        )

    return views.strided(_totals(pointwise(place, x, *ends), bins + 1), 0, 0, bins)


@translates("repeat_interleave.Tensor")
def _repeat_interleave(call: Call, repeats: Tensor, output_size: Index | None = None) -> Tensor:
    """Each position of `repeats`, as often as it says."""
    counts = views.flatten(repeats).to(DType.I64)
    checks.check(pointwise(scalar.less_equal, 0, counts), "a number of repeats is negative")
    ends, whole = prefix.cumulative(Op.ADD, counts, 0), reductions.reduce(Op.ADD, counts, [0], keep=False)
    if output_size is None:
        (output_size,) = sizes_in(whole, most_of(call.result.shape[0]))
    else:
        is_right = pointwise(scalar.equal, whole, call.tensor(output_size, DType.I64))
        checks.check(is_right, "the repeats do not add up to output_size")
    # Each end moves all later elements on to the next position. The last ones fall on a spare element.
    places = pointwise(scalar.smaller, ends, call.tensor(output_size, DType.I64))
    moves = _totals(places, output_size + 1)
    return prefix.cumulative(Op.ADD, views.strided(moves, 0, 0, output_size), 0)
