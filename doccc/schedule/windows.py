"""Finds the sliding windows in a factor, from its indices alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

from doccc.ir.addressing import atoms_of, stride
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

    def overlaps(self) -> bool:
        """Whether some inputs are read for several outputs."""
        return upper(self.axis.extent) < upper(self.output.extent * self.tap.extent)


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


def stride_and_dilation(per_output: Index, per_tap: Index) -> tuple[int, int]:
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
            found.append(Window(output, tap, *stride_and_dilation(per_output, per_tap)))
    simple = (window for window in dict.fromkeys(found) if 1 in (window.stride, window.dilation))
    return sorted(simple, key=lambda window: window.stride * window.dilation)
