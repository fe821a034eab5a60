"""Operators that read an image between its pixels, at places that the data give."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from doccc.frontend.found_sizes import sizes_in
from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import reductions, resize, scalar, views, windows
from doccc.frontend.ops.contractions import add_bias, type_of_sums
from doccc.frontend.sizes import require, text
from doccc.ir.addressing import ravel
from doccc.ir.expr import Expr, apply, cast, const, index_value, where
from doccc.ir.index import Index
from doccc.ir.operations import Op, identity
from doccc.ir.types import DType

_MOST_SAMPLES = 4096  # along one side of a region's bin


class _Tap(NamedTuple):
    """A pixel along one axis, as a whole float that may lie outside the image, and its weight."""

    pixel: Expr
    weight: Expr


def _linear_taps(place: Expr) -> list[_Tap]:
    low = scalar.floor(place)
    return list(map(_Tap, (low, low + 1), scalar.complements(place - low)))


def _pixels(x: Tensor) -> Tensor:
    """The flat images with their channels last, so that one position gathers a whole row."""
    return views.swap(views.flatten(x, 2), 1, 2)


def _sampled(
    pixels: Tensor,
    row: Point,
    image: Sequence[Index],
    taps: Sequence[list[_Tap]],
    start: Expr | None = None,
    combiner: Op = Op.ADD,
) -> Expr:
    """Combines the weighted taps, for the batch item and channel in `row`. Outside the image lie zeros.

    It blends along one axis after another, which keeps a flat image flat.
    """
    position = start or const(0, DType.I64)
    if not taps:
        return pixels.gather((*row[:-1], 0, row[-1]), len(row) - 1, position)
    terms = []
    for pixel, weight in taps[0]:
        fits = scalar.both(
            scalar.less_equal(0, pixel), scalar.less(pixel, scalar.number(image[0], pixel.dtype))
        )
        moved = position * index_value(image[0]) + cast(where(fits, pixel, 0), DType.I64)
        value = _sampled(pixels, row, image[1:], taps[1:], moved, combiner)
        terms.append(where(fits, cast(weight, value.dtype) * value, 0))
    return reduce(partial(apply, combiner), terms)


def grid_sample(x: Tensor, grid: Tensor, mode: str, padding: str, corners: bool) -> Tensor:
    """`mode` is linear, nearest or cubic; `padding` is zeros, border or reflection."""
    require(x.dtype.is_float, "sampling integers is not supported")
    image, pixels = x.shape[2:], _pixels(x)
    require(
        grid.shape[-1] == len(image) == grid.rank - 2, f"the grid {text(grid.shape)} does not fit the image"
    )

    def padded(place: Expr, size: Expr) -> Expr:
        if padding == "reflection":
            edge, span = (0, size - 1) if corners else (-0.5, size)
            phase = scalar.modulo(place - edge, scalar.larger(2 * span, 1))
            place = scalar.smaller(phase, 2 * span - phase) + edge
        return place if padding == "zeros" else scalar.clamp(place, 0, size - 1)

    def taps(unit: Expr, length: Index) -> list[_Tap]:
        size = scalar.number(length, unit.dtype)
        place = (unit + 1) / 2 * (size - 1) if corners else ((unit + 1) * size - 1) / 2
        if mode == "nearest":
            return [_Tap(scalar.rint(padded(place, size)), const(1, unit.dtype))]
        if mode == "linear":
            return _linear_taps(padded(place, size))
        near = (scalar.floor(place) + offset for offset in range(-1, 3))
        return [
            _Tap(padded(pixel, size), resize.cubic(-0.75)(scalar.absolute(pixel - place))) for pixel in near
        ]

    def value(i: Point) -> Expr:
        units = [grid[(i[0], *i[2:], axis)] for axis in reversed(range(len(image)))]
        return _sampled(pixels, i[:2], image, list(map(taps, units, image)))

    return x.graph.map((*x.shape[:2], *grid.shape[1:-1]), value, x.dtype)


def roi_align(
    x: Tensor, boxes: Tensor, owners: Tensor, size: Sequence[int], samples: int, combiner: Op, centred: bool
) -> Tensor:
    """Pools `samples` by `samples` points in each bin of each box (x1, y1, x2, y2), which is in pixels.

    With no `samples`, a box has one for each pixel of a bin. All boxes then do the work of the largest.
    """
    graph, image, pixels = x.graph, x.shape[2:], views.flatten(_pixels(x), 0, 1)

    def start_and_width(box: Index, axis: int) -> tuple[Expr, Expr]:
        start, stop = (boxes[box, corner + 1 - axis] - 0.5 * centred for corner in (0, 2))
        return start, (stop - start if centred else scalar.larger(stop - start, 1)) / size[axis]

    def count(box: Index, axis: int) -> Expr:
        return const(samples, boxes.dtype) if samples > 0 else scalar.ceil(start_and_width(box, axis)[1])

    def most_samples(axis: int) -> Index:
        counts = graph.map(boxes.shape[:1], lambda i: cast(count(i[0], axis), DType.I64), DType.I64)
        largest = pointwise(scalar.larger, reductions.reduce(Op.MAX, counts, [0], keep=False), 0)
        return sizes_in(largest, _MOST_SAMPLES)[0]

    def taps(box: Index, axis: int, cell: Index, sample: Index) -> list[_Tap]:
        start, width = start_and_width(box, axis)
        steps = scalar.number(cell, x.dtype) + (scalar.number(sample, x.dtype) + 0.5) / count(box, axis)
        place, length = start + steps * width, scalar.number(image[axis], x.dtype)
        is_near = scalar.equal(place, scalar.clamp(place, -1, length))
        return _linear_taps(where(is_near, scalar.clamp(place, 0, length - 1), -2))

    def value(i: Point, r: Point) -> Expr:
        both = [taps(i[0], axis, i[2 + axis], r[axis]) for axis in (0, 1)]
        sample = _sampled(pixels, i[1:2], image, both, owners[i[0]], combiner)
        if samples > 0:
            return sample
        is_own = (scalar.less(scalar.number(r[axis], x.dtype), count(i[0], axis)) for axis in (0, 1))
        return where(scalar.both(*is_own), sample, identity(combiner, sample.dtype))

    def finished(i: Point) -> Expr:
        taken = scalar.larger(count(i[0], 0), 0) * scalar.larger(count(i[0], 1), 0)
        return where(scalar.less(0, taken), pooled[i] if combiner is Op.MAX else pooled[i] / taken, 0)

    shape = [boxes.shape[0], x.shape[1], *size]
    over = [samples if samples > 0 else most_samples(axis) for axis in (0, 1)]
    pooled = graph.reduce(combiner, shape, over, value, x.dtype.value_type)
    return graph.map(shape, finished, x.dtype)


def deform_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    sliding: Sequence[windows.Window],
    groups: int,
    offset_groups: int,
) -> Tensor:
    """A convolution in which `offsets` move each tap of each window, and `mask` weights it."""
    (filters, depth, *kernel), image, pixels = weight.shape, x.shape[2:], _pixels(x)
    counts, rank = offsets.shape[2:], len(image)
    for channels, count in ((x.shape[1], offset_groups), (filters, groups)):
        require(count > 0 and channels % count == 0, f"{text(channels)} channels do not form {count} groups")

    def sample(i: Point) -> Expr:
        tap, window = i[2 : 2 + rank], i[2 + rank :]
        which = ravel((i[1] // (x.shape[1] // offset_groups), *tap), (offset_groups, *kernel))
        places = (
            scalar.number(w.position(j, k), x.dtype) + offsets[(i[0], which * rank + axis, *window)]
            for axis, (w, j, k) in enumerate(zip(sliding, window, tap, strict=True))
        )
        value = _sampled(pixels, i[:2], image, [*map(_linear_taps, places)])
        return value * mask[(i[0], which, *window)] if mask else value

    def product(i: Point, r: Point) -> Expr:
        channel = i[1] // (filters // groups) * depth + r[0]
        return patches[(i[0], channel, *r[1:], *i[2:])] * weight[(i[1], *r)]

    patches = x.graph.map([*x.shape[:2], *kernel, *counts], sample, x.dtype.value_type)
    shape, dtype = [x.shape[0], filters, *counts], type_of_sums(x, bias)
    sums = windows.convolution_sums(patches, shape, [depth, *kernel], product, dtype)
    return add_bias(sums, bias and views.along(bias, 1, x.rank), x.dtype)
