"""Convolutions and pools, over tensors of shape [batch, channels, *image]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import reductions, scalar, views
from doccc.frontend.ops.contractions import add_bias, type_of_sums
from doccc.frontend.sizes import Shape, equal, require, text
from doccc.ir.addressing import Guard, ravel, unravel, within
from doccc.ir.expr import Expr, holds, index_value, where
from doccc.ir.extremes import matches
from doccc.ir.index import Index, ceil_div, maximum, minimum, product, upper
from doccc.ir.operations import Op, identity
from doccc.ir.types import DType


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis. With `ceil`, the last one may overhang the padding."""

    size: Index
    stride: int = 1
    dilation: int = 1
    before: Index = 0
    after: Index = 0
    ceil: bool = False

    def __post_init__(self) -> None:
        require(min(upper(self.size), self.stride, self.dilation) > 0, "a window's sizes must be positive")

    @property
    def span(self) -> Index:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: Index) -> Index:
        """How many windows there are along an axis of `length`."""
        room = self.before + length + self.after - self.span
        last = room // self.stride
        if self.ceil:
            # No window starts in the padding after the input.
            last = minimum(ceil_div(room, self.stride), (self.before + length - 1) // self.stride)
        require(upper(last) >= -1, f"a window of {text(self.span)} does not fit an axis of {text(length)}")
        return maximum(last + 1, 0)

    def position(self, window: Index, offset: Index) -> Index:
        return window * self.stride + offset * self.dilation - self.before


def _counts(x: Tensor, windows: Sequence[Window]) -> Shape:
    """The shape of `x` with the trailing axes counting windows."""
    lead = x.rank - len(windows)
    require(lead >= 0, f"{text(x.shape)} has too few axes for a window of rank {len(windows)}")
    return (*x.shape[:lead], *(w.count(n) for w, n in zip(windows, x.shape[lead:], strict=True)))


def _under(windows: Sequence[Window], i: Point, r: Point) -> Point:
    """The point at offset `r` in the window that the trailing indices of `i` count."""
    lead = len(i) - len(windows)
    return (*i[:lead], *(w.position(j, k) for w, j, k in zip(windows, i[lead:], r, strict=True)))


def padded_load(x: Tensor, point: Point, fill: float = 0) -> Expr:
    return x.load(point, within(point, x.shape), fill)


def convolution_sums(
    x: Tensor,
    shape: Sequence[Index],
    over: Sequence[Index],
    product: Callable[[Point, Point], Expr],
    dtype: DType | None = None,
) -> Tensor:
    """The sums of a convolution of `x`. With no `dtype` they are not yet rounded to its type."""
    return x.graph.reduce(Op.ADD, shape, over, product, dtype or x.dtype.value_type, is_convolution=True)


def conv(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    filters, depth, *kernel = weight.shape
    fits = x.rank == weight.rank and equal(x.shape[1], depth * groups) and filters % groups == 0
    require(fits, f"cannot convolve {text(x.shape)} with {text(weight.shape)} in {groups} groups")
    batch, _, *image = _counts(x, windows)
    split = [groups, filters // groups] if groups > 1 else [filters]

    def value(i: Point, r: Point) -> Expr:
        channel = r[0] + (i[1] * depth if groups > 1 else 0)
        point = _under(windows, (i[0], channel, *i[1 + len(split) :]), r[1:])
        return padded_load(x, point) * weight[(ravel(i[1 : 1 + len(split)], split), *r)]

    def filters_last(i: Point, r: Point) -> Expr:
        return value((i[0], i[-1], *i[1:-1]), r)

    dtype = type_of_sums(x, bias)
    if groups == 1 and x.graph.inputs_behind(weight):
        # Where neither factor is a constant or a window, the one with the last axis is taken for the weights.
        sums = convolution_sums(x, [batch, *image, filters], [depth, *kernel], filters_last, dtype)
        sums = views.permute(sums, [0, x.rank - 1, *range(1, x.rank - 1)])
    else:
        sums = convolution_sums(x, [batch, *split, *image], [depth, *kernel], value, dtype)
    sums = views.reshape(sums, [batch, filters, *image])
    return add_bias(sums, bias and views.along(bias, 1, x.rank), x.dtype)


def window_covering(windows: Sequence[Window], counts: Shape, i: Point, r: Point) -> tuple[Point, Guard]:
    """The window that has the point `i` at its offset `r`, and the guard that there is one."""
    starts = [j + w.before - k * w.dilation for w, j, k in zip(windows, i, r, strict=True)]
    found = tuple(start // w.stride for w, start in zip(windows, starts, strict=True))
    aligned = (-(start % w.stride) for w, start in zip(windows, starts, strict=True))
    return found, (*within(found, counts), *aligned)


def columns_to_image(x: Tensor, image: Sequence[Index], windows: Sequence[Window]) -> Tensor:
    """Adds up the patches [batch, channels * window, windows] where they overlap."""
    kernel = [w.size for w in windows]
    counts = tuple(w.count(n) for w, n in zip(windows, image, strict=True))
    patches = views.reshape(x, [x.shape[0], x.shape[1] // product(kernel), *kernel, *counts])

    def value(i: Point, r: Point) -> Expr:
        point, guard = window_covering(windows, counts, i[2:], r)
        return patches.load((*i[:2], *r, *point), guard)

    return x.graph.reduce(Op.ADD, [*patches.shape[:2], *image], kernel, value, x.dtype)


def image_to_columns(x: Tensor, windows: Sequence[Window]) -> Tensor:
    batch, channels, *counts = _counts(x, windows)
    patch = [channels, *(w.size for w in windows)]

    def value(i: Point) -> Expr:
        channel, *offsets = unravel(i[1], patch)
        return padded_load(x, _under(windows, (i[0], channel, *unravel(i[2], counts)), tuple(offsets)))

    return x.graph.map([batch, product(patch), product(counts)], value, x.dtype)


def pool(combiner: Op, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """The largest element (MAX) or the sum (ADD) of each window, without its padding."""
    fill = x.dtype.lowest if combiner is Op.MAX else 0
    # Some models pool a whole image with a window that is far larger, most of which never meets it.
    reaches = [
        ceil_div(upper(w.before + n), w.dilation)
        for w, n in zip(windows, x.shape[-len(windows) :], strict=True)
    ]
    sizes = [
        minimum(w.size, reach) if isinstance(w.size, int) else w.size
        for w, reach in zip(windows, reaches, strict=True)
    ]
    return x.graph.reduce(
        combiner,
        _counts(x, windows),
        sizes,
        lambda i, r: padded_load(x, _under(windows, i, r), fill),
        x.dtype,
    )


def _position_if_largest(x: Tensor, point: Point, inside: Guard, largest: Expr, rank: int) -> Expr:
    """A key whose minimum picks the first maximum, or as in PyTorch the last NaN, whose key is negative."""
    value, position = x.load(point, inside), index_value(ravel(point[-rank:], x.shape[-rank:]))
    found = scalar.both(holds(inside), matches(value, largest))
    return where(found, where(scalar.is_nan(value), -position, position), DType.I64.highest)


def max_pool_positions(x: Tensor, maxima: Tensor, windows: Sequence[Window]) -> Tensor:
    """Where in its image, in row-major order, each window first has its maximum, or last has a NaN."""

    def value(i: Point, r: Point) -> Expr:
        point = _under(windows, i, r)
        return _position_if_largest(x, point, within(point, x.shape), maxima[i], len(windows))

    keys = x.graph.reduce(Op.MIN, maxima.shape, [w.size for w in windows], value, DType.I64)
    return pointwise(scalar.absolute, keys)


def average_pool(x: Tensor, windows: Sequence[Window], count_padding: bool) -> Tensor:
    """What overhangs the padding never counts."""
    sums = pool(Op.ADD, x.widened(), windows)

    def elements(window: Window, length: Index, j: Index) -> Index:
        low, high = (-window.before, length + window.after) if count_padding else (0, length)
        start = window.position(j, 0)
        first = maximum(ceil_div(low - start, window.dilation), 0)
        return minimum(ceil_div(high - start, window.dilation), window.size) - first

    def divisor(i: Point) -> Expr:
        return scalar.number(product(map(elements, windows, x.shape[-len(windows) :], i)), x.dtype)

    divisors = x.graph.map(sums.shape[-len(windows) :], divisor, sums.dtype)
    return pointwise(Expr.__truediv__, sums, divisors, dtype=x.dtype)


def _in_cell(x: Tensor, image: Shape, i: Point, r: Point) -> tuple[Point, list[Index]]:
    """The point at offset `r` in cell `i`, of those that `image` cuts `x` into, and that cell's lengths."""
    lead = x.rank - len(image)
    rows = list(zip(i[lead:], x.shape[lead:], image, strict=True))
    starts = [j * n // m for j, n, m in rows]
    lengths = [ceil_div((j + 1) * n, m) - j * n // m for j, n, m in rows]
    return (*i[:lead], *(start + k for start, k in zip(starts, r, strict=True))), lengths


def _widest_cell(x: Tensor, image: Shape) -> list[Index]:
    pairs = zip(x.shape[-len(image) :], image, strict=True)
    return [n // m if n % m == 0 else ceil_div(n, m) + 1 for n, m in pairs]


def adaptive_pool(combiner: Op, x: Tensor, sizes: Sequence[Index]) -> Tensor:
    """The largest element (MAX) or the mean (ADD) of each of the cells that `sizes` cut the image into."""
    image, lead = tuple(sizes), x.rank - len(sizes)
    if all(size == 1 for size in image):
        axes = range(lead, x.rank)
        return reductions.mean(x, axes) if combiner is Op.ADD else reductions.reduce(combiner, x, axes)

    def element(i: Point, r: Point) -> Expr:
        point, lengths = _in_cell(x, image, i, r)
        return x.load(point, within(r, lengths), identity(combiner, x.dtype))

    def mean(i: Point) -> Expr:
        return pooled[i] / scalar.number(product(_in_cell(x, image, i, (0,) * len(image))[1]), x.dtype)

    pooled = x.graph.reduce(
        combiner, x.shape[:lead] + image, _widest_cell(x, image), element, x.dtype.value_type
    )
    return pooled.to(x.dtype) if combiner is Op.MAX else x.graph.map(pooled.shape, mean, x.dtype)


def adaptive_pool_positions(x: Tensor, maxima: Tensor, rank: int) -> Tensor:
    """Like `max_pool_positions`, for cells."""
    image = maxima.shape[-rank:]

    def value(i: Point, r: Point) -> Expr:
        point, lengths = _in_cell(x, image, i, r)
        return _position_if_largest(x, point, within(r, lengths), maxima[i], rank)

    keys = x.graph.reduce(Op.MIN, maxima.shape, _widest_cell(x, image), value, DType.I64)
    return pointwise(scalar.absolute, keys)
