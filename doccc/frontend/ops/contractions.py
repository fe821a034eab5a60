"""Sums of products: matrix multiplication, Einstein sums and attention."""

import math
from collections.abc import Sequence

from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import reductions, scalar, views
from doccc.frontend.sizes import broadcast, equal, replaced, require, require_equal, text
from doccc.ir.expr import Expr, cast, const, holds, where
from doccc.ir.index import Index
from doccc.ir.operations import Op
from doccc.ir.types import DType


def matmul(a: Tensor, b: Tensor, transposed: bool = False, dtype: DType | None = None) -> Tensor:
    """NumPy's matmul, of `b` with its last two axes swapped if `transposed`."""
    require(a.rank and b.rank, "a matrix product needs tensors, not scalars")
    depth = b.shape[-1 if transposed or b.rank == 1 else -2]
    require_equal(a.shape[-1], depth, f"cannot multiply {text(a.shape)} by {text(b.shape)}")
    batch, rows = broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2:-1]
    columns = b.shape[-2 if transposed else -1 :][:1] if b.rank > 1 else ()

    def value(i: Point, r: Point) -> Expr:
        outer, row, column = i[: len(batch)], i[len(batch) :][: len(rows)], i[len(batch) + len(rows) :]
        return a.stretched(outer + row + r) * b.stretched(outer + (column + r if transposed else r + column))

    return a.graph.reduce(Op.ADD, batch + rows + columns, [depth], value, dtype or a.dtype)


def type_of_sums(x: Tensor, bias: Tensor | None) -> DType:
    """With no bias to wait for, a contraction's own store rounds. Fusion may drop that, but not a cast."""
    return x.dtype if bias is None else x.dtype.value_type


def add_bias(sums: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    """Finishes a contraction, whose sums are rounded to `dtype` only after the bias is in."""
    return sums.to(dtype) if bias is None else pointwise(Expr.__add__, sums, bias, dtype=dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return add_bias(matmul(x, weight, transposed=True, dtype=type_of_sums(x, bias)), bias, x.dtype)


def gemm(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, transposed: bool = False
) -> Tensor:
    """alpha * a @ b + beta * c, where a zero beta ignores `c` and its NaNs."""
    require(a.dtype.is_float or alpha % 1 == beta % 1 == 0, "integers cannot be scaled by a fraction")
    sums = matmul(a, b, transposed, a.dtype.value_type)
    addend = None if c is None or beta == 0 else c if beta == 1 else c.widened() * beta
    return add_bias(sums if alpha == 1 else sums * alpha, addend, a.dtype)


def einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Those of each operand's axes, and those of the result's."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labels(term, rank) for term, rank in zip(left.split(","), ranks, strict=True)]
    every = [label for term in terms for label in term]
    dots = sorted({label for label in every if label.startswith(".")}, key=len, reverse=True)
    if arrow:
        return terms, _labels(right, len(right.replace("...", "")) + len(dots) * ("..." in right))
    return terms, dots + sorted(label for label in every if every.count(label) == 1 and label not in dots)


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """Contracts from left to right, two operands at a time."""
    terms, wanted = einsum_labels(equation, [x.rank for x in operands])
    dtype, pending = operands[0].dtype, list(zip(terms, operands, strict=True))
    while len(pending) > 2:
        later = set(wanted).union(*(term for term, _ in pending[2:]))
        kept = [label for label in dict.fromkeys(pending[0][0] + pending[1][0]) if label in later]
        pending[:2] = [(kept, _contract(pending[:2], kept, dtype.value_type))]
    return _contract(pending, wanted, dtype)


def _labels(term: str, rank: int) -> list[str]:
    """One label for each axis. Those under an ellipsis are dots, as many as their distance from its end."""
    before, ellipsis, after = term.partition("...")
    hidden = rank - len(before) - len(after)
    require(hidden >= 0 if ellipsis else hidden == 0, f"{term!r} does not fit a tensor of rank {rank}")
    return [*before, *("." * distance for distance in range(hidden, 0, -1)), *after]


def _contract(factors: Sequence[tuple[list[str], Tensor]], kept: list[str], dtype: DType) -> Tensor:
    sizes: dict[str, Index] = {}
    for term, x in factors:
        for label, size in zip(term, x.shape, strict=True):
            (sizes[label],) = broadcast([sizes.get(label, 1)], [size])
    summed = [label for label in sizes if label not in kept]

    def value(i: Point, r: Point) -> Expr:
        point = dict(zip(kept + summed, i + r, strict=True))
        first, *others = (x.stretched([point[label] for label in term]) for term, x in factors)
        return math.prod(others, start=first)

    graph = factors[0][1].graph
    return graph.reduce(Op.ADD, [sizes[k] for k in kept], [sizes[s] for s in summed], value, dtype)


def share_heads(x: Tensor, heads: Index) -> Tensor:
    """Repeats each head of keys or values for its group of query heads."""
    axis = x.rank - 3
    if equal(x.shape[axis], heads):
        return x
    group = heads // x.shape[axis]
    require(equal(group * x.shape[axis], heads), f"{text(heads)} heads cannot share {text(x.shape[axis])}")
    shape = replaced(x.shape, axis, heads)
    return x.graph.map(shape, lambda i: x[replaced(i, axis, i[axis] // group)], x.dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    cap: float = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """A bool mask marks the keys to attend to; any other is added. A row with no key gives zeros.

    With a `cap`, a tanh holds the scores within it. `sinks` has a further logit for each head.
    """
    wide = q.dtype.value_type
    factor = scalar.rsqrt(scalar.number(q.shape[-1], DType.F64)) if scale is None else const(scale, wide)
    scores = pointwise(lambda dot: dot * cast(factor, wide), matmul(q, k, transposed=True, dtype=wide))
    if cap:
        scores = pointwise(scalar.tanh, scores / cap) * cap
    if mask is not None and mask.dtype is DType.BOOL:
        scores = pointwise(where, mask, scores, -math.inf)
    elif mask is not None:
        scores = scores + mask.to(wide)
    return matmul(_weights(_causal(scores) if causal else scores, sinks), v, dtype=q.dtype)


def _weights(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return reductions.softmax(scores, [-1], safe=True)
    column = scores.graph.map(
        (*scores.shape[:-1], 1), lambda i: cast(sinks[i[-3]], scores.dtype), scores.dtype
    )
    weights = reductions.softmax(views.concat([scores, column], -1), [-1], safe=True)
    return views.strided(weights, scores.rank - 1, 0, scores.shape[-1])


def _causal(scores: Tensor) -> Tensor:
    return scores.graph.map(
        scores.shape, lambda i: where(holds([i[-2] - i[-1]]), scores[i], -math.inf), scores.dtype
    )
