"""The recipe for contractions over a 3x3 window at stride one, which does less arithmetic than they ask for.

The output is cut into square patches. The inputs of each patch are transformed, multiplied point by point
with transformed filters in one contraction over the channels for each point, and transformed back.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.lanes import lane_stride
from doccc.backend_cpu.recipes.filtering import Filtering
from doccc.backend_cpu.recipes.leaf import Arithmetic, RegisterBlock
from doccc.backend_cpu.recipes.operands import has_fixed_filters, in_steps
from doccc.backend_cpu.recipes.tile_model import (
    CACHED,
    DEMANDED,
    SHARED,
    SHARED_CACHE_BYTES,
    STEP_CYCLES,
    Problem,
    balanced,
    best_tiling,
    streaming,
    tile_heights,
)
from doccc.backend_cpu.recipes.widening import with_wide_groups
from doccc.backend_cpu.recipes.windows import Window, find_windows, with_taps_apart
from doccc.ir.addressing import Guard, guard_of, unravel, volume
from doccc.ir.expr import Buffer, Expr, Load, Space
from doccc.ir.index import Axis, Index, ceil_div, product, total, upper
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Nest, Region, Stmt
from doccc.ir.transform import define, guarded, result_of
from doccc.ir.traversal import accesses, substitute_axes
from doccc.ir.types import DType
from doccc.passes.classify import Contraction, as_attention, as_contraction, row_axes
from doccc.schedule.legality import one_of, require, within
from doccc.schedule.recipe import Schedule
from doccc.schedule.tiling import Span, grid, mapping_of, tiled, tiled_operand

_MOST_PATCHES = 256


@dataclass(frozen=True)
class _Convolution:
    """`padded` is the left factor over the windows' axes, the channel and the images."""

    contraction: Contraction
    epilogue: tuple[Nest, ...]
    padded: Expr
    windows: tuple[Window, ...]
    channel: Axis
    images: tuple[Axis, ...]

    @staticmethod
    def of(region: Region) -> "_Convolution | None":
        found = as_contraction(region.nests[0])
        if not found or row_axes(region) or as_attention(region):
            return None
        anchor, *rest = with_wide_groups(region, found).nests
        found = as_contraction(with_taps_apart(anchor, 3))
        if not found or len(found.depth) != 3 or not has_fixed_filters(found):
            return None
        padded, windows = find_windows(found.left, found.rows, found.depth)
        if [(window.stride, window.dilation, window.tap.extent) for window in windows] != [(1, 1, 3)] * 2:
            return None
        (channel,) = set(found.depth) - {window.tap for window in windows}
        images = tuple(axis for axis in found.rows if all(axis is not window.output for window in windows))
        windows.sort(key=lambda window: found.rows.index(window.output))
        return _Convolution(found, tuple(rest), padded, tuple(windows), channel, images)

    @property
    def has_channels_last(self) -> bool:
        loads = (read for read in accesses(self.padded) if isinstance(read, Load))
        return all(lane_stride(read.address, self.channel, 8) in (0, 1) for read in loads)

    def patch_counts(self, size: int) -> tuple[Index, ...]:
        return (volume(self.images), *(ceil_div(window.output.extent, size) for window in self.windows))


