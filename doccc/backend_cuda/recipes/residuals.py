"""Has TMA bring an epilogue's own operands, such as a residual, while earlier tiles are computed.

A thread can load only its present tile's into registers, and a shallow product ends long before they arrive.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from doccc.backend_cuda.instructions import LOAD_ONCE
from doccc.backend_cuda.recipes.contraction import Tiling
from doccc.backend_cuda.recipes.tensor_maps import TensorMap, as_box
from doccc.backend_cuda.recipes.tma import tma_copy
from doccc.ir.expr import Load, Space
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest
from doccc.ir.program import Region, Tile
from doccc.ir.transform import define, map_loads, result_of
from doccc.ir.traversal import axes_in
from doccc.ir.types import DType

_COPIED = (DType.F16, DType.BF16, DType.U8, DType.I8)  # TMA would round a float32


@dataclass(frozen=True)
class Residual:
    """A load with an element of its own for each of a contraction's results."""

    read: Load
    tensor: TensorMap


def residuals_of(region: Region, contraction: Contraction) -> list[Residual]:
    """Those that TMA can read. Where a nest has a guard, its loads may lie outside their tensors."""
    results = {*contraction.batch, *contraction.rows, *contraction.columns}
    written = {buffer.name for buffer in region.outputs}
    reads = (read for nest in region.nests[1:] if not nest.guard for read in nest.reads)
    return [
        Residual(read, tensor)
        for read in dict.fromkeys(reads)
        if isinstance(read, Load) and read.buffer.space is Space.GLOBAL and read.buffer.name not in written
        if read.buffer.dtype in _COPIED and set(axes_in(read)) == results
        if (tensor := as_box(read, contraction.rows, contraction.columns))
    ]


def fetched(region: Region, tiling: Tiling, residuals: Sequence[Residual]) -> tuple[list[Tile], list[Nest]]:
    """What brings the residuals' tiles into registers, and the tile's epilogue, which reads them there."""
    contraction, tile_axes = tiling.contraction, (tiling.i, tiling.j)
    results = (*contraction.batch, *contraction.rows, *contraction.columns)
    spans = [tiling.batch, tiling.rows, tiling.columns]
    copies, loads, held = [], [], {}
    for number, residual in enumerate(residuals):
        read, name = residual.read, f"residual{number}"
        copy = tma_copy(f"{name}_tile", read, residual.tensor, read.buffer.dtype, spans)
        copies.append(copy)
        loads.append(Tile(LOAD_ONCE, define(name, tile_axes, copy.nest.buffer[tile_axes])))
        held[read] = result_of(define(name, results, read))
    epilogue = (map_loads(nest, lambda read: held.get(read, read)) for nest in region.nests[1:])
    return copies + loads, list(map(tiling.within, epilogue))
