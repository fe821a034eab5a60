"""The C++ that describes a tile's packed weights to its microkernel, in the terms of packed_weights.h."""

from collections.abc import Callable, Iterable
from typing import TypeGuard

from doccc.ir.addressing import ravel
from doccc.ir.expr import Gather, Load, Space
from doccc.ir.index import Index, substitute, upper
from doccc.ir.nests import Nest
from doccc.ir.program import Stmt, Tile

_NONE = "doccc::packed::None{}"


def is_packed(statement: Stmt) -> TypeGuard[Tile]:
    return isinstance(statement, Tile) and "bits" in dict(statement.arguments)


def choices_of(tile: Tile) -> dict[str, int]:
    return {name: upper(value) for name, (value,) in tile.arguments}


def c_format(tile: Tile) -> str:
    choices, (block, inner) = choices_of(tile), tile.nest.over
    sizes = (choices["bits"], choices["centre"], inner.extent, block.extent, choices["share"])
    return f"doccc::packed::Format<{', '.join(map(str, sizes))}>"


def c_start(access: Load | Gather | Nest, nest: Nest, c_index: Callable[[Index], str]) -> str:
    """A pointer to the element that the nest's first point accesses."""
    first = substitute(ravel(access.indices, access.buffer.shape), dict.fromkeys(nest.all_axes, 0))
    return f"{access.buffer.name} + ({c_index(first)})"


def c_weights(reads: Iterable[Load | Gather], nest: Nest, c_index: Callable[[Index], str]) -> str:
    """The constants among `reads` are the codes, any codebook and zero points, and last the scales."""
    constants = [read for read in reads if read.buffer.space is Space.CONSTANT]
    codes, *zeros, scales = (c_start(read, nest, c_index) for read in constants if isinstance(read, Load))
    levels = [c_start(read, nest, c_index) for read in constants if isinstance(read, Gather)]
    return f"doccc::packed::weights({', '.join((codes, scales, *(zeros or [_NONE]), *(levels or [_NONE])))})"
