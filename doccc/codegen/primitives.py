"""Prints the tile of a sort, a scan or a compaction as the call of its microkernel, on either target."""

from collections.abc import Callable, Sequence

from doccc.codegen.c_text import C_TYPES
from doccc.ir.index import Index
from doccc.ir.kinds import as_rows
from doccc.ir.program import Tile
from doccc.schedule.primitives import TEMPLATE


def microkernel_call(tile: Tile, spell: Callable[[Index], str], scratch: Sequence[str]) -> str:
    """`spell` prints an index, and `scratch` has the text for each of the tile's scratch buffers."""
    nest, rows, sizes = tile.nest, as_rows(tile.nest), dict(tile.arguments)
    assert rows, "the tile is that of a primitive"
    template = list(map(str, sizes.pop(TEMPLATE, ())))
    if rows.function.is_sort or rows.function.is_scan:
        dtype = rows.operand.buffer.dtype if rows.function.is_sort else rows.operand.dtype
        template.insert(0, f"doccc::{rows.function.value}<{C_TYPES[dtype]}>")
    shape = ", ".join(map(spell, (rows.outer, rows.length, rows.inner, rows.count)))
    others = (spell(size) for (size,) in sizes.values())
    arguments = (rows.operand.buffer.name, nest.buffer.name, f"doccc::Rows{{{shape}}}", *others, *scratch)
    function = f"{tile.instruction}<{', '.join(template)}>" if template else tile.instruction
    return f"doccc::{function}({', '.join(arguments)});"
