"""How long a tile shape takes on Hopper. It only ranks the shapes of one contraction.

The constants are effective rates, not the hardware's own. They were fitted to shapes that were timed in their
places in convolutional and transformer networks, on an H100 and an H200. models/tiles fits them anew.
"""

import math
from dataclasses import dataclass

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.constants import BARRIER_BYTES, RESERVED_SHARED_BYTES
from doccc.backend_cuda.instructions import warpgroup_instruction
from doccc.backend_cuda.recipes.operands import Operands
from doccc.backend_cuda.schedule import REGISTERS, WARPGROUP, cluster_slot_bytes
from doccc.ir.addressing import volume
from doccc.ir.expr import Apply, Space
from doccc.ir.index import ceil_div, upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.threads import WARP, owners
from doccc.ir.traversal import postorder

WORKING_REGISTERS = 48  # of each thread, besides its accumulators
ROOM_FOR_BARRIERS = 32 * BARRIER_BYTES  # enough for the longest ring's and the cluster's
_MULTIPROCESSORS_IN_CLUSTERS = 120


@dataclass(frozen=True)
class Constants:
    # In bytes or operations for each cycle, or in cycles.
    copy_rate: float = 73
    l2_rate: float = 7000
    copy_latency: float = 2300
    epilogue_operation_rate: float = 80
    epilogue_byte_rate: float = 50
    cluster_rate: float = 19
    cluster_latency: float = 630
    tile_latency: float = 660
    late_start: float = 190  # of a kernel whose blocks find no room to start beside the one before
    late_weights: float = 100  # where the ring cannot take all of a tile's weights before that one ends

    # What each of these adds, in cycles, however well the parts of a pipeline overlap.
    pipeline_cycle: float = 0.35
    multiplying_cycle: float = 0.4
    step: float = 63
    operation: float = 0.0041  # of one warpgroup's epilogue
    reduced_element: float = 0.21  # likewise
    last_epilogue_byte: float = 0.017
    cluster_sum: float = 0.31
    cluster_block: float = 143
    resident_block: float = 54

    # The same, for the mean over all multiprocessors.
    mean_copied_byte: float = 0.0074
    mean_window_row: float = 1.23
    mean_cluster_sum: float = 0.2
    mean_full_shared_memory: float = 750  # which keeps the next kernel from starting early


FITTED = Constants()


@dataclass(frozen=True)
class GemmSizes:
    """A step copies `step_bytes` for each row and column, and takes `instructions` for each 64 rows.

    `operations`, `epilogue_bytes` and `accesses` are what the epilogue spends on each element.
    """

    batch: int
    rows: int
    columns: int
    steps: int
    step_bytes: int
    instruction: MatrixInstruction
    instructions: int
    operations: int
    epilogue_bytes: int
    accesses: int
    has_windows: bool
    reduces_rows: bool

    @staticmethod
    def of(operands: Operands) -> "GemmSizes":
        region, contraction, depth = operands.region, operands.contraction, operands.depth
        groups = (contraction.batch, contraction.rows, contraction.columns)
        batch, rows, columns = (upper(volume(axes)) for axes in groups)
        step_bytes = depth.width * operands.dtype.size
        instruction = warpgroup_instruction(contraction.nest)
        wide = [nest for nest in region.nests[1:] if set(contraction.columns) <= set(nest.all_axes)]
        operations = sum(isinstance(node, Apply) for nest in wide for node in postorder(nest.value))
        buffers = (access.buffer for nest in wide for access in (nest, *nest.reads))
        sizes = [buffer.dtype.size for buffer in buffers if buffer.space is Space.GLOBAL]
        return GemmSizes(
            batch,
            rows,
            columns,
            steps=upper(depth.steps),
            step_bytes=step_bytes,
            instruction=instruction,
            instructions=depth.width // instruction.depth,
            operations=operations + len(wide),
            epilogue_bytes=sum(sizes),
            accesses=len(sizes),
            has_windows=operands.left.tensor.im2col is not None,
            reduces_rows=bool(region.row_axes),
        )

    @property
    def loading_registers(self) -> int:
        """An epilogue with many loads needs room to keep them in flight."""
        return 6 * min(max(self.accesses - 3, 0), 10)

    def instruction_cycles(self, columns: int) -> float:
        on_tensor_cores = columns / self.instruction.columns / self.instruction.rate
        reading_operands = 16 + columns / 4
        return max(on_tensor_cores, reading_operands)

    def tiles(self, rows: int, columns: int) -> int:
        return self.batch * ceil_div(self.rows, rows) * ceil_div(self.columns, columns)


@dataclass(frozen=True)
class Shape:
    groups: int
    rows: int
    columns: int
    stages: int
    split: int
    resident: int


