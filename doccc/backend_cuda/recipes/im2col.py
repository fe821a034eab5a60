"""Recovers what TMA's im2col mode must be told of an image, from a flat address and its guard.

That is more than `schedule/windows.py` finds: the image's own sizes and strides, and its padding.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from doccc.ir.addressing import guard_of, stride
from doccc.ir.expr import Load
from doccc.ir.index import Axis, Index, axes_of, is_nonnegative, substitute, total
from doccc.schedule.windows import stride_and_dilation

UNUSED_STRIDE = 16  # of a dimension of size one; it suits TMA in any type


@dataclass(frozen=True)
class Slide:
    """One dimension: `axis * step + tap * dilation + lower` runs over `size` elements, `unit` apart."""

    axis: Axis
    tap: Index
    step: int
    dilation: int
    lower: Index
    size: Index
    unit: Index

    @property
    def start(self) -> Index:
        return self.axis * self.step + self.lower

    @property
    def coordinate(self) -> Index:
        return self.start + self.tap * self.dilation

    @property
    def upper(self) -> Index:
        return (self.axis.extent - 1) * self.step + self.lower - (self.size - 1)


@dataclass(frozen=True)
class Windows:
    """`origin` is the address of the element at x = y = 0, and still depends on the image and the channel."""

    image: Axis
    down: Slide
    across: Slide
    origin: Index
    absent: dict[Axis, Index]  # the axes of extent one that stand in for missing ones, all at zero


def im2col_geometries(factor: Load, rows: Sequence[Axis], taps: Sequence[Axis]) -> Iterator[Windows]:
    """Each way to see the factor as windows that slide over the last two of `rows`, within an image."""
    if not 0 < len(rows) <= 3 or len(taps) > 2:
        return
    image, y, x = (Axis("no_image", 1), Axis("no_y", 1), *rows)[-3:]
    absent: dict[Axis, Index] = {axis: 0 for axis in (image, y) if axis not in rows}
    for tap_x, tap_y in dict.fromkeys(itertools.permutations((*taps, None, None), 2)):
        across, down = _slide(factor, x, tap_x), _slide(factor, y, tap_y)
        if across is None or down is None or not set(taps) <= {tap_x, tap_y}:
            continue
        slides = (across, down)
        origin = substitute(factor.address - total(s.coordinate * s.unit for s in slides), absent)
        inside = guard_of(c for s in slides for c in (s.coordinate, s.size - 1 - s.coordinate))
        if inside == factor.guard and not axes_of(origin) & {x, y, *taps}:
            yield Windows(image, down, across, origin, absent)


def _slide(factor: Load, axis: Axis, tap: Axis | None) -> Slide | None:
    """The caller checks the result against the whole address and guard."""
    along = stride(factor.address, axis) if axis.extent != 1 else 0
    within = stride(factor.address, tap) if tap else 0
    if along is None or within is None or not (is_nonnegative(along) and is_nonnegative(within)):
        return None
    # The guard, where there is one, is in elements of this dimension. Otherwise any common unit will do.
    step, dilation = stride_and_dilation(along, within)
    lower: Index = 0
    room: Index | None = None
    for condition in (c for c in factor.guard if axes_of(c) & {axis, tap}):
        rates = stride(condition, axis), stride(condition, tap) if tap else 0
        if not (isinstance(rates[0], int) and isinstance(rates[1], int)):
            return None
        step, dilation = abs(rates[0]), abs(rates[1])
        constant = substitute(condition, dict.fromkeys(axes_of(condition), 0))
        lower, room = (constant, room) if rates[0] + rates[1] > 0 else (lower, constant)
    unit = within // dilation if dilation else along // step if step else UNUSED_STRIDE
    step = step or 1
    last_tap = (tap.extent - 1) * dilation if tap else 0
    size = lower + 1 + ((axis.extent - 1) * step + last_tap if room is None else room)
    return Slide(axis, tap or 0, step, dilation, lower, size, unit)
