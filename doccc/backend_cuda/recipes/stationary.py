"""GEMM on Hopper for many rows and few weights, which stay in shared memory while a block goes on.

All multiprocessors would otherwise ask L2 for the same few lines again for each tile, and wait their turns.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.instructions import issued, warpgroup_instruction
from doccc.backend_cuda.recipes.common import filled, is_quick, preloaded_in_vectors, round_up
from doccc.backend_cuda.recipes.contraction import (
    PACKED_VECTORS,
    Depth,
    Tiling,
    column_unit,
    epilogue_vector,
    has_weights,
    operand_row,
)
from doccc.backend_cuda.recipes.folding import folded_operands, folding_kernel
from doccc.backend_cuda.recipes.groups import repair_of
from doccc.backend_cuda.recipes.limits import (
    MOST_STAGES,
    check_columns,
    check_shared_memory,
    checked_contraction,
)
from doccc.backend_cuda.recipes.operands import Operands, operands_of
from doccc.backend_cuda.recipes.residuals import fetched, residuals_of
from doccc.backend_cuda.recipes.sliding import sliding
from doccc.backend_cuda.recipes.staging import staging_kernel
from doccc.backend_cuda.recipes.stationary_cost import Footprint, Layer
from doccc.backend_cuda.recipes.tma import packed_copy
from doccc.backend_cuda.recipes.warpgroup_cost import GemmSizes, Shape
from doccc.backend_cuda.schedule import WARPGROUP, CudaSchedule, entry_registers
from doccc.ir.addressing import dims_in, extents, volume
from doccc.ir.expr import Space
from doccc.ir.index import Axis, upper
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.threads import WARP, ThreadLayout
from doccc.ir.types import DType
from doccc.schedule.legality import Illegal, one_of, require, within
from doccc.schedule.problems import ContractionProblem
from doccc.schedule.tiling import Span

_SHAPES = ((1, 1), (1, 2), (2, 1), (2, 2), (3, 1), (4, 1))  # groups and slabs
_WIDEST = 128
_MOST_RESIDUAL_STAGES = 3
_FEWEST_ROWS = 8192
_MOST_ACCESSES = 3  # of an epilogue. With more, the time goes into its own loads.
_FEWEST_ROWS_EACH = 320  # of a multiprocessor, that repay its wait for all of its weights
_SHALLOW_BYTES = 512  # of one column's weights
_FEWEST_USES = 4  # of each element of a folded image. With fewer, its windows are gathered sooner.
_WARPGROUPS = range(2, 5)  # of a multiprocessor. One could not multiply during its own epilogue.


@dataclass(frozen=True)
class StationaryProblem(ContractionProblem[Chip]):
    operands: Operands
    is_folded: bool

    @cached_property
    def layers(self) -> Mapping[tuple[bool, bool], Layer]:
        """The ways to carry it out, by whether windows slide and whether TMA brings residuals."""
        operands = self.operands
        layers = {(False, False): Layer(operands)}
        if slid := sliding(operands):
            layers[True, False] = Layer(slid)
        if residuals := residuals_of(operands.region, operands.contraction):
            layers[False, True] = Layer(operands, residuals)
        return layers


@dataclass(frozen=True)
class StationaryTiles(CudaSchedule[StationaryProblem]):
    """A tile has 64 rows for each warpgroup and slab, and all of a block's tiles have the same columns.

    With `slides`, a convolution's taps along a row share one copy of it. With `residual_stages` above zero,
    TMA also brings the epilogue's tensors, for that many tiles at a time.
    """

    recipe = "warpgroup_stationary"
    specializes = True

    groups: int
    slabs: int
    columns: int
    stages: int
    resident: int
    vector: int
    slides: bool
    residual_stages: int

    @property
    def layout(self) -> ThreadLayout:
        return ThreadLayout(
            threads=self.groups * WARPGROUP,
            per_row=4,
            vector=self.vector,
            fragments=True,
            producers=WARP,
            resident=self.resident,
            max_registers=self.max_registers,
        )

    @classmethod
    def match(cls, region: Region, chip: Chip) -> StationaryProblem:
        require(chip.is_hopper, "it needs sm_90a")
        contraction = checked_contraction(region)
        is_fixed = not dims_in(*extents((*contraction.batch, *contraction.columns, *contraction.depth)))
        require(contraction.rows and is_fixed and has_weights(contraction), "it needs constant weights")
        unfolded = operands_of(region)
        operands = unfolded or folded_operands(region, contraction)
        if operands is None or operands.dtype is DType.E4M3:
            raise Illegal("it needs integers, tf32 or 16-bit operands that TMA can read")
        return StationaryProblem(region, chip, contraction, operands, is_folded=unfolded is None)

    @classmethod
    def default(cls, problem: StationaryProblem) -> Self | None:
        """Each tile of columns reads the left factor again, so a deep product needs wider ones."""
        terms, pixel = volume(problem.contraction.depth), volume(problem.operands.depth.inner)
        is_short = problem.is_folded and upper(terms) < _FEWEST_USES * upper(pixel)
        gemm = GemmSizes.of(problem.operands)
        if is_short or gemm.rows < _FEWEST_ROWS or gemm.accesses > _MOST_ACCESSES:
            return None
        if not (ranked := cls.candidates(problem)):
            return None
        best = ranked[0]
        footprint = best._footprint(problem)
        is_shallow = footprint.layer.depth_bytes <= _SHALLOW_BYTES
        suits = gemm.columns <= best.columns or (is_shallow and gemm.columns % best.columns == 0)
        is_repaid = gemm.rows * footprint.period >= _FEWEST_ROWS_EACH * problem.chip.multiprocessors
        return best if suits and is_repaid else None

    @classmethod
    def candidates(cls, problem: StationaryProblem) -> list[Self]:
        """The legal schedules, from the one expected to be fastest."""
        return sorted(cls._legal(problem), key=lambda schedule: schedule.expected_time(problem))

    def expected_time(self, problem: StationaryProblem) -> float:
        return self._footprint(problem).cycles(problem.chip, entry_registers(self.layout))

    @classmethod
    def _legal(cls, problem: StationaryProblem) -> Iterator[Self]:
        operands, quick = problem.operands, is_quick(problem.region)
        vector = epilogue_vector(operands.region, operands.contraction)
        unit = column_unit(vector)
        widest = min(round_up(upper(volume(operands.contraction.columns)), unit), _WIDEST)
        ways = [(slides, n) for slides, fetches in problem.layers for n in ((3, 2) if fetches else (0,))]
        for (groups, slabs), columns, resident, (slides, residual_stages) in itertools.product(
            _SHAPES, range(unit, widest + 1, unit), (1, 2, 3), ways
        ):
            bare = cls(groups, slabs, columns, 0, resident, vector, slides, residual_stages, quick=quick)
            footprint = bare._footprint(problem)
            room = problem.chip.shared_bytes_for(resident) - footprint.shared_bytes
            schedule = replace(bare, stages=min(room // footprint.stage_bytes, MOST_STAGES))
            if groups * resident in _WARPGROUPS and not schedule.why_illegal(problem):
                yield schedule

    def _footprint(self, problem: StationaryProblem) -> Footprint:
        layer = problem.layers.get((self.slides, self.residual_stages > 0))
        if layer is None:
            raise Illegal(
                "slides needs windows that move by one pixel, and residual_stages a residual in bytes or "
                "halves. They do not go together"
            )
        rows = 64 * self.groups * self.slabs
        shape = Shape(self.groups, rows, self.columns, self.stages, split=1, resident=self.resident)
        return Footprint(layer, shape, self.residual_stages)

    def check(self, problem: StationaryProblem) -> None:
        super().check(problem)
        require((self.groups, self.slabs) in _SHAPES, f"groups and slabs must be one of {_SHAPES}")
        one_of("vector", self.vector, PACKED_VECTORS)
        check_columns(problem.region, problem.operands.contraction, self.columns, self.vector)
        within("resident", self.resident, 1, 4)
        within("stages", self.stages, 2, MOST_STAGES)
        within("residual_stages", self.residual_stages, 0, _MOST_RESIDUAL_STAGES)
        footprint, registers = self._footprint(problem), entry_registers(self.layout)
        check_shared_memory(footprint.shared_bytes, problem.chip, self.resident)
        cause = f"each thread needs {footprint.registers} registers, and has {registers}"
        require(footprint.registers <= registers, f"{cause}: take a smaller tile or fewer resident blocks")

    def apply(self, problem: StationaryProblem) -> tuple[Stmt, ...]:
        footprint = self._footprint(problem)
        operands, rows = footprint.layer.operands, footprint.shape.rows
        contraction, depth, dtype = operands.contraction, operands.depth, operands.dtype
        tiling = Tiling(operands.region, contraction, rows, self.columns, self.vector, rows_first=True)
        step, i, j, k = Axis("step", depth.steps), tiling.i, tiling.j, depth.axis

        pixels = Span(contraction.rows, tiling.rows.start, Axis("pixel", footprint.copied_rows))
        channels = Depth(depth.outer, depth.inner, depth.width).spans(step)
        left = operands.left.copy("left", dtype, tiling.batch, pixels, channels)
        packing, packed = tiling.packed_weights(depth, operands.right_type)
        right = packed_copy("right", packed, tiling.batch.start * depth.steps + step, tiling.columns, k)
        factors = left.nest.buffer[depth.in_left_tile(i)], right.nest.buffer[operand_row(j, self.vector), k]
        product = issued(warpgroup_instruction(contraction.nest), tiling.product(*factors, k))
        main = Loop(step, LoopKind.PIPELINED, (left, right, product), stages=self.stages)

        layout = replace(self.bind(rows=[i], columns=[j]), period=footprint.period)
        fetches, nests = fetched(operands.region, tiling, footprint.layer.residuals)
        spare = entry_registers(layout) - footprint.registers
        early, nests = preloaded_in_vectors(nests, layout, spare, [Space.CONSTANT, Space.GLOBAL])
        epilogue: tuple[Stmt, ...] = (*fetches, *nests)
        if fetches:
            epilogue = (Loop(Axis("once", 1), LoopKind.PIPELINED, epilogue, stages=self.residual_stages),)
        repair = repair_of(tiling.within(operands.own_sums)) if operands.own_sums and dtype.is_float else ()
        body = (*early, filled(tiling.accumulator, (i, j), 0), main, *repair, *epilogue)
        return (packing, *self._staging(problem), Loop(tiling.block, LoopKind.PARALLEL, body, layout=layout))

    def _staging(self, problem: StationaryProblem) -> Sequence[Stmt]:
        copy, chip = problem.operands.staging, problem.chip
        if copy is None:
            return ()
        if problem.is_folded:
            return folding_kernel(copy, chip, self.max_registers)
        return staging_kernel([copy], chip, self.max_registers)
