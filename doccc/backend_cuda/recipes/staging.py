"""Copies a left operand that the copy engine cannot read into a form that it can.

That costs a kernel and a pass over the operand, so it is for large contractions only. It serves an operand of
another type or layout, such as a model's input, and windows over too few channels to fill 16 bytes.
"""

from dataclasses import replace

from doccc.backend_cuda.recipes.common import VECTOR_BYTES, round_up
from doccc.backend_cuda.recipes.contraction import has_weights
from doccc.backend_cuda.recipes.windows import Windows, find_windows
from doccc.ir.addressing import extents, ravel, unravel, volume, within
from doccc.ir.expr import Buffer, Expr, Load, load
from doccc.ir.index import Axis, Index, axes_of, ceil_div, substitute, upper
from doccc.ir.program import Nest
from doccc.ir.transform import guarded
from doccc.ir.traversal import accesses, substitute_axes
from doccc.ir.types import DType
from doccc.passes.classify import Contraction

_FEWEST_PRODUCTS = 50_000_000
_FEWEST_WINDOW_ROWS = 40_000
_FEWEST_COLUMNS = 128


def staged(contraction: Contraction, dtype: DType) -> tuple[Nest, Contraction] | None:
    """The nest that copies the left factor, stored as `dtype`, and the contraction that reads the copy."""
    if contraction.batch or not has_weights(contraction):
        return None
    if upper(volume(contraction.nest.all_axes)) < _FEWEST_PRODUCTS:
        return None
    elements = upper(volume((*contraction.rows, *contraction.depth)))
    if elements <= sum(upper(access.buffer.size) for access in accesses(contraction.left)):
        return (
            _as_matrix(contraction, dtype) if upper(volume(contraction.columns)) >= _FEWEST_COLUMNS else None
        )
    if isinstance(left := contraction.left, Load) and upper(volume(contraction.rows)) >= _FEWEST_WINDOW_ROWS:
        for channel in contraction.depth:
            taps = [axis for axis in contraction.depth if axis is not channel]
            for windows in find_windows(left, contraction.rows, taps):
                if isinstance(windows.across.tap, Axis) and windows.across.dilation == 1:
                    return _as_padded_image(contraction, left, windows, channel, dtype)
    return None


def _as_matrix(contraction: Contraction, dtype: DType) -> tuple[Nest, Contraction]:
    length = upper(volume(contraction.depth))
    depth = Axis("depth", round_up(length, VECTOR_BYTES // dtype.size))
    mapping = dict(zip(contraction.depth, unravel(depth, extents(contraction.depth)), strict=True))
    left, right = (
        guarded(substitute_axes(factor, mapping), [length - 1 - depth], 0)
        for factor in (contraction.left, contraction.right)
    )
    copy = _copy((*contraction.rows, depth), left, dtype)
    return copy, _reading(contraction, copy.buffer[copy.indices], right, (depth,))


def _as_padded_image(
    contraction: Contraction, left: Load, windows: Windows, channel: Axis, dtype: DType
) -> tuple[Nest, Contraction]:
    """With its padding stored and its channels last, each row of a window is one run of elements.

    Channels are padded until neighbouring windows lie a multiple of 16 bytes apart.
    """
    image, down, across, unit = windows.image, windows.down, windows.across, VECTOR_BYTES // dtype.size
    assert isinstance(across.tap, Axis)
    count = upper(channel.extent)
    channels = next(
        n for n in range(count, count + unit) if (n * across.step % unit == 0 and n % 4 == 0) or n % unit == 0
    )
    y, x = Axis("y", down.reach), Axis("x", ceil_div(across.reach, across.step * 2) * across.step * 2)
    c = Axis("channel", channels)
    place = (y + down.lower, x + across.lower)
    address = substitute(windows.origin, {channel: c}) + place[0] * down.unit + place[1] * across.unit
    inside = within((*place, c), (down.size, across.size, count))
    copy = _copy((image, y, x, c), load(left.buffer, [address], inside, left.fill.value), dtype)

    run = Axis("run", across.tap.extent * channels)
    corner: tuple[Index, ...] = (image, down.coordinate - down.lower, across.start - across.lower, 0)
    factor = copy.buffer[substitute(ravel(corner, extents(copy.axes)), windows.absent) + run]
    weights = substitute_axes(contraction.right, {across.tap: run // channels, channel: run % channels})
    depth = (*axes_of(down.tap), run)
    return copy, _reading(contraction, factor, guarded(weights, [count - 1 - run % channels], 0), depth)


def _copy(axes: tuple[Axis, ...], value: Expr, dtype: DType) -> Nest:
    return Nest(axes, Buffer("staged", (volume(axes),), dtype), (ravel(axes, extents(axes)),), value)


def _reading(contraction: Contraction, left: Expr, right: Expr, depth: tuple[Axis, ...]) -> Contraction:
    nest = replace(contraction.nest, value=left * right, over=depth)
    return replace(contraction, nest=nest, left=left, right=right)
