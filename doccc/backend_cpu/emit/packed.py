"""Prints a Tile of the packed recipe as a call of its microkernel, in doccc/cpu/packed.h."""

from doccc.backend_cpu.emit.scope import Scope
from doccc.backend_cpu.lanes import conditions_at, least, limits_of
from doccc.backend_cpu.recipes.microkernel import STREAMS, block_rows_of
from doccc.codegen.packed import c_format, c_start, c_weights
from doccc.ir.addressing import ravel, stride
from doccc.ir.index import Index, upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.program import Tile
from doccc.ir.types import DType
from doccc.schedule.packed_weights import PANEL


def print_packed(scope: Scope, tile: Tile, count: Index, tail: int) -> None:
    """The tile has `count` rows, of which `tail` are left after its whole blocks."""
    instruction, nest = tile.instruction, tile.nest
    assert isinstance(instruction, MatrixInstruction)
    row, column = nest.axes

    # A row's values come first, and then any scales and sums.
    order = (instruction.left, DType.F32, DType.I32)
    staged = sorted((r for r in nest.reads if r.buffer.is_private), key=lambda read: order.index(read.dtype))
    rows = ", ".join(c_start(read, nest, scope.index) for read in staged)

    start, weights = c_start(nest, nest, scope.index), c_weights(nest.reads, nest, scope.index)
    if row.extent == 1:
        ends, _ = limits_of(column, conditions_at(column, (), nest.guard))
        options = f"{instruction.microkernel}, {c_format(tile)}, {STREAMS}"
        scope.line(f"doccc::packed::multiply_one_row<{options}>(")
        scope.line(f"    {{{rows}}}, ({scope.index(least(ends))}) / {PANEL}, {weights}, {start});")
        return

    registers = f"{block_rows_of(tile)}, {upper(column.extent) // instruction.columns}"
    accumulator = f"{start}, {stride(ravel(nest.indices, nest.buffer.shape), row)}"
    scope.line(f"doccc::packed::multiply<{instruction.microkernel}, {c_format(tile)}, {registers}, {tail}>(")
    scope.line(f"    {{{rows}}}, {scope.index(count)},")
    scope.line(f"    {weights}, {accumulator});")
