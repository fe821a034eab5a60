"""Folds the image of a convolution with few channels, such as a network's stem, so that TMA can read it.

A pixel of the folded image holds the pixels of one stride along a row, for a few rows (space to depth). So
windows move along it by one pixel, and have fewer taps. Where those reach past the given window, their
weights are zero, and a sum that such a weight has turned into a NaN must be taken again.
"""

from collections.abc import Sequence
from dataclasses import replace

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.instructions import narrow_type
from doccc.backend_cuda.recipes.common import VECTOR_BYTES, flat_copy, power_of_two, round_up
from doccc.backend_cuda.recipes.contraction import held_as
from doccc.backend_cuda.recipes.elements import Elements
from doccc.backend_cuda.recipes.operands import STEP_BYTES, Operands, stored_as, with_left_in_place
from doccc.backend_cuda.recipes.staging import is_ordinary
from doccc.ir.addressing import dims_in, extents, guard_of, ravel, unravel, volume
from doccc.ir.index import Axis, Index, ceil_div, upper
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest
from doccc.ir.products import multiplied
from doccc.ir.program import Region, Stmt
from doccc.ir.transform import guarded
from doccc.ir.traversal import substitute_axes
from doccc.schedule.windows import Window, find_windows

_MOST_CHANNELS = 15


def folded_operands(region: Region, contraction: Contraction) -> Operands | None:
    """None unless the left factor is a window over two dimensions, with narrow factors and few channels."""
    narrow = narrow_type(contraction.nest)
    if narrow is None or contraction.batch or dims_in(*extents(contraction.depth)):
        return None
    image, found = find_windows(contraction.left, contraction.rows[-2:], contraction.depth, _can_fold)
    if len(found) < 2:
        return None
    y, x = sorted(found, key=lambda window: contraction.rows.index(window.output))
    channels = [axis for axis in contraction.depth if axis not in (y.tap, x.tap)]
    if upper(volume(channels)) > _MOST_CHANNELS:
        return None
    dtype = held_as(contraction.left, narrow)

    # Each of a pixel's `height` rows is a `line` of whole vectors, or a whole part of one.
    used = x.stride * upper(volume(channels))
    line = power_of_two(used)
    length = round_up(y.stride * line, STEP_BYTES[-1] // dtype.size)
    height = length // line // y.stride * y.stride
    element = Axis("depth", length)
    down, within = element // line, element % line
    across, *channel = unravel(within, (x.stride, *extents(channels)))
    is_used = (height - 1 - down, used - 1 - within)
    own_channel = dict(zip(channels, channel, strict=True))

    y_tap = Axis(y.tap.name, ceil_div(y.tap.extent, height))
    x_tap = Axis(x.tap.name, ceil_div(x.tap.extent, x.stride))
    taps = {y.tap: y_tap * height + down, x.tap: x_tap * x.stride + across}
    right = guarded(substitute_axes(contraction.right, taps | own_channel), (*is_used, *_inside(taps)), 0)

    moves = Window(y.output, y_tap, 1, height // y.stride), Window(x.output, x_tap, 1, 1)
    row, column = (window.axis for window in moves)
    pixels = {y.axis: row * y.stride + down, x.axis: column * x.stride + across}
    value = guarded(substitute_axes(image, pixels | own_channel), (*is_used, *_inside(pixels)), 0)
    images = contraction.rows[:-2]
    copy = flat_copy("folded", (*images, row, column, element), value, stored_as(dtype))

    left = copy.buffer[ravel((*images, *(window.position for window in moves), element), extents(copy.axes))]
    single = {tap: 0 for tap in (y_tap, x_tap) if tap.extent == 1}
    left, right = (substitute_axes(factor, single) for factor in (left, right))
    over = tuple(axis for axis in (y_tap, x_tap, element) if axis not in single)
    nest = replace(contraction.nest, value=multiplied(left, right), over=over)
    operands = with_left_in_place(region, replace(contraction, nest=nest, left=left, right=right), dtype)
    own_sums = region.nests[0] if guard_of(_inside(taps)) else None
    return operands and replace(operands, staging=copy, own_sums=own_sums)


def folding_kernel(copy: Nest, chip: Chip, max_registers: int) -> Sequence[Stmt]:
    """Each thread stores a whole vector, so all of its loads lie at fixed distances from its first."""
    kernel = Elements(VECTOR_BYTES // copy.buffer.dtype.size, jam=1, quick=False, max_registers=max_registers)
    return kernel.apply(Elements.match(Region((copy,)), chip))


def _can_fold(window: Window) -> bool:
    return window.dilation == 1 and is_ordinary(window)


def _inside(positions: dict[Axis, Index]) -> list[Index]:
    return [axis.extent - 1 - position for axis, position in positions.items()]
