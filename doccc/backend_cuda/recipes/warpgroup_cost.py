"""How long a tile shape takes on Hopper. It only ranks the shapes of one contraction."""

from dataclasses import dataclass

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.contraction import Depth
from doccc.backend_cuda.team import owners
from doccc.ir.addressing import volume
from doccc.ir.expr import Apply, Space
from doccc.ir.index import upper
from doccc.ir.program import Region
from doccc.ir.traversal import postorder
from doccc.passes.classify import Contraction


@dataclass(frozen=True)
class Problem:
    """`operations` and `epilogue_bytes` are what the epilogue spends on each element."""

    batch: int
    rows: int
    columns: int
    steps: int
    step_bytes: int
    operations: int
    epilogue_bytes: int

    @staticmethod
    def of(region: Region, contraction: Contraction, depth: Depth) -> "Problem":
        groups = (contraction.batch, contraction.rows, contraction.columns)
        batch, rows, columns = (upper(volume(axes)) for axes in groups)
        assert contraction.nest.multiply
        wide = [nest for nest in region.nests[1:] if set(contraction.columns) <= set(nest.all_axes)]
        operations = sum(isinstance(node, Apply) for nest in wide for node in postorder(nest.value)) + len(
            wide
        )
        accesses = (access for nest in wide for access in (nest, *nest.reads))
        traffic = sum(access.buffer.dtype.size for access in accesses if access.buffer.space is Space.GLOBAL)
        step_bytes = depth.width * contraction.nest.multiply.size
        return Problem(batch, rows, columns, upper(depth.steps), step_bytes, operations, traffic)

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
    """Cycles, without those that every shape spends alike."""
    blocks = problem.tiles(shape.rows, shape.columns) * shape.split
    usable = chip.multiprocessors if shape.split <= 2 else 120
    each = -(-blocks // usable)
    together = min(each, shape.resident)
    steps = problem.steps // shape.split

    multiplying = shape.rows // 64 * problem.step_bytes // 32 * max(shape.columns / 2, 16 + shape.columns / 4)
    bandwidth = min(60, 5500 / min(blocks, usable))
    copying = (shape.rows + shape.columns) * problem.step_bytes / bandwidth
    loop = steps * max(multiplying, copying)
    alone = max(loop, steps * 900 / shape.stages)
    elements = shape.rows * shape.columns
    epilogue = (
        elements / owners(shape.split) * max((problem.operations + 2) / 60, problem.epilogue_bytes / 30)
    )
    if shape.split > 1:
        epilogue += 500 + elements * 4 / 30
    shared = (shape.rows + shape.columns) * problem.step_bytes * shape.stages
    crowding = 600 if shared > chip.shared_bytes_for(2) else 0
    overlapped = each * max(loop, epilogue) + min(loop, epilogue)
    return max(overlapped, -(-each // together) * (alone + epilogue + 300)) + crowding + 10 * shape.resident
