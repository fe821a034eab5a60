"""Finds the sliding windows in a contraction's left factor, from its indices alone."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from doccc.ir.addressing import stride
from doccc.ir.expr import Expr
from doccc.ir.index import Axis, Index, upper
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


def _candidates(value: Expr, rows: Sequence[Axis], depth: Sequence[Axis]) -> Iterator[Window]:
    indices = dict.fromkeys(index for node in postorder(value) for index in indices_in(node))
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
