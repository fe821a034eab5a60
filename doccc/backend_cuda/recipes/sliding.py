"""Convolutions whose taps along an image's row all read one copy of that row.

TMA would copy a tile once for each tap. But where windows move by one pixel, the next tap's tile is the same
one from its second row on, and tensor cores can start to read at any row. For that the results are computed
over the whole padded width of the image. The last few of each row straddle two rows, and are dropped.
"""

from dataclasses import dataclass, replace

from doccc.backend_cuda.recipes.contraction import Depth
from doccc.backend_cuda.recipes.operands import Operand, Operands
from doccc.backend_cuda.recipes.tensor_maps import as_windows
from doccc.ir.addressing import guard_of
from doccc.ir.expr import Load
from doccc.ir.index import Axis, Index, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Region
from doccc.ir.transform import restate
from doccc.schedule.tiling import Span
from doccc.schedule.windows import Window, find_windows

_MOST_HALO = 64  # pixels


@dataclass(frozen=True)
class SlidingDepth(Depth):
    """A step takes `width` channels for each tap of `window`."""

    window: Window

    @property
    def axis(self) -> Axis:
        return Axis("k", self.window.tap.extent * self.width)

    @property
    def halo(self) -> int:
        return _halo(self.window)

    def inner_spans(self, chunk: Index) -> list[Span]:
        tap, channel = self.axis // self.width, self.axis % self.width
        return [Span((self.window.tap,), tap), Span(self.inner, chunk * self.width + channel)]

    def in_left_tile(self, row: Axis) -> tuple[Index, Index]:
        tap, channel = self.axis // self.width, self.axis % self.width
        return row + tap * self.window.dilation, channel


def sliding(operands: Operands) -> Operands | None:
    """The same product over padded rows, if its windows move along them by one pixel."""
    contraction, depth = operands.contraction, operands.depth
    if operands.left.tensor.im2col is None:
        return None
    image, windows = find_windows(operands.left.factor, contraction.rows[-1:], depth.outer, _can_slide)
    if not (windows and isinstance(image, Load)):
        return None
    (window,) = windows
    rows, taps = (*contraction.rows[:-1], window.axis), tuple(t for t in depth.outer if t is not window.tap)
    if (tensor := as_windows(image, rows, taps, *depth.inner)) is None:
        return None
    return replace(
        operands,
        region=Region(tuple(_over_padded_rows(nest, window) for nest in operands.region.nests)),
        contraction=replace(contraction, left=image, rows=rows),
        depth=SlidingDepth(taps, depth.inner, depth.width, window),
        left=Operand(image, tensor),
        own_sums=operands.own_sums and _over_padded_rows(operands.own_sums, window),
    )


def _halo(window: Window) -> int:
    return (upper(window.tap.extent) - 1) * window.dilation


def _can_slide(window: Window) -> bool:
    return window.stride == 1 and isinstance(window.tap.extent, int) and 0 < _halo(window) <= _MOST_HALO


def _over_padded_rows(nest: Nest, window: Window) -> Nest:
    if window.output not in nest.all_axes:
        return nest
    order = [window.axis if axis is window.output else axis for axis in nest.all_axes]
    wide = restate(nest, {window.output: window.axis}, order)
    return replace(wide, guard=guard_of((*wide.guard, window.output.extent - 1 - window.axis)))
