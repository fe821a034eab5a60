"""Normalizations. Their statistics are at least float32, and the variance is taken about the mean.

A mean that is off by its last bit is off by the whole deviation of flat data, which would then normalize to
one rather than to zero. So a mean is kept in two parts: a rounded one, and the remainder that it misses.
"""

from collections.abc import Sequence
from typing import NamedTuple

from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import reductions, scalar, views
from doccc.frontend.sizes import axis_of, fixed, replaced, require, text
from doccc.ir.addressing import within
from doccc.ir.expr import Expr
from doccc.ir.index import Index, product, upper
from doccc.ir.operations import Op
from doccc.ir.types import DType

_LONGEST_ROW = 1 << 14
_LONGEST_HELD_ROW, _LONGEST_HELD_COLUMN = 1 << 13, 1 << 10
_LARGEST_SCALED_MEAN = 8  # in deviations; scaling it before it is taken off costs three bits
_NARROWEST_VECTOR = 8
_FEWEST_PIXELS = 512  # that repay the kernels which only add up a group's channels


class Normalized(NamedTuple):
    values: Tensor
    mean: Tensor
    inverse_deviation: Tensor


class _Mean(NamedTuple):
    rounded: Tensor
    remainder: Tensor

    @staticmethod
    def of_float64(mean: Tensor, dtype: DType) -> "_Mean":
        rounded = mean.to(dtype)
        return _Mean(rounded, (mean - rounded.to(DType.F64)).to(dtype))

    @property
    def value(self) -> Tensor:
        return self.rounded + self.remainder


def _deviation(value: Expr, rounded: Expr, remainder: Expr) -> Expr:
    return (value - rounded) - remainder


def _squared_deviation(value: Expr, rounded: Expr, remainder: Expr) -> Expr:
    deviation = _deviation(value, rounded, remainder)
    return deviation * deviation


def _mean(x: Tensor, axes: Sequence[int]) -> _Mean:
    """Data that a kernel can hold get a second pass for the remainder. More are summed once, in float64."""
    is_row = x.rank - 1 in (axis_of(axis, x.rank) for axis in axes)
    is_held = upper(reductions.count(x, axes)) <= (_LONGEST_HELD_ROW if is_row else _LONGEST_HELD_COLUMN)
    if not is_held and x.dtype is not DType.F64:
        return _Mean.of_float64(reductions.mean(x.to(DType.F64), axes), x.dtype)
    rounded = reductions.mean(x, axes)
    return _Mean(rounded, reductions.mean(x - rounded, axes))


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, `x` less the mean, and the variance."""
    wide = x.widened()
    mean = _mean(wide, axes)
    # The variance has deviations of its own, since shared ones would go through memory where rows are long.
    variance = reductions.mean(pointwise(_squared_deviation, wide, *mean), axes)
    return mean.value, pointwise(_deviation, wide, *mean), variance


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
    shape = x.shape
    require(shape[1] % groups == 0, f"{text(shape[1])} channels do not form {text(groups)} groups")
    x, weight, bias = _with_original_channels(x, weight, bias)
    batch, channels, *image = x.shape
    if _suits_channels(channels // groups, upper(product(image))):
        values, *statistics = _normalized_by_channel(x.widened(), groups, epsilon)
    else:
        grouped = views.reshape(x.widened(), (batch, groups, channels // groups, *image))
        values, *statistics = layer_norm(grouped, range(2, grouped.rank), None, None, epsilon)
    weight, bias = (p and views.along(p, 1, x.rank) for p in (weight, bias))
    result = _affine(views.reshape(values, x.shape), weight, bias).to(x.dtype)
    return Normalized(views.reshape(result, shape), *(views.reshape(s, (batch, groups)) for s in statistics))


def _with_original_channels(
    x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Exporters reshape an image so that each group is one channel. This undoes that."""
    graph, original = x.graph, x.graph.before_reshaping(x)
    if original.rank < 3 or original.shape[0] != x.shape[0] or original.shape[1] % x.shape[1] != 0:
        return x, weight, bias
    width = original.shape[1] // x.shape[1]
    known = {p: values for p in (weight, bias) if p and (values := graph.known(p)) is not None}
    if width == 1 or not isinstance(width, int) or any(p and p not in known for p in (weight, bias)):
        return x, weight, bias
    weight, bias = (p and graph.constant(known[p].repeat(width)) for p in (weight, bias))
    return original, weight, bias


def _suits_channels(width: Index, pixels: int) -> bool:
    """Whether a group's channels are too few for a vector, or its elements too many for one kernel."""
    if not isinstance(width, int) or pixels < _FEWEST_PIXELS:
        return False
    return 1 < width < _NARROWEST_VECTOR or width * pixels > _LONGEST_ROW


def _normalized_by_channel(x: Tensor, groups: Index, epsilon: float) -> Normalized:
    """Each channel gets a copy of its group's statistics, so that no pass over the image sees the groups."""
    width = x.shape[1] // groups
    count = width * product(x.shape[2:])

    def mean_of(terms: Tensor) -> Tensor:
        sums = reductions.reduce(Op.ADD, terms, range(2, x.rank), keep=False)
        totals = x.graph.reduce(
            Op.ADD, sums.shape, [width], lambda i, r: sums[i[0], i[1] // width * width + r[0]], terms.dtype
        )
        means = pointwise(lambda total: total / scalar.number(count, terms.dtype), totals)
        return views.unsqueeze(means, range(2, x.rank))

    mean = _Mean.of_float64(mean_of(x.to(DType.F64)), x.dtype)
    inverse = pointwise(scalar.rsqrt, mean_of(pointwise(_squared_deviation, x, *mean)) + epsilon)
    statistics = (views.strided(s, 1, 0, groups, fixed(width)) for s in (mean.value, inverse))
    return Normalized(pointwise(_deviation, x, *mean) * inverse, *statistics)


def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """Constant statistics become a scale and a shift, unless a large mean must be taken off first."""
    wide, axis = x.dtype.value_type, min(1, x.rank - 1)

    def by_channel(values: Tensor) -> Tensor:
        return views.along(values, axis, x.rank)

    inverse = pointwise(scalar.rsqrt, variance.to(wide) + epsilon)
    scale, offsets = _affine(inverse, weight, None), x.graph.known(mean.to(wide) * inverse)
    if offsets is None or (abs(offsets) > _LARGEST_SCALED_MEAN).any():
        centred = x.widened() - by_channel(mean.to(wide))
        return _affine(centred, by_channel(scale), bias and by_channel(bias)).to(x.dtype)
    shift = _affine(pointwise(Expr.__neg__, mean.to(wide) * scale), None, bias)
    return (x * by_channel(scale) + by_channel(shift)).to(x.dtype)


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
