"""Finds the sliding windows in a contraction's left factor, from its indices alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from doccc.ir.addressing import atoms_of, stride
from doccc.ir.expr import Expr, Load
from doccc.ir.index import Axis, Index, upper
from doccc.ir.program import Nest
from doccc.ir.transform import reindex
from doccc.ir.traversal import indices_in, postorder, substitute_axes

_MOST_TAPS = 15
_LONGEST_RUN = 8  # each window takes a register for its total, and one for an input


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


def find_windows(value: Expr, rows: Sequence[Axis], depth: Sequence[Axis]) -> tuple[Expr, list[Window]]:
    """The windows, and `value` in terms of their axes."""
    windows: list[Window] = []
    for window in list(_candidates(value, rows, depth)):
        if any(window.output is found.output or window.tap is found.tap for found in windows):
            continue
        moving, fixed = (window.tap, window.output) if window.dilation == 1 else (window.output, window.tap)
        padded = substitute_axes(value, {moving: window.axis, fixed: 0})
        if substitute_axes(padded, {window.axis: window.position}) is value:
            windows.append(window)
            value = padded
    return value, windows


def with_taps_apart(nest: Nest, taps: int) -> Nest:
    """Splits a last reduced axis that runs over `taps` whole pixels, as it does where there is no padding."""
    if len(nest.over) != 2 or nest.over[-1].extent % taps != 0:
        return nest
    outer, both = nest.over
    tap, channel = Axis(f"{both.name}_tap", taps), Axis(f"{both.name}_channel", both.extent // taps)
    addresses = [read.address for read in nest.reads if isinstance(read, Load)]
    if not any(stride(a, both) == 1 and stride(a, x) == channel.extent for a in addresses for x in nest.axes):
        return nest
    return reindex(nest, {both: tap * channel.extent + channel}, nest.axes, (outer, tap, channel))


def slides_along(nest: Nest, axis: Axis) -> bool:
    """Whether neighbours along `axis` share at least half of a short last axis of taps.

    Those that share less are bound by memory, which is faster to read a window at a time.
    """
    taps = nest.over[-1].extent if nest.over else None
    if not isinstance(taps, int) or taps > _MOST_TAPS:
        return False
    loads = (read for read in nest.reads if isinstance(read, Load))
    windows = (window for read in loads for window in find_windows(read, [axis], nest.over[-1:])[1])
    return any(2 * window.stride <= taps for window in windows)


def run_length(extent: int) -> int:
    """How many windows, of `extent` in a row, to reduce together. Those left over go one at a time."""

    def loads(length: int) -> int:
        runs, others = divmod(extent, length)
        return runs * (length + 2) + others * 3  # for a row of three taps

    return min(range(1, _LONGEST_RUN + 1), key=loads)


def _candidates(value: Expr, rows: Sequence[Axis], depth: Sequence[Axis]) -> Iterator[Window]:
    indices = dict.fromkeys(index for node in postorder(value) for index in indices_in(node))
    indices.update(dict.fromkeys(part for atom in atoms_of(*indices) for part in atom.operands))
    found: list[Window] = []
    for output, tap, index in ((o, t, i) for o in rows for t in depth for i in indices):
        a, b = stride(index, output), stride(index, tap)
        if a == b != 0 and a is not None:
            found.append(Window(output, tap, 1, 1))
        elif isinstance(a, int) and isinstance(b, int) and a * b > 0:
            found.append(Window(output, tap, abs(a) // math.gcd(a, b), abs(b) // math.gcd(a, b)))
    for window in sorted(dict.fromkeys(found), key=lambda window: window.stride * window.dilation):
        overlaps = upper(window.axis.extent) < upper(window.output.extent * window.tap.extent)
        if overlaps and 1 in (window.stride, window.dilation):
            yield window
