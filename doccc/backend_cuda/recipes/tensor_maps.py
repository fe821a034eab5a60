"""Recognizes, from its flat address and guard, an operand that Hopper's copy engine can read."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from doccc.ir.addressing import extents, guard_of, is_multiple, stride, unravel, volume
from doccc.ir.expr import Load
from doccc.ir.index import Axis, Index, Symbolic, axes_of, bounds, substitute, total
from doccc.schedule.tiling import Span, mapping_of

Arguments = tuple[tuple[str, tuple[Index, ...]], ...]

_ALIGNMENT = 16
_MOST_DIMENSIONS = 5
_LONGEST_STEP = 8
_FARTHEST_CORNER = 127


@dataclass(frozen=True)
class Tensor:
    """What `doccc::Tensor` describes. `position` gives the element that a point of the contraction reads.

    With windows, it gives the channel, the window's x and y, the image, and the tap's offsets instead.
    """

    instruction: str
    description: Arguments
    position: tuple[Index, ...]
    row: Axis | None = None  # stands in `position` for the operand's flattened rows

    def arguments(self, rows: Span, others: Sequence[Span]) -> Arguments:
        """The arguments of the copy for one tile, whose corner is the first element of each span."""
        firsts = [Span(span.axes, span.start) for span in (rows, *others)]
        mapping = mapping_of(firsts) | ({self.row: rows.start} if self.row else {})
        return (*self.description, ("corner", tuple(substitute(index, mapping) for index in self.position)))


def as_box(factor: Load, rows: Sequence[Axis], inner: Axis) -> Tensor | None:
    """The factor as a strided tensor with one dimension for all of `rows`, and one for each other axis."""
    row = Axis("row", volume(rows))
    address = substitute(factor.address, dict(zip(rows, unravel(row, extents(rows)), strict=True)))
    axes = [inner, row, *sorted(axes_of(address) - {inner, row}, key=str)]
    strides = [stride(address, axis) for axis in axes]
    if factor.guard or len(axes) > _MOST_DIMENSIONS or strides[0] != 1:
        return None
    if not rows:
        strides[1] = _ALIGNMENT
    offset = substitute(address, dict.fromkeys(axes, 0))
    description = _described(factor, offset, extents(axes), strides[1:])
    return Tensor("box", description, tuple(axes), row) if description else None


@dataclass(frozen=True)
class _Slide:
    """One spatial dimension: `axis * step + tap * dilation + lower` runs over `size` elements, `unit` apart."""

    axis: Axis
    tap: Index
    step: int
    dilation: int
    lower: Index
    size: Index
    unit: int

    @property
    def start(self) -> Index:
        return self.axis * self.step + self.lower

    @property
    def coordinate(self) -> Index:
        return self.start + self.tap * self.dilation

    @property
    def upper(self) -> Index:
        return (self.axis.extent - 1) * self.step + self.lower - (self.size - 1)


def as_windows(factor: Load, rows: Sequence[Axis], taps: Sequence[Axis], channel: Axis) -> Tensor | None:
    """The factor as windows that slide over the last two of `rows`. An axis before those counts images."""
    if not 0 < len(rows) <= 3 or len(taps) > 2 or stride(factor.address, channel) != 1:
        return None
    image, y, x = (Axis("no_image", 1), Axis("no_y", 1), *rows)[-3:]
    pairings = dict.fromkeys(itertools.permutations((*taps, None, None), 2))
    for tap_x, tap_y in (pairing for pairing in pairings if set(taps) <= set(pairing)):
        across, down = _slide(factor, x, tap_x), _slide(factor, y, tap_y)
        if across is None or down is None:
            continue
        slides = (across, down)
        if guard_of(c for s in slides for c in (s.coordinate, s.size - 1 - s.coordinate)) != factor.guard:
            continue
        image_stride = stride(factor.address, image) if image in rows else _ALIGNMENT
        offset = factor.address - total(slide.coordinate * slide.unit for slide in slides) - channel
        absent = {axis: 0 for axis in (image, y) if axis not in rows}
        offset = substitute(offset, {**absent, image: 0})
        sizes = (channel.extent, across.size, down.size, image.extent)
        if description := _described(factor, offset, sizes, (across.unit, down.unit, image_stride)):
            description += (
                ("lower", (across.lower, down.lower)),
                ("upper", (across.upper, down.upper)),
                ("step", (across.step, down.step)),
            )
            position = (channel, across.start, down.start, image, *(s.tap * s.dilation for s in slides))
            return Tensor("windows", description, tuple(substitute(index, absent) for index in position))
    return None


def _slide(factor: Load, axis: Axis, tap: Axis | None) -> _Slide | None:
    along = stride(factor.address, axis) if axis.extent != 1 else 0
    within = stride(factor.address, tap) if tap else 0
    if not isinstance(along, int) or not isinstance(within, int) or min(along, within) < 0:
        return None
    # The guard, where there is one, is in elements of this dimension. Otherwise any common unit will do.
    unit = math.gcd(along, within) or _ALIGNMENT
    lower: Index = 0
    room: Index | None = None
    for condition in (c for c in factor.guard if axes_of(c) & {axis, tap}):
        rate = stride(condition, tap or axis)
        if not isinstance(rate, int) or not 0 < abs(rate) <= (within or along):
            return None
        unit = (within or along) // abs(rate)
        constant = substitute(condition, dict.fromkeys(axes_of(condition), 0))
        lower, room = (constant, room) if rate > 0 else (lower, constant)
    step, dilation = along // unit or 1, within // unit
    last_tap = (tap.extent - 1) * dilation if tap else 0
    size = lower + 1 + ((axis.extent - 1) * step + last_tap if room is None else room)
    slide = _Slide(axis, tap or 0, step, dilation, lower, size, unit)
    corners = (slide.lower, slide.upper, last_tap)
    fits = step <= _LONGEST_STEP and all(
        not isinstance(c, Symbolic) and abs(c) <= _FARTHEST_CORNER for c in corners
    )
    return slide if fits else None


def _described(
    factor: Load, offset: Index, sizes: Sequence[Index], strides: Sequence[Index | None]
) -> Arguments | None:
    unit = _ALIGNMENT // factor.buffer.dtype.size
    known = tuple(step for step in strides if step is not None and bounds(step)[0] > 0)
    if len(known) != len(strides) or axes_of(offset) or factor.fill.value != 0:
        return None
    if bounds(offset)[0] < 0 or not all(is_multiple(index, unit) for index in (offset, *known)):
        return None
    return (("offset", (offset,)), ("sizes", tuple(sizes)), ("strides", (1, *known)))
