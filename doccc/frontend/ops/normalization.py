"""Normalizations. Their statistics are at least float32, and the variance is taken about the mean.

A mean that is off by its last bit is off by the whole deviation of flat data, which would then normalize to
one rather than to zero. So a mean is kept in two parts: a rounded one, and the remainder that it misses.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import reductions, scalar, views
from doccc.frontend.sizes import axis_of, fixed, replaced, require, text
from doccc.ir.addressing import within
from doccc.ir.expr import Expr, cast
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


class _Moments(NamedTuple):
    """The mean is `rounded + remainder`."""

    rounded: Tensor
    remainder: Tensor
    variance: Tensor

    def mean(self) -> Tensor:
        return self.rounded + self.remainder

    def centred(self, x: Tensor) -> Tensor:
        def deviation(value: Expr, rounded: Expr, remainder: Expr) -> Expr:
            return (value - rounded) - remainder

        return pointwise(deviation, x, self.rounded, self.remainder)


def _squared_difference(value: Expr, centre: Expr) -> Expr:
    return (value - centre) * (value - centre)


def _held_moments(x: Tensor, axes: Sequence[int]) -> _Moments:
    """For data that a kernel can hold. One pass sums both the differences from the mean and their squares."""
    rounded, count = reductions.mean(x, axes), scalar.number(reductions.count(x, axes), x.dtype)
    terms = (x - rounded, pointwise(_squared_difference, x, rounded))
    sums = [reductions.reduce(Op.ADD, term, axes) for term in terms]
    remainder, mean_square = (pointwise(lambda total: total / count, total) for total in sums)
    largest = float(np.finfo(x.dtype.numpy).max)

    def about_the_mean(mean_square: Expr, remainder: Expr) -> Expr:
        """Where both squares overflow, their difference must be infinite and not NaN."""
        return scalar.relu(mean_square - scalar.smaller(remainder * remainder, largest))

    return _Moments(rounded, remainder, pointwise(about_the_mean, mean_square, remainder))


def _in_one_pass(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance in float64, for float32 data that each pass would read from memory.

    The squares are taken about the first element. That lies within sqrt(n) deviations of the mean, so the
    correction for it cancels fewer bits than float64 has to spare.
    """
    reduced = {axis_of(axis, x.rank) for axis in axes}
    shape = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    first = x.graph.map(shape, lambda i: x.load(i, within(i, x.shape)), x.dtype)
    mean = reductions.mean(x.to(DType.F64), axes)
    squares = pointwise(lambda *pair: _squared_difference(*map(_wide, pair)), x, first)
    return mean, pointwise(_about_the_mean, reductions.mean(squares, axes), mean, first)


def _wide(value: Expr) -> Expr:
    return cast(value, DType.F64)


def _about_the_mean(mean_square: Expr, mean: Expr, centre: Expr) -> Expr:
    """The variance, from the mean square about another centre."""
    return scalar.relu(mean_square - _squared_difference(mean, _wide(centre)))


def _narrowed(mean: Tensor, variance: Tensor, dtype: DType) -> _Moments:
    rounded = mean.to(dtype)
    return _Moments(rounded, (mean - rounded.to(DType.F64)).to(dtype), variance.to(dtype))


def _is_held(x: Tensor, axes: Sequence[int]) -> bool:
    """Float64 has no wider type to take a single pass in, so it counts as held at any length."""
    is_row = x.rank - 1 in (axis_of(axis, x.rank) for axis in axes)
    longest = _LONGEST_HELD_ROW if is_row else _LONGEST_HELD_COLUMN
    return x.dtype is DType.F64 or upper(reductions.count(x, axes)) <= longest


def moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, `x` less the mean, and the variance."""
    wide = x.widened()
    if _is_held(wide, axes):
        found = _held_moments(wide, axes)
    else:
        found = _narrowed(*_in_one_pass(wide, axes), wide.dtype)
    return found.mean(), found.centred(wide), found.variance


def squared_deviations(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The sum of the squares of `x` less its mean."""
    wide = x.widened()
    if _is_held(wide, axes):
        centred = _held_moments(wide, axes).centred(wide)
        return reductions.reduce(Op.ADD, centred * centred, axes)
    count = scalar.number(reductions.count(x, axes), DType.F64)
    return pointwise(lambda variance: variance * count, _in_one_pass(wide, axes)[1]).to(wide.dtype)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: DType) -> Tensor:
    """The last step's own store rounds to `dtype`. Fusion may drop that, but not a cast."""
    if bias is not None:
        return pointwise(Expr.__add__, _affine(x, weight, None, x.dtype), bias.to(x.dtype), dtype=dtype)
    return x.to(dtype) if weight is None else pointwise(Expr.__mul__, x, weight.to(x.dtype), dtype=dtype)


