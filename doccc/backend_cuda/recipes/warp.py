"""GEMM for every GPU and every operand: all threads copy, and each warp multiplies its own rows.

An operand may be any expression, since a thread can compute what it cannot copy.
"""

from dataclasses import dataclass, replace
from typing import Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.instructions import issued, narrow_type, warp_instruction, warpgroup_instruction
from doccc.backend_cuda.recipes.common import (
    VECTOR_BYTES,
    filled,
    is_quick,
    preloaded,
    round_up,
    shared_copy,
)
from doccc.backend_cuda.recipes.contraction import (
    PACKED_VECTORS,
    Depth,
    Tiling,
    column_unit,
    epilogue_vector,
    has_weights,
    held_as,
    operand_row,
)
from doccc.backend_cuda.recipes.limits import (
    MOST_STAGES,
    check_columns,
    check_matrix_registers,
    check_shared_memory,
    checked_contraction,
    tiles_bytes,
    words,
)
from doccc.backend_cuda.recipes.promotion import Promotion, would_drift
from doccc.backend_cuda.schedule import CudaSchedule
from doccc.ir.addressing import stride, volume
from doccc.ir.expr import Expr, Load, Space
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.threads import WARP, ThreadLayout
from doccc.ir.types import DType
from doccc.schedule.legality import multiple, one_of, require, within
from doccc.schedule.problems import ContractionProblem
from doccc.schedule.tiling import tile_count

_STEP_BYTES = 128
_PIPELINE_BYTES = 96 << 10
_LONGEST_UNROLLED_DEPTH = 200
_PRELOAD_REGISTERS = 48
_LARGEST_ACCUMULATOR = 512
_MOST_RESIDENT_WARPS = 32
_WARPGROUP_COLUMNS, _WARPGROUP_RESIDENT_WARPS = 128, 8


