"""Cuts one window of a convolution into Winograd's patches, which leaves a contraction for each point.

A stride splits the taps into phases, and a long filter is also split into parts. Both join the depth of those
contractions, as do the taps of the other windows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from doccc.backend_cpu.recipes.filtering import POINTS, Filtering
from doccc.ir.addressing import extents, guard_of, mean_stride
from doccc.ir.expr import Buffer, Expr, Load, Space
from doccc.ir.index import Axis, Index, ceil_div, upper
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Region
from doccc.ir.transform import define, guarded, restate, result_of
from doccc.ir.traversal import accesses, axes_in, substitute_axes
from doccc.ir.types import DType
from doccc.schedule.tiling import Span, tiled_operand
from doccc.schedule.windows import Window, find_windows

# Windows with longer strides are the frames of a signal, and a quiet one must not get a loud one's rounding.
_LONGEST_STRIDE = 4
_MOST_PARTS = 4


@dataclass(frozen=True)
class Convolution:
    """`padded` is the left factor over the axes of the `window` that is cut, and of the `others`."""

    contraction: Contraction
    padded: Expr
    window: Window
    others: tuple[Window, ...]

    @staticmethod
    def of(contraction: Contraction) -> "Convolution | None":
        """It takes the window that saves most, and of equals the outermost."""
        padded, windows = find_windows(contraction.left, contraction.rows, contraction.depth)
        windows.sort(key=lambda window: contraction.rows.index(window.output))
        window = min(filter(filterings, windows), key=lambda w: _share(w, filterings(w)[0]), default=None)
        if window is None:
            return None
        return Convolution(contraction, padded, window, tuple(w for w in windows if w is not window))


def filterings(window: Window) -> list[Filtering]:
    """The ways to cut a window, from the one with the fewest products."""
    taps = ceil_div(upper(window.tap.extent), window.stride)
    lengths = {ceil_div(taps, parts) for parts in range(1, _MOST_PARTS + 1)} - {1}
    found = (Filtering(points - n + 1, n) for n in sorted(lengths) for points in POINTS if points > n)
    return sorted(found, key=lambda each: _share(window, each)) if window.stride <= _LONGEST_STRIDE else []


def _patches(window: Window, filtering: Filtering) -> Index:
    """With a dilation, patches come in sets whose outputs interleave."""
    return ceil_div(window.output.extent, filtering.size * window.dilation) * window.dilation


def _parts(window: Window, filtering: Filtering) -> Index:
    return ceil_div(window.tap.extent, filtering.taps * window.stride)


def _share(window: Window, filtering: Filtering) -> float:
    """The patches' products, over those of the direct way."""
    products = _patches(window, filtering) * filtering.points * _parts(window, filtering) * window.stride
    return upper(products) / upper(window.output.extent * window.tap.extent)


class Patches:
    """The contraction for each `point` has these `rows` and this `depth`, and the convolution's columns."""

    def __init__(self, convolution: Convolution, filtering: Filtering) -> None:
        found, window = convolution.contraction, convolution.window
        self.convolution, self.filtering = convolution, filtering
        self.point, self.output = Axis("point", filtering.points), Axis("output", filtering.size)
        self.patch = Axis("patch", _patches(window, filtering))
        self.part, self.phase = Axis("part", _parts(window, filtering)), Axis("phase", window.stride)
        self.rows = [self.patch if axis is window.output else axis for axis in found.rows]
        self.depth = [self.part, self.phase, *(axis for axis in found.depth if axis is not window.tap)]

        self._positions = {other.axis: other.position for other in convolution.others}
        address = next((read.address for read in accesses(convolution.padded) if isinstance(read, Load)), 0)
        used = axes_in(convolution.padded) | {window.axis}
        axes = [axis for axis in (*found.nest.all_axes, *self._positions, window.axis) if axis in used]
        axes.sort(key=lambda axis: -mean_stride(address, axis))
        self.reads_across = axes[-1] is window.axis
        # A patch's inputs lie together, so that the thread that stores them is mostly the one to read them.
        self._outer = [*(a for a in axes[: axes.index(window.axis)] if a not in found.depth), self.patch]
        self._inner = [self.part, self.phase, *(a for a in axes if a not in (*self._outer, window.axis))]
        shape = extents([*self._outer, self.point, *self._inner])
        self.inputs = Buffer("inputs", shape, DType.F32, Space.GLOBAL)

    def position(self, number: Index) -> Index:
        """Along the window's output axis, `number` places after a patch's first."""
        dilation = self.convolution.window.dilation
        return (self.patch // dilation * self.filtering.size + number) * dilation + self.patch % dilation

    def transformed_inputs(self) -> Region:
        window, outer, inner = self.convolution.window, self._outer, self._inner

        def element(number: int) -> Expr:
            position = self.position(self.part * self.filtering.taps + number) * window.stride + self.phase
            value = substitute_axes(self.convolution.padded, {window.axis: position})
            return guarded(value, [window.axis.extent - 1 - position], 0)

        values = self.filtering.inputs([element(number) for number in range(self.filtering.points)])
        nests = (Nest((*outer, *inner), self.inputs, (*outer, i, *inner), v) for i, v in enumerate(values))
        return Region(tuple(nests))

    @property
    def along_window(self) -> Expr:
        """The left factor over the cut window's axis, and the other windows' outputs and taps."""
        return substitute_axes(self.convolution.padded, self._positions)

    @property
    def left(self) -> Expr:
        return self.inputs[[self._positions.get(a, a) for a in (*self._outer, self.point, *self._inner)]]

    def transformed_filters(self, panel: Axis, column: Axis) -> tuple[Nest, Nest]:
        """The weight of each tap at each point, and then the packed filters."""
        found, window = self.convolution.contraction, self.convolution.window
        tap = Axis("tap", self.filtering.taps)
        weights = define("weights", [self.point, tap], self.filtering.weight(self.point, tap), Space.CONSTANT)
        taps = Span((window.tap,), (self.part * tap.extent + tap) * window.stride + self.phase)
        right = tiled_operand(found.right, [taps, Span.tile(found.columns, panel, column)])
        axes = [*found.batch, panel, self.point, *self.depth, column]
        term = result_of(weights) * right
        return weights, define("filters", axes, term, Space.CONSTANT, over=[tap], combiner=Op.ADD)

    def epilogue(self, nests: Sequence[Nest]) -> Iterator[Nest]:
        """The region's later nests, over the patches and their outputs."""
        found, window = self.convolution.contraction, self.convolution.window
        position, order = self.position(self.output), [*found.batch, *self.rows, self.output, *found.columns]
        for nest in nests:
            exists = [window.output.extent - 1 - position] if window.output in nest.axes else []
            moved = restate(nest, {window.output: position}, order)
            yield replace(moved, guard=guard_of((*moved.guard, *exists)))
