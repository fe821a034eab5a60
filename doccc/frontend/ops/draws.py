"""Random tensors, from a counter-based generator.

An element is a function of the call's seed, the draw, the counters of the loops around it, and its own
position. So it does not depend on the schedule or the target, and may be fused and recomputed like any map.
The generator is SplitMix64: element n of a draw scrambles the draw's key plus n times a fixed odd step.
"""

import math
from collections.abc import Callable, Sequence

from doccc.frontend.graph import Graph, Point, Tensor, pointwise
from doccc.frontend.ops import checks, prefix, reductions, scalar, sorting, views
from doccc.ir.addressing import ravel
from doccc.ir.expr import Expr, apply, cast, const, index_value, where
from doccc.ir.index import Index
from doccc.ir.operations import Op
from doccc.ir.types import DType

_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # a shift and a multiplier each
_LAST_SHIFT = 31
_PRECISIONS = {DType.BF16: 8, DType.F16: 11, DType.F32: 24, DType.F64: 53}  # in bits


def _shifted(word: Expr, count: int) -> Expr:
    return apply(Op.SHR, word, const(count, DType.U64))


def _word(key: Expr, counter: Index) -> Expr:
    """The 64 random bits at one place of a key's sequence."""
    word = key + cast(index_value(counter + 1), DType.U64) * const(_STEP, DType.U64)
    for shift, multiplier in _ROUNDS:
        word = apply(Op.XOR, word, _shifted(word, shift)) * const(multiplier, DType.U64)
    return apply(Op.XOR, word, _shifted(word, _LAST_SHIFT))


def _draw(graph: Graph, shape: Sequence[Index], value: Callable[[Expr], Expr], dtype: DType) -> Tensor:
    """A tensor whose elements each are `value` of 64 bits of their own."""
    seed, number = graph.next_draw()
    key = graph.map((), lambda _: _word(_word(seed[()], 0), number), DType.U64)
    for counter in graph.scopes.counters:
        key = pointwise(lambda outer, counter=counter: _word(outer, counter), key)

    def element(i: Point) -> Expr:
        return cast(value(_word(key[()], ravel(i, shape))), dtype)

    return graph.map(shape, element, dtype)


def _fraction(word: Expr, bits: int, dtype: DType) -> Expr:
    """The word's highest bits, as a number from 0 up to but not including 1."""
    whole = cast(_shifted(word, 64 - bits), DType.I32 if bits < 32 else DType.I64)
    return cast(whole, dtype.value_type) * 2.0**-bits


def uniform(graph: Graph, shape: Sequence[Index], dtype: DType, low: float = 0, high: float = 1) -> Tensor:
    """From `low` up to but not including `high`. What rounds to `high` becomes `low`."""
    fractions = _draw(graph, shape, lambda word: _fraction(word, _PRECISIONS[dtype], dtype), dtype)
    if (low, high) == (0, 1):
        return fractions
    start, end = (const(bound, dtype).value for bound in (low, high))
    values = pointwise(lambda fraction: cast(fraction * (end - start) + start, dtype), fractions, dtype=dtype)
    return pointwise(lambda value: where(scalar.equal(value, end), start, value), values)


def integers(graph: Graph, shape: Sequence[Index], low: Index, high: Index) -> Tensor:
    """From `low` up to but not including `high`."""
    first, end = (cast(index_value(bound), DType.U64) for bound in (low, high))
    return _draw(graph, shape, lambda word: first + apply(Op.REM, word, end - first), DType.I64)


def exponential(graph: Graph, shape: Sequence[Index], dtype: DType) -> Tensor:
    """With a mean of 1. None is zero, since a race divides by them."""
    wide = dtype.value_type
    bits = _PRECISIONS[wide] - 1
    return _draw(
        graph, shape, lambda word: -scalar.log(_fraction(word, bits, wide) + 2.0 ** -(bits + 1)), wide
    )


def normal(graph: Graph, shape: Sequence[Index], dtype: DType) -> Tensor:
    """Standard ones, by Box and Muller's transform, in the type of `dtype`'s values."""
    wide = dtype.value_type
    return pointwise(
        lambda square, turn: scalar.sqrt(2 * square) * apply(Op.COS, 2 * math.pi * turn),
        exponential(graph, shape, wide),
        uniform(graph, shape, wide),
    )


def bernoulli(probabilities: Tensor) -> Tensor:
    chances = probabilities.widened()
    return pointwise(scalar.less, uniform(chances.graph, chances.shape, chances.dtype), chances)


def permutation(graph: Graph, length: Index) -> Tensor:
    return sorting.sort(_draw(graph, [length], lambda word: word, DType.I64), 0)[1]


def with_replacement(weights: Tensor, count: Index) -> Tensor:
    """`count` positions along the last axis, each as likely as its weight."""
    _check_weights(weights)
    ends = prefix.cumulative(Op.ADD, weights.to(DType.F64), weights.rank - 1)
    totals = views.strided(ends, ends.rank - 1, ends.shape[-1] - 1, 1)
    points = uniform(weights.graph, (*weights.shape[:-1], count), DType.F64) * totals
    return sorting.search(ends, points, after_equals=True)


def without_replacement(weights: Tensor, count: Index) -> Tensor:
    """Each position arrives after an exponential wait whose rate is its weight, and the first are drawn."""
    _check_weights(weights)
    speeds = weights.widened() / exponential(weights.graph, weights.shape, weights.dtype)
    return sorting.sort(speeds, weights.rank - 1, descending=True, count=count)[1]


def _check_weights(weights: Tensor) -> None:
    is_valid = pointwise(lambda w: scalar.both(scalar.less_equal(0, w), scalar.less(w, math.inf)), weights)
    checks.check(is_valid, "a probability is negative, infinite or NaN")
    largest = reductions.reduce(Op.MAX, weights, [weights.rank - 1])
    checks.check(pointwise(scalar.less, 0, largest), "all the probabilities of a row are zero")
