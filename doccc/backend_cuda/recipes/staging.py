"""Copies a left operand that TMA cannot read, such as an input of another type, so that it can.

Windows that overlap are copied as the image that they slide over, and all else as a matrix.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from doccc.backend_cuda.recipes.common import VECTOR_BYTES
from doccc.backend_cuda.recipes.contraction import has_weights
from doccc.ir.addressing import extents, ravel, unravel, volume
from doccc.ir.expr import Buffer, Expr
from doccc.ir.index import Axis, Index, ceil_div, upper
from doccc.ir.kinds import Contraction
from doccc.ir.program import Nest
from doccc.ir.transform import guarded
from doccc.ir.traversal import accesses, axes_in, substitute_axes
from doccc.ir.types import DType

_FEWEST_PRODUCTS = 50_000_000
_FEWEST_USES = 128  # of each element of the copy
_FEWEST_CHANNELS = 16
_STEPS_AND_DILATIONS = (*((step, 1) for step in range(1, 5)), *((1, dilation) for dilation in range(2, 37)))


class _Slide(NamedTuple):
    """The factor depends on the two axes only through `position`."""

    row: Axis
    tap: Axis
    step: int
    dilation: int

    @property
    def position(self) -> Index:
        return self.row * self.step + self.tap * self.dilation

    @property
    def axis(self) -> Axis:
        """It runs over the positions."""
        last = (self.row.extent - 1) * self.step + (self.tap.extent - 1) * self.dilation
        return Axis(self.row.name, last + 1)

    @property
    def mapping(self) -> dict[Axis, Index]:
        return {self.row: self.axis, self.tap: 0} if self.step == 1 else {self.row: 0, self.tap: self.axis}


def staged(contraction: Contraction, dtype: DType) -> tuple[Nest, Contraction] | None:
    """The nest that copies the left factor, stored as `dtype`, and the contraction that reads the copy."""
    outer = (*contraction.rows, *(axis for axis in contraction.batch if axis in axes_in(contraction.left)))
    elements = upper(volume((*outer, *contraction.depth)))
    overlaps = elements > sum(upper(access.buffer.size) for access in accesses(contraction.left))
    slides = _slides(contraction) if overlaps else {}
    taps = [slide.tap for slide in slides.values()]
    channels = [axis for axis in contraction.depth if axis not in taps]
    length, lanes = volume(channels), VECTOR_BYTES // dtype.size
    channel = Axis("depth", ceil_div(length, lanes) * lanes)
    axes = (*(slides[axis].axis if axis in slides else axis for axis in outer), channel)
    if overlaps and not (slides and upper(length) >= _FEWEST_CHANNELS):
        return None

    mapping = dict(zip(channels, unravel(channel, extents(channels)), strict=True))
    left, right = (
        guarded(substitute_axes(factor, mapping), [length - 1 - channel], 0)
        for factor in (contraction.left, contraction.right)
    )
    for slide in slides.values():
        left = substitute_axes(left, slide.mapping)
    copy = Nest(axes, Buffer("staged", (volume(axes),), dtype), (ravel(axes, extents(axes)),), left)
    positions = (*(slides[axis].position if axis in slides else axis for axis in outer), channel)
    left = copy.buffer[ravel(positions, extents(axes))]
    nest = replace(contraction.nest, value=left * right, over=(*taps, channel))
    return copy, replace(contraction, nest=nest, left=left, right=right)


def repays_copy(contraction: Contraction, copy: Nest) -> bool:
    """A copy costs a kernel and a pass over the operand, so each of its elements must be used many times."""
    products = upper(volume(contraction.nest.all_axes))
    is_large = products >= max(_FEWEST_PRODUCTS, _FEWEST_USES * upper(copy.buffer.size))
    return is_large and has_weights(contraction) and not contraction.batch


def _slides(contraction: Contraction) -> dict[Axis, _Slide]:
    found: dict[Axis, _Slide] = {}
    for row in contraction.rows:
        free = [tap for tap in contraction.depth if all(tap is not slide.tap for slide in found.values())]
        if slide := _slide_along(contraction.left, row, free):
            found[row] = slide
    return found


def _slide_along(factor: Expr, row: Axis, taps: Sequence[Axis]) -> _Slide | None:
    for (step, dilation), tap in itertools.product(_STEPS_AND_DILATIONS, taps):
        if substitute_axes(factor, {row: row + dilation, tap: tap - step}) is factor:
            return _Slide(row, tap, step, dilation)
    return None
