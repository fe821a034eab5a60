"""GEMM on Hopper: TMA fills a ring of stages, and warpgroups multiply out of it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.instructions import (
    CLUSTER_SUM,
    FRAGMENT_RUN,
    REGROUPED_RUN,
    issued,
    warpgroup_instruction,
)
from doccc.backend_cuda.recipes.common import filled, is_quick, preloaded_in_vectors, round_up
from doccc.backend_cuda.recipes.contraction import (
    PACKED_VECTORS,
    Tiling,
    column_unit,
    epilogue_vector,
    operand_row,
)
from doccc.backend_cuda.recipes.groups import repair_of
from doccc.backend_cuda.recipes.limits import (
    MOST_STAGES,
    check_columns,
    check_shared_memory,
    checked_contraction,
)
from doccc.backend_cuda.recipes.operands import Operands, operands_of
from doccc.backend_cuda.recipes.promotion import would_drift
from doccc.backend_cuda.recipes.staging import staging_kernel
from doccc.backend_cuda.recipes.tma import packed_copy
from doccc.backend_cuda.recipes.warpgroup_cost import (
    ROOM_FOR_BARRIERS,
    WORKING_REGISTERS,
    GemmSizes,
    Shape,
    estimate,
)
from doccc.backend_cuda.schedule import (
    WARPGROUP,
    CudaSchedule,
    cluster_slot_bytes,
    consumer_registers,
    entry_registers,
)
from doccc.ir.expr import Space
from doccc.ir.index import Axis, Index, Symbolic, ceil_div
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Region, Stmt, Tile
from doccc.ir.threads import WARP, ThreadLayout, owners
from doccc.ir.transform import define
from doccc.schedule.legality import Illegal, one_of, require, within
from doccc.schedule.problems import ContractionProblem

_LARGEST_ACCUMULATOR = 128  # registers of a thread
_SHAPES = ((1, 1), (2, 1), (3, 1), (1, 2), (2, 2))  # groups and slabs
_SPLITS = (1, 2, 3, 4, 5, 6, 8)
_FEWEST_RESULTS = 32 * 32  # of one product with a transposed factor
_MANY_TURNS = 8  # tiles for each block
_CLUSTER_VECTOR = 4  # sums that one instruction sends to another block


@dataclass(frozen=True)
class WarpgroupProblem(ContractionProblem[Chip]):
    """`operands` says how TMA reads the factors, and `gemm` is what the cost model needs to know."""

    operands: Operands
    gemm: GemmSizes


@dataclass(frozen=True)
class WarpgroupTiles(CudaSchedule[WarpgroupProblem]):
    """A tile has 64 rows for each warpgroup and slab. `split` blocks of a cluster share out its depth.

    Registers and shared memory leave room for `resident` blocks on a multiprocessor.
    """

    recipe = "warpgroup"
    runs_in_waves = True
    accumulators: ClassVar[int] = 1  # for each element of the tile
    needs: ClassVar[str] = (
        "bytes, tf32 or 16-bit operands that TMA can read, at an ordinary depth. "
        "For float32, name `warpgroup_fp32`, or give the precision tf32"
    )

    groups: int
    slabs: int
    columns: int
    stages: int
    split: int
    resident: int
    vector: int

    @property
    def rows(self) -> int:
        return 64 * self.groups * self.slabs

    @property
    def accumulator_size(self) -> int:
        """Registers of each thread."""
        return self.accumulators * self.slabs * self.columns // 2

    @property
    def layout(self) -> ThreadLayout:
        # Handing registers over would wait for ever if a limit left the block fewer than it counts on.
        producers = WARPGROUP if self.accumulator_size > 96 and not self.max_registers else WARP
        return ThreadLayout(
            threads=self.groups * WARPGROUP,
            per_row=4 if self.split == 1 else 2 * owners(self.split),
            vector=self.vector,
            fragments=self.split == 1,
            producers=producers,
            resident=self.resident,
            split=self.split,
            max_registers=self.max_registers,
        )

    @classmethod
    def operands_of(cls, region: Region, contraction: Contraction) -> Operands | None:
        return None if would_drift(contraction.nest) else operands_of(region)

    @classmethod
    def gemm_of(cls, operands: Operands) -> GemmSizes:
        return GemmSizes.of(operands)

    @classmethod
    def match(cls, region: Region, chip: Chip) -> WarpgroupProblem:
        require(chip.is_hopper, "it needs sm_90a")
        contraction = checked_contraction(region)
        operands = cls.operands_of(region, contraction)
        if operands is None:
            raise Illegal(f"it needs {cls.needs}")
        return WarpgroupProblem(region, chip, contraction, operands, cls.gemm_of(operands))

    @classmethod
    def default(cls, problem: WarpgroupProblem) -> Self | None:
        operands, gemm = problem.operands, problem.gemm
        is_transposed = any(each and each.is_mn_major for each in (operands.left, operands.right))
        if is_transposed and gemm.rows * gemm.columns <= _FEWEST_RESULTS:
            return None  # the smaller tiles of `warp` waste less
        ranked = cls.candidates(problem)
        return ranked[0] if ranked else None

    @classmethod
    def candidates(cls, problem: WarpgroupProblem) -> list[Self]:
        """The legal schedules, from the one expected to be fastest."""
        return sorted(cls._legal(problem), key=lambda schedule: schedule.expected_time(problem))

    def expected_time(self, problem: WarpgroupProblem) -> float:
        return estimate(problem.gemm, self.shape, problem.chip)

    @property
    def shape(self) -> Shape:
        return Shape(self.groups, self.rows, self.columns, self.stages, self.split, self.resident)

    @classmethod
    def _legal(cls, problem: WarpgroupProblem) -> Iterator[Self]:
        region, chip = problem.region, problem.chip
        operands, gemm = problem.operands, problem.gemm
        vector, quick = epilogue_vector(operands.region, operands.contraction), is_quick(region)
        whole_vector = vector if vector in _vectors(operands) else FRAGMENT_RUN
        unit = column_unit(whole_vector)
        width = round_up(gemm.columns, unit)
        widths = [width] if region.row_axes else range(unit, min(width, 256) + 1, unit)
        is_static = not isinstance(operands.depth.steps, Symbolic)
        splits = [n for n in _SPLITS if n == 1 or (is_static and gemm.steps % n == 0)]
        for (groups, slabs), columns, split, resident in itertools.product(
            _SHAPES, widths, splits, (1, 2, 3, 4)
        ):
            rows = 64 * groups * slabs
            reserved = ROOM_FOR_BARRIERS + cluster_slot_bytes(rows, columns, split)
            room = chip.shared_bytes_for(resident) - reserved
            turns = 1 if split > 1 else ceil_div(gemm.tiles(rows, columns), chip.multiprocessors * resident)
            if operands.dtype.size == 1 and turns >= _MANY_TURNS and resident > 3:
                continue  # Four such blocks end far apart, and the last ones leave the chip half idle.
            steps = gemm.steps // split * turns
            stages = min(room // ((rows + columns) * gemm.step_bytes), steps, MOST_STAGES)
            lanes = whole_vector if split == 1 else math.gcd(vector, 4, columns // (2 * owners(split)))
            schedule = cls(groups, slabs, columns, stages, split, resident, lanes, quick=quick)
            is_pipelined = stages >= min(steps, 3) and (is_static or stages > 1)
            if schedule._has_registers(gemm) and is_pipelined and (split == 1 or slabs == 1):
                yield schedule

    def _has_registers(self, gemm: GemmSizes) -> bool:
        layout = self.layout
        holds_accumulator = self.accumulator_size <= min(
            consumer_registers(layout) - WORKING_REGISTERS - gemm.loading_registers, _LARGEST_ACCUMULATOR
        )
        # ptxas wants one whole instruction to fit the registers that a thread starts with.
        return holds_accumulator and self.columns // 2 + gemm.instruction.registers <= entry_registers(layout)

    def _in_own_steps(self, problem: WarpgroupProblem) -> WarpgroupProblem:
        """Padded steps give way to short ones, if the stages or the split were chosen for those."""
        short = problem.operands.with_short_steps()
        if short is None or short == problem.operands:
            return problem
        try:
            self._check(problem)
        except Illegal:
            return replace(problem, operands=short, gemm=self.gemm_of(short))
        return problem

    def check(self, problem: WarpgroupProblem) -> None:
        self._check(self._in_own_steps(problem))

    def _check(self, problem: WarpgroupProblem) -> None:
        operands, gemm = problem.operands, problem.gemm
        super().check(problem)
        steps = operands.depth.steps
        require((self.groups, self.slabs) in _SHAPES, f"groups and slabs must be one of {_SHAPES}")
        check_columns(problem.region, operands.contraction, self.columns, self.vector)
        within("resident", self.resident, 1, 4)
        one_of("split", self.split, _SPLITS)
        if self.split == 1:
            one_of("vector", self.vector, _vectors(operands))
        else:
            can_split = not isinstance(steps, Symbolic) and self.slabs == 1
            require(can_split, "a split needs a fixed depth and one slab")
            require(steps % self.split == 0, f"split must divide the depth's {steps} steps")
            share = self.columns // (2 * owners(self.split))
            one_of("vector, with this split,", self.vector, [n for n in (1, 2, 4) if share % n == 0])
        # A stage is released one step late, so a second step needs a second stage.
        within("stages", self.stages, 1 if steps == self.split else 2, MOST_STAGES)
        ring = self.stages * (self.rows + self.columns) * gemm.step_bytes
        slots = cluster_slot_bytes(self.rows, self.columns, self.split)
        check_shared_memory(ring + slots + ROOM_FOR_BARRIERS, problem.chip, self.resident)
        registers = consumer_registers(self.layout)
        cause = (
            f"{self.accumulator_size} sums for each thread are too many beside its other work in {registers}"
        )
        require(self._has_registers(gemm), f"{cause} registers: take a smaller tile or fewer resident blocks")

    def apply(self, problem: WarpgroupProblem) -> tuple[Stmt, ...]:
        operands = self._in_own_steps(problem).operands
        depth, dtype = operands.depth, operands.dtype
        run = self.vector if self.split == 1 else math.gcd(_cluster_run(operands), self.columns // 4)
        tiling = Tiling(operands.region, operands.contraction, self.rows, self.columns, run)
        rank, step = Axis("rank", self.split), Axis("step", depth.steps // self.split)
        number: Index = rank * step.extent + step if self.split > 1 else step
        i, j, k, spans = tiling.i, tiling.j, depth.axis, depth.spans(number)

        rows = replace(tiling.rows, axes=operands.contraction.rows)
        left = operands.left.copy("left", dtype, tiling.batch, rows, spans)
        preparations = [operands.staging] if operands.staging else []
        if operands.right is None:
            packing, packed = tiling.packed_weights(depth, operands.right_type)
            preparations.insert(0, packing)
            right = packed_copy("right", packed, tiling.batch.start * depth.steps + number, tiling.columns, k)
            right_factor = right.nest.buffer[operand_row(j, run), k]
        else:
            right = operands.right.copy("right", operands.right_type, tiling.batch, tiling.columns, spans)
            right_factor = operands.right.element(right, j, k)
        factors = operands.left.element(left, i, k), right_factor

        accumulator = (
            tiling.accumulator if self.split == 1 else replace(tiling.accumulator, name="partial_accumulator")
        )
        instruction = warpgroup_instruction(operands.contraction.nest)
        product = issued(instruction, replace(tiling.product(*factors, k), buffer=accumulator))
        main = self.main_loop(step, (left, right), (product,))
        if self.split > 1:
            totals = Tile(
                CLUSTER_SUM, define(tiling.accumulator.name, (i, j), accumulator[i, j]), (("run", (run,)),)
            )
            main = (Loop(rank, LoopKind.CLUSTER, main), totals)
        layout = self.bind(rows=[i], columns=[j])
        spare = consumer_registers(layout) - self.accumulator_size - WORKING_REGISTERS
        spaces = [Space.CONSTANT, Space.GLOBAL]
        early, epilogue = preloaded_in_vectors(tiling.epilogue, layout, spare, spaces)
        repair = repair_of(tiling.within(operands.own_sums)) if operands.own_sums and dtype.is_float else ()
        body = (*early, filled(accumulator, (i, j), 0), *main, *repair, *epilogue)
        before = (statement for copy in preparations for statement in self.prepared(copy, problem.chip))
        return (*before, Loop(tiling.block, LoopKind.PARALLEL, body, layout=layout))

    def stores(self, copy: Nest) -> Sequence[Nest]:
        """The nests that store a packed or staged factor in the form that `main_loop` reads."""
        return [copy]

    def main_loop(self, step: Axis, copies: Sequence[Tile], products: Sequence[Tile]) -> tuple[Stmt, ...]:
        """The steps along the depth, each of which copies the factors' tiles and adds up their products."""
        return (Loop(step, LoopKind.PIPELINED, (*copies, *products), stages=self.stages),)

    def prepared(self, copy: Nest, chip: Chip) -> Sequence[Stmt]:
        """Constants are packed at build time, and all else takes a kernel."""
        nests = self.stores(copy)
        if copy.buffer.space is Space.CONSTANT:
            return nests
        return staging_kernel(nests, chip, self.max_registers)


def _vectors(operands: Operands) -> tuple[int, ...]:
    """Packing can give a lane any run of columns. Without it, the lanes must exchange their sums."""
    return (FRAGMENT_RUN, REGROUPED_RUN) if operands.right else PACKED_VECTORS


def _cluster_run(operands: Operands) -> int:
    """The columns that a lane sends together. Weights are packed as without a split, to share one copy."""
    if operands.right:
        return REGROUPED_RUN
    return max(epilogue_vector(operands.region, operands.contraction), _CLUSTER_VECTOR)
