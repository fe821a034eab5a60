"""The recipe for 3x3 convolutions of bytes at stride one, on a CPU that must multiply them in 16 bits anyway.

Winograd's transforms for 2x2 outputs only add and subtract, so their results fit 16 bits too, and 16 products
do the work of 36. The sums are the very same as direct ones. The filters would take 3.6 times their room if
they were stored transformed, so each step transforms its own.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.instructions import byte_dot
from doccc.backend_cpu.recipes.filtering import Filtering
from doccc.backend_cpu.recipes.microkernel import Microkernel, RegisterBlock
from doccc.backend_cpu.recipes.operands import in_steps
from doccc.backend_cpu.recipes.squares import SquareConvolution, skewed
from doccc.backend_cpu.recipes.tile_model import MEMORY, STEP_CYCLES, balanced, best_tiling, tile_heights
from doccc.backend_cpu.recipes.winograd import WinogradProblem
from doccc.ir.addressing import guard_of, unravel, volume
from doccc.ir.expr import Buffer, Expr, Space, apply, cast
from doccc.ir.index import Axis, Index, ceil_div, minimum, product, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.products import multiplied
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.transform import define
from doccc.ir.traversal import substitute_axes
from doccc.ir.types import DType
from doccc.schedule.legality import Illegal, require, within
from doccc.schedule.recipe import Schedule
from doccc.schedule.tiling import Span, grid, mapping_of, tiled_operand

_FILTERING = Filtering(size=2, taps=3)
_SIZE, _TAPS, _SIDE = _FILTERING.size, _FILTERING.taps, _FILTERING.points
_POINTS = _SIDE**2
_EXTRA_BITS = 2  # of the sums, since the filters are doubled along each window
_MOST_PATCHES = 128
_TRANSFORM_CYCLES = 24  # for a vector at each of a patch's points
_PARTIAL_VECTOR = 8  # whole ones take as long as one that is moved lane by lane


@dataclass(frozen=True)
class ByteWinograd(Schedule[WinogradProblem]):
    """A step multiplies `patches` by one panel of filters.

    Steps that share patches follow each other, and a thread transforms them once for all that it runs.
    """

    recipe = "winograd_bytes"
    patches: int
    block_rows: int
    block_vectors: int

    @classmethod
    def match(cls, region: Region, chip: Chip) -> WinogradProblem:
        convolution = SquareConvolution.of(region, DType.I32)
        if convolution is None:
            raise Illegal("it needs a convolution of bytes with constant 3x3 filters at stride one")
        require(not chip.has_byte_dot, "it is for a CPU that has no dot product of bytes")
        contraction, channels = convolution.contraction, upper(convolution.channel.extent)
        require(channels % 2 == 0, "it needs an even number of channels")
        left, right = (max(-x.dtype.lowest, x.dtype.highest) for x in (contraction.left, contraction.right))
        largest = int(left * right) * _TAPS**2 * channels << _EXTRA_BITS
        require(largest <= DType.I32.highest, f"its sums over {channels:,} channels might not fit in int32")
        return WinogradProblem(region, chip, contraction, convolution)

    @classmethod
    def default(cls, problem: WinogradProblem) -> Self | None:
        best = cls.candidates(problem)[0]
        is_faster = best.expected_time(problem) < 0.9 * best_tiling(problem.gemm)[0]
        return best if is_faster and problem.convolution.has_channels_last else None

    @classmethod
    def candidates(cls, problem: WinogradProblem) -> list[Self]:
        count = upper(product(problem.convolution.patch_counts(_SIZE)))
        choices = (
            cls(patches, block.rows, block.vectors)
            for block in _microkernel(problem.chip).blocks
            for patches in tile_heights(count, block.rows, _MOST_PATCHES // 2)
        )
        return sorted(choices, key=lambda choice: choice.expected_time(problem))

    def expected_time(self, problem: WinogradProblem) -> float:
        convolution, gemm, chip = problem.convolution, problem.gemm, problem.chip
        microkernel, lanes = _microkernel(chip), chip.lanes(DType.I16)
        count, channels = upper(product(convolution.patch_counts(_SIZE))), upper(convolution.channel.extent)
        width = self.block_vectors * microkernel.lanes
        groups, panels = ceil_div(count, self.patches), ceil_div(gemm.columns, width)
        block = RegisterBlock(self.block_rows, self.block_vectors)
        multiplying = _POINTS * microkernel.cycles(block, count, gemm.columns, channels)
        inputs = count * (channels // lanes + _PARTIAL_VECTOR * (channels % lanes != 0))
        filters = groups * panels * channels * width / lanes
        outputs = count * panels * self.block_vectors
        fetching = _TAPS**2 * channels * gemm.columns / MEMORY

        def cycles_on(cores: int) -> float:
            # Wherever one thread's steps end and another's begin, a group is transformed again.
            repeats = min(panels, 1 + (cores - 1) / (gemm.batch * groups))
            transforming = _TRANSFORM_CYCLES * (repeats * inputs + filters + outputs)
            return gemm.batch * (multiplying + transforming + fetching + groups * panels * STEP_CYCLES)

        return balanced(gemm.batch * groups * panels, chip, cycles_on)

    def check(self, problem: WinogradProblem) -> None:
        within("patches", self.patches, 1, _MOST_PATCHES)
        _microkernel(problem.chip).check_block("block", self.block_rows, self.block_vectors)

    def packing(self, problem: WinogradProblem) -> Hashable:
        return self.block_vectors

    def apply(self, problem: WinogradProblem) -> tuple[Stmt, ...]:
        return _Builder(self, problem.convolution, problem.chip).statements()


def _microkernel(chip: Chip) -> Microkernel:
    return Microkernel(byte_dot(chip, DType.I16), chip)


class _Builder:
    def __init__(self, schedule: ByteWinograd, convolution: SquareConvolution, chip: Chip) -> None:
        self.schedule, self.convolution, self.microkernel = schedule, convolution, _microkernel(chip)
        contraction, self.counts = convolution.contraction, convolution.patch_counts(_SIZE)
        self.column = Axis("column", schedule.block_vectors * self.microkernel.lanes)
        self.panels = Axis("panel", ceil_div(volume(contraction.columns), self.column.extent))
        groups = ceil_div(product(self.counts), schedule.patches)
        self.step, (item, group, self.panel) = grid(
            "step", volume(contraction.batch), groups, self.panels.extent
        )
        self.batch, self.patch = Span(contraction.batch, item), Axis("patch", schedule.patches)
        self.number = group * schedule.patches + self.patch
        self.exists = guard_of([product(self.counts) - 1 - self.number])

        self.channel = Axis("channel", convolution.channel.extent)
        self.weight = Axis("weight", self.channel.extent * self.column.extent)  # of one tap, in one panel
        patches, weights = (upper(self.channel.extent * n) for n in (schedule.patches, self.column.extent))
        self.inputs = Buffer("inputs", (_POINTS, skewed(patches, DType.I16)), DType.I16, Space.LOCAL)
        self.filters = Buffer("filters", (_POINTS, skewed(weights, DType.I16)), DType.I16, Space.LOCAL)
        shape = (schedule.patches, _POINTS, self.column.extent)
        self.accumulator = Buffer("accumulator", shape, DType.I32, Space.LOCAL)

    def statements(self) -> tuple[Stmt, ...]:
        packing = self._packed_filters()
        body: tuple[Stmt, ...] = (
            Loop(self.patch, LoopKind.SERIAL, tuple(self._transform_inputs())),
            *self._transform_filters(packing.buffer),
            self._products(),
            Loop(self.patch, LoopKind.SERIAL, tuple(self._transform_outputs())),
        )
        return packing, Loop(self.step, LoopKind.PARALLEL, body)

    def _packed_filters(self) -> Nest:
        """Each tap of a panel lies as the microkernel would read it."""
        convolution, right = self.convolution, self.convolution.contraction.right
        _, right, (pair,) = in_steps(right, right, [convolution.channel], self.microkernel)
        right = tiled_operand(right, [Span.tile(convolution.contraction.columns, self.panels, self.column)])
        taps = (window.tap for window in convolution.windows)
        axes = [*self.batch.axes, self.panels, *taps, pair, self.column, *self.microkernel.pack]
        return define("taps", axes, right, Space.CONSTANT)

    def _transform_filters(self, packed: Buffer) -> Iterator[Nest]:
        shape = (volume(self.batch.axes), self.panels.extent, _TAPS, _TAPS, self.weight.extent)
        taps = replace(packed, shape=shape)
        square = [
            [cast(taps[self.batch.start, self.panel, y, x, self.weight], DType.I16) for x in range(_TAPS)]
            for y in range(_TAPS)
        ]
        for point, value in enumerate(_along_both(_doubled_filter, square)):
            yield Nest((self.weight,), self.filters, (point, self.weight), value)

    def _transform_inputs(self) -> Iterator[Nest]:
        convolution = self.convolution
        image, *corner = unravel(self.number, self.counts)
        others = {
            **mapping_of([self.batch, Span(convolution.images, image)]),
            convolution.channel: self.channel,
        }

        def pixel(*offsets: int) -> Expr:
            """What lies past the end reaches only outputs that do too, so any pixel can stand in for it."""
            sides = zip(convolution.windows, corner, offsets, strict=True)
            place = {
                w.axis: minimum(number * _SIZE + offset, w.axis.extent - 1) for w, number, offset in sides
            }
            return cast(substitute_axes(convolution.padded, {**place, **others}), DType.I16)

        square = [[pixel(y, x) for x in range(_SIDE)] for y in range(_SIDE)]
        for point, value in enumerate(_along_both(_FILTERING.inputs, square)):
            yield Nest(
                (self.channel,), self.inputs, self._input_at(point, self.channel), value, guard=self.exists
            )

    def _input_at(self, point: Index, channel: Index) -> tuple[Index, Index]:
        return point, self.patch * self.channel.extent + channel

    def _products(self) -> Loop:
        point, pair, (pack,) = (
            Axis("point", _POINTS),
            Axis("pair", self.channel.extent // 2),
            self.microkernel.pack,
        )
        left = self.inputs[self._input_at(point, pair * 2 + pack)]
        right = self.filters[point, (pair * self.column.extent + self.column) * 2 + pack]
        target = self.accumulator, (self.patch, point, self.column)
        rows, axes = self.schedule.block_rows, (self.patch, self.column)
        matmul = self.microkernel.tile(rows, axes, target, multiplied(left, right), [pair], self.exists)
        return Loop(point, LoopKind.SERIAL, (matmul,))

    def _transform_outputs(self) -> Iterator[Nest]:
        column, y, x = self.column, Axis("y", _SIZE), Axis("x", _SIZE)
        square = [
            [self.accumulator[self.patch, i * _SIDE + j, column] for j in range(_SIDE)] for i in range(_SIDE)
        ]
        result = replace(self.convolution.contraction.nest.buffer, shape=(_SIZE, _SIZE, column.extent))
        for output, value in enumerate(_along_both(_FILTERING.outputs, square)):
            exact = apply(Op.SHR, value, _EXTRA_BITS)
            yield Nest((column,), result, (*divmod(output, _SIZE), column), exact, guard=self.exists)
        yield from self.convolution.epilogue_of(self.batch, self.number, (y, x), self.panel, column)


def _doubled_filter(taps: Sequence[Expr]) -> list[Expr]:
    """Twice the filter's value at each point, which is a whole number."""
    first, middle, last = taps
    return [-(first + first), (first + last) + middle, (first + last) - middle, last + last]


def _along_both(
    transform: Callable[[Sequence[Expr]], list[Expr]], square: Sequence[Sequence[Expr]]
) -> list[Expr]:
    """Transforms a square's columns and then its rows. The result is in row-major order."""
    columns = [transform(column) for column in zip(*square, strict=True)]
    return [value for row in zip(*columns, strict=True) for value in transform(row)]
