"""Packs the quantized tables that gathers read, in a canonical program.

A table that is tied to a product's weights is read where that product's kernel has them, so the library holds
it once. Any other table of 4-bit codes lies two to a byte.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np

from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, Expr, Gather, Space, apply, cast, index_value, where
from doccc.ir.index import Axis, bounds, upper
from doccc.ir.interpreter import fold
from doccc.ir.operations import Op
from doccc.ir.program import Nest, Program, Region
from doccc.ir.quantized import holds_codes, unsigned_code
from doccc.ir.transform import Names, define
from doccc.ir.traversal import rewrite
from doccc.ir.types import Array, DType
from doccc.schedule.legality import Illegal
from doccc.schedule.packed_weights import PANEL, WORD_BYTES, PackedWeights

_GROUP = 32  # codes, whose first half shares its bytes with the second, so that a vector finds a run of them


def pack_tables(program: Program) -> Program:
    names, constants = Names(program), dict(program.constants)

    @cache
    def stored(nest: Nest) -> Buffer:
        buffer = Buffer(names.fresh("table"), (nest.buffer.size,), nest.buffer.dtype, Space.CONSTANT)
        constants[buffer.name] = fold(nest, constants).reshape(-1)
        return buffer

    @cache
    def tied_to(table: Buffer, width: int) -> PackedWeights | None:
        return next(
            (each for each in _packed_weights(program) if _holds(each, table, width, constants)), None
        )

    def rule(node: Expr) -> Expr:
        if not (isinstance(node, Gather) and holds_codes(node.buffer) and isinstance(node.step, int)):
            return node
        table, (low, high) = node.buffer, bounds(node.indices[0])
        is_in_row = low >= 0 and high < node.step and node.step * node.limit == table.size
        if is_in_row and (weights := tied_to(table, node.step)):
            code = _from_panels(node, weights, stored(weights.codes))
        elif table.dtype.bits == 4 and (group := math.gcd(node.step, upper(table.size), _GROUP)) > 1:
            code = _from_halves(node, group, stored(_in_halves(table, group)))
        else:
            return node
        return cast(code, node.dtype) + table.dtype.lowest

    def packed(region: Region) -> Region:
        return Region(tuple(replace(nest, value=rewrite(nest.value, rule)) for nest in region.nests))

    tables = program.tables
    has_table = (any(b.name in tables and holds_codes(b) for b in r.buffers) for r in program.regions)
    regions = [packed(r) if wanted else r for r, wanted in zip(program.regions, has_table, strict=True)]
    return program.with_regions(regions, constants)


def _packed_weights(program: Program) -> Iterator[PackedWeights]:
    for contraction in (region.contraction for region in program.regions if region.contraction):
        with suppress(Illegal):
            yield PackedWeights.of(contraction)


def _holds(weights: PackedWeights, table: Buffer, width: int, constants: Mapping[str, Array]) -> bool:
    """Whether each of the table's rows, of `width` codes, is one column of the weights."""
    codes, axes = weights.weights.codes, (*weights.columns, *weights.depth)
    if weights.batch or (volume(axes), volume(weights.depth)) != (table.size, width):
        return False
    if codes.buffer.dtype is not table.dtype:
        return False
    own = fold(define("", axes, codes), constants)
    return np.array_equal(own.reshape(-1), constants[table.name].reshape(-1).astype(own.dtype))


def _from_panels(gather: Gather, weights: PackedWeights, packed: Buffer) -> Expr:
    """The row's first word is gathered. A row that the table lacks must still be a fault."""
    (position,), row = gather.indices, gather.position
    words_in_panel = weights.padded_depth // weights.in_word * PANEL
    panel, lane = apply(Op.SHR, row, int(math.log2(PANEL))), apply(Op.AND, row, PANEL - 1)
    exists = apply(Op.AND, apply(Op.LE, 0, row), apply(Op.LT, row, index_value(gather.limit)))
    first_word = where(exists, panel * words_in_panel + lane, -1)
    offset = position // weights.in_word * PANEL * WORD_BYTES + position % WORD_BYTES
    limit = (weights.panel_count - 1) * words_in_panel + PANEL
    return weights.code_in(Gather(packed, (offset,), 0, WORD_BYTES, limit, first_word), position)


def _in_halves(table: Buffer, group: int) -> Nest:
    number, byte = Axis("number", table.size // group), Axis("byte", group // 2)
    low, high = (unsigned_code(table[number * group + half + byte], table.dtype) for half in (0, group // 2))
    return define("", (number, byte), apply(Op.OR, low, apply(Op.SHL, high, 4)), Space.CONSTANT)


def _from_halves(gather: Gather, group: int, packed: Buffer) -> Expr:
    (position,), half = gather.indices, group // 2
    offset = position // group * half + position % half
    byte = Gather(packed, (offset,), 0, gather.step // 2, gather.limit, gather.position)
    return apply(Op.AND, apply(Op.SHR, byte, cast(index_value(position // half % 2 * 4), DType.U8)), 0xF)
