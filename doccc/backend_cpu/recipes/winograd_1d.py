"""The recipe that has Winograd's saving along one window, which may be long, strided or dilated."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.blocks import in_default_blocks
from doccc.backend_cpu.recipes.direct import DirectPatch, PatchSide
from doccc.backend_cpu.recipes.filtering import Filtering
from doccc.backend_cpu.recipes.microkernel import Microkernel
from doccc.backend_cpu.recipes.operands import has_fixed_filters
from doccc.backend_cpu.recipes.patch_energies import PatchTest
from doccc.backend_cpu.recipes.patches import Convolution, Patches, filterings
from doccc.backend_cpu.recipes.problems import GemmProblem
from doccc.backend_cpu.recipes.tile_model import (
    DEMANDED,
    GemmSizes,
    Tiling,
    best_tiling,
    cycles_of,
    tile_heights,
)
from doccc.backend_cpu.recipes.transposes import with_transposes
from doccc.ir.addressing import extents, volume
from doccc.ir.expr import Buffer, Space
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.transform import define, guarded, result_of
from doccc.ir.traversal import substitute_axes
from doccc.ir.types import DType
from doccc.schedule.legality import Illegal, one_of, within
from doccc.schedule.recipe import Schedule
from doccc.schedule.tiling import Span, grid, mapping_of, tile_count, tiled

_MOST_ROWS = 256
_RIVALS = 4  # of the ways to cut a window
_WORTHWHILE = 0.9  # of the direct product's time


@dataclass(frozen=True)
class Winograd1dProblem(GemmProblem):
    convolution: Convolution


@dataclass(frozen=True)
class Winograd1d(Schedule[Winograd1dProblem]):
    """A patch has `size` outputs of `taps` taps. A step multiplies `rows` patches by one panel of filters.

    The inputs are tested and transformed first, by parallel loops of their own. With `rows_outer`,
    consecutive steps share their patches, not their filters.
    """

    recipe = "winograd_1d"
    size: int
    taps: int
    block_rows: int
    block_vectors: int
    rows: int
    rows_outer: bool

    @classmethod
    def match(cls, region: Region, chip: Chip) -> Winograd1dProblem:
        found = None if region.row_axes else region.contraction
        convolution = None
        if found and has_fixed_filters(found) and Microkernel.of(found.nest, chip).right is DType.F32:
            convolution = Convolution.of(found)
        if convolution is None:
            raise Illegal("it needs a float32 convolution with constant filters, whose windows overlap")
        return Winograd1dProblem(region, chip, convolution.contraction, convolution)

    @classmethod
    def default(cls, problem: Winograd1dProblem) -> Self | None:
        cycles, best = min(cls._choices(problem), key=lambda pair: pair[0])
        direct, _ = best_tiling(problem.gemm)
        return best if cycles < _WORTHWHILE * direct else None

    @classmethod
    def candidates(cls, problem: Winograd1dProblem) -> list[Self]:
        return [choice for _, choice in sorted(cls._choices(problem), key=lambda p: p[0])]

    @classmethod
    def _choices(cls, problem: Winograd1dProblem) -> Iterator[tuple[float, Self]]:
        convolution = problem.convolution
        for filtering in filterings(convolution.window)[:_RIVALS]:
            model = _Model.of(problem.gemm, Patches(convolution, filtering))
            for block in model.gemm.blocks:
                for rows in tile_heights(model.gemm.rows, block.rows, _MOST_ROWS):
                    for outer in (True, False):
                        choice = cls(filtering.size, filtering.taps, block.rows, block.vectors, rows, outer)
                        yield model.cycles(choice), choice

    def check(self, problem: Winograd1dProblem) -> None:
        ways = filterings(problem.convolution.window)
        one_of("taps", self.taps, sorted({way.taps for way in ways}))
        one_of("size", self.size, sorted(way.size for way in ways if way.taps == self.taps))
        problem.microkernel.check_block("block", self.block_rows, self.block_vectors)
        within("rows", self.rows, 1, _MOST_ROWS)

    def expected_time(self, problem: Winograd1dProblem) -> float:
        return _Model.of(problem.gemm, self._patches(problem)).cycles(self)

    def packing(self, problem: Winograd1dProblem) -> Hashable:
        return self.size, self.taps, self.block_vectors

    def _patches(self, problem: Winograd1dProblem) -> Patches:
        return Patches(problem.convolution, Filtering(self.size, self.taps))

    def apply(self, problem: Winograd1dProblem) -> tuple[Stmt, ...]:
        chip, microkernel = problem.chip, problem.microkernel
        patches = self._patches(problem)
        found, point = patches.convolution.contraction, patches.point
        width = self.block_vectors * microkernel.lanes
        row, column = Axis("row", self.rows), Axis("column", width)
        panel = Axis("panel", tile_count(found.columns, width))
        inputs = patches.transformed_inputs()
        weights, filters = patches.transformed_filters(panel, column)

        order = 1 if self.rows_outer else -1
        counts = (tile_count(patches.rows, self.rows), panel.extent)
        step, (item, *tiles) = grid("step", volume(found.batch), *counts[::order])
        row_tile, column_tile = tiles[::order]
        batch, rows = Span(found.batch, item), Span.tile(patches.rows, row_tile, row)
        columns = Span.tile(found.columns, column_tile, column)

        accumulator = Buffer("accumulator", extents((row, point, column)), DType.F32, Space.LOCAL)
        place = {**mapping_of([batch, rows]), panel: column_tile}
        product = substitute_axes(patches.left, place) * substitute_axes(result_of(filters), place)
        target = accumulator, (row, point, column)
        matmul = microkernel.tile(self.block_rows, (row, column), target, product, patches.depth, rows.guard)

        result = replace(found.nest.buffer, shape=extents((patches.output, row, column)))
        values = patches.filtering.outputs(
            [accumulator[row, i, column] for i in range(patches.filtering.points)]
        )
        test = PatchTest(patches)
        outputs = (
            Nest((row, column), result, (i, row, column), value * test.factor(i, place), guard=rows.guard)
            for i, value in enumerate(values)
        )
        flags = define("row_flags", [row], guarded(test.flag(place), rows.guard, 0))
        side = PatchSide(patches.convolution.window, patches.output, patches.position(0))
        direct = DirectPatch(found, patches.along_window, [side], microkernel, (panel, column))
        again = direct.loop(
            result_of(flags), place, rows.guard, self.block_rows, (result, (patches.output, row, column))
        )

        spans = [batch, Span((patches.output,), 0, patches.output), rows, columns]
        epilogue = with_transposes(tiled(patches.epilogue(problem.region.nests[1:]), spans), chip)
        products, repairs = Loop(point, LoopKind.SERIAL, (matmul,)), Loop(row, LoopKind.SERIAL, (again,))
        body = (products, *outputs, flags, repairs, *epilogue)
        staging = (s for r in (*test.regions, inputs) for s in in_default_blocks(r, chip))
        return (weights, filters, test.gains, direct.filters, *staging, Loop(step, LoopKind.PARALLEL, body))


@dataclass(frozen=True)
class _Model:
    """The products cost what one contraction would, whose tiles have a panel for each point."""

    gemm: GemmSizes
    points: int
    transforming: float

    @staticmethod
    def of(direct: GemmSizes, patches: Patches) -> "_Model":
        points = patches.filtering.points
        rows, depth = upper(volume(patches.rows)), upper(volume(patches.depth))
        stored, lanes = patches.inputs.most_bytes, direct.microkernel.lanes
        left_bytes, row_cycles = stored // direct.batch, direct.row_cycles * patches.filtering.size
        gemm = replace(direct, rows=rows, depth=depth, left_bytes=left_bytes, row_cycles=row_cycles)
        inputs = stored / DEMANDED + 2 * upper(patches.inputs.size) / (1 if patches.reads_across else lanes)
        outputs = 5 * direct.batch * rows * points * ceil_div(direct.columns, lanes)
        return _Model(gemm, points, inputs + outputs)

    def cycles(self, choice: Winograd1d) -> float:
        gemm, width = self.gemm, choice.block_vectors * self.gemm.microkernel.lanes
        wide = replace(gemm, columns=ceil_div(gemm.columns, width) * width * self.points)
        block = choice.block_rows, choice.block_vectors
        tiling = Tiling(*block, choice.rows, self.points, gemm.depth, choice.rows_outer)
        return cycles_of(wide, tiling) + self.transforming
