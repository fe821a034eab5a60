"""The layout in which kernels read quantized weights. It depends on the target, but on no schedule.

Columns go in panels, and those of a panel in strips. For each step of the depth, a strip has one 32-bit word
for each of its columns: four 8-bit codes, or eight 4-bit ones, of which the first four are the low halves of
the bytes. Codes count from the lowest one, and so are unsigned, unless they are 8-bit floats. Scales and zero
points lie in the same strips, one for each block.

A CPU's strip is a whole panel. A GPU's is narrower, so that a block's part of a panel also lies together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from doccc.ir.addressing import atoms_of, dims_in, extents, ravel, volume
from doccc.ir.expr import Apply, Expr, Load, Space, apply, cast, gather, index_value
from doccc.ir.index import Axis, Index, Quotient, ceil_div, upper
from doccc.ir.kinds import Contraction
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Region
from doccc.ir.quantized import Quantized, looked_up, quantized_weights, unsigned_code
from doccc.ir.transform import define
from doccc.ir.traversal import accesses, axes_in, indices_in, postorder, substitute_axes
from doccc.ir.types import DType
from doccc.schedule.legality import Illegal, require
from doccc.schedule.problems import Chip, ContractionProblem
from doccc.schedule.tiling import Span, tiled_operand

PANEL = 32
UNIT = 32  # The depth is padded to a multiple of this.
WORD_BYTES = 4
_LEAST_BLOCK = 8  # one word of 4-bit codes


@dataclass(frozen=True)
class Weight:
    """One weight, as it is read from the packed buffers."""

    level: Expr
    zero: Expr | float
    scale: Expr

    @property
    def value(self) -> Expr:
        return (self.level - self.zero) * self.scale


@dataclass(frozen=True)
class PackedWeights:
    """Quantized weights, and the nests that pack them. `block` elements of the depth share a scale."""

    weights: Quantized
    batch: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    depth: tuple[Axis, ...]
    block: int
    strip: int

    @staticmethod
    def of(contraction: Contraction, strip: int = PANEL) -> "PackedWeights":
        """Raises Illegal unless the right factor dequantizes weights that can be packed."""
        value, columns, depth = contraction.right, contraction.columns, contraction.depth
        weights = quantized_weights(contraction)
        if weights is None:
            raise Illegal("it needs quantized weights")
        batch = tuple(axis for axis in contraction.batch if axis in axes_in(value))
        indices = (index for node in postorder(value) for index in indices_in(node))
        require(not dims_in(*indices, *extents((*batch, *columns, *depth))), "its weights have an open size")
        require(weights.bits == 4 or not weights.has_codebook, "only 4-bit codes can have a codebook")
        shared = weights.scale if weights.zero is None else weights.scale * weights.zero
        # Failing the region's own order, the axes along which a scale is shared go last.
        for order in (depth, tuple(sorted(depth, key=lambda axis: axis not in axes_in(shared)))):
            if block := _block_of(shared, order):
                return PackedWeights(weights, batch, columns, order, block, strip)
        raise Illegal(f"its scales must each serve a multiple of {_LEAST_BLOCK} neighbours along the depth")

    @property
    def dtype(self) -> DType:
        """Of a packed code."""
        given = self.weights.codes.buffer.dtype
        return given if given.is_float8 else DType.U4 if given.bits == 4 else DType.U8

    @property
    def in_word(self) -> int:
        return 8 * WORD_BYTES // self.weights.bits

    @property
    def padded_depth(self) -> int:
        return ceil_div(upper(volume(self.depth)), UNIT) * UNIT

    @property
    def panel_count(self) -> int:
        return ceil_div(upper(volume(self.columns)), PANEL)

    @property
    def nests(self) -> tuple[Nest, ...]:
        return tuple(nest for nest in (self.codes, self.scales, self.zeros, self.levels) if nest)

    @cached_property
    def codes(self) -> Nest:
        step, byte = Axis("word", self.padded_depth // self.in_word), Axis("byte", WORD_BYTES)
        given = self.weights.codes
        code = given if self.dtype.is_float8 else unsigned_code(given, given.buffer.dtype)
        first = step * self.in_word + byte
        value = self._at(code, first)
        if self.weights.bits == 4:
            value = apply(Op.OR, value, apply(Op.SHL, self._at(code, first + WORD_BYTES), 4))
        (item, strip, lane), stored = self._axes, self.dtype if self.dtype.is_float8 else DType.U8
        return define("codes", (item, strip, step, lane, byte), value, Space.CONSTANT, stored)

    @cached_property
    def scales(self) -> Nest:
        return self._for_each_block("scales", self.weights.scale)

    @cached_property
    def zeros(self) -> Nest | None:
        return None if self.weights.zero is None else self._for_each_block("zeros", self.weights.zero)

    @cached_property
    def levels(self) -> Nest | None:
        """The codebook, if the codes need one."""
        if not self.weights.has_codebook:
            return None
        code = Axis("code", len(self.weights.levels))
        return define("levels", (code,), looked_up(index_value(code), self.weights.levels), Space.CONSTANT)

    def at(self, batch: Span, column: Index, position: Index) -> Weight:
        """The weight at this position of the depth. `batch` may have axes that the weights lack."""
        item = ravel([batch.mapping[axis] for axis in self.batch], extents(self.batch))
        strip, lane = column // self.strip, column % self.strip

        def of_block(part: Nest) -> Expr:
            return cast(part.buffer[item, strip, position // self.block, lane], DType.F32)

        byte = self.codes.buffer[item, strip, position // self.in_word, lane, position % WORD_BYTES]
        code, centre = self.code_in(byte, position), self.weights.centre or 0
        level = gather(self.levels.buffer, (0,), 0, code) if self.levels else cast(code, DType.F32)
        return Weight(level, of_block(self.zeros) + centre if self.zeros else centre, of_block(self.scales))

    def tile_arguments(self, summed: int, **choices: Index) -> tuple[tuple[str, tuple[Index, ...]], ...]:
        """For a microkernel that scales its sums after each `summed` elements of the depth."""
        layout = {
            "bits": self.weights.bits,
            "centre": self.weights.centre or 0,
            "share": self.block // summed,
        }
        return tuple((name, (value,)) for name, value in (choices | layout).items())

    def code_in(self, byte: Expr, position: Index) -> Expr:
        """The code at this position of the depth, out of the byte that holds it."""
        if self.weights.bits == 8:
            return byte
        shift = cast(index_value(position // WORD_BYTES % 2 * 4), DType.U8)
        return apply(Op.AND, apply(Op.SHR, byte, shift), 0xF)

    @property
    def _axes(self) -> tuple[Axis, Axis, Axis]:
        strips = self.panel_count * PANEL // self.strip
        return Axis("item", volume(self.batch)), Axis("number", strips), Axis("lane", self.strip)

    def _at(self, value: Expr, position: Index) -> Expr:
        item, strip, lane = self._axes
        spans = [Span(self.batch, item), Span.tile(self.columns, strip, lane), Span(self.depth, position)]
        return tiled_operand(value, spans)

    def _for_each_block(self, name: str, value: Expr) -> Nest:
        """Stored as narrow as the model has it."""
        if isinstance(value, Apply) and value.op is Op.CAST and value.operands[0].dtype.size == 1:
            value = value.operands[0]
        is_half = isinstance(value, Load) and value.buffer.dtype.is_half
        dtype = accesses(value)[0].buffer.dtype if is_half else value.dtype
        (item, strip, lane), block = self._axes, Axis("block", ceil_div(self.padded_depth, self.block))
        axes = (item, strip, block, lane)
        return define(name, axes, self._at(value, block * self.block), Space.CONSTANT, dtype)


@dataclass(frozen=True)
class PackedProblem(ContractionProblem[Chip]):
    packed: PackedWeights

    @classmethod
    def of(cls, region: Region, chip: Chip, strip: int = PANEL) -> Self:
        contraction = region.contraction
        if contraction is None:
            raise Illegal("it needs a contraction")
        packed = PackedWeights.of(contraction, strip)
        require(not contraction.has_gather, "it cannot take an operand that is gathered")
        require(upper(volume(contraction.nest.all_axes)), "it cannot take an empty contraction")
        contraction = replace(contraction, nest=replace(contraction.nest, over=packed.depth))
        return cls(region, chip, contraction, packed)

    @property
    def row_count(self) -> int:
        return upper(volume(self.contraction.rows))


def _block_of(shared: Expr, depth: Sequence[Axis]) -> int:
    """The most neighbouring elements of the depth for which `shared` is the same. Zero if too few are."""
    size = upper(volume(depth))
    if axes_in(shared).isdisjoint(depth):
        return ceil_div(size, UNIT) * UNIT

    def at(position: Index) -> Expr:
        return substitute_axes(shared, Span(tuple(depth), position).mapping)

    def is_block(length: int) -> bool:
        inner = Axis("inner", length)
        return inner not in axes_in(at(Axis("outer", ceil_div(size, length)) * length + inner))

    indices = (index for node in postorder(at(Axis("position", size))) for index in indices_in(node))
    divisors = {upper(atom.right) for atom in atoms_of(*indices) if isinstance(atom, Quotient)}
    lengths = divisors | {math.gcd(divisor, size) for divisor in divisors}
    return max((length for length in lengths if length % _LEAST_BLOCK == 0 and is_block(length)), default=0)
