"""Transposed convolutions, over tensors of shape [batch, channels, *image]."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from doccc.frontend.graph import Point, Tensor
from doccc.frontend.ops import views
from doccc.frontend.ops.contractions import add_bias, type_of_sums
from doccc.frontend.ops.windows import Window, convolution_sums, padded_load, window_covering
from doccc.frontend.sizes import Shape, equal, or_empty, require, text
from doccc.ir.addressing import within
from doccc.ir.expr import Expr, holds, where
from doccc.ir.index import Index, ceil_div, maximum, product, upper
from doccc.ir.operations import Op

_FEWEST_FILTERS_FOR_UNEVEN_PHASES = 8


def conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int
) -> Tensor:
    """Each window's `before` and `after` are cut from the result."""
    channels, filters, *kernel = weight.shape
    fits = x.rank == weight.rank and equal(x.shape[1], channels) and channels % groups == 0
    require(fits, f"cannot deconvolve {text(x.shape)} with {text(weight.shape)} in {groups} groups")
    image = [
        or_empty((n - 1) * w.stride + w.span - w.before - w.after)
        for w, n in zip(windows, x.shape[2:], strict=True)
    ]
    split, depth = [groups, filters] if groups > 1 else [filters], channels // groups

    def value(i: Point, r: Point) -> Expr:
        channel = r[0] + (i[1] * depth if groups > 1 else 0)
        point, guard = window_covering(windows, x.shape[2:], i[1 + len(split) :], r[1:])
        return x.load((i[0], channel, *point), guard) * weight[(channel, i[len(split)], *r[1:])]

    is_strided = any(w.stride > 1 for w in windows) and all(w.dilation == 1 for w in windows)
    if is_strided and filters != 1:
        spelling = _in_phases if _suits_phases(windows, filters) else _overlap_added
        return spelling(x, weight, bias, windows, tuple(split), tuple(image))
    sums = convolution_sums(x, [x.shape[0], *split, *image], [depth, *kernel], value, type_of_sums(x, bias))
    sums = views.reshape(sums, [x.shape[0], groups * filters, *image])
    return add_bias(sums, bias and views.along(bias, 1, x.rank), x.dtype)


def _suits_phases(windows: Sequence[Window], filters: Index) -> bool:
    """Whether the phases' taps are known, and each of their convolutions would have enough columns."""
    leftovers = [w.size % w.stride for w in windows]
    if not all(isinstance(leftover, int) for leftover in leftovers):
        return False
    return not any(leftovers) or upper(filters) >= _FEWEST_FILTERS_FOR_UNEVEN_PHASES


