"""Packs the quantized tables that gathers read, in a canonical program.

A table that is tied to a product's weights is read where that product's kernel has them, so the library holds
it once. Any other table of 4-bit codes lies two to a byte.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, Expr, Gather, Space, apply, cast, index_value, where
from doccc.ir.index import Axis, Index, bounds, ceil_div, upper
from doccc.ir.interpreter import fold
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Program, Region
from doccc.ir.quantized import holds_codes, unsigned_code
from doccc.ir.stacks import as_stack
from doccc.ir.transform import Names, define
from doccc.ir.traversal import rewrite, substitute_axes
from doccc.ir.types import Array, DType
from doccc.schedule.legality import Illegal
from doccc.schedule.packed_weights import PANEL, WORD_BYTES, PackedWeights

_GROUP = 32  # codes, whose first half shares its bytes with the second, so that a vector finds a run of them


def pack_tables(program: Program, strip: int, others: Sequence[Program] = ()) -> Program:
    """The product may also be in one of the `others`, which are the library's other functions.

    `strip` is that of the target's packed weights.
    """
    if not any(map(_gathers_codes, program.regions)):
        return program
    packer = _Packer(program, strip, others)

    def packed(region: Region) -> Region:
        if not _gathers_codes(region):
            return region
        return Region(tuple(replace(nest, value=rewrite(nest.value, packer.rule)) for nest in region.nests))

    return program.with_regions(list(map(packed, program.regions)), packer.constants)


def _gathers_codes(region: Region) -> bool:
    """A stack of weights does not count, since its product packs it."""
    if region.contraction and as_stack(region.contraction.right):
        return False
    reads = (read for nest in region.nests for read in nest.reads)
    return any(isinstance(read, Gather) and holds_codes(read.buffer) for read in reads)


class _Packer:
    def __init__(self, program: Program, strip: int, others: Sequence[Program]) -> None:
        self.constants = dict(program.constants)
        self._names, self._programs = Names(program), (program, *others)
        self._products = [
            (n, own) for n, each in enumerate(self._programs) for own in _packed_weights(each, strip)
        ]
        self._stored: dict[tuple[int, Nest], Buffer] = {}

    def rule(self, node: Expr) -> Expr:
        if not (
            isinstance(node, Gather) and node.buffer.space is Space.CONSTANT and isinstance(node.step, int)
        ):
            return node
        table, (low, high) = node.buffer, bounds(node.indices[0])
        is_in_row = low >= 0 and high < node.step and node.step * node.limit == table.size
        for owner, weights in self._products if is_in_row else ():
            if (
                not weights.batch
                and volume(weights.columns) == node.limit
                and (tied := self._tied(node, weights, owner))
            ):
                return tied
        if table.dtype.bits == 4 and (group := math.gcd(node.step, _GROUP)) > 1 and table.size % group == 0:
            return _signed(_from_halves(node, group, self._store(_in_halves(table, group))), table.dtype)
        return node

    def _tied(self, gather: Gather, weights: PackedWeights, owner: int) -> Expr | None:
        """The gather from the weights' strips, if its table holds their codes, scales or zero points."""
        table, codes, (position,) = gather.buffer, weights.weights.codes, gather.indices
        width = weights.strip
        if holds_codes(table) and codes.buffer.dtype is table.dtype and volume(weights.depth) == gather.step:
            if not self._holds(table, define("", (*weights.columns, *weights.depth), codes), owner):
                return None
            offset = position // weights.in_word * width * WORD_BYTES + position % WORD_BYTES
            byte = _from_strips(gather, self._store(weights.codes, owner), offset, WORD_BYTES, width)
            return _signed(weights.code_in(byte, position), table.dtype)
        for part in filter(None, (weights.scales, weights.zeros)):
            if part.buffer.dtype.value_type is gather.dtype and part.axes[2].extent == gather.step:
                row, block = Axis("row", gather.limit), part.axes[2]
                item, strip, _, lane = part.axes
                by_row = substitute_axes(part.value, {item: 0, strip: row // width, lane: row % width})
                if self._holds(table, define("", (row, block), by_row), owner):
                    return _from_strips(gather, self._store(part, owner), position * width, 1, width)
        return None

    def _holds(self, table: Buffer, nest: Nest, owner: int) -> bool:
        values = self._folded(nest, owner)
        return np.array_equal(values, self.constants[table.name].reshape(-1).astype(values.dtype))

    def _store(self, nest: Nest, owner: int = 0) -> Buffer:
        """Equal constants are merged later, so the product's own copy takes no more room."""
        if (owner, nest) not in self._stored:
            buffer = Buffer(
                self._names.fresh("table"), (nest.buffer.size,), nest.buffer.dtype, Space.CONSTANT
            )
            self.constants[buffer.name] = self._folded(nest, owner)
            self._stored[owner, nest] = buffer
        return self._stored[owner, nest]

    def _folded(self, nest: Nest, owner: int) -> Array:
        """`owner` is the position of the program whose constants it reads."""
        return fold(nest, self._programs[owner].constants).reshape(-1)


def _packed_weights(program: Program, strip: int) -> Iterator[PackedWeights]:
    for contraction in (region.contraction for region in program.regions if region.contraction):
        with suppress(Illegal):
            yield PackedWeights.of(contraction, strip)


def _signed(code: Expr, dtype: DType) -> Expr:
    """A code of this type, from the byte that counts from the lowest one."""
    return cast(code, dtype.value_type) + dtype.lowest


def _from_strips(gather: Gather, packed: Buffer, offset: Index, lane_size: int, width: int) -> Gather:
    """The element at `offset` from the start of the row's lane. A row that the table lacks still faults."""
    row, strips = gather.position, ceil_div(upper(gather.limit), PANEL) * PANEL // width
    lanes_in_strip = upper(packed.size) // strips // lane_size
    strip, lane = apply(Op.SHR, row, int(math.log2(width))), apply(Op.AND, row, width - 1)
    exists = apply(Op.AND, apply(Op.LE, 0, row), apply(Op.LT, row, index_value(gather.limit)))
    first = where(exists, strip * lanes_in_strip + lane, -1)
    return Gather(packed, (offset,), 0, lane_size, (strips - 1) * lanes_in_strip + width, first)


def _in_halves(table: Buffer, group: int) -> Nest:
    number, byte = Axis("number", table.size // group), Axis("byte", group // 2)
    low, high = (unsigned_code(table[number * group + half + byte], table.dtype) for half in (0, group // 2))
    return define("", (number, byte), apply(Op.OR, low, apply(Op.SHL, high, 4)), Space.CONSTANT)


def _from_halves(gather: Gather, group: int, packed: Buffer) -> Expr:
    (position,), half = gather.indices, group // 2
    offset = position // group * half + position % half
    byte = Gather(packed, (offset,), 0, gather.step // 2, gather.limit, gather.position)
    return apply(Op.AND, apply(Op.SHR, byte, cast(index_value(position // half % 2 * 4), DType.U8)), 0xF)
