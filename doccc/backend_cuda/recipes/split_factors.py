"""Contractions with float32's accuracy on Hopper's tensor cores, which take only narrower factors.

Each factor is stored as three bfloat16 parts that add up to it exactly. Six of the nine products of parts
are taken, and the other three lie below float32's own rounding. That costs as much as the three products of
a high and a low tf32 part, which keep one bit less and take a third more memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.recipes.common import flat_copy
from doccc.backend_cuda.recipes.deep import DeepTiles
from doccc.backend_cuda.recipes.gemv import Gemv
from doccc.backend_cuda.recipes.operands import Operands, staged_operands
from doccc.backend_cuda.recipes.warpgroup import WarpgroupProblem
from doccc.backend_cuda.recipes.warpgroup_cost import GemmSizes
from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, Expr, Space, apply, cast, where
from doccc.ir.index import Axis, upper
from doccc.ir.kinds import Contraction, is_constant
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Region, Stmt, Tile
from doccc.ir.transform import define, replace_buffers, result_of
from doccc.ir.types import DType
from doccc.schedule.recipe import Schedule

_PARTS = ("high", "middle", "low")
# From the smallest, so that little is lost when the tensor cores cut their sums short.
_TERMS = (
    ("low", "high"),
    ("high", "low"),
    ("middle", "middle"),
    ("middle", "high"),
    ("high", "middle"),
    ("high", "high"),
)
_LARGEST_PART = (2 - 2**-7) * 2.0**127  # the largest finite bfloat16
_STEP_BYTES = (64, 32)  # of one part. With wider steps the ring would have only two stages.

# Below any of these, plain multiply-adds are done before the factors could be split.
_SHALLOWEST = 64
_FEWEST_COLUMNS = 32
_FEWEST_PRODUCTS = 2_000_000

# Splitting a tall left factor is a pass over memory, which only enough columns repay.
_TALL = 4096
_FEWEST_COLUMNS_IF_TALL = 96
_FEW_ROWS, _MANY_WEIGHTS = 32, 1 << 21


@dataclass(frozen=True)
class SplitFactors(DeepTiles):
    """Weights are split when they are packed, and any other factor by a kernel of its own.

    Beside float32's rounding, the tensor cores' truncation shows at any depth, so each step is promoted.
    With `splits_late`, the library holds the weights whole, as `gemv` packs them, and each call splits them.
    """

    recipe = "warpgroup_fp32"
    needs = "float32 factors that are not rounded, and no overlapping windows over fewer than 16 channels"

    splits_late: bool = False

    @classmethod
    def operands_of(cls, region: Region, contraction: Contraction) -> Operands | None:
        if contraction.nest.multiply or contraction.nest.value.dtype is not DType.F32:
            return None
        return staged_operands(region, contraction, DType.BF16, _STEP_BYTES)

    @classmethod
    def gemm_of(cls, operands: Operands) -> GemmSizes:
        gemm = GemmSizes.of(operands)
        step_bytes, instructions = gemm.step_bytes * len(_PARTS), gemm.instructions * len(_TERMS)
        return replace(gemm, step_bytes=step_bytes, instructions=instructions)

    @classmethod
    def default(cls, problem: WarpgroupProblem) -> Self | None:
        contraction = problem.contraction
        depth, columns = upper(volume(contraction.depth)), upper(volume(contraction.columns))
        products = upper(volume(contraction.nest.all_axes))
        is_tall = upper(volume(contraction.batch + contraction.rows)) >= _TALL
        fewest_columns = _FEWEST_COLUMNS_IF_TALL if is_tall else _FEWEST_COLUMNS
        is_small = depth < _SHALLOWEST or columns < fewest_columns or products < _FEWEST_PRODUCTS
        return None if is_small or streams_weights(contraction) else super().default(problem)

    def sharing_weights_with(self, others: Sequence[Schedule[Any]]) -> Self:
        return replace(self, splits_late=True) if any(isinstance(each, Gemv) for each in others) else self

    def prepared(self, copy: Nest, chip: Chip) -> Sequence[Stmt]:
        if not (self.splits_late and copy.buffer.space is Space.CONSTANT):
            return super().prepared(copy, chip)
        whole = define("weights", copy.axes, copy.value, Space.CONSTANT)
        element = Axis("element", whole.buffer.size)
        flat = replace(whole.buffer, shape=(element.extent,))
        split = flat_copy(copy.buffer.name, [element], flat[element], copy.buffer.dtype)
        return whole, *super().prepared(split, chip)

    def stores(self, copy: Nest) -> Sequence[Nest]:
        space = Space.CONSTANT if copy.buffer.space is Space.CONSTANT else Space.LOCAL
        whole = define(f"{copy.buffer.name}_whole", copy.axes, copy.value, space)
        parts = zip(_PARTS, parts_of(result_of(whole)), strict=True)
        return [whole, *(replace(copy, buffer=_part(copy.buffer, part), value=x) for part, x in parts)]

    def main_loop(self, step: Axis, copies: Sequence[Tile], products: Sequence[Tile]) -> tuple[Stmt, ...]:
        if self.splits_late:
            copies = [_from_workspace(copy) for copy in copies]
        (left, right), (product,) = (copy.nest.buffer for copy in copies), products
        parts = [
            _with_parts(copy, {copy.nest.buffer: part, copy.nest.reads[0].buffer: part})
            for copy in copies
            for part in _PARTS
        ]
        terms = [_with_parts(product, {left: of_left, right: of_right}) for of_left, of_right in _TERMS]
        return super().main_loop(step, parts, terms)


def streams_weights(contraction: Contraction) -> bool:
    """Whether few rows of float32 meet a large run-time factor, which a split would move four times over."""
    if (
        contraction.nest.multiply
        or contraction.nest.value.dtype is not DType.F32
        or is_constant(contraction.right)
    ):
        return False
    weights = upper(volume((*contraction.batch, *contraction.columns, *contraction.depth)))
    return upper(volume(contraction.rows)) <= _FEW_ROWS and weights >= _MANY_WEIGHTS


def parts_of(value: Expr) -> tuple[Expr, Expr, Expr]:
    """The high, the middle and the low part of a float32.

    An infinity would become NaN on meeting another factor's parts, some of which are zero or differ in sign.
    So it lies in the low part, which meets only the high one, and its own high part is just its sign.
    """
    finite = where(apply(Op.LT, apply(Op.ABS, value), math.inf), value, _clamped(value, 1))
    high = cast(_clamped(finite, _LARGEST_PART), DType.BF16)  # the largest floats would round to infinity
    middle = cast(finite - high, DType.BF16)
    return high, middle, value - high - middle


def _clamped(value: Expr, limit: float) -> Expr:
    return apply(Op.MAX, apply(Op.MIN, value, limit), -limit)


def _from_workspace(copy: Tile) -> Tile:
    source = copy.nest.reads[0].buffer
    return replace(copy, body=replace_buffers(copy.body, {source.name: replace(source, space=Space.GLOBAL)}))


def _part(buffer: Buffer, part: str) -> Buffer:
    return replace(buffer, name=f"{buffer.name}_{part}")


def _with_parts(tile: Tile, parts: dict[Buffer, str]) -> Tile:
    renamed = {buffer.name: _part(buffer, part) for buffer, part in parts.items()}
    return replace(tile, body=replace_buffers(tile.body, renamed))
