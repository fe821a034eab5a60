"""Recognizes, from its flat address and guard, an operand that Hopper's TMA can read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from doccc.backend_cuda.constants import BUFFER_ALIGNMENT
from doccc.ir.addressing import dims_in, evaluate, extents, is_multiple, stride, volume
from doccc.ir.expr import Load
from doccc.ir.index import Axis, Index, axes_of, bounds, substitute, upper
from doccc.ir.program import Coordinate
from doccc.schedule.windows import ImageWindow, find_images

_UNUSED_STRIDE = 16  # of a dimension of size one; it suits TMA in any type
_MOST_DIMENSIONS = 5
_LONGEST_STEP = 8
_FARTHEST_CORNER = 127
_MOST_SIZES = 1 << 20


@dataclass(frozen=True)
class Im2col:
    """What `doccc::Windows` describes. Each field holds x and then y."""

    lower: tuple[Index, ...]
    upper: tuple[Index, ...]
    step: tuple[Index, ...]


@dataclass(frozen=True)
class TensorMap:
    """What `doccc::Tensor` describes. `position` gives the element that a point of the contraction reads.

    Its first two entries stand for flattened groups of axes: the contiguous one, and the box's rows.
    With `im2col`, it gives the channel, the window's x and y, the image, and the tap's offsets instead.
    """

    offset: Index
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]
    position: tuple[Index, ...] = ()
    im2col: Im2col | None = None

    @property
    def has_positive_strides(self) -> bool:
        """At all sizes. The driver refuses a stride of zero."""
        return all(bounds(step)[0] > 0 for step in self.strides)


def as_box(factor: Load, rows: Sequence[Axis], inner: Sequence[Axis]) -> TensorMap | None:
    """The factor as a strided tensor, if TMA can read it so at all sizes."""
    tensor = as_strided(factor, rows, inner)
    return tensor if tensor and tensor.has_positive_strides else None


def as_strided(factor: Load, rows: Sequence[Axis], inner: Sequence[Axis]) -> TensorMap | None:
    """The factor as a tensor that is contiguous along `inner`.

    That has one dimension for all of `inner`, one for all of `rows`, and one for each other axis.
    """
    column, row = Axis("inner", volume(inner)), Axis("row", volume(rows))
    address = substitute(factor.address, Coordinate(tuple(inner), column).mapping)
    address = substitute(address, Coordinate(tuple(rows), row).mapping)
    axes = [column, row, *sorted(axes_of(address) - {column, row}, key=str)]
    strides = [stride(address, axis) for axis in axes]
    if factor.guard or len(axes) > _MOST_DIMENSIONS or strides[0] != 1:
        return None
    if not rows:
        strides[1] = _UNUSED_STRIDE
    offset = substitute(address, dict.fromkeys(axes, 0))
    tensor = _described(factor, offset, extents(axes), strides[1:])
    return replace(tensor, position=tuple(axes)) if tensor else None


def as_windows(factor: Load, rows: Sequence[Axis], taps: Sequence[Axis], channel: Axis) -> TensorMap | None:
    """The factor as sliding windows over a tensor whose channels lie together."""
    if not 0 < len(rows) <= 3 or len(taps) > 2 or stride(factor.address, channel) != 1:
        return None
    batch, y, x = (Axis("no_image", 1), Axis("no_y", 1), *rows)[-3:]
    absent = {axis: 0 for axis in (batch, y) if axis not in rows}
    for image in find_images(factor, (x, y), taps):
        windows = image.windows
        # What is left of the origin picks a group of channels, if the contraction has groups.
        offset = substitute(image.origin, dict.fromkeys(axes_of(image.origin), 0))
        group = substitute(image.origin, {batch: 0, channel: 0}) - offset
        if bounds(group)[0] < 0 or not is_multiple(group * factor.buffer.dtype.size, BUFFER_ALIGNMENT):
            continue
        sizes = (upper(group) + channel.extent, *(window.size for window in windows), batch.extent)
        strides = (
            *(_UNUSED_STRIDE if window.pitch is None else window.pitch for window in windows),
            stride(image.origin, batch) if batch in rows else _UNUSED_STRIDE,
        )
        tensor = _described(factor, offset, sizes, strides)
        if tensor and tensor.has_positive_strides and all(map(_is_within_limits, windows)):
            im2col = Im2col(
                lower=tuple(-window.padding for window in windows),
                upper=tuple(map(_upper_corner, windows)),
                step=tuple(window.stride for window in windows),
            )
            starts = (window.output * window.stride - window.padding for window in windows)
            indices = (group + channel, *starts, batch, *(window.tap * window.dilation for window in windows))
            position = tuple(substitute(index, absent) for index in indices)
            return replace(tensor, position=position, im2col=im2col)
    return None


def _upper_corner(window: ImageWindow) -> Index:
    """Where the last window starts, counted from the image's last element."""
    return (window.output.extent - 1) * window.stride - window.padding - (window.size - 1)


def _is_within_limits(window: ImageWindow) -> bool:
    offsets = (-window.padding, _upper_corner(window), upper(window.tap * window.dilation))
    return window.stride <= _LONGEST_STEP and all(map(_is_near, offsets))


def _is_near(offset: Index) -> bool:
    """Tries every size, since intervals cannot see that 2 * (n // 2) - n is small."""
    dims = dims_in(offset)
    if math.prod(dim.high - dim.low + 1 for dim in dims) > _MOST_SIZES:
        return False
    sizes = np.meshgrid(*(np.arange(dim.low, dim.high + 1) for dim in dims), sparse=True)
    return bool(np.abs(evaluate(offset, dict(zip(dims, sizes, strict=True)))).max() <= _FARTHEST_CORNER)


def _described(
    factor: Load, offset: Index, sizes: Sequence[Index], strides: Sequence[Index | None]
) -> TensorMap | None:
    unit = BUFFER_ALIGNMENT // factor.buffer.dtype.size
    known = tuple(step for step in strides if step is not None and upper(step) > 0)
    if len(known) != len(strides) or axes_of(offset) or factor.fill.value != 0:
        return None
    if bounds(offset)[0] < 0 or not all(is_multiple(index, unit) for index in (offset, *known)):
        return None
    return TensorMap(offset, tuple(sizes), (1, *known))
