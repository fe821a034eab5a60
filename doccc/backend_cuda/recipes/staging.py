"""Copies a left operand that TMA cannot read, such as an input of another type, so that it can.

Windows that overlap are copied as the image that they slide over, and all else as a matrix.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import VECTOR_BYTES, flat_copy
from doccc.backend_cuda.recipes.contraction import has_weights
from doccc.backend_cuda.recipes.elements import Elements
from doccc.backend_cuda.recipes.transposes import Transposes
from doccc.ir.addressing import extents, ravel, stride, unravel, volume
from doccc.ir.expr import Load
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest
from doccc.ir.products import multiplied
from doccc.ir.program import Region, Stmt
from doccc.ir.transform import guarded
from doccc.ir.traversal import accesses, axes_in, substitute_axes
from doccc.ir.types import DType
from doccc.schedule.delegation import delegated
from doccc.schedule.problems import Problem
from doccc.schedule.windows import Window, find_windows

_FEWEST_PRODUCTS = 50_000_000
_FEWEST_USES = 128  # of each element of the copy
_GAIN_OVER_GATHERING = 8
_FEWEST_CHANNELS = 16
_LONGEST_STRIDE = 4
_WIDEST_DILATION = 36


class _Staging(Elements):
    @classmethod
    def default(cls, problem: Problem[Chip]) -> Self:
        return cls(vector=4, jam=1, quick=False)


def staging_kernel(copies: Sequence[Nest], chip: Chip, max_registers: int) -> Sequence[Stmt]:
    return delegated([Region(tuple(copies))], (Transposes, _Staging), chip, max_registers)


def staged(contraction: Contraction, dtype: DType) -> tuple[Nest, Contraction] | None:
    """The nest that copies the left factor, stored as `dtype`, and the contraction that reads the copy."""
    outer = (*contraction.rows, *(axis for axis in contraction.batch if axis in axes_in(contraction.left)))
    elements = upper(volume((*outer, *contraction.depth)))
    overlaps = elements > sum(upper(access.buffer.size) for access in accesses(contraction.left))
    sliding = contraction.rows if overlaps else ()
    image, found = find_windows(contraction.left, sliding, contraction.depth, is_ordinary)
    windows = {row: window for row in contraction.rows for window in found if window.output is row}
    taps = [window.tap for window in windows.values()]
    channels = [axis for axis in contraction.depth if axis not in taps]
    length, lanes = volume(channels), VECTOR_BYTES // dtype.size
    channel = Axis("depth", ceil_div(length, lanes) * lanes)
    axes = (*(windows[axis].axis if axis in windows else axis for axis in outer), channel)
    if overlaps and not (windows and upper(length) >= _FEWEST_CHANNELS):
        return None

    mapping = dict(zip(channels, unravel(channel, extents(channels)), strict=True))
    left, right = (
        guarded(substitute_axes(factor, mapping), [length - 1 - channel], 0)
        for factor in (image, contraction.right)
    )
    copy = flat_copy("staged", axes, left, dtype)
    positions = (*(windows[axis].position if axis in windows else axis for axis in outer), channel)
    left = copy.buffer[ravel(positions, extents(axes))]
    nest = replace(contraction.nest, value=multiplied(left, right), over=(*taps, channel))
    return copy, replace(contraction, nest=nest, left=left, right=right)


def repays_copy(contraction: Contraction, copy: Nest) -> bool:
    """A copy costs a kernel and a pass over the operand, so each of its elements must be used many times."""
    products = upper(volume(contraction.nest.all_axes))
    is_large = products >= max(_FEWEST_PRODUCTS, _FEWEST_USES * upper(copy.buffer.size))
    return is_large and not (contraction.batch and has_weights(contraction))


def repays_packing(contraction: Contraction) -> bool:
    """The same, for a right factor that arrives with the call.

    Without packing, each tile would gather a scattered one, such as a convolution's filters, element by
    element. So that repays much sooner.
    """
    right, products = contraction.right, upper(volume(contraction.nest.all_axes))
    lines = (contraction.depth[-1], contraction.columns[-1])
    is_scattered = not isinstance(right, Load) or all(stride(right.address, axis) != 1 for axis in lines)
    gain = _GAIN_OVER_GATHERING if is_scattered else 1
    return gain * products >= _FEWEST_PRODUCTS and gain * upper(volume(contraction.rows)) >= _FEWEST_USES


def is_ordinary(window: Window) -> bool:
    """Beyond these limits, what looks like a window is more likely a whole row or pixel of the image."""
    return window.stride <= _LONGEST_STRIDE and window.dilation <= _WIDEST_DILATION
