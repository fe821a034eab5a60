"""The online softmax of flash attention, which takes a row's keys one block at a time.

Each row keeps the largest logit that it has met, and weighs a block's keys against that. Where a block raises
the maximum, all that the row has summed so far is scaled down to match. No weight ever exceeds 1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from doccc.ir.addressing import Guard, guard_of
from doccc.ir.expr import Buffer, Expr, Load, apply, cast, const
from doccc.ir.index import Axis
from doccc.ir.kinds import Attention
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import define, map_loads, result_of
from doccc.ir.types import DType
from doccc.schedule.tiling import Span, tiled


def lowest_maximum(dtype: DType) -> float:
    """A row maximum stays finite, so that masked keys weigh exp(-inf) rather than exp(-inf + inf)."""
    return float(np.finfo(dtype.numpy).min)


def softmax_weight(logit: Expr, row_max: Expr, scale: float) -> Expr:
    """The scale comes after the subtraction, which is then exact for logits that are large and close."""
    return apply(Op.EXP, (logit - row_max) * scale)


def epilogue_after(attention: Attention, row_max: Expr, scale: float) -> list[Nest]:
    """The epilogue, given the maximum that the sums were last weighed against."""

    def rule(read: Load) -> Expr:
        return row_max * scale if read.buffer.name == attention.shift.name else read

    return [map_loads(nest, rule) for nest in attention.epilogue]


class SoftmaxStep(NamedTuple):
    """The nests for one block of keys, in order. A recipe puts its own nests between them.

    `weights` are not normalized. They are added to the total, but the recipe applies them to the values.
    """

    save_maximum: Nest
    raise_maximum: tuple[Nest, ...]
    weights: Nest
    update_accumulators: tuple[Nest, ...]


@dataclass(frozen=True)
class OnlineSoftmax:
    """For a tile's `row` axis, and a block's `key` axis. `total` has the sum of each row's weights.

    With `reduces_in_place`, a block's keys are reduced straight into the running maximum and total, which
    saves registers. Otherwise they are reduced apart, and can share a loop with the nest that makes them.
    The logits and their maxima are yet to be multiplied by `scale`.
    """

    row: Axis
    key: Axis
    total: Buffer
    reduces_in_place: bool
    scale: float

    @property
    def row_max(self) -> Buffer:
        return replace(self.total, name="row_max")

    @property
    def start(self) -> Nest:
        dtype = self.row_max.dtype
        return Nest((self.row,), self.row_max, (self.row,), const(lowest_maximum(dtype), dtype))

    def epilogue(self, attention: Attention, spans: Sequence[Span]) -> list[Nest]:
        """Of one tile, once it has met all of its keys."""
        return tiled(epilogue_after(attention, self.row_max[self.row], self.scale), spans)

    def step(
        self,
        logit: Expr,
        running: Mapping[Buffer, tuple[Axis, ...]],
        has_row: Guard = (),
        has_key: Guard = (),
    ) -> SoftmaxStep:
        """`running` has the axes of each sum that goes on from block to block. Guards skip a tile's tails."""
        row, key, row_max = self.row, self.key, self.row_max[self.row]

        def for_rows(nest: Nest) -> Nest:
            return replace(nest, guard=has_row)

        def for_keys(nest: Nest) -> Nest:
            return replace(nest, guard=guard_of((*has_row, *has_key)))

        def accumulated(buffer: Buffer, value: Expr, combiner: Op) -> list[Nest]:
            if self.reduces_in_place:
                return [for_keys(Nest((row,), buffer, (row,), value, (key,), combiner, accumulates=True))]
            block = define(f"{buffer.name}_block", (row,), value, over=(key,), combiner=combiner)
            combined = Nest((row,), buffer, (row,), apply(combiner, buffer[row], result_of(block)))
            return [for_keys(block), for_rows(combined)]

        before = for_rows(define("before", (row,), row_max))
        scale = for_rows(define("scale", (row,), softmax_weight(result_of(before), row_max, self.scale)))
        weights = for_keys(define("exponentials", (row, key), softmax_weight(logit, row_max, self.scale)))
        rescaled = [
            for_rows(
                Nest(axes, accumulator, axes, accumulator[axes] * cast(result_of(scale), accumulator.dtype))
            )
            for accumulator, axes in running.items()
        ]
        totals = [nest for nest in rescaled if nest.axes == (row,)]
        results = [nest for nest in rescaled if nest.axes != (row,)]
        raising = (*accumulated(self.row_max, logit, Op.MAX), scale, *totals)
        updates = (*accumulated(self.total, result_of(weights), Op.ADD), *results)
        return SoftmaxStep(before, raising, weights, updates)