def estimate(gemm: GemmSizes, shape: Shape, chip: Chip, fit: Constants = FITTED) -> float:
    """Cycles, without those that every shape spends alike."""
    grid = _Grid(gemm, shape, chip)
    return fit.pipeline_cycle * grid.pipeline(fit) + grid.unhidden(fit) + grid.contention(fit)


class _Grid:
    """The busiest multiprocessor takes `each` tiles, `together` at a time, and so in `rounds`."""

    def __init__(self, gemm: GemmSizes, shape: Shape, chip: Chip) -> None:
        self.gemm, self.shape, self.chip = gemm, shape, chip
        self.is_split = shape.split > 1
        self.blocks = gemm.tiles(shape.rows, shape.columns) * shape.split
        self.usable = chip.multiprocessors if shape.split <= 2 else _MULTIPROCESSORS_IN_CLUSTERS
        self.stage_bytes = (shape.rows + shape.columns) * gemm.step_bytes
        slot_bytes = cluster_slot_bytes(shape.rows, shape.columns, shape.split)
        self.shared_bytes = self.stage_bytes * shape.stages + slot_bytes
        registers = (shape.groups * WARPGROUP + WARP) * WORKING_REGISTERS + shape.rows * shape.columns
        block_bytes = self.shared_bytes + ROOM_FOR_BARRIERS + RESERVED_SHARED_BYTES
        self.room = max(min(chip.shared_bytes // block_bytes, REGISTERS // registers), 1)

        self.each = ceil_div(self.blocks, self.usable)
        self.together = min(self.each, self.room if self.is_split else shape.resident)
        self.rounds = ceil_div(self.each, self.together)

        # For one tile.
        self.steps = gemm.steps // shape.split
        instructions = self.steps * shape.rows // gemm.instruction.rows * gemm.instructions
        self.multiplying = instructions * gemm.instruction_cycles(shape.columns)
        self.elements = shape.rows * shape.columns / owners(shape.split)
        self.operations = self.elements * (gemm.operations + 2)
        self.cluster_sums = shape.rows * shape.columns * self.is_split

    def pipeline(self, fit: Constants) -> float:
        """The busiest multiprocessor's time, where copies, products and epilogues overlap at their best."""
        shape, chip, steps = self.shape, self.chip, self.steps
        # Blocks start while the kernel before still runs, so they crowd onto the first free multiprocessors.
        crowded = self.each + 0.5 * max(min(self.room, 2 * self.together) - self.together, 0) * self.rounds
        copy_rate = min(fit.copy_rate, fit.l2_rate / min(self.blocks, self.usable))
        loop = max(self.multiplying, steps * self.stage_bytes / copy_rate)
        epilogue = max(
            self.operations / fit.epilogue_operation_rate,
            self.elements * self.gemm.epilogue_bytes / fit.epilogue_byte_rate,
        )
        summing = (fit.cluster_latency + 4 * self.elements * shape.split / fit.cluster_rate) * self.is_split

        throughput = crowded * max(loop, epilogue) + 0.5 * min(loop, epilogue) + summing
        tile = max(loop, steps * fit.copy_latency / shape.stages) + epilogue + summing + fit.tile_latency
        starts_late = self.shared_bytes > chip.shared_bytes_for(2) and 2 * self.blocks > chip.multiprocessors
        delays = fit.late_start * starts_late + fit.late_weights * (steps > shape.stages)
        return math.pow(throughput**4 + (self.rounds * tile) ** 4, 0.25) + delays

    def unhidden(self, fit: Constants) -> float:
        gemm, shape = self.gemm, self.shape
        tile = fit.multiplying_cycle * self.multiplying + fit.cluster_sum * self.cluster_sums
        epilogue = fit.operation * self.operations + fit.reduced_element * self.elements * gemm.reduces_rows
        ending = epilogue / shape.groups + fit.cluster_block * shape.split * self.is_split
        once = fit.step * self.steps + fit.last_epilogue_byte * self.elements * gemm.epilogue_bytes
        return self.each * tile + self.rounds * ending + once + fit.resident_block * shape.resident

    def contention(self, fit: Constants) -> float:
        """What the blocks take from each other, and from the next kernel."""
        shape, count = self.shape, self.chip.multiprocessors
        step = (
            fit.mean_copied_byte * self.stage_bytes + fit.mean_window_row * shape.rows * self.gemm.has_windows
        )
        tile = self.steps * step + fit.mean_cluster_sum * self.cluster_sums
        launched = self.blocks if self.is_split else min(self.blocks, count * shape.resident)
        holding = fit.mean_full_shared_memory * self.shared_bytes / self.chip.shared_bytes
        return (self.blocks * tile + launched * holding) / count