@dataclass(frozen=True)
class WarpTiles(CudaSchedule[ContractionProblem[Chip]]):
    """A tile has 16 rows for each warp and slab. A step takes `depth` elements, with `stages` in flight.

    With the steps `unrolled` and a row to each thread, every offset from a row's first element is a constant.
    That makes short runs of scattered elements, such as windows over three channels, cheap to gather.
    With `warpgroups`, each four warps multiply together, which suits a product that TMA cannot feed.
    """

    recipe = "warp"

    warps: int
    slabs: int
    columns: int
    depth: int
    stages: int
    unrolled: bool
    resident: int
    vector: int
    warpgroups: bool = False

    @property
    def layout(self) -> ThreadLayout:
        return ThreadLayout(self.warps * WARP, 4, self.vector, fragments=True, resident=self.resident)

    @classmethod
    def holds_rows(cls, anchor: Contraction | None, width: int, chip: Chip) -> bool:
        """A row must fit the accumulators of one tile."""
        if anchor is None or not anchor.columns:
            return False
        if anchor.nest.value.dtype is DType.F64:
            return width <= 64
        return width <= (256 if narrow_type(anchor.nest) else 128)

    @classmethod
    def match(cls, region: Region, chip: Chip) -> ContractionProblem[Chip]:
        return ContractionProblem(region, chip, checked_contraction(region))

    @classmethod
    def default(cls, problem: ContractionProblem[Chip]) -> Self:
        region, chip, contraction = problem.region, problem.chip, problem.contraction
        instruction = warp_instruction(contraction.nest)
        size = instruction.left.size
        length = round_up(max(upper(volume(contraction.depth)), 1), instruction.depth)
        is_scattered = not _runs_along(contraction.left, contraction.depth[-1], VECTOR_BYTES // size)
        unrolled = is_scattered and length <= _LONGEST_UNROLLED_DEPTH and size < 8

        def blocks(warps: int, slabs: int, columns: int) -> int:
            tiles = tile_count(contraction.rows, 16 * warps * slabs) * tile_count(
                contraction.columns, columns
            )
            return upper(volume(contraction.batch) * tiles)

        shapes = _tile_shapes(region, contraction, unrolled)
        filling = (shape for shape in shapes if blocks(*shape) >= chip.multiprocessors * 3 // 4)
        warps, slabs, columns = next(filling, shapes[-1])
        row_bytes = (16 * warps * slabs + columns) * size
        depth, stages, resident = min(_STEP_BYTES // size, length), 4, 1
        if unrolled and blocks(warps, slabs, columns) > 2 * chip.multiprocessors and slabs * columns <= 128:
            depth, stages, resident = min(32, length), 2, 4  # many small blocks hide the loads' latency
        elif unrolled and row_bytes * length <= chip.shared_bytes_for(1):
            depth = length  # all loads at once
        stages = max(min(ceil_div(length, depth) + 1, stages, _PIPELINE_BYTES // (row_bytes * depth)), 2)
        vector = _vector(region, contraction)
        return cls(warps, slabs, columns, depth, stages, unrolled, resident, vector, quick=is_quick(region))

    def by_warpgroups(self, problem: ContractionProblem[Chip]) -> Self | None:
        """One tile for all of the product's rows, with a warpgroup for each 64, if that is legal."""
        contraction = problem.contraction
        warps, rest = divmod(upper(volume(contraction.rows)), 16)
        width = round_up(upper(volume(contraction.columns)), column_unit(self.vector))
        columns = min(width, _WARPGROUP_COLUMNS)
        resident = max(_WARPGROUP_RESIDENT_WARPS // max(warps, 1), 1)
        record = replace(self, warps=warps, slabs=1, columns=columns, resident=resident, warpgroups=True)
        return None if rest or record.why_illegal(problem) else record

    @classmethod
    def candidates(cls, problem: ContractionProblem[Chip]) -> list[Self]:
        """After the default come smaller tiles, and then shorter pipelines."""
        default = cls.default(problem)
        shapes = _tile_shapes(problem.region, problem.contraction, unrolled=False)
        smaller = [
            replace(default, warps=w, slabs=s, columns=n)
            for w, s, n in shapes
            if s * n < default._accumulator_size
        ]
        depth = min(default.depth, 32)
        shorter = (replace(each, depth=depth, stages=2, unrolled=False) for each in (default, *smaller))
        return [default, *smaller, *shorter]

    def check(self, problem: ContractionProblem[Chip]) -> None:
        contraction = problem.contraction
        super().check(problem)
        size = staged_type(contraction.nest).size
        check_matrix_registers(warp_instruction(contraction.nest), self.max_registers)
        within("warps", self.warps, 1, 16)
        within("slabs", self.slabs, 1, 4)
        check_columns(problem.region, contraction, self.columns, self.vector)
        require(
            self._accumulator_size <= _LARGEST_ACCUMULATOR,
            f"slabs times columns must be at most {_LARGEST_ACCUMULATOR}",
        )
        multiple("depth", self.depth, warp_instruction(contraction.nest).depth, 1024)
        within("stages", self.stages, 2, MOST_STAGES)
        within("resident", self.resident, 1, min(_MOST_RESIDENT_WARPS // self.warps, 16))
        one_of("vector", self.vector, PACKED_VECTORS)
        require(
            self.vector == 2 or has_weights(contraction), "vector must be 2 unless the weights are constant"
        )
        if self.warpgroups:
            self._check_warpgroups(problem)
        steps = Depth((), contraction.depth, self.depth).steps
        is_short = upper(steps * self.depth) <= 2 * _LONGEST_UNROLLED_DEPTH
        require(is_short or not self.unrolled, "unrolled must be false, since the depth is long")
        stage = tiles_bytes(n * self.depth * size for n in (16 * self.warps * self.slabs, self.columns))
        check_shared_memory(stage * (1 if steps == 1 else self.stages), problem.chip)

    def _check_warpgroups(self, problem: ContractionProblem[Chip]) -> None:
        product = problem.contraction.nest
        is_plain = has_weights(problem.contraction) and not (self.promotes(product) or self.unrolled)
        has_halves = product.multiply in (DType.F16, DType.BF16) and self.depth * 2 == _STEP_BYTES
        needs = "sm_90a, constant 16-bit weights, a depth of 64, and a sum that is short enough not to drift"
        require(problem.chip.is_hopper and is_plain and has_halves, f"warpgroups need {needs}")
        one_of("warps, with warpgroups,", self.warps, (4, 8))
        is_roomy = self._accumulator_size <= _WARPGROUP_COLUMNS and not self.max_registers
        fits = is_roomy and self.warps * self.resident <= _WARPGROUP_RESIDENT_WARPS
        require(
            fits, "warpgroups cannot spill: take fewer columns or resident blocks, and no limit on registers"
        )

    def registers_needed(self, problem: ContractionProblem[Chip]) -> int:
        region = problem.region
        accumulators = 2 if self.promotes(region.nests[0]) else 1
        return 40 + 8 * self.slabs + accumulators * self._accumulator_size // 2 * words(region)

    def promotes(self, product: Nest) -> bool:
        """Whether each step has an accumulator of its own."""
        return would_drift(product)

    @property
    def _accumulator_size(self) -> int:
        """Of two neighbouring threads."""
        return self.slabs * self.columns

    def apply(self, problem: ContractionProblem[Chip]) -> tuple[Stmt, ...]:
        contraction = problem.contraction
        tiling = Tiling(problem.region, contraction, 16 * self.warps * self.slabs, self.columns, self.vector)
        depth = Depth((), contraction.depth, self.depth)
        step = Axis("step", depth.steps)
        i, j, k, spans = tiling.i, tiling.j, depth.axis, depth.spans(step if step.extent != 1 else 0)
        staged = staged_type(contraction.nest)
        dtype = held_as(contraction.right, staged)

        left = shared_copy("left", (i, k), tiling.left(spans), held_as(contraction.left, staged))
        packing: tuple[Nest, ...] = ()
        if has_weights(contraction):
            nest, packed = tiling.packed_weights(depth, contraction.nest.multiply or dtype)
            packing = (nest,)
            right = shared_copy("right", (j, k), tiling.weights(packed, depth, step), packed.dtype)
            right_factor = right.buffer[operand_row(j, self.vector), k]
        else:
            axes = (k, j) if _has_columns_last(contraction) else (j, k)
            right = shared_copy("right", axes, tiling.right(spans), dtype)
            right_factor = right.buffer[axes]
        product = tiling.product(left.buffer[i, k], right_factor, k)
        start, end_of_step = [filled(tiling.accumulator, (i, j), 0)], tuple[Nest, ...]()
        if self.promotes(contraction.nest):
            promotion = Promotion(tiling.accumulator, (i, j), step.extent)
            product, end_of_step = replace(product, buffer=promotion.step_accumulator), promotion.end_of_step
            start.append(promotion.start)

        spare = self.spare_registers(problem, _PRELOAD_REGISTERS // self.resident)
        layout = self.bind(rows=[i], columns=[j])
        early, epilogue = preloaded(tiling.epilogue, layout, spare, [Space.CONSTANT])
        instruction = (warpgroup_instruction if self.warpgroups else warp_instruction)(contraction.nest)
        each_step: tuple[Stmt, ...] = (right, left, issued(instruction, product), *end_of_step)
        steps = Loop(step, LoopKind.PIPELINED, each_step, stages=self.stages, unrolled=self.unrolled)
        body: tuple[Stmt, ...] = (*early, *start, steps, *epilogue)
        return (*packing, Loop(tiling.block, LoopKind.PARALLEL, body, layout=layout))


def _vector(region: Region, contraction: Contraction) -> int:
    return epilogue_vector(region, contraction) if has_weights(contraction) else 2


def _tile_shapes(region: Region, contraction: Contraction, unrolled: bool) -> list[tuple[int, int, int]]:
    """Warps, slabs and columns whose sums fit the registers, from the largest tile."""
    unit = column_unit(_vector(region, contraction))
    width = round_up(upper(volume(contraction.columns)), unit)
    widest = 128 if narrow_type(contraction.nest) and not would_drift(contraction.nest) else 64
    shapes = [(4, 2, 128), (4, 2, 64), (4, 1, 64), (4, 1, unit), (2, 1, unit)]
    shapes = [(w, s, width if region.row_axes else min(n, width)) for w, s, n in shapes if n <= widest]
    shapes = [(warps, slabs, columns) for warps, slabs, columns in shapes if slabs == 1 or columns <= widest]
    rows = upper(volume(contraction.rows))
    # A tile whose lower half lies past the last row would only multiply zeros there.
    shorter = [(warps, slabs, columns) for warps, slabs, columns in shapes if 8 * warps * slabs < rows]
    row_to_each_thread = [shape for shape in shapes if shape[1] == 2][-1:]
    return row_to_each_thread if unrolled and row_to_each_thread else shorter or shapes[-1:]


def staged_type(nest: Nest) -> DType:
    """Float32 is copied as it is, and rounded to tf32 on its way to the tensor cores."""
    narrow = narrow_type(nest)
    return nest.value.dtype if narrow in (None, DType.TF32) else narrow


def _runs_along(factor: Expr, axis: Axis, length: int) -> bool:
    return isinstance(factor, Load) and stride(factor.address, axis) == 1 and axis.extent % length == 0


def _has_columns_last(contraction: Contraction) -> bool:
    """Whether the right factor's tile should be [depth][column]. Tensor cores cannot read bytes that way."""
    if contraction.nest.multiplies_bytes:
        return False
    return _runs_along(contraction.right, contraction.columns[-1], 1)
