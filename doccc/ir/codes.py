"""Quantization as ordinary IR. A code is a narrow number that stands for (code - zero) * scale.

The front ends and the quantizer build these two expressions, and `passes/quantization` takes them apart.
"""

from __future__ import annotations

from dataclasses import dataclass

from doccc.ir.expr import Apply, Const, Expr, Load, apply, cast, const, where
from doccc.ir.operations import ROUNDINGS, Op
from doccc.ir.products import BYTES
from doccc.ir.types import LARGEST_FLOAT8, DType


def code_type(value: Expr) -> DType | None:
    """The type that stores `value` exactly, if that is a byte or an 8-bit float."""
    match value:
        case _ if value.dtype in BYTES:
            return value.dtype
        case Load() if value.buffer.dtype.is_float8:
            return value.buffer.dtype
        case Apply(op=op):
            return next((dtype for dtype in LARGEST_FLOAT8 if ROUNDINGS[dtype] is op), None)
    return None


def decoded(code: Expr, zero: Expr, scale: Expr) -> Expr:
    """The value that `code` stands for. The difference is exact: float32 holds any of two 16-bit codes."""
    exact = DType.F32 if code.dtype.size <= 2 or code.dtype.is_float else DType.I32
    return cast(cast(code, exact) - cast(zero, exact), scale.dtype) * scale


def encoded(steps: Expr, zero: Expr, dtype: DType) -> Expr:
    """The code nearest to `steps`, which is a value over its scale."""
    return Rounding(steps, cast(zero, steps.dtype), dtype.lowest, dtype.highest, dtype.value_type).code


@dataclass(frozen=True)
class Rounding:
    """`rint(steps) + zero`, kept between `low` and `high`, as an integer of `dtype`. A NaN gives `low`."""

    steps: Expr
    zero: Expr
    low: float
    high: float
    dtype: DType

    @property
    def code(self) -> Expr:
        level = apply(Op.RINT, self.steps) + self.zero
        at_least_low = where(apply(Op.LT, self.low, level), level, self.low)
        return cast(apply(Op.MIN, at_least_low, self.high), self.dtype)

    @staticmethod
    def of(code: Expr) -> Rounding | None:
        """The inverse of `code`."""
        match code:
            case Apply(op=Op.CAST, arguments=(Apply(op=Op.MIN, arguments=(choice, Const(value=high))),)):
                pass
            case _:
                return None
        match choice.operands:
            case (_, Apply(op=Op.RINT, arguments=(steps,)), Const(value=low)):
                zero: Expr = const(0, steps.dtype)
            case (_, Apply(op=Op.ADD, arguments=(Apply(op=Op.RINT) as whole, zero)), Const(value=low)):
                (steps,) = whole.arguments
            case _:
                return None
        found = Rounding(steps, zero, low, high, code.dtype)
        fits = code.dtype.is_integer and code.dtype.lowest <= low <= high <= code.dtype.highest
        return found if fits and low % 1 == high % 1 == 0 and found.code is code else None
