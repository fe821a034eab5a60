"""The recipe for contractions over a 3x3 window at stride one, which does less arithmetic than they ask for.

The output is cut into square patches. The inputs of each patch are transformed, multiplied point by point
with transformed filters in one contraction over the channels for each point, and transformed back. The rare
patch whose inputs would spoil that is then computed again, directly.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.direct import DirectPatch, PatchSide
from doccc.backend_cpu.recipes.filtering import Filtering
from doccc.backend_cpu.recipes.microkernel import Microkernel, RegisterBlock
from doccc.backend_cpu.recipes.operands import in_steps
from doccc.backend_cpu.recipes.problems import GemmProblem
from doccc.backend_cpu.recipes.squares import SquareConvolution, SquareTest, skewed
from doccc.backend_cpu.recipes.tile_model import (
    CACHED,
    DEMANDED,
    SHARED,
    SHARED_CACHE_BYTES,
    STEP_CYCLES,
    GemmSizes,
    balanced,
    best_tiling,
    stall_cycles,
    tile_heights,
)
from doccc.ir.addressing import Guard, guard_of, unravel, volume
from doccc.ir.expr import Buffer, Expr, Space
from doccc.ir.index import Axis, Index, ceil_div, product, total, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.transform import define, guarded, result_of
from doccc.ir.traversal import substitute_axes
from doccc.ir.types import DType
from doccc.schedule.legality import Illegal, one_of, require, within
from doccc.schedule.recipe import Schedule
from doccc.schedule.tiling import Span, grid, mapping_of, tiled_operand

_MOST_PATCHES = 256


@dataclass(frozen=True)
class WinogradProblem(GemmProblem):
    convolution: SquareConvolution


@dataclass(frozen=True)
class Winograd(Schedule[WinogradProblem]):
    """Patches have `size` outputs a side. A step transforms `patches` of them, for `panels` of filters.

    Steps that share patches follow each other, and a thread transforms them once for all that it runs. That
    costs less than fetching them from another core.
    """

    recipe = "winograd"
    size: int
    patches: int
    panels: int
    block_rows: int
    block_vectors: int

    @classmethod
    def match(cls, region: Region, chip: Chip) -> WinogradProblem:
        convolution = SquareConvolution.of(region)
        if convolution is None:
            raise Illegal("it needs a float32 convolution with constant 3x3 filters at stride one")
        return WinogradProblem(region, chip, convolution.contraction, convolution)

    @classmethod
    def default(cls, problem: WinogradProblem) -> Self | None:
        convolution, gemm = problem.convolution, problem.gemm
        costs = {choice: choice._cycles(convolution, gemm) for choice in cls._choices(convolution, gemm)}
        best = min(costs, key=costs.__getitem__)
        return best if costs[best] < 0.9 * best_tiling(gemm)[0] else None

    @classmethod
    def _choices(cls, convolution: SquareConvolution, gemm: GemmSizes) -> Iterator[Self]:
        # The larger transform magnifies rounding errors too much for narrow operands. A narrow group's window
        # has so few values that it is often quiet by chance, and its patch would be computed twice.
        is_large_useful = gemm.microkernel.right is DType.F32 and convolution.groups == 1
        for size in (2, 4) if is_large_useful else (2,):
            count = upper(product(convolution.patch_counts(size)))
            for block in gemm.microkernel.blocks:
                panels = ceil_div(gemm.columns, block.vectors * gemm.microkernel.lanes)
                divisors = [part for part in range(1, panels + 1) if panels % part == 0]
                for patches in tile_heights(count, block.rows, 64):
                    yield from (cls(size, patches, part, block.rows, block.vectors) for part in divisors)

    def _cycles(self, convolution: SquareConvolution, gemm: GemmSizes) -> float:
        microkernel, room = gemm.microkernel, 0.8 * gemm.microkernel.chip.l2
        count, points = upper(product(convolution.patch_counts(self.size))), (self.size + 2) ** 2
        channels, width = upper(convolution.channel.extent), self.block_vectors * microkernel.lanes
        groups, panels = ceil_div(count, self.patches), ceil_div(gemm.columns, width)
        block = RegisterBlock(self.block_rows, self.block_vectors)
        multiplying = points * microkernel.cycles(block, count, gemm.columns, channels)

        filters = points * channels * panels * width * microkernel.right.size
        inputs = points * count * channels * microkernel.left.size
        accumulator_bytes = points * self.patches * width * 4
        strips, own = panels // self.panels, inputs / groups + accumulator_bytes
        loads = ceil_div(channels, microkernel.lanes) if convolution.has_channels_last else 2 * channels

        def cycles_on(cores: int) -> float:
            # Wherever one thread's steps end and another's begin, a group is transformed again.
            transforms = min(strips, 1 + (cores - 1) / (gemm.batch * groups))
            vectors = count * points * (transforms * loads + panels * self.block_vectors)
            moving = inputs * transforms / (CACHED if own <= room else DEMANDED)
            if own > room:  # Each panel reads the inputs again, in an order that the processor follows.
                moving += panels * inputs / SHARED / 4
            reads = min(groups, cores) if filters + own <= room else groups
            fetching = stall_cycles(filters, reads, groups, multiplying)
            if filters > cores * SHARED_CACHE_BYTES:
                # Each group reads them from memory, and has only its own products to hide that behind.
                sizes = (self.patches, count - self.patches * (groups - 1))
                whole, last = (stall_cycles(filters, 1, 1, multiplying * size / count) for size in sizes)
                fetching = (groups - 1) * whole + last
            rest = 2 * vectors + count * panels * STEP_CYCLES + moving + fetching
            return gemm.batch * (multiplying + rest)

        return balanced(gemm.batch * groups * strips, microkernel.chip, cycles_on)

    @classmethod
    def candidates(cls, problem: WinogradProblem) -> list[Self]:
        convolution, gemm = problem.convolution, problem.gemm
        return sorted(cls._choices(convolution, gemm), key=lambda c: c._cycles(convolution, gemm))

    def check(self, problem: WinogradProblem) -> None:
        microkernel = problem.microkernel
        one_of("size", self.size, (2, 4))
        require(self.size == 2 or microkernel.right is DType.F32, "size 4 is too inexact for 16-bit operands")
        within("patches", self.patches, 1, _MOST_PATCHES)
        microkernel.check_block("block", self.block_rows, self.block_vectors)
        count = upper(
            ceil_div(volume(problem.convolution.contraction.columns), self.block_vectors * microkernel.lanes)
        )
        one_of("panels", self.panels, [part for part in range(1, count + 1) if count % part == 0])

    def expected_time(self, problem: WinogradProblem) -> float:
        return self._cycles(problem.convolution, problem.gemm)

    def packing(self, problem: WinogradProblem) -> Hashable:
        """Each `size` has filters of its own, but the wrong one would take up to twice the time."""
        return self.block_vectors

    def apply(self, problem: WinogradProblem) -> tuple[Stmt, ...]:
        return _Builder(self, problem.convolution, problem.chip).statements()


class _Builder:
    def __init__(self, schedule: Winograd, convolution: SquareConvolution, chip: Chip) -> None:
        self.schedule, self.convolution = schedule, convolution
        self.microkernel = Microkernel.of(convolution.contraction.nest, chip)
        self.filtering = Filtering(schedule.size, taps=3)
        self.side = self.filtering.points
        self.counts = convolution.patch_counts(schedule.size)
        self.column = Axis("column", schedule.block_vectors * self.microkernel.lanes)
        self.panel = Axis("panel", ceil_div(volume(convolution.contraction.columns), self.column.extent))
        self.patch, self.point = Axis("patch", schedule.patches), Axis("point", self.side**2)
        batch, groups = convolution.contraction.batch, ceil_div(product(self.counts), schedule.patches)
        strips = self.panel.extent // schedule.panels
        self.step, (item, self.group, self.strip) = grid("step", volume(batch), groups, strips)
        self.batch = Span(batch, item)
        self.test = SquareTest(convolution, self.filtering, self.patch, self.microkernel.lanes)
        self.y, self.x = Axis("y", schedule.size), Axis("x", schedule.size)

        channels = convolution.channel.extent
        self.channel = Axis("channel", ceil_div(channels, self.microkernel.step) * self.microkernel.step)
        self.row_length = skewed(upper(self.channel.extent), self.microkernel.left)
        shape = (self.point.extent, self.patch.extent, self.row_length)
        self.inputs = Buffer("inputs", shape, self.microkernel.left, Space.LOCAL)
        self.accumulator = Buffer(
            "accumulator", (self.patch.extent, self.point.extent, self.column.extent), DType.F32, Space.LOCAL
        )

    def statements(self) -> tuple[Stmt, ...]:
        packing, filters, depth = self._filters()
        patch, part = self.group * self.patch.extent + self.patch, Axis("part", self.schedule.panels)
        panel = self.strip * part.extent + part
        products = self._products(
            patch, substitute_axes(filters, {self.panel: panel, **self.batch.mapping}), depth
        )
        direct = self._direct(patch)
        outputs = Loop(self.patch, LoopKind.SERIAL, self._transform_outputs(patch, panel, direct))
        inputs = Loop(self.patch, LoopKind.SERIAL, self._transform_inputs(patch))
        body: tuple[Stmt, ...] = (
            inputs,
            *self.test.judge(),
            Loop(part, LoopKind.SERIAL, (products, outputs)),
        )
        return (*packing, *self.test.constants, direct.filters, Loop(self.step, LoopKind.PARALLEL, body))

    def _direct(self, patch: Index) -> DirectPatch:
        convolution = self.convolution
        _, *corner = unravel(patch, self.counts)
        sides = [
            PatchSide(window, outputs, number * self.schedule.size)
            for window, outputs, number in zip(convolution.windows, (self.y, self.x), corner, strict=True)
        ]
        contraction, columns = convolution.contraction, (self.panel, self.column)
        return DirectPatch(
            contraction, convolution.padded, sides, self.microkernel, columns, convolution.groups
        )

    def _exists(self, patch: Index) -> Guard:
        return guard_of([product(self.counts) - 1 - patch])

    def _filters(self) -> tuple[list[Nest], Expr, Axis]:
        """The nests that transform and pack the filters, a load of the result, and the axis of its depth."""
        convolution = self.convolution
        taps = [window.tap for window in convolution.windows]
        first, second = (
            self.filtering.weight(row, tap)
            for row, tap in zip(unravel(self.point, (self.side, self.side)), taps, strict=True)
        )
        weights = define("weights", [self.point, *taps], first * second, Space.CONSTANT)

        right = convolution.contraction.right
        _, right, (depth,) = in_steps(right, right, [convolution.channel], self.microkernel)
        right = tiled_operand(right, [Span.tile(convolution.contraction.columns, self.panel, self.column)])
        axes = [*self.batch.axes, self.panel, self.point, depth, self.column, *self.microkernel.pack]
        value = result_of(weights) * right
        filters = define("filters", axes, value, Space.CONSTANT, self.microkernel.right, taps, Op.ADD)
        return [weights, filters], result_of(filters), depth

    def _transform_inputs(self, patch: Index) -> tuple[Stmt, ...]:
        """Down the columns of one patch, and then along its rows."""
        convolution, side, channel, guard = self.convolution, self.side, self.channel, self._exists(patch)
        image, *corner = unravel(patch, self.counts)
        line = Axis("line", side)

        def element(*offsets: Index) -> Expr:
            place = {
                w.axis: n * self.schedule.size + d
                for w, n, d in zip(convolution.windows, corner, offsets, strict=True)
            }
            place[convolution.channel] = channel
            inside = [axis.extent - 1 - position for axis, position in place.items()]
            value = substitute_axes(
                convolution.padded, {**place, **mapping_of([self.batch, Span(convolution.images, image)])}
            )
            return guarded(value, inside, 0)

        copies: list[Nest] = []
        rows = [element(i, line) for i in range(side)]
        if not convolution.has_channels_last:
            # Such inputs are loaded one at a time, which the transform and the test should not each do.
            y = Axis("y", side)
            pixels = Buffer("pixels", (side, side, self.row_length), DType.F32, Space.LOCAL)
            copies = [Nest((y, line, channel), pixels, (y, line, channel), element(y, line), guard=guard)]
            rows = [pixels[i, line, channel] for i in range(side)]

        half = Buffer("half_input", (side, side, self.row_length), DType.F32, Space.LOCAL)
        down = self.filtering.inputs(rows)
        along = self.filtering.inputs([half[line, j, channel] for j in range(side)])
        inputs = replace(self.inputs, shape=(side, side, *self.inputs.shape[1:]))
        return (
            *copies,
            *(Nest((line, channel), half, (i, line, channel), v, guard=guard) for i, v in enumerate(down)),
            *self.test.measure(rows, (line, channel), self.batch.start, guard),
            *(
                Nest((line, channel), inputs, (line, j, self.patch, channel), v, guard=guard)
                for j, v in enumerate(along)
            ),
            *self.test.mark_overhangs(corner, guard),
        )

    def _products(self, patch: Index, filters: Expr, depth: Axis) -> Loop:
        channel = depth * self.microkernel.step + total(self.microkernel.pack)
        target = self.accumulator, (self.patch, self.point, self.column)
        value = self.inputs[self.point, self.patch, channel] * filters
        rows, axes = self.schedule.block_rows, (self.patch, self.column)
        matmul = self.microkernel.tile(rows, axes, target, value, [depth], self._exists(patch))
        return Loop(self.point, LoopKind.SERIAL, (matmul,))

    def _transform_outputs(self, patch: Index, panel: Index, direct: DirectPatch) -> tuple[Stmt, ...]:
        convolution, size, side, column = self.convolution, self.schedule.size, self.side, self.column
        line, y, x = Axis("line", side), self.y, self.x
        half = Buffer("half_output", (size, side, column.extent), DType.F32, Space.LOCAL)
        result = replace(convolution.contraction.nest.buffer, shape=(size, size, column.extent))
        down = self.filtering.outputs(
            [self.accumulator[self.patch, i * side + line, column] for i in range(side)]
        )
        along = self.filtering.outputs([half[y, j, column] for j in range(side)])
        along = [self.test.corrected(v, y, j, panel * column.extent + column) for j, v in enumerate(along)]

        image, *_ = unravel(patch, self.counts)
        images, exists = Span(convolution.images, image), self._exists(patch)
        place = {**mapping_of([self.batch, images]), self.panel: panel}
        return (
            *(Nest((line, column), half, (i, line, column), v, guard=exists) for i, v in enumerate(down)),
            *(Nest((y, column), result, (y, j, column), v, guard=exists) for j, v in enumerate(along)),
            direct.loop(
                self.test.flag(exists), place, exists, self.schedule.block_rows, (result, (y, x, column))
            ),
            *convolution.epilogue_of(self.batch, patch, (y, x), panel, column),
        )
