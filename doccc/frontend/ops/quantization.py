"""Quantization, and products of quantized tensors. `passes/quantization` turns these into sums of bytes.

Scales and zero points come in shapes that broadcast to their tensor.
"""

import math
from collections.abc import Iterable

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.ops import reductions, scalar, views
from doccc.ir.codes import Rounding, decoded, encoded
from doccc.ir.expr import Expr, apply, cast, where
from doccc.ir.operations import Op
from doccc.ir.types import LARGEST_FLOAT8, DType

Bounds = tuple[float, float]
"""The lowest and the highest code."""

_E4M3_OVERFLOW = 464  # halfway from its largest value to the one that would come next


def rounded(steps: Tensor, zero: Tensor | None, dtype: DType, bounds: Bounds | None = None) -> Tensor:
    """The codes nearest to `steps`, which are values over their scale. `bounds` narrows their range."""

    def code(step: Expr, offset: Expr) -> Expr:
        if bounds is None:
            return encoded(step, offset, dtype)
        return Rounding(step, cast(offset, step.dtype), *bounds, dtype.value_type).code

    return pointwise(code, steps, zero or steps.graph.full((), 0, dtype), dtype=dtype)


def to_float8(x: Tensor, dtype: DType, saturates: bool) -> Tensor:
    """What is too large becomes the largest finite value, or else an infinity if there is one, or a NaN."""

    def code(value: Expr) -> Expr:
        value, largest = cast(value, DType.F32), LARGEST_FLOAT8[dtype]
        if dtype is DType.E5M2 and saturates:
            value = scalar.clamp(value, -largest, largest)
        elif dtype is DType.E4M3 and not saturates:
            value = where(scalar.less(_E4M3_OVERFLOW, apply(Op.ABS, value)), math.nan, value)
        return cast(value, dtype)

    return pointwise(code, x, dtype=dtype)


def quantize(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    return rounded(x / scale, zero, dtype)


def dequantize(codes: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType | None = None) -> Tensor:
    """In the scale's type, unless `dtype` gives another."""
    values = pointwise(decoded, codes, zero or codes.graph.full((), 0, codes.dtype), scale, dtype=scale.dtype)
    return values.to(dtype or scale.dtype)


def centred(codes: Tensor, zero: Tensor | None) -> Tensor:
    """`codes - zero` in int32."""
    if zero is None:
        return codes.to(DType.I32)
    return pointwise(lambda code, offset: cast(code, DType.I32) - cast(offset, DType.I32), codes, zero)


def extremes(x: Tensor, axes: Iterable[int]) -> tuple[Tensor, Tensor]:
    """The ends of the range that holds zero and all values along `axes`, which are kept."""
    reduced = list(axes)
    least, most = (reductions.reduce(op, x, reduced, keep=True).widened() for op in (Op.MIN, Op.MAX))
    return pointwise(scalar.smaller, least, 0), pointwise(scalar.larger, most, 0)


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Unsigned bytes that span the range of `x` and zero, with their scale and zero point."""
    least, most = (views.reshape(end, ()) for end in extremes(x, range(x.rank)))
    scale = pointwise(lambda width: where(scalar.equal(width, 0), 1, width / DType.U8.highest), most - least)
    zero = rounded(pointwise(lambda low, step: -low / step, least, scale), None, DType.U8)
    return quantize(x, scale, zero, DType.U8), scale, zero
