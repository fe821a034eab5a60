"""What a tile with stationary weights takes of a multiprocessor: shared memory, registers and time.

The rates are effective ones, from the layers of convolutional networks on an H200.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import round_up
from doccc.backend_cuda.recipes.limits import tiles_bytes
from doccc.backend_cuda.recipes.operands import Operands
from doccc.backend_cuda.recipes.residuals import Residual
from doccc.backend_cuda.recipes.warpgroup_cost import FITTED, ROOM_FOR_BARRIERS, GemmSizes, Shape
from doccc.backend_cuda.schedule import WARPGROUP
from doccc.ir.expr import Space
from doccc.ir.index import ceil_div, upper
from doccc.ir.traversal import axes_in

_WORKING_REGISTERS = 40
_REGISTER_BYTES = 4
_ROWS_OF_A_SWIZZLE = 8
_L2_RATE = 36  # bytes in a cycle, for one multiprocessor while all are asking
_OPERATION_RATE = 128  # of an epilogue
_ROW_CYCLES = 2  # the least that TMA takes for a row of any length
_RELOAD_CYCLES = 4  # for each register of a warpgroup that must load its constants again
_LOAD_LATENCY = 1300  # of a thread's own loads of a residual
_FEWEST_IN_FLIGHT = 16  # elements of those


@dataclass(frozen=True)
class Layer:
    """One way to carry out a product, whatever the tile. TMA brings the `residuals`."""

    operands: Operands
    residuals: Sequence[Residual] = ()

    @cached_property
    def gemm(self) -> GemmSizes:
        return GemmSizes.of(self.operands)

    @cached_property
    def depth_bytes(self) -> int:
        """Of one column's weights."""
        return self.gemm.steps * upper(self.operands.depth.axis.extent) * self.operands.dtype.size

    @cached_property
    def residual_bytes(self) -> int:
        """For each result."""
        return sum(each.read.buffer.dtype.size for each in self.residuals)

    @cached_property
    def constants(self) -> int:
        """How many the epilogue has for each column, such as a scale and a bias."""
        reads = {read for nest in self.operands.region.nests[1:] for read in nest.reads}
        column = self.operands.contraction.columns[-1]
        return sum(read.buffer.space is Space.CONSTANT and column in axes_in(read) for read in reads)


@dataclass(frozen=True)
class Footprint:
    layer: Layer
    shape: Shape
    residual_stages: int

    @property
    def period(self) -> int:
        """How many tiles have the same rows."""
        return self.layer.gemm.batch * ceil_div(self.layer.gemm.columns, self.shape.columns)

    @property
    def copied_rows(self) -> int:
        return self.shape.rows + round_up(self.layer.operands.depth.halo, _ROWS_OF_A_SWIZZLE)

    @property
    def stage_bytes(self) -> int:
        return tiles_bytes([self.copied_rows * self.layer.gemm.step_bytes])

    @property
    def shared_bytes(self) -> int:
        layer, shape = self.layer, self.shape
        residuals = self.residual_stages * shape.rows * shape.columns * layer.residual_bytes
        rings = shape.stages * self.stage_bytes + residuals + 2 * ROOM_FOR_BARRIERS
        return shape.columns * layer.depth_bytes + rings

    @property
    def _sums(self) -> int:
        return self.shape.rows * self.shape.columns // (self.shape.groups * WARPGROUP)

    @property
    def registers(self) -> int:
        """Of each thread, without the constants that it may keep."""
        residuals = self._sums * self.layer.residual_bytes // _REGISTER_BYTES
        return _WORKING_REGISTERS + self.layer.gemm.loading_registers + self._sums + residuals

    def turns(self, chip: Chip) -> int:
        """The tiles of each block."""
        blocks_down = max(chip.multiprocessors * self.shape.resident // self.period, 1)
        return ceil_div(ceil_div(self.layer.gemm.rows, self.shape.rows), blocks_down)

    def cycles(self, chip: Chip, registers: int) -> float:
        """Of the busiest multiprocessor, whose threads have so many `registers` each."""
        layer, shape, gemm = self.layer, self.shape, self.layer.gemm
        elements = shape.rows * shape.columns
        instructions = layer.depth_bytes * gemm.instructions // gemm.step_bytes * shape.rows // 64
        multiplying = instructions * gemm.instruction_cycles(shape.columns)
        epilogue = elements * (gemm.operations + 2) / _OPERATION_RATE
        row_cycles = max(gemm.step_bytes / _L2_RATE, _ROW_CYCLES)
        copying = gemm.steps * self.copied_rows * row_cycles + elements * gemm.epilogue_bytes / _L2_RATE
        rounds = max(gemm.steps / shape.stages, 1 / self.residual_stages if self.residual_stages else 0)
        waiting = rounds * FITTED.copy_latency / shape.resident

        # The warpgroups of one block wait for the same stages, so they overlap less than blocks do.
        unhidden = min(multiplying, epilogue) / (shape.resident * (shape.groups + 1) / 2)
        tile = max(multiplying, epilogue, copying, waiting) + unhidden + self._loading(registers)
        return shape.resident * (shape.columns * layer.depth_bytes / _L2_RATE + self.turns(chip) * tile)

    def _loading(self, registers: int) -> float:
        """The cycles of a tile's own loads: of the constants that find no registers, and of any residual."""
        layer, shape = self.layer, self.shape
        spare, of_a_constant = registers - self.registers, shape.columns // 4
        kept = min(layer.constants, spare // of_a_constant)
        cycles = _RELOAD_CYCLES * shape.groups * (layer.constants - kept) * of_a_constant
        if layer.gemm.accesses - len(layer.residuals) == 1:
            return cycles
        at_once = max(spare - kept * of_a_constant, _FEWEST_IN_FLIGHT)
        return cycles + ceil_div(self._sums, at_once) * _LOAD_LATENCY / shape.resident
