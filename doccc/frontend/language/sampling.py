"""The functions that choose the next token from a row of logits. Each gives it as `decode` takes it."""

import math
from collections.abc import Sequence

import numpy as np

from doccc.frontend.graph import Graph, Point, Tensor, pointwise
from doccc.frontend.ops import checks, draws, indexing, prefix, reductions, scalar, sorting, views
from doccc.frontend.sizes import Shape, fixed
from doccc.ir.expr import Expr, index_value, where
from doccc.ir.nests import Source
from doccc.ir.operations import Op
from doccc.ir.program import Program
from doccc.ir.types import DType

_NO_TOKEN = (
    "the logits hold a NaN, or are all -inf, so no token can be chosen. If the model overflows in float16, "
    "compile it with --precision bf16 or fp32; otherwise look for a NaN in its weights or its input"
)


def choosing_from(decode: Program, suppressed: Sequence[int]) -> dict[str, Program]:
    (logits,) = decode.signature.results
    return {"greedy": greedy(logits.shape, suppressed), "sample": sample(logits.shape, suppressed)}


def greedy(shape: Shape, suppressed: Sequence[int]) -> Program:
    logits = _logits("greedy", shape, suppressed)
    token = reductions.arg_extreme(Op.MAX, logits, 1)
    _check_largest(indexing.take_along(logits, token, 1))
    return logits.graph.finish([("token", token)])


def sample(shape: Shape, suppressed: Sequence[int]) -> Program:
    """Divides by the temperature, keeps the `top_k` likeliest, and of those the fewest that reach `top_p`."""
    logits = _logits("sample", shape, suppressed)
    graph = logits.graph
    temperature = graph.input("temperature", (), DType.F32)
    top_k = graph.input("top_k", (), DType.I64)
    top_p = graph.input("top_p", (), DType.F32)
    are_numbers = pointwise(
        lambda heat, share: scalar.both(scalar.less(heat, math.inf), scalar.equal(share, share)),
        temperature,
        top_p,
    )
    checks.check(are_numbers, "the temperature must be finite, and top_p must not be NaN")
    ranked, tokens = sorting.sort(logits, 1, descending=True)
    _check_largest(views.strided(ranked, 1, 0, 1))

    def weight(i: Point) -> Expr:
        is_kept = scalar.either(scalar.less(index_value(i[1]), top_k[()]), scalar.less(top_k[()], 1))
        is_likeliest = scalar.equal(ranked[i], ranked[0, 0])  # It may be infinite, or the temperature 0.
        ratio = scalar.exp((ranked[i] - ranked[0, 0]) / temperature[()])
        chance = where(is_likeliest, 1, where(scalar.less(0, temperature[()]), ratio, 0))
        return where(is_kept, chance, 0)

    weights = graph.map(shape, weight, DType.F32)
    totals = prefix.cumulative(Op.ADD, weights.to(DType.F64), 1)
    wanted = views.strided(totals, 1, shape[1] - 1, 1) * pointwise(scalar.clamp, top_p, 0, 1).to(DType.F64)
    last_kept = sorting.search(totals, wanted, after_equals=False)
    point = draws.uniform(graph, (1, 1), DType.F64) * indexing.take_along(totals, last_kept, 1)
    rank = sorting.search(totals, point, after_equals=True)
    return graph.finish([("token", indexing.take_along(tokens, rank, 1))])


def _check_largest(logit: Tensor) -> None:
    """Both the sort and the argmax take a NaN for the largest."""
    checks.check(pointwise(scalar.less, -math.inf, logit), _NO_TOKEN)


def _logits(function: str, shape: Shape, suppressed: Sequence[int]) -> Tensor:
    """A new function's first input, in which the suppressed tokens have no chance."""
    graph = Graph()
    graph.source = Source(function)
    logits = graph.input("logits", shape, DType.F32)
    if not suppressed:
        return logits
    is_suppressed = graph.constant(np.isin(np.arange(fixed(shape[1])), suppressed))
    return pointwise(where, is_suppressed, -math.inf, logits)
