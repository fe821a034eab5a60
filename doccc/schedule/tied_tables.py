"""Has gathers read a table where a product's kernel keeps it, so that a library holds it once.

A language model's head often multiplies by its own embedding table. Recipes pack such weights into panels, in
which an element's address is an offset for its row plus one for its column. The gather looks both up.
A product's bytes may differ from the table's by a constant, since a zero point is moved out of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

import numpy as np

from doccc.ir.expr import Buffer, Expr, Gather, Load, Space, cast, gather, holds, index_value, where
from doccc.ir.index import upper
from doccc.ir.interpreter import fold
from doccc.ir.nests import Nest
from doccc.ir.products import BYTES
from doccc.ir.program import Program, Region, tiles_in
from doccc.ir.transform import Names, axes_for, define, map_nests
from doccc.ir.traversal import rewrite
from doccc.ir.types import Array, DType
from doccc.schedule.plan import Plan

# A row that lies in panels is slower to read, so a small table keeps its own copy.
_SMALLEST_BYTES = 1 << 20
_MOST_ELEMENTS = 1 << 30  # so that offsets have 32 bits
_ROWS_AT_ONCE = 1 << 12


@dataclass(frozen=True)
class _Panels:
    """The element of row r and column c is `elements[rows[r] + columns[c]] + shift`, which wraps around."""

    elements: Buffer
    rows: Buffer
    columns: Buffer
    shift: int


def tie_tables(plan: Plan, others: Sequence[Plan] = ()) -> Plan:
    """The product may also be one of the `others`, which are the library's other functions."""
    program = plan.program
    reads = [(region, read) for region in program.regions for nest in region.nests for read in nest.reads]
    tables = {read.buffer: read.step for _, read in reads if _takes_rows(read)}
    finder, tied = _Finder(program, [other.program for other in others]), {}
    for table, width in tables.items():
        uses = ((region, read) for region, read in reads if read.buffer.name == table.name)
        is_free = all(
            _takes_rows(read) and read.step == width and not any(tiles_in(r.body)) for r, read in uses
        )
        if is_free and isinstance(width, int) and (panels := finder.panels_of(table, width)):
            tied[table] = panels
    if not tied:
        return plan

    def rule(node: Expr) -> Expr:
        if not (isinstance(node, Gather) and (panels := tied.get(node.buffer))):
            return node
        row, column = gather(panels.rows, [0], 0, node.position), panels.columns[node.indices]
        element = cast(gather(panels.elements, [0], 0, row + column), node.dtype)
        return element + panels.shift if panels.shift else element

    def changed(nest: Nest) -> Nest:
        return replace(nest, value=rewrite(nest.value, rule))

    regions = (Region(map_nests(r.body, changed)) if tied.keys() & r.buffers else r for r in program.regions)
    return replace(plan, program=program.with_regions(regions, finder.constants))


def _takes_rows(read: Load | Gather) -> TypeGuard[Gather]:
    table = read.buffer
    if not (isinstance(read, Gather) and table.space is Space.CONSTANT):
        return False
    is_whole = len(table.shape) == 1 and read.step * read.limit == table.size
    return is_whole and table.most_bytes >= _SMALLEST_BYTES and upper(table.size) <= _MOST_ELEMENTS


class _Finder:
    """`constants` gathers the arrays behind the panels that it finds."""

    def __init__(self, program: Program, others: Sequence[Program]) -> None:
        self.constants: dict[str, Array] = {}
        self._program, self._others, self._names = program, others, Names(program)

    def panels_of(self, table: Buffer, width: int) -> _Panels | None:
        values = self._program.constants[table.name].reshape(-1, width)
        owners = (self._program, *self._others)
        for owner, (nest, read) in ((o, packing) for o in owners for packing in _packings(o, table)):
            source = owner.constants[read.buffer.name]
            for is_transposed in (False, True):
                laid_out = _as_table(source, values.shape, is_transposed)
                if (shift := _shift_between(laid_out, values)) is not None:
                    places = _as_table(_places(nest, read), values.shape, is_transposed)
                    if offsets := _separated(places):
                        # Equal constants are merged later, so this copy takes no more room.
                        elements = self._store(fold(nest, owner.constants).reshape(-1), nest.buffer.dtype)
                        rows, columns = map(self._store, offsets)
                        return _Panels(elements, rows, columns, shift)
        return None

    def _store(self, values: Array, dtype: DType = DType.I32) -> Buffer:
        buffer = Buffer(self._names.fresh("table"), (values.size,), dtype, Space.CONSTANT)
        self.constants[buffer.name] = values
        return buffer


def _packings(program: Program, table: Buffer) -> Iterator[tuple[Nest, Load]]:
    """How kernels get the other constants of the table's size and kind: reordered, or as they are."""
    for nest in program.nests:
        for read in (read for read in nest.reads if isinstance(read, Load)):
            source = read.buffer
            is_alike = source.dtype is table.dtype or {source.dtype, table.dtype} == set(BYTES)
            if not (is_alike and source.size == table.size and source.name in program.constants):
                continue
            if nest.buffer.space is not Space.CONSTANT:
                axes = axes_for(source.shape)
                whole = define("", axes, source[axes], Space.CONSTANT, source.dtype)
                assert isinstance(whole.value, Load)
                yield whole, whole.value
            elif nest.value is read and nest.buffer.dtype is source.dtype:
                yield nest, read


def _shift_between(source: Array, table: Array) -> int | None:
    """What to add to all of `source` to get `table`, if anything does. Only bytes may need more than zero."""
    if DType.of(table.dtype) not in BYTES:
        return 0 if np.array_equal(source[0], table[0]) and np.array_equal(source, table) else None
    source = source.view(table.dtype)
    shift = table[0, :1] - source[0, :1]
    is_shifted = np.array_equal(source[0] + shift, table[0]) and np.array_equal(source + shift, table)
    return int(shift[0]) if is_shifted else None


def _as_table(source: Array, shape: tuple[int, ...], is_transposed: bool) -> Array:
    return source.reshape(shape[::-1]).T if is_transposed else source.reshape(shape)


def _places(packing: Nest, read: Load) -> Array:
    """Where `packing` puts each element of its source, or -1."""
    size = upper(read.buffer.size)
    address = cast(where(holds(read.guard), index_value(read.address), size), DType.I32)
    sources = fold(replace(packing, buffer=replace(packing.buffer, dtype=DType.I32), value=address), {})
    places = np.full(size + 1, -1, np.int32)  # The spare one takes the padding.
    places[sources.reshape(-1)] = np.arange(sources.size, dtype=np.int32)
    return places[:size]


def _separated(places: Array) -> tuple[Array, Array] | None:
    """An offset for each row and one for each column, if those add up to every place.

    A table in its own order needs none, since equal constants are merged.
    """
    rows, columns = places[:, 0].copy(), places[0] - places[0, 0]
    blocks = (slice(first, first + _ROWS_AT_ONCE) for first in range(0, len(rows), _ROWS_AT_ONCE))
    is_sum = all(np.array_equal(places[block], rows[block, None] + columns) for block in blocks)
    is_table_itself = np.array_equal(columns, np.arange(len(columns))) and places[-1, -1] == places.size - 1
    return (rows, columns) if is_sum and places.min() >= 0 and not is_table_itself else None
