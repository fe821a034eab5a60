"""Reductions along axes."""

from collections.abc import Iterable

import numpy as np

from doccc.frontend.graph import Point, Tensor, combine, pointwise
from doccc.frontend.ops import scalar, views
from doccc.frontend.sizes import axis_of, is_empty, require
from doccc.ir.expr import Expr, where
from doccc.ir.extremes import if_extreme
from doccc.ir.index import Index, product, upper
from doccc.ir.operations import Op
from doccc.ir.types import DType


def reduce(combiner: Op, x: Tensor, axes: Iterable[int], keep: bool = True) -> Tensor:
    reduced = sorted({axis_of(axis, x.rank) for axis in axes})
    kept = [axis for axis in range(x.rank) if keep or axis not in reduced]

    def value(i: Point, r: Point) -> Expr:
        point = dict(zip(kept, i, strict=True)) | dict(zip(reduced, r, strict=True))
        return x[[point[axis] for axis in range(x.rank)]]

    shape = [1 if axis in reduced else x.shape[axis] for axis in kept]
    return x.graph.reduce(combiner, shape, [x.shape[axis] for axis in reduced], value, x.dtype)


def count(x: Tensor, axes: Iterable[int]) -> Index:
    return product(x.shape[axis] for axis in {axis_of(axis, x.rank) for axis in axes})


def mean(x: Tensor, axes: Iterable[int], keep: bool = True) -> Tensor:
    axes = list(axes)
    sums = reduce(Op.ADD, x.widened(), axes, keep)
    return pointwise(lambda total: total / scalar.number(count(x, axes), x.dtype), sums, dtype=x.dtype)


def norm(x: Tensor, order: float, axes: Iterable[int], keep: bool = True) -> Tensor:
    if abs(order) == np.inf:
        return reduce(Op.MAX if order > 0 else Op.MIN, combine(Op.ABS, x), axes, keep)
    wide = x.widened() if x.dtype.is_float or order == 1 else x.to(DType.F64)
    if order == 0:
        return reduce(Op.ADD, wide.to(DType.BOOL).to(wide.dtype), axes, keep).to(x.dtype)
    terms = pointwise(lambda v: scalar.constant_power(v if order == 2 else scalar.absolute(v), order), wide)
    return pointwise(scalar.constant_power, reduce(Op.ADD, terms, axes, keep), 1 / order).to(x.dtype)


def softmax(x: Tensor, axes: Iterable[int], safe: bool = False) -> Tensor:
    """A row that is all -inf gives NaN, or zeros if `safe`. Any other row's weights sum to at least 1."""
    axes, wide = list(axes), x.widened()
    shift = combine(Op.MAX, reduce(Op.MAX, wide, axes), float(np.finfo(wide.dtype.numpy).min))
    weights = combine(Op.EXP, wide - shift)
    sums = reduce(Op.ADD, weights, axes)
    scale = pointwise(lambda total: 1 / (scalar.larger(total, 1) if safe else total), sums)
    return pointwise(Expr.__mul__, weights, scale, dtype=x.dtype)


def log_softmax(x: Tensor, axes: Iterable[int]) -> Tensor:
    """The maxima' weights of 1 are summed apart from the others, which would vanish beside them."""
    axes, wide = list(axes), x.widened()
    shifted = wide - reduce(Op.MAX, wide, axes)
    is_largest = combine(Op.EQ, shifted, 0)
    others = reduce(Op.ADD, pointwise(where, is_largest, 0, combine(Op.EXP, shifted)), axes)
    ties = reduce(Op.ADD, is_largest.to(wide.dtype), axes) - 1
    return (shifted - combine(Op.LOG1P, others + ties)).to(x.dtype)


def _finite_or_zero(maxima: Tensor) -> Tensor:
    return pointwise(lambda largest: where(scalar.is_inf(largest), 0, largest), maxima)


def log_sum_exp(x: Tensor, axes: Iterable[int], keep: bool = True) -> Tensor:
    axes, wide = list(axes), x.widened() if x.dtype.is_float else x.to(DType.F64)
    shift = _finite_or_zero(reduce(Op.MAX, wide, axes))
    result = combine(Op.LOG, reduce(Op.ADD, combine(Op.EXP, wide - shift), axes)) + shift
    return (result if keep else views.squeeze(result, axes)).to(x.dtype)


def position_type(length: Index) -> DType:
    """Positions of 32 bits lie in the same vector lanes as the values that they go with."""
    return DType.I32 if upper(length) <= DType.I32.highest else DType.I64


def arg_extreme(combiner: Op, x: Tensor, axis: int, keep: bool = True, last: bool = False) -> Tensor:
    """The first or last position of the largest (MAX) or smallest (MIN) element."""
    axis = axis_of(axis, x.rank)
    require(not is_empty([x.shape[axis]]), "an empty axis has no largest or smallest element")
    extreme, pick = reduce(combiner, x, [axis]), Op.MAX if last else Op.MIN

    dtype = position_type(x.shape[axis])

    def position(i: Point) -> Expr:
        return if_extreme(x[i], extreme.stretched(i), scalar.number(i[axis], dtype), pick)

    return reduce(pick, x.graph.map(x.shape, position, dtype), [axis], keep).to(DType.I64)
