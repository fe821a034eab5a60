"""Pointwise operators, as functions of scalar expressions. `pointwise` applies one to tensors."""

import math
from collections.abc import Callable
from functools import partial

from doccc.ir.expr import Expr, apply, cast, const, index_value, where
from doccc.ir.index import Index
from doccc.ir.operations import Op
from doccc.ir.types import DType

absolute = partial(apply, Op.ABS)
invert = partial(apply, Op.NOT)
exp = partial(apply, Op.EXP)
expm1 = partial(apply, Op.EXPM1)
log = partial(apply, Op.LOG)
log1p = partial(apply, Op.LOG1P)
sqrt = partial(apply, Op.SQRT)
tanh = partial(apply, Op.TANH)
floor = partial(apply, Op.FLOOR)
ceil = partial(apply, Op.CEIL)
rint = partial(apply, Op.RINT)
larger = partial(apply, Op.MAX)
smaller = partial(apply, Op.MIN)
both = partial(apply, Op.AND)
either = partial(apply, Op.OR)
equal = partial(apply, Op.EQ)
less = partial(apply, Op.LT)
less_equal = partial(apply, Op.LE)

_LARGEST_PRODUCT = 4


def number(index: Index, dtype: DType) -> Expr:
    """An index or a size, for arithmetic with values of `dtype`."""
    return cast(index_value(index), dtype.value_type)


def not_equal(a: Expr, b: Expr | float) -> Expr:
    return invert(equal(a, b))


def greater(a: Expr, b: Expr | float) -> Expr:
    return less(b, a)


def greater_equal(a: Expr, b: Expr | float) -> Expr:
    return less_equal(b, a)


def is_nan(x: Expr) -> Expr:
    return not_equal(x, x)


def is_inf(x: Expr) -> Expr:
    return equal(absolute(x), math.inf) if x.dtype.is_float else const(False, DType.BOOL)


def rounding(op: Op) -> Callable[[Expr], Expr]:
    """FLOOR, CEIL, TRUNC or RINT, which leave integers alone."""
    return lambda x: apply(op, x) if x.dtype.is_float else x


def sign(x: Expr) -> Expr:
    return where(less(0, x), 1, where(less(x, 0), -1, x))


def copy_sign(size: Expr, sign: Expr) -> Expr:
    return where(less(apply(Op.REINTERPRET, sign), 0), -absolute(size), absolute(size))


def clamp(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return smaller(larger(x, low), high)


def complements(fraction: Expr) -> tuple[Expr, Expr]:
    """1 - fraction and fraction, rounded so that their sum is exactly 1.

    With such weights, the blend of a whole number with itself is that number, which a cast then keeps.
    """
    rest = 1 - fraction
    return rest, 1 - rest


def reciprocal(x: Expr) -> Expr:
    return 1 / x


def rsqrt(x: Expr) -> Expr:
    return 1 / sqrt(x)


def _rounds_up(remainder: Expr, divisor: Expr) -> Expr:
    """Whether the truncated quotient lies above the exact one."""
    return either(both(less(remainder, 0), less(0, divisor)), both(less(0, remainder), less(divisor, 0)))


def modulo(a: Expr, b: Expr) -> Expr:
    """The remainder that takes the divisor's sign."""
    remainder = apply(Op.REM, a, b)
    return where(_rounds_up(remainder, b), remainder + b, remainder)


def steps_in(span: Expr, step: float) -> Expr:
    """How many elements a range has that covers `span` in steps of `step`."""
    if span.dtype.is_float:
        return larger(cast(apply(Op.CEIL, span / step), DType.I64), 0)
    size = abs(int(step))
    return (larger(span if step > 0 else -span, 0) + (size - 1)) / size


def floor_divide(a: Expr, b: Expr) -> Expr:
    """As in Python, where 1 // 0.1 is 9 although 1 / 0.1 rounds to 10."""
    remainder = apply(Op.REM, a, b)
    correction = cast(_rounds_up(remainder, b), a.dtype)
    if not a.dtype.is_float:
        return a / b - correction
    return where(equal(b, 0), a / b, rint((a - remainder) / b) - correction)


def power(base: Expr, exponent: Expr) -> Expr:
    if base.dtype.is_float:
        return apply(Op.POW, base, cast(exponent, base.dtype))
    if exponent.dtype.is_float:
        return cast(apply(Op.POW, cast(base, DType.F64), cast(exponent, DType.F64)), base.dtype)
    if base is const(2, exponent.dtype):
        return apply(Op.SHL, 1, exponent)
    # By squaring, since a double cannot hold every int64. A power that is too large wraps around.
    result: Expr = const(1, base.dtype)
    square = base
    for bit in range(int(exponent.dtype.highest).bit_length()):
        result = where(equal(both(exponent, 1 << bit), 0), result, result * square)
        square = square * square
    return where(both(less(exponent, 0), not_equal(absolute(base), 1)), 0, result)


def constant_power(base: Expr, exponent: float) -> Expr:
    if exponent in range(_LARGEST_PRODUCT + 1):
        half = constant_power(base, exponent // 2) if exponent else const(1, base.dtype)
        return half * half * base if exponent % 2 else half * half
    if base.dtype.is_float and exponent in (-2, -1):
        return 1 / constant_power(base, -exponent)
    if base.dtype.is_float and exponent in (-0.5, 0.5):
        return sqrt(base) if exponent > 0 else rsqrt(base)
    return power(base, const(exponent, DType.I64 if isinstance(exponent, int) else DType.F64))


def relu(x: Expr) -> Expr:
    return larger(x, 0)


def leaky_relu(x: Expr, slope: Expr | float) -> Expr:
    return where(less(x, 0), x * slope, x)


def thresholded_relu(x: Expr, threshold: float) -> Expr:
    return where(less(threshold, x), x, 0)


def softsign(x: Expr) -> Expr:
    return x / (1 + absolute(x))


def elu(x: Expr, alpha: float, scale: float = 1, input_scale: float = 1) -> Expr:
    return where(less(0, x), x, expm1(x * input_scale) * alpha) * scale


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def silu(x: Expr) -> Expr:
    return x * sigmoid(x)


def hard_sigmoid(x: Expr, slope: float = 1 / 6, offset: float = 0.5) -> Expr:
    return clamp(x * slope + offset, 0, 1)


def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x)


def softplus(x: Expr) -> Expr:
    return relu(x) + log1p(exp(-absolute(x)))


def mish(x: Expr) -> Expr:
    return x * tanh(softplus(x))


def gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 as a logistic function, in which nothing cancels for negative x.
        return x / (1 + exp((x + x * x * x * 0.044715) * -math.sqrt(8 / math.pi)))
    return x * 0.5 * (1 + apply(Op.ERF, x * math.sqrt(0.5)))


def hypot(a: Expr, b: Expr) -> Expr:
    """No square overflows, and a length that the type can hold, such as that of (5, 12), is exact."""
    if a.dtype is DType.F32:
        x, y = cast(a, DType.F64), cast(b, DType.F64)
        length = cast(sqrt(x * x + y * y), DType.F32)
    else:
        long = larger(absolute(a), absolute(b))
        unit = const(1, a.dtype)
        scale = where(less(2.0**500, long), 2.0**-600, where(less(long, 2.0**-500), 2.0**600, unit))
        x, y = a * scale, b * scale
        length = sqrt(x * x + y * y) / scale
    return where(either(is_inf(a), is_inf(b)), math.inf, length)
