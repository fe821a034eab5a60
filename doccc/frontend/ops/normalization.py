"""Normalizations. Their statistics are at least float32, and the variance is taken about the mean."""

from collections.abc import Sequence
from typing import NamedTuple

from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import reductions, scalar, views
from doccc.frontend.sizes import replaced
from doccc.ir.addressing import within
from doccc.ir.expr import Expr
from doccc.ir.index import Index, product
from doccc.ir.operations import Op


class Normalized(NamedTuple):
    values: Tensor
    mean: Tensor
    inverse_deviation: Tensor


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, `x` less the mean, and the variance."""
    wide = x.widened()
    mean = reductions.mean(wide, axes)
    centred = wide - mean
    return mean, centred, reductions.mean(centred * centred, axes)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight.to(x.dtype)
    return scaled if bias is None else scaled + bias.to(x.dtype)


def layer_norm(
    x: Tensor, axes: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Normalized:
    mean, centred, variance = moments(x, axes)
    inverse = pointwise(scalar.rsqrt, variance + epsilon)
    return Normalized(_affine(centred * inverse, weight, bias).to(x.dtype), mean, inverse)


def rms_norm(x: Tensor, axes: Sequence[int], weight: Tensor | None, epsilon: float) -> Tensor:
    wide = x.widened()
    inverse = pointwise(scalar.rsqrt, reductions.mean(wide * wide, axes) + epsilon)
    return _affine(wide * inverse, weight, None).to(x.dtype)


def group_norm(
    x: Tensor, groups: Index, weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Normalized:
    """`weight` and `bias` have one element for each channel."""
    batch, channels, *image = x.shape
    grouped = views.reshape(x.widened(), (batch, groups, channels // groups, *image))
    values, *statistics = layer_norm(grouped, range(2, grouped.rank), None, None, epsilon)
    weight, bias = (p and views.along(p, 1, x.rank) for p in (weight, bias))
    result = _affine(views.reshape(values, x.shape), weight, bias).to(x.dtype)
    return Normalized(result, *(views.reshape(s, (batch, groups)) for s in statistics))


def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    wide = x.dtype.value_type
    scale = _affine(pointwise(scalar.rsqrt, variance.to(wide) + epsilon), weight, None)
    shift = _affine(pointwise(Expr.__neg__, mean.to(wide) * scale), None, bias)
    axis = min(1, x.rank - 1)
    return (x * views.along(scale, axis, x.rank) + views.along(shift, axis, x.rank)).to(x.dtype)


def batch_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each channel."""
    mean, _, variance = moments(x, [0, *range(2, x.rank)])
    return views.reshape(mean, [product(mean.shape)]), views.reshape(variance, [product(mean.shape)])


def local_response_norm(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    wide = x.widened()
    squares = wide * wide

    def neighbour(i: Point, r: Point) -> Expr:
        point = replaced(i, 1, i[1] + r[0] - (size - 1) // 2)
        return squares.load(point, within(point, x.shape))

    sums = x.graph.reduce(Op.ADD, x.shape, [size], neighbour, wide.dtype)
    return (wide * pointwise(scalar.constant_power, sums * (alpha / size) + bias, -beta)).to(x.dtype)
