"""The recipe for products with quantized weights, which its microkernel unpacks in registers."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.instructions import packed_instruction
from doccc.backend_cpu.recipes.microkernel import STREAMS
from doccc.backend_cpu.recipes.packed_rows import byte_rows, float_rows
from doccc.backend_cpu.recipes.sums import cascaded
from doccc.backend_cpu.recipes.tile_model import SHARED, STEP_CYCLES, balanced, tile_heights
from doccc.backend_cpu.recipes.transposes import with_transposes
from doccc.ir.addressing import guard_of, volume
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.kinds import is_window
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Region, Stmt, Tile
from doccc.ir.traversal import substitute_axes
from doccc.ir.types import DType
from doccc.schedule.legality import require, within
from doccc.schedule.packed_weights import PANEL, PackedProblem
from doccc.schedule.recipe import Schedule
from doccc.schedule.summation import ROW_CHAIN
from doccc.schedule.tiling import Span, grid, tile_count, tiled, tiled_operand

_BLOCKS = (128, 64, 32, 16, 8)
_LONGEST_SHORT_SUM = 32  # of 4-bit codes times bytes, where the instruction sums in 16 bits
_MOST_BLOCK_ROWS, _MOST_ROWS, _MOST_PANELS = 8, 256, 8
_MOST_GEMV_PANELS = 32
_STREAM_BYTES, _MOST_BYTES = 4, 9  # that a core reads from memory in a cycle: in one stream, and in all
_STREAM_START_CYCLES = 2400
_STAGING_CYCLES = {DType.F32: 0.15, DType.I8: 0.6}  # for each element of a row


@dataclass(frozen=True)
class CpuPackedProblem(PackedProblem[Chip]):
    @cached_property
    def instruction(self) -> MatrixInstruction:
        weights = self.packed.weights
        allows_int8 = self.contraction.nest.allows_int8 and weights.centre is not None
        return packed_instruction(self.chip, self.packed.dtype, allows_int8)

    @property
    def block(self) -> int:
        """How much of the depth is summed before it is scaled."""
        packed, has_short_sums = self.packed, self.instruction.accumulator is DType.I16
        fitting = (size for size in _BLOCKS if packed.block % size == packed.padded_depth % size == 0)
        return next(size for size in fitting if size <= _LONGEST_SHORT_SUM or not has_short_sums)

    @property
    def width(self) -> int:
        """The columns whose sums are in registers at once."""
        return PANEL if self.chip.lanes(DType.F32) == 16 else PANEL // 2


@dataclass(frozen=True)
class Packed(Schedule[CpuPackedProblem]):
    """Each step multiplies `rows` rows by `panels` panels, `block_rows` rows at a time.

    It first copies or quantizes those rows to scratch, unless its thread's previous step had the same ones.
    With one row it is a GEMV, which reads several panels at once.
    """

    recipe = "packed"
    keeps_weights_packed = True
    block_rows: int
    rows: int
    panels: int

    @classmethod
    def match(cls, region: Region, chip: Chip) -> CpuPackedProblem:
        return CpuPackedProblem.of(region, chip)

    @classmethod
    def default(cls, problem: CpuPackedProblem) -> Self | None:
        contraction = problem.contraction
        channels = upper(contraction.depth[-1].extent)
        if is_window(contraction.left) and channels % 8 and problem.packed.padded_depth < 256:
            return None  # A first layer's windows are slow to copy, and its weights are few.
        return cls.candidates(problem)[0]

    @classmethod
    def candidates(cls, problem: CpuPackedProblem) -> list[Self]:
        chip, count = problem.chip, problem.packed.panel_count
        block_rows = min(_MOST_BLOCK_ROWS if problem.width == PANEL else 4, problem.row_count)
        row_bytes = problem.packed.padded_depth * problem.instruction.left.size
        widest = min(count, _MOST_GEMV_PANELS if problem.row_count == 1 else _MOST_PANELS)
        records = []
        for panels in [count] if problem.region.row_axes else range(1, widest + 1):
            sum_bytes = panels * PANEL * DType.F32.size
            most = min(chip.l2 // 4 // row_bytes, chip.l1 // 2 // sum_bytes, _MOST_ROWS)
            heights = tile_heights(problem.row_count, block_rows, most)
            records += [cls(block_rows, rows, panels) for rows in heights]
        return sorted(records, key=lambda record: record.expected_time(problem))

    def check(self, problem: CpuPackedProblem) -> None:
        count = problem.packed.panel_count
        within("block_rows", self.block_rows, 1, _MOST_BLOCK_ROWS)
        within("rows", self.rows, 1, min(problem.row_count, _MOST_ROWS))
        within("panels", self.panels, 1, count)
        is_whole = self.panels == count
        require(is_whole or not problem.region.row_axes, f"it reduces whole rows, so panels must be {count}")

    def packing(self, problem: CpuPackedProblem) -> Hashable:
        return None

    def expected_time(self, problem: CpuPackedProblem) -> float:
        packed, instruction, rows = problem.packed, problem.instruction, problem.row_count
        batch = upper(volume(problem.contraction.batch))
        row_tiles, strips = ceil_div(rows, self.rows), ceil_div(packed.panel_count, self.panels)
        weights = packed.panel_count * PANEL * packed.padded_depth
        multiplying = rows * weights / (instruction.rate * instruction.columns * instruction.depth)
        fetching = row_tiles * self._fetching_cycles(problem, strips)
        overhead = strips * (row_tiles * STEP_CYCLES + rows * 10)
        staging = rows * packed.padded_depth * _STAGING_CYCLES[instruction.left]

        def cycles_on(cores: int) -> float:
            stagers = min(max(cores / (batch * row_tiles), 1), strips)
            return batch * (multiplying + fetching + overhead + stagers * staging)

        return balanced(batch * row_tiles * strips, problem.chip, cycles_on)

    def _fetching_cycles(self, problem: CpuPackedProblem, strips: int) -> float:
        """Of all the weights. One row waits for memory, and more find most of them prefetched."""
        size = problem.packed.codes.buffer.most_bytes / upper(volume(problem.packed.batch))
        if problem.row_count > 1:
            return size / SHARED
        streams = ceil_div(self.panels, ceil_div(self.panels, STREAMS)) if self.rows == 1 else 1
        return size / min(streams * _STREAM_BYTES, _MOST_BYTES) + strips * _STREAM_START_CYCLES

    def apply(self, problem: CpuPackedProblem) -> tuple[Stmt, ...]:
        contraction, packed, chip = problem.contraction, problem.packed, problem.chip
        across = Axis("across", self.panels * PANEL)
        counts = (tile_count(contraction.rows, self.rows), ceil_div(packed.panel_count, self.panels))
        step, (item, row_tile, strip) = grid("step", volume(contraction.batch), *counts)
        batch, row = Span(contraction.batch, item), Axis("row", self.rows)
        rows = Span.tile(contraction.rows, row_tile, row)
        columns = Span.tile(contraction.columns, strip, across)

        block, inner = Axis("block", packed.padded_depth // problem.block), Axis("inner", problem.block)
        depth = Span.tile(contraction.depth, block, inner)
        left = tiled_operand(contraction.left, [depth])
        left = substitute_axes(left, batch.mapping | rows.mapping)
        stage = float_rows if problem.instruction.left is DType.F32 else byte_rows
        staged = stage(left, (row, block, inner), rows.guard)

        width = across.extent if self.rows == 1 else problem.width
        part, column = Axis("part", across.extent // width), Axis("column", width)
        first = columns.start + part * width
        weight = packed.at(batch, first + column, depth.position)
        accumulator = replace(contraction.nest.buffer, shape=(self.rows, across.extent))
        in_panels, has_columns = (
            packed.panel_count * PANEL - 1 - first - column,
            volume(contraction.columns) - 1 - first,
        )
        guard = guard_of([*rows.guard, in_panels if self.rows == 1 else has_columns])
        target, term = (row, part * width + column), staged.times(weight)
        product = Nest((row, column), accumulator, target, term, (block, inner), Op.ADD, guard=guard)
        tile = Tile(
            problem.instruction, product, packed.tile_arguments(problem.block, block_rows=self.block_rows)
        )

        body: list[Stmt] = [*staged.nests, Loop(part, LoopKind.SERIAL, (tile,))]
        for statement in with_transposes(tiled(problem.region.nests[1:], [batch, rows, columns]), chip):
            body += cascaded(statement, ROW_CHAIN, chip)
        return (*packed.nests, Loop(step, LoopKind.PARALLEL, tuple(body)))
