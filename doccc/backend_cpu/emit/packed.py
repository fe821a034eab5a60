"""Prints a Tile of the packed recipe as a call of its microkernel, in doccc/cpu/packed.h."""

from doccc.backend_cpu.emit.scope import Scope
from doccc.ir.addressing import ravel, stride
from doccc.ir.expr import Gather, Load, Space
from doccc.ir.index import Index, substitute, upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.program import Nest, Tile
from doccc.ir.types import DType

_NONE = "doccc::packed::None{}"


def is_packed(tile: Tile) -> bool:
    return "bits" in dict(tile.arguments)


def print_packed(scope: Scope, tile: Tile, count: Index, tail: int) -> None:
    """The tile has `count` rows, of which `tail` are left after its whole blocks."""
    instruction, nest = tile.instruction, tile.nest
    assert isinstance(instruction, MatrixInstruction)
    (row, column), (block, inner) = nest.axes, nest.over
    choices = {name: upper(value) for name, (value,) in tile.arguments}

    def start(access: Load | Gather | Nest) -> str:
        first = substitute(ravel(access.indices, access.buffer.shape), dict.fromkeys(nest.all_axes, 0))
        return f"{access.buffer.name} + ({scope.index(first)})"

    # A row's values come first, and then any scales and sums.
    order = (instruction.left, DType.F32, DType.I32)
    staged = sorted((r for r in nest.reads if r.buffer.is_private), key=lambda read: order.index(read.dtype))
    constants = [read for read in nest.reads if read.buffer.space is Space.CONSTANT]
    codes, *zeros, scales = (start(read) for read in constants if isinstance(read, Load))
    levels = [start(read) for read in constants if isinstance(read, Gather)]
    weights = ", ".join((codes, scales, *(zeros or [_NONE]), *(levels or [_NONE])))

    sizes = (choices["bits"], choices["centre"], inner.extent, block.extent, choices["share"])
    layout = f"doccc::packed::Format<{', '.join(map(str, sizes))}>"
    registers = f"{choices['block_rows']}, {upper(column.extent) // instruction.columns}"
    sums = f"{start(nest)}, {stride(ravel(nest.indices, nest.buffer.shape), row)}"
    scope.line(f"doccc::packed::multiply<{instruction.microkernel}, {layout}, {registers}, {tail}>(")
    scope.line(f"    {{{', '.join(map(start, staged))}}}, {scope.index(count)},")
    scope.line(f"    doccc::packed::Weights{{{weights}}}, {sums});")