def layer_norm(
    x: Tensor, axes: Sequence[int], weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Normalized:
    mean, centred, variance = moments(x, axes)
    inverse = pointwise(scalar.rsqrt, variance + epsilon)
    return Normalized(_affine(centred * inverse, weight, bias, x.dtype), mean, inverse)


def inverse_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    wide = x.widened()
    return pointwise(scalar.rsqrt, reductions.mean(wide * wide, axes) + epsilon)


def rms_norm(x: Tensor, axes: Sequence[int], weight: Tensor | None, epsilon: float) -> Tensor:
    wide = x.widened()
    return _affine(wide * inverse_rms(wide, axes, epsilon), weight, None, x.dtype)


def group_norm(
    x: Tensor, groups: Index, weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> Normalized:
    """`weight` and `bias` have one element for each channel."""
    shape = x.shape
    require(shape[1] % groups == 0, f"{text(shape[1])} channels do not form {text(groups)} groups")
    x, weight, bias = _with_original_channels(x, weight, bias)
    batch, channels, *image = x.shape
    if x.dtype is not DType.F64 and _suits_channels(channels // groups, upper(product(image))):
        values, *statistics = _normalized_by_channel(x.widened(), groups, epsilon)
    else:
        grouped = views.reshape(x.widened(), (batch, groups, channels // groups, *image))
        values, *statistics = layer_norm(grouped, range(2, grouped.rank), None, None, epsilon)
    weight, bias = (p and views.along(p, 1, x.rank) for p in (weight, bias))
    result = _affine(views.reshape(values, x.shape), weight, bias, x.dtype)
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
    shape = (*x.shape[:2], *[1] * (x.rank - 2))
    means, variances = _in_one_pass(x, range(2, x.rank))

    def member(i: Point, number: Index) -> Point:
        return replaced(i, 1, i[1] // width * width + number)

    def mean_of(term: Callable[[Point, Point], Expr]) -> Tensor:
        total = x.graph.reduce(
            Op.ADD, shape, [width], lambda i, r: term(member(i, r[0]), member(i, 0)), DType.F64
        )
        return pointwise(lambda value: value / scalar.number(width, DType.F64), total)

    # The channels' means are to their group what the elements are to a channel.
    mean = mean_of(lambda own, _: means[own])
    mean_square = mean_of(lambda own, first: variances[own] + _squared_difference(means[own], means[first]))
    centre = x.graph.map(shape, lambda i: means[member(i, 0)], DType.F64)
    found = _narrowed(mean, pointwise(_about_the_mean, mean_square, mean, centre), x.dtype)
    inverse = pointwise(scalar.rsqrt, found.variance + epsilon)
    statistics = (views.strided(s, 1, 0, groups, fixed(width)) for s in (found.mean(), inverse))
    return Normalized(found.centred(x) * inverse, *statistics)


def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """Constant statistics become a scale and a shift, unless a large mean must be taken off first."""
    wide, axis = x.dtype.value_type, min(1, x.rank - 1)

    def by_channel(values: Tensor) -> Tensor:
        return views.along(values, axis, x.rank)

    inverse = pointwise(scalar.rsqrt, variance.to(wide) + epsilon)
    scale, offsets = _affine(inverse, weight, None, wide), x.graph.known(mean.to(wide) * inverse)
    if offsets is None or (abs(offsets) > _LARGEST_SCALED_MEAN).any():
        centred = x.widened() - by_channel(mean.to(wide))
        return _affine(centred, by_channel(scale), bias and by_channel(bias), x.dtype)
    shift = _affine(pointwise(Expr.__neg__, mean.to(wide) * scale), None, bias, wide)
    return _affine(x.widened(), by_channel(scale), by_channel(shift), x.dtype)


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
