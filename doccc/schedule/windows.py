"""Finds the sliding windows in a factor, from its indices alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations, product

from doccc.ir.addressing import atoms_of, guard_of, stride
from doccc.ir.expr import Expr, Load
from doccc.ir.index import Axis, Index, axes_of, is_nonnegative, substitute, total, upper
from doccc.ir.traversal import indices_in, postorder, substitute_axes


@dataclass(frozen=True)
class Window:
    """A factor depends on an output axis and a tap only through the `position` that they reach together."""

    output: Axis
    tap: Axis
    stride: int
    dilation: int

    @property
    def position(self) -> Index:
        return self.output * self.stride + self.tap * self.dilation

    @property
    def axis(self) -> Axis:
        """Ranges over the padded input."""
        extent = (self.output.extent - 1) * self.stride + (self.tap.extent - 1) * self.dilation + 1
        return Axis(f"{self.output.name}_{self.tap.name}", extent)

    def overlaps(self) -> bool:
        """Whether some inputs are read for several outputs."""
        return upper(self.axis.extent) < upper(self.output.extent * self.tap.extent)


@dataclass(frozen=True)
class ImageWindow(Window):
    """A window over one dimension of an image in memory, which has `size` elements that lie `pitch` apart.

    The pitch is None where neither the output nor the tap moves.
    """

    padding: Index  # before the first element
    size: Index
    pitch: Index | None

    @property
    def coordinate(self) -> Index:
        return self.position - self.padding


@dataclass(frozen=True)
class Image:
    """`origin` is the address of the element whose coordinates are all zero."""

    windows: tuple[ImageWindow, ...]
    origin: Index


def find_windows(
    value: Expr,
    outputs: Sequence[Axis],
    taps: Sequence[Axis],
    is_wanted: Callable[[Window], bool] = Window.overlaps,
) -> tuple[Expr, list[Window]]:
    """`value` in terms of its windows' axes, and those windows. Each has a stride or a dilation of one."""
    windows: list[Window] = []
    for window in filter(is_wanted, _candidates(value, outputs, taps)):
        if any(window.output is found.output or window.tap is found.tap for found in windows):
            continue
        moving, fixed = (window.tap, window.output) if window.dilation == 1 else (window.output, window.tap)
        padded = substitute_axes(value, {moving: window.axis, fixed: 0})
        if substitute_axes(padded, {window.axis: window.position}) is value:
            windows.append(window)
            value = padded
    return value, windows


def find_images(load: Load, outputs: Sequence[Axis], taps: Sequence[Axis]) -> Iterator[Image]:
    """Each way to see a load as one window for each of `outputs`, with a guard that is just their padding.

    Every tap must belong to a window. A window that has none gets a tap of extent one.
    """
    no_tap = Axis("no_tap", 1)
    for paired in dict.fromkeys(permutations((*taps, *[no_tap] * len(outputs)), len(outputs))):
        found = (_image_window(load, output, tap) for output, tap in zip(outputs, paired, strict=True))
        windows = tuple(filter(None, found))
        if len(windows) < len(outputs) or not set(taps) <= set(paired):
            continue
        placed = [(window, substitute(window.coordinate, {no_tap: 0})) for window in windows]
        origin = load.address - total(at * (window.pitch or 0) for window, at in placed)
        origin = substitute(origin, {output: 0 for output in outputs if output.extent == 1})
        inside = guard_of(room for window, at in placed for room in (at, window.size - 1 - at))
        if inside == load.guard and not axes_of(origin) & {*outputs, *taps}:
            yield Image(windows, origin)


def _image_window(load: Load, output: Axis, tap: Axis) -> ImageWindow | None:
    """A guess, which the caller checks against the whole address and guard."""
    along, within = (stride(load.address, axis) if axis.extent != 1 else 0 for axis in (output, tap))
    if along is None or within is None or not (is_nonnegative(along) and is_nonnegative(within)):
        return None
    # The guard, where there is one, is in elements of this dimension. Otherwise any common unit will do.
    step, dilation = _stride_and_dilation(along, within)
    padding: Index = 0
    last: Index | None = None  # the last position that is no padding
    for condition in (c for c in load.guard if axes_of(c) & {output, tap}):
        per_output, per_tap = stride(condition, output), stride(condition, tap)
        if not (isinstance(per_output, int) and isinstance(per_tap, int)):
            return None
        step, dilation = abs(per_output), abs(per_tap)
        constant = substitute(condition, dict.fromkeys(axes_of(condition), 0))
        if per_output + per_tap > 0:
            padding = -constant
        else:
            last = constant
    pitch = within // dilation if dilation else along // step if step else None
    step = step or 1
    if last is None:
        last = (output.extent - 1) * step + (tap.extent - 1) * dilation
    return ImageWindow(output, tap, step, dilation, padding, last + 1 - padding, pitch)


def _stride_and_dilation(per_output: Index, per_tap: Index) -> tuple[int, int]:
    """From how far an index moves with each output and with each tap, in any unit that the two share."""
    along, within = abs(upper(per_output)), abs(upper(per_tap))
    unit = math.gcd(along, within) or 1
    return along // unit, within // unit


def _candidates(value: Expr, outputs: Sequence[Axis], taps: Sequence[Axis]) -> list[Window]:
    """A guess for each index that moves with both an output and a tap, from the densest window."""
    indices = dict.fromkeys(index for node in postorder(value) for index in indices_in(node))
    indices.update(dict.fromkeys(part for atom in atoms_of(*indices) for part in atom.operands))
    found: list[Window] = []
    for output, tap, index in product(outputs, taps, indices):
        per_output, per_tap = stride(index, output), stride(index, tap)
        if per_output is None or per_tap is None:
            continue
        if per_output == per_tap != 0:
            found.append(Window(output, tap, 1, 1))
        elif upper(per_output) * upper(per_tap) > 0:
            found.append(Window(output, tap, *_stride_and_dilation(per_output, per_tap)))
    simple = (window for window in dict.fromkeys(found) if 1 in (window.stride, window.dilation))
    return sorted(simple, key=lambda window: window.stride * window.dilation)
