"""Computes one of Winograd's patches as a plain convolution, where outliers.py finds that it must be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from doccc.backend_cpu.recipes.microkernel import Microkernel
from doccc.backend_cpu.recipes.operands import in_steps
from doccc.ir.addressing import Guard, guard_of, mean_stride, ravel, unravel, volume
from doccc.ir.expr import Buffer, Expr, Load, Space
from doccc.ir.index import Axis, Index, ceil_div, upper
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind
from doccc.ir.transform import define, guarded, result_of
from doccc.ir.traversal import accesses, substitute_axes
from doccc.ir.types import DType
from doccc.schedule.tiling import Span, tiled_operand
from doccc.schedule.windows import Window


@dataclass(frozen=True)
class PatchSide:
    """A patch's `outputs` along one window. They start at `first`, and lie a dilation apart."""

    window: Window
    outputs: Axis
    first: Index

    @property
    def inputs(self) -> Axis:
        """Ranges over what the outputs read."""
        extent = (self.outputs.extent - 1) * self.window.stride + self.window.tap.extent
        return Axis(f"{self.outputs.name}_input", extent)

    def position(self, number: Index) -> Index:
        """Where one of the patch's inputs lies along the window's axis."""
        return self.first * self.window.stride + number * self.window.dilation


class DirectPatch:
    """One patch's sums for one panel of filters, from a copy of its inputs and the untransformed weights.

    `padded` is the left factor over the axes of the sides' windows. If the contraction joins several
    `groups`, each is multiplied alone, or the zero weights between them would spread a NaN to all.
    """

    def __init__(
        self,
        contraction: Contraction,
        padded: Expr,
        sides: Sequence[PatchSide],
        microkernel: Microkernel,
        columns: tuple[Axis, Axis],
        groups: int = 1,
    ) -> None:
        self._sides, self._microkernel = sides, microkernel
        self._panel, self._column = columns
        self._group, self._group_width = Axis("joined_group", groups), volume(contraction.columns) // groups
        taps = [side.window.tap for side in sides]
        self._channels = [axis for axis in contraction.depth if axis not in taps]
        left, right = padded, contraction.right
        if groups > 1 or microkernel.pack:
            (joined,) = self._channels
            count = joined.extent // groups
            channel = Axis("group_channel", ceil_div(count, microkernel.step) * microkernel.step)
            place = {joined: self._group * count + channel}
            left, right = (
                guarded(substitute_axes(x, place), [count - 1 - channel], 0) for x in (left, right)
            )
            self._channels = [channel]
        self._left, self._depth = left, [*taps, *self._channels]

        _, right, steps = in_steps(right, right, self._depth, microkernel)
        right = tiled_operand(right, [Span.tile(contraction.columns, self._panel, self._column)])
        axes = [*contraction.batch, self._panel, self._group, *steps, self._column, *microkernel.pack]
        self.filters = define("direct_filters", axes, right, Space.CONSTANT, microkernel.right)

    def loop(
        self,
        flag: Expr,
        place: Mapping[Axis, Index],
        exists: Guard,
        block_rows: int,
        target: tuple[Buffer, tuple[Index, ...]],
    ) -> Loop:
        """Overwrites the `target` if the `flag` is set. `place` gives the panel, the batch and the rows."""
        assert isinstance(flag, Load)
        sides, column, microkernel = self._sides, self._column, self._microkernel
        outputs = [side.outputs for side in sides]
        staged = replace(self._staged(place), guard=exists)

        output = Axis("direct_output", volume(outputs))
        numbers = unravel(output, [axis.extent for axis in outputs])
        reached = {s.inputs: n * s.window.stride + s.window.tap for s, n in zip(sides, numbers, strict=True)}
        left, _, steps = in_steps(result_of(staged), result_of(staged), self._depth, microkernel)
        product = substitute_axes(left, reached) * substitute_axes(result_of(self.filters), place)
        accumulator = Buffer("direct_accumulator", (output.extent, column.extent), DType.F32, Space.LOCAL)
        blocks = ceil_div(output.extent, block_rows)
        rows = upper(ceil_div(output.extent, blocks))
        matmul = microkernel.tile(rows, (output, column), (accumulator, (output, column)), product, steps, ())

        value = accumulator[ravel(outputs, [axis.extent for axis in outputs]), column]
        copy = Nest((*outputs, column), *target, value, guard=guard_of(self._in_group(place[self._panel])))
        return Loop(self._group, LoopKind.SERIAL, (staged, matmul, copy), only_if=flag)

    def _staged(self, place: Mapping[Axis, Index]) -> Nest:
        """The patch's inputs, with their padding, in the order that they have in memory."""
        positions = {side.window.axis: side.position(side.inputs) for side in self._sides}
        inside = [axis.extent - 1 - position for axis, position in positions.items()]
        value = substitute_axes(guarded(substitute_axes(self._left, positions), inside, 0), place)
        axes = [*(side.inputs for side in self._sides), *self._channels]
        if not self._microkernel.pack:  # A dot product needs its channels side by side.
            address = next((read.address for read in accesses(value) if isinstance(read, Load)), 0)
            axes.sort(key=lambda axis: -mean_stride(address, axis))
        return define("direct_inputs", axes, value, dtype=self._microkernel.left)

    def _in_group(self, panel: Index) -> list[Index]:
        """The conditions under which a column of the panel belongs to the group that was multiplied."""
        if self._group.extent == 1:
            return []
        offset = panel * self._column.extent + self._column - self._group * self._group_width
        return [offset, self._group_width - 1 - offset]
