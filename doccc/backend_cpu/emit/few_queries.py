"""Prints the Tiles of attention for a few queries as calls of doccc/cpu/few_queries.h."""

from collections.abc import Sequence

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.emit.scope import Scope
from doccc.backend_cpu.lanes import conditions_at, least, limits_of
from doccc.backend_cpu.recipes.microkernel import STREAMS
from doccc.codegen.c_text import C_TYPES
from doccc.codegen.packed import c_start
from doccc.ir.addressing import ravel, stride
from doccc.ir.expr import Gather, Load
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.nests import Nest
from doccc.ir.types import DType

_MOST_ROWS, _MOST_VECTORS = 8, 4


def print_dot_products(scope: Scope, nest: Nest, chip: Chip) -> None:
    (key, row), (depth,) = nest.axes, nest.over
    rows = _block_rows(row, STREAMS, chip)
    _call(scope, "dot_products", [rows, STREAMS, depth.extent], nest, row, key)


def print_weighted_sums(scope: Scope, nest: Nest, chip: Chip) -> None:
    (row, column), (key,) = nest.axes, nest.over
    count = upper(column.extent) // chip.lanes(DType.F32)
    vectors = max(size for size in range(1, _MOST_VECTORS + 1) if count % size == 0)
    options = [
        _block_rows(row, vectors, chip),
        STREAMS,
        column.extent,
        vectors,
        str(nest.accumulates).lower(),
    ]
    _call(scope, "weighted_sums", options, nest, row, key)


def _block_rows(row: Axis, vectors: int, chip: Chip) -> int:
    """A row takes a register for its factor and `vectors` for its sums. One more holds the other factor."""
    count, most = upper(row.extent), (chip.registers - 1) // (vectors + 1)
    return ceil_div(count, ceil_div(count, min(most, _MOST_ROWS)))


def _call(scope: Scope, function: str, options: Sequence[object], nest: Nest, row: Axis, key: Axis) -> None:
    own, cached = nest.reads

    def matrix(access: Load | Gather | Nest, axis: Axis) -> str:
        pitch = stride(ravel(access.indices, access.buffer.shape), axis)
        return f"{{{c_start(access, nest, scope.index)}, {pitch}}}"

    def count(axis: Axis) -> str:
        ends, _ = limits_of(axis, conditions_at(axis, (), nest.guard))
        return scope.index(least(ends))

    scope.line(f"doccc::{function}<{', '.join(map(str, options))}, {C_TYPES[cached.buffer.dtype]}>(")
    scope.line(f"    {matrix(own, row)}, {count(row)},")
    scope.line(f"    {matrix(cached, key)}, {count(key)}, {matrix(nest, row)});")
