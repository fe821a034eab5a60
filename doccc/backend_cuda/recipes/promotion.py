"""Keeps a long product from drifting, by adding up each step along its depth in an accumulator of its own.

One accumulator errs a little with each addition, and tensor cores always err towards zero. A step's own sums
stay small, and are then promoted: added to the running sums with ordinary rounding.
"""

import math
from dataclasses import dataclass, replace

from doccc.backend_cuda.recipes.common import filled
from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, apply, where
from doccc.ir.index import Axis, Index, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import define, result_of
from doccc.ir.types import DType

# The depth over which one accumulator drifts about as much as the factors' own precision allows.
_DEEPEST = {DType.F32: 2048, DType.TF32: 1 << 16, DType.F16: 1 << 17, DType.BF16: 1 << 17}
_MOST_PLAIN_STEPS = 256


def would_drift(product: Nest) -> bool:
    """Whether a sum of products is too deep for one accumulator."""
    return upper(volume(product.over)) > _DEEPEST.get(product.multiply or product.value.dtype, math.inf)


@dataclass(frozen=True)
class Promotion:
    """For the running `accumulator` over `axes`, in a loop of `steps`."""

    accumulator: Buffer
    axes: tuple[Axis, ...]
    steps: Index

    @property
    def step_accumulator(self) -> Buffer:
        """What each step's products are added to."""
        return replace(self.accumulator, name=f"{self.accumulator.name}_step")

    @property
    def start(self) -> Nest:
        return filled(self.step_accumulator, self.axes, 0)

    @property
    def end_of_step(self) -> tuple[Nest, ...]:
        """Over many steps the promotions would drift too. Each then leaves its rounding error in the step's
        accumulator for the next to add, which is Kahan's summation with no further registers."""
        axes, old, step = self.axes, self.accumulator[self.axes], self.step_accumulator[self.axes]
        if upper(self.steps) <= _MOST_PLAIN_STEPS:
            return Nest(axes, self.accumulator, axes, old + step), self.start
        new = define(f"{self.accumulator.name}_promoted", axes, old + step)
        is_finite = apply(Op.LT, apply(Op.ABS, result_of(new)), math.inf)
        error = where(is_finite, step - (result_of(new) - old), 0)
        return (
            new,
            Nest(axes, self.step_accumulator, axes, error),
            Nest(axes, self.accumulator, axes, result_of(new)),
        )
