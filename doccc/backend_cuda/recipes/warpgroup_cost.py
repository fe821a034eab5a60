"""How long a tile shape takes on Hopper. It only ranks the shapes of one contraction.

The constants were fitted so that the ranking matches the times of some 2,000 shapes on an H200, each measured
in its place in a convolutional or transformer network. They are effective rates, not the hardware's own.
"""

import math
from dataclasses import dataclass

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.operands import Operands
from doccc.backend_cuda.team import REGISTERS, WARP, WARPGROUP, cluster_slot_bytes, owners
from doccc.ir.addressing import volume
from doccc.ir.expr import Apply, Space
from doccc.ir.index import upper
from doccc.ir.traversal import postorder

WORKING_REGISTERS = 48  # of each thread, besides its sums

# In bytes or operations for each cycle, or in cycles.
_COPY_RATE = 73
_L2_RATE = 7000
_COPY_LATENCY = 2300
_EPILOGUE_OPERATION_RATE = 80
_EPILOGUE_BYTE_RATE = 50
_CLUSTER_RATE = 19
_CLUSTER_LATENCY = 630
_TILE_LATENCY = 660
_LATE_START = 190  # of a kernel whose blocks find no room to start beside the one before
_LATE_WEIGHTS = 100  # where the ring cannot take all of a tile's weights before that one ends
_MULTIPROCESSORS_IN_CLUSTERS = 120


@dataclass(frozen=True)
class Problem:
    """`operations`, `epilogue_bytes` and `accesses` are what the epilogue spends on each element."""

    batch: int
    rows: int
    columns: int
    steps: int
    step_bytes: int
    operations: int
    epilogue_bytes: int
    accesses: int

    @staticmethod
    def of(operands: Operands) -> "Problem":
        region, contraction, depth = operands.region, operands.contraction, operands.depth
        groups = (contraction.batch, contraction.rows, contraction.columns)
        batch, rows, columns = (upper(volume(axes)) for axes in groups)
        assert contraction.nest.multiply
        wide = [nest for nest in region.nests[1:] if set(contraction.columns) <= set(nest.all_axes)]
        operations = sum(isinstance(node, Apply) for nest in wide for node in postorder(nest.value)) + len(
            wide
        )
        buffers = (access.buffer for nest in wide for access in (nest, *nest.reads))
        sizes = [buffer.dtype.size for buffer in buffers if buffer.space is Space.GLOBAL]
        step_bytes = depth.width * contraction.nest.multiply.size
        return Problem(
            batch, rows, columns, upper(depth.steps), step_bytes, operations, sum(sizes), len(sizes)
        )

    @property
    def working_registers(self) -> int:
        """An epilogue with many loads needs room to keep them in flight."""
        return WORKING_REGISTERS + 6 * min(max(self.accesses - 3, 0), 10)

    def tiles(self, rows: int, columns: int) -> int:
        return self.batch * -(-self.rows // rows) * -(-self.columns // columns)


@dataclass(frozen=True)
class Shape:
    groups: int
    rows: int
    columns: int
    stages: int
    split: int
    resident: int


def estimate(problem: Problem, shape: Shape, chip: Chip) -> float:
    """Cycles on the busiest multiprocessor, without those that every shape spends alike."""
    blocks = problem.tiles(shape.rows, shape.columns) * shape.split
    usable = chip.multiprocessors if shape.split <= 2 else _MULTIPROCESSORS_IN_CLUSTERS
    stage_bytes = (shape.rows + shape.columns) * problem.step_bytes
    shared_bytes = stage_bytes * shape.stages + cluster_slot_bytes(shape.rows, shape.columns, shape.split)
    registers = (shape.groups * WARPGROUP + WARP) * WORKING_REGISTERS + shape.rows * shape.columns
    room = max(min(chip.shared_bytes // (shared_bytes + 1280), REGISTERS // registers), 1)

    each = -(-blocks // usable)
    together = min(each, room if shape.split > 1 else shape.resident)
    rounds = -(-each // together)
    # Blocks start while the kernel before still runs, so they crowd onto the first free multiprocessors.
    crowded = each + 0.5 * max(min(room, 2 * together) - together, 0) * rounds

    steps = problem.steps // shape.split
    multiplying = shape.rows // 64 * problem.step_bytes // 32 * max(shape.columns / 2, 16 + shape.columns / 4)
    loop = steps * max(multiplying, stage_bytes / min(_COPY_RATE, _L2_RATE / min(blocks, usable)))
    elements = shape.rows * shape.columns / owners(shape.split)
    each_element = (
        (problem.operations + 2) / _EPILOGUE_OPERATION_RATE,
        problem.epilogue_bytes / _EPILOGUE_BYTE_RATE,
    )
    epilogue = elements * max(each_element)
    summing = _CLUSTER_LATENCY + 4 * elements * shape.split / _CLUSTER_RATE if shape.split > 1 else 0

    throughput = crowded * max(loop, epilogue) + 0.5 * min(loop, epilogue) + summing
    latency = rounds * (max(loop, steps * _COPY_LATENCY / shape.stages) + epilogue + summing + _TILE_LATENCY)
    starts_late = shared_bytes > chip.shared_bytes_for(2) and 2 * blocks > chip.multiprocessors
    delays = _LATE_START * starts_late + _LATE_WEIGHTS * (steps > shape.stages)
    return math.pow(throughput**4 + latency**4, 0.25) + delays