@dataclass(frozen=True)
class Winograd(Schedule[Chip]):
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
    def default(cls, region: Region, chip: Chip) -> Self | None:
        convolution = _Convolution.of(region)
        if not convolution:
            return None
        problem = Problem.of(region, convolution.contraction, chip)
        costs = {
            choice: choice._cycles(convolution, problem) for choice in cls._choices(convolution, problem)
        }
        best = min(costs, key=costs.__getitem__)
        return best if costs[best] < 0.9 * best_tiling(problem)[0] else None

    @classmethod
    def _choices(cls, convolution: _Convolution, problem: Problem) -> Iterator[Self]:
        # The larger transform magnifies rounding errors too much for narrow operands.
        for size in (2, 4) if problem.arithmetic.right is DType.F32 else (2,):
            count = upper(product(convolution.patch_counts(size)))
            for block in problem.arithmetic.blocks:
                panels = -(-problem.columns // (block.vectors * problem.arithmetic.lanes))
                divisors = [part for part in range(1, panels + 1) if panels % part == 0]
                for patches in tile_heights(count, block.rows, 64):
                    yield from (cls(size, patches, part, block.rows, block.vectors) for part in divisors)

    def _cycles(self, convolution: _Convolution, problem: Problem) -> float:
        arithmetic, room = problem.arithmetic, 0.8 * problem.arithmetic.chip.l2
        count, points = upper(product(convolution.patch_counts(self.size))), (self.size + 2) ** 2
        channels, width = upper(convolution.channel.extent), self.block_vectors * arithmetic.lanes
        groups, panels = -(-count // self.patches), -(-problem.columns // width)
        block = RegisterBlock(self.block_rows, self.block_vectors)
        multiplying = points * arithmetic.cycles(block, count, problem.columns, channels)

        filters = points * channels * panels * width * arithmetic.right.size
        inputs = points * count * channels * arithmetic.left.size
        sums = points * self.patches * width * 4
        strips, own = panels // self.panels, inputs / groups + sums
        loads = -(-channels // arithmetic.lanes) if convolution.has_channels_last else 2 * channels

        def cycles_on(cores: int) -> float:
            # Wherever one thread's steps end and another's begin, a group is transformed again.
            transforms = min(strips, 1 + (cores - 1) / (problem.batch * groups))
            vectors = count * points * (transforms * loads + panels * self.block_vectors)
            moving = inputs * transforms / (CACHED if own <= room else DEMANDED)
            if own > room:  # Each panel reads the inputs again, in an order that the processor follows.
                moving += panels * inputs / SHARED / 4
            reads = min(groups, cores) if filters + own <= room else groups
            fetching = streaming(filters, reads, groups, multiplying)
            if filters > cores * SHARED_CACHE_BYTES:
                # Each group reads them from memory, and has only its own products to hide that behind.
                sizes = (self.patches, count - self.patches * (groups - 1))
                whole, last = (streaming(filters, 1, 1, multiplying * size / count) for size in sizes)
                fetching = (groups - 1) * whole + last
            rest = 2 * vectors + count * panels * STEP_CYCLES + moving + fetching
            return problem.batch * (multiplying + rest)

        return balanced(problem.batch * groups * strips, arithmetic.chip, cycles_on)

    @classmethod
    def candidates(cls, region: Region, chip: Chip) -> list[Self]:
        convolution = _Convolution.of(region)
        assert convolution
        problem = Problem.of(region, convolution.contraction, chip)
        return sorted(cls._choices(convolution, problem), key=lambda c: c._cycles(convolution, problem))

    @classmethod
    def check_region(cls, region: Region, chip: Chip) -> None:
        cause = "it needs a float32 convolution with constant 3x3 filters at stride one"
        require(_Convolution.of(region), cause)

    def check(self, region: Region, chip: Chip) -> None:
        convolution = _Convolution.of(region)
        assert convolution
        arithmetic = Arithmetic.of(convolution.contraction.nest, chip)
        one_of("size", self.size, (2, 4))
        require(self.size == 2 or arithmetic.right is DType.F32, "size 4 is too inexact for 16-bit operands")
        within("patches", self.patches, 1, _MOST_PATCHES)
        arithmetic.check_block("block", self.block_rows, self.block_vectors)
        count = upper(
            ceil_div(volume(convolution.contraction.columns), self.block_vectors * arithmetic.lanes)
        )
        one_of("panels", self.panels, [part for part in range(1, count + 1) if count % part == 0])

    def expected_time(self, region: Region, chip: Chip) -> float:
        convolution = _Convolution.of(region)
        assert convolution
        return self._cycles(convolution, Problem.of(region, convolution.contraction, chip))

    def packing(self, region: Region, chip: Chip) -> Hashable:
        """Each `size` has filters of its own, but the wrong one would take up to twice the time."""
        return self.block_vectors

    def apply(self, region: Region, chip: Chip) -> tuple[Stmt, ...]:
        convolution = _Convolution.of(region)
        assert convolution
        return _Builder(self, convolution, chip).statements()


class _Builder:
    def __init__(self, schedule: Winograd, convolution: _Convolution, chip: Chip) -> None:
        self.schedule, self.convolution = schedule, convolution
        self.arithmetic = Arithmetic.of(convolution.contraction.nest, chip)
        self.filtering = Filtering(schedule.size, taps=3)
        self.side = self.filtering.points
        self.counts = convolution.patch_counts(schedule.size)
        self.column = Axis("column", schedule.block_vectors * self.arithmetic.lanes)
        self.panel = Axis("panel", ceil_div(volume(convolution.contraction.columns), self.column.extent))
        self.patch, self.point = Axis("patch", schedule.patches), Axis("point", self.side**2)
        batch, groups = convolution.contraction.batch, ceil_div(product(self.counts), schedule.patches)
        strips = self.panel.extent // schedule.panels
        self.step, (item, self.group, self.strip) = grid("step", volume(batch), groups, strips)
        self.batch = Span(batch, item)

        # Rows a whole number of pages apart would all fall into one set of the cache.
        channels = convolution.channel.extent
        self.channel = Axis("channel", channels + channels % 2 * len(self.arithmetic.pair))
        self.row_length = _skewed(upper(self.channel.extent), self.arithmetic.left)
        shape = (self.point.extent, self.patch.extent, self.row_length)
        self.inputs = Buffer("inputs", shape, self.arithmetic.left, Space.LOCAL)
        self.sums = Buffer(
            "sums", (self.patch.extent, self.point.extent, self.column.extent), DType.F32, Space.LOCAL
        )

    def statements(self) -> tuple[Stmt, ...]:
        packing, filters, depth = self._filters()
        patch, part = self.group * self.patch.extent + self.patch, Axis("part", self.schedule.panels)
        panel = self.strip * part.extent + part
        products = self._products(
            patch, substitute_axes(filters, {self.panel: panel, **self.batch.mapping}), depth
        )
        outputs = Loop(self.patch, LoopKind.SERIAL, self._transform_outputs(patch, panel))
        inputs = Loop(self.patch, LoopKind.SERIAL, self._transform_inputs(patch))
        return (
            *packing,
            Loop(self.step, LoopKind.PARALLEL, (inputs, Loop(part, LoopKind.SERIAL, (products, outputs)))),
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
        _, right, (depth,) = in_steps(right, right, [convolution.channel], self.arithmetic)
        right = tiled_operand(right, [Span.tile(convolution.contraction.columns, self.panel, self.column)])
        axes = [*self.batch.axes, self.panel, self.point, depth, self.column, *self.arithmetic.pair]
        value = result_of(weights) * right
        filters = define("filters", axes, value, Space.CONSTANT, self.arithmetic.right, taps, Op.ADD)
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

        half = Buffer("half_input", (side, side, self.row_length), DType.F32, Space.LOCAL)
        down = self.filtering.inputs([element(i, line) for i in range(side)])
        along = self.filtering.inputs([half[line, j, channel] for j in range(side)])
        inputs = replace(self.inputs, shape=(side, side, *self.inputs.shape[1:]))
        return (
            *(Nest((line, channel), half, (i, line, channel), v, guard=guard) for i, v in enumerate(down)),
            *(
                Nest((line, channel), inputs, (line, j, self.patch, channel), v, guard=guard)
                for j, v in enumerate(along)
            ),
        )

    def _products(self, patch: Index, filters: Expr, depth: Axis) -> Loop:
        channel = depth * self.arithmetic.step + total(self.arithmetic.pair)
        target = self.sums, (self.patch, self.point, self.column)
        value = self.inputs[self.point, self.patch, channel] * filters
        rows, axes = self.schedule.block_rows, (self.patch, self.column)
        leaf = self.arithmetic.tile(rows, axes, target, value, [depth], self._exists(patch))
        return Loop(self.point, LoopKind.SERIAL, (leaf,))

    def _transform_outputs(self, patch: Index, panel: Index) -> tuple[Stmt, ...]:
        convolution, size, side, column = self.convolution, self.schedule.size, self.side, self.column
        line, y, x = Axis("line", side), Axis("y", size), Axis("x", size)
        half = Buffer("half_output", (size, side, column.extent), DType.F32, Space.LOCAL)
        result = replace(convolution.contraction.nest.buffer, shape=(size, size, column.extent))
        down = self.filtering.outputs([self.sums[self.patch, i * side + line, column] for i in range(side)])
        along = self.filtering.outputs([half[y, j, column] for j in range(side)])

        image, *corner = unravel(patch, self.counts)
        spans = [
            self.batch,
            Span(convolution.images, image),
            *(
                Span.tile([w.output], n, a)
                for w, n, a in zip(convolution.windows, corner, (y, x), strict=True)
            ),
            Span.tile(convolution.contraction.columns, panel, column),
        ]
        nests = (
            *(Nest((line, column), half, (i, line, column), value) for i, value in enumerate(down)),
            *(Nest((y, column), result, (y, j, column), value) for j, value in enumerate(along)),
            *tiled(convolution.epilogue, spans),
        )
        return tuple(replace(nest, guard=guard_of((*nest.guard, *self._exists(patch)))) for nest in nests)


def _skewed(length: int, dtype: DType) -> int:
    """The elements in an odd number of cache lines that hold `length`."""
    line = 64 // dtype.size
    return (-(-length // line) | 1) * line
