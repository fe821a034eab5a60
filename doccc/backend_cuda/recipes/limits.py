"""The checks that several recipes make of a record."""

from collections.abc import Iterable

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.constants import SHARED_TILE_ALIGNMENT
from doccc.backend_cuda.recipes.contraction import COLUMN_UNIT, PACKED_VECTORS, column_unit, tiled_contraction
from doccc.ir.addressing import volume
from doccc.ir.index import ceil_div, upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.kinds import Contraction
from doccc.ir.program import Region
from doccc.schedule.legality import Illegal, multiple, require

VECTORS = (1, 2, 4, 8)
MOST_STAGES = 12
_WIDEST_TILE = 256


def words(region: Region) -> int:
    """The registers that one of the region's values takes."""
    return 2 if any(nest.value.dtype.is_float and nest.value.dtype.size == 8 for nest in region.nests) else 1


def checked_contraction(region: Region) -> Contraction:
    contraction = tiled_contraction(region)
    if contraction is None:
        raise Illegal("it needs a contraction that is large enough for matrix tiles")
    return contraction


def check_matrix_registers(instruction: MatrixInstruction, limit: int) -> None:
    """ptxas spills whatever else does not fit, but not the operands of one instruction."""
    fewest = instruction.registers
    require(not limit or limit >= fewest, f"the tensor cores need at least {fewest} registers, not {limit}")


def check_columns(region: Region, contraction: Contraction, columns: int, vector: int) -> None:
    multiple("columns", columns, COLUMN_UNIT, _WIDEST_TILE)
    if vector in PACKED_VECTORS:
        multiple("columns, with this vector,", columns, column_unit(vector), _WIDEST_TILE)
    width = upper(volume(contraction.columns))
    require(columns >= width or not region.row_axes, f"it reduces whole rows, so columns must cover {width}")


def tiles_bytes(sizes: Iterable[int]) -> int:
    return sum(ceil_div(size, SHARED_TILE_ALIGNMENT) * SHARED_TILE_ALIGNMENT for size in sizes)


def check_shared_memory(needed: int, chip: Chip, resident: int = 1) -> None:
    room = chip.shared_bytes_for(resident)
    cause = f"it needs {needed:,} bytes of shared memory, and a block may have {room:,}"
    require(needed <= room, f"{cause}: take a smaller tile or fewer stages")