def _overlap_added(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], split: Shape, image: Shape
) -> Tensor:
    """A strided deconvolution as one matrix product that gives each pixel's patch, and then col2im."""
    rank, depth = len(windows), x.shape[1] // product(split[:-1])
    places = (*x.shape[2:], *(w.size for w in windows))

    def term(i: Point, r: Point) -> Expr:
        channel = r[0] + (i[-2] * depth if len(split) > 1 else 0)
        pixel, offsets = i[1 : 1 + rank], i[1 + rank : 1 + 2 * rank]
        return x[(i[0], channel, *pixel)] * weight[(channel, i[-1], *offsets)]

    patches = convolution_sums(x, [x.shape[0], *places, *split], [depth], term)
    patches = views.reshape(patches, [x.shape[0], *places, product(split)])

    def covering(i: Point, r: Point) -> Expr:
        pixel, offsets = [], []
        for w, j, back in zip(windows, i[2:], r, strict=True):
            pixel.append((j + w.before) // w.stride - back)
            offsets.append((j + w.before) % w.stride + back * w.stride)
        return padded_load(patches, (i[0], *pixel, *offsets, i[1]))

    overlaps = [ceil_div(w.size, w.stride) for w in windows]
    shape = [x.shape[0], product(split), *image]
    sums = x.graph.reduce(Op.ADD, shape, overlaps, covering, type_of_sums(x, bias))
    return add_bias(sums, bias and views.along(bias, 1, x.rank), x.dtype)


@dataclass(frozen=True)
class _Phases:
    """Along one axis of a deconvolution, `count` phases of the stride from the `first`, with `taps` each.

    Each input starts a cell of `stride` outputs, one for each phase. The result keeps `length` outputs.
    """

    window: Window
    length: Index
    first: int
    count: int
    taps: Index

    @staticmethod
    def of(window: Window, length: Index) -> "list[_Phases]":
        """Where the stride does not divide the window, the later phases have one tap fewer."""
        taps, longer = window.size // window.stride, window.size % window.stride
        assert isinstance(longer, int)
        runs = (0, longer, taps + 1), (longer, window.stride - longer, taps)
        return [_Phases(window, length, first, count, own) for first, count, own in runs if count]

    @property
    def first_cell(self) -> Index:
        """The first that has an output of these phases in the result."""
        return ceil_div(self.window.before - (self.first + self.count - 1), self.window.stride)

    @property
    def cells(self) -> Index:
        end = ceil_div(self.window.before + self.length - self.first, self.window.stride)
        return maximum(end - self.first_cell, 1)

    def place(self, output: Index) -> tuple[Index, Index]:
        """The cell and the phase of one of the result's outputs, counted from the first of these."""
        uncut, stride = output + self.window.before, self.window.stride
        return uncut // stride - self.first_cell, uncut % stride - self.first

    def source(self, cell: Index, phase: Index, tap: Index) -> tuple[Index, Index]:
        """The input that a tap reads, and its weight's offset in the window."""
        back = self.taps - 1 - tap
        return self.first_cell + cell - back, back * self.window.stride + self.first + phase


def _in_phases(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], split: Shape, image: Shape
) -> Tensor:
    """A strided deconvolution as plain convolutions that give each phase of the stride filters of its own.

    Spelled directly, all but one in `stride` of its taps along each axis would multiply a zero. Only phases
    with equally many taps share a convolution, because a weight of zero in a missing tap's place would
    spread a NaN to outputs that never read it.
    """
    kinds = list(itertools.product(*map(_Phases.of, windows, image)))
    results = [_convolved_phases(x, weight, bias, phases, split) for phases in kinds]

    def element(i: Point) -> Expr:
        value: Expr | None = None
        for phases, sums in zip(kinds, results, strict=True):
            cells, numbers = zip(*map(_Phases.place, phases, i[2:]), strict=True)
            is_own = within(numbers, [own.count for own in phases])
            loaded = sums.load((i[0], *cells, *numbers, i[1]), is_own)
            value = loaded if value is None else where(holds(is_own), loaded, value)
        assert value is not None
        return value

    return x.graph.map([x.shape[0], product(split), *image], element, x.dtype)


def _convolved_phases(
    x: Tensor, weight: Tensor, bias: Tensor | None, phases: Sequence[_Phases], split: Shape
) -> Tensor:
    """The outputs of these phases, as [batch, *cells, *phases, filters].

    With the filters last, whatever interleaves the phases moves whole vectors.
    """
    rank, depth = len(phases), x.shape[1] // product(split[:-1])

    def value(i: Point, r: Point) -> Expr:
        channel = r[0] + (i[-2] * depth if len(split) > 1 else 0)
        cells, numbers = i[1 : 1 + rank], i[1 + rank : 1 + 2 * rank]
        point, offsets = zip(*map(_Phases.source, phases, cells, numbers, r[1:]), strict=True)
        return padded_load(x, (i[0], channel, *point)) * weight[(channel, i[-1], *offsets)]

    places = [*(own.cells for own in phases), *(own.count for own in phases)]
    taps = [depth, *(own.taps for own in phases)]
    sums = convolution_sums(x, [x.shape[0], *places, *split], taps, value, type_of_sums(x, bias))
    return add_bias(views.reshape(sums, [x.shape[0], *places, product(split)]), bias, x.dtype)
