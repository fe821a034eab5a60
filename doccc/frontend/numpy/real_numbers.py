"""NumPy's elementwise functions of bools, integers and floats. The operands have one type."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from doccc.frontend.ops import scalar
from doccc.ir.expr import Const, Expr, apply, cast, const, where
from doccc.ir.operations import Op
from doccc.ir.types import DType

_HALF_POWERS = (1.5, 2.5)  # those of inverse-square laws, for which a root is far quicker than a power


def power(base: Expr, exponent: Expr) -> Expr:
    if not isinstance(exponent, Const):
        return scalar.power(base, exponent)
    if abs(exponent.value) in _HALF_POWERS:
        root = scalar.sqrt(where(scalar.equal(base, -math.inf), math.inf, base))
        whole = apply(Op.ABS, scalar.constant_power(base, int(abs(exponent.value))) * root)
        return whole if exponent.value > 0 else 1 / whole
    return scalar.constant_power(base, exponent.value)


def _dividing(function: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """NumPy divides an integer by zero to zero."""

    def divided(a: Expr, b: Expr) -> Expr:
        if a.dtype.is_float:
            return function(a, b)
        is_zero = scalar.equal(b, 0)
        return where(is_zero, 0, function(a, where(is_zero, 1, b)))

    return divided


def _logical(op: Op) -> Callable[..., Expr]:
    return lambda *operands: apply(op, *(cast(x, DType.BOOL) for x in operands))


def _ordering(test: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: test(*(cast(x, DType.U8) if x.dtype is DType.BOOL else x for x in (a, b)))


def _or_on_bools(op: Op, on_bools: Op) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: apply(on_bools if a.dtype is DType.BOOL else op, a, b)


def _ignoring_nan(extreme: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: where(scalar.is_nan(a), b, where(scalar.is_nan(b), a, extreme(a, b)))


def _is_finite(x: Expr) -> Expr:
    return scalar.less(scalar.absolute(x), math.inf) if x.dtype.is_float else const(True, DType.BOOL)


def _sign(x: Expr) -> Expr:
    return scalar.sign(x) if x.dtype.lowest else scalar.smaller(x, 1)


def _cube_root(x: Expr) -> Expr:
    """One step of Newton's method makes up for the third, which no float holds."""
    root = scalar.copy_sign(apply(Op.POW, scalar.absolute(x), 1 / 3), x)
    is_plain = scalar.both(_is_finite(x), scalar.not_equal(x, 0))
    return where(is_plain, root - (root - x / (root * root)) / 3, x)


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    general = scalar.larger(a, b) + scalar.log1p(scalar.exp(-scalar.absolute(a - b)))
    return where(scalar.equal(a, b), a + math.log(2), general)


def _heaviside(x: Expr, at_zero: Expr) -> Expr:
    return where(scalar.equal(x, 0), at_zero, scalar.larger(scalar.sign(x), 0))


larger, smaller = _or_on_bools(Op.MAX, Op.OR), _or_on_bools(Op.MIN, Op.AND)

_OPERATIONS: dict[np.ufunc, Op] = {
    np.negative: Op.NEG,
    np.invert: Op.NOT,
    np.fabs: Op.ABS,
    np.exp: Op.EXP,
    np.expm1: Op.EXPM1,
    np.log: Op.LOG,
    np.log1p: Op.LOG1P,
    np.log2: Op.LOG2,
    np.log10: Op.LOG10,
    np.sqrt: Op.SQRT,
    np.sin: Op.SIN,
    np.cos: Op.COS,
    np.tan: Op.TAN,
    np.arcsin: Op.ASIN,
    np.arccos: Op.ACOS,
    np.arctan: Op.ATAN,
    np.arctan2: Op.ATAN2,
    np.sinh: Op.SINH,
    np.cosh: Op.COSH,
    np.tanh: Op.TANH,
    np.arcsinh: Op.ASINH,
    np.arccosh: Op.ACOSH,
    np.arctanh: Op.ATANH,
    np.subtract: Op.SUB,
    np.divide: Op.DIV,
    np.bitwise_and: Op.AND,
    np.bitwise_or: Op.OR,
    np.bitwise_xor: Op.XOR,
    np.left_shift: Op.SHL,
    np.right_shift: Op.SHR,
    np.equal: Op.EQ,
}

FUNCTIONS: dict[np.ufunc, Callable[..., Expr]] = {
    **{ufunc: partial(apply, op) for ufunc, op in _OPERATIONS.items()},
    np.add: _or_on_bools(Op.ADD, Op.OR),
    np.multiply: _or_on_bools(Op.MUL, Op.AND),
    np.maximum: larger,
    np.minimum: smaller,
    np.fmax: _ignoring_nan(larger),
    np.fmin: _ignoring_nan(smaller),
    np.floor_divide: _dividing(scalar.floor_divide),
    np.remainder: _dividing(scalar.modulo),
    np.fmod: _dividing(partial(apply, Op.REM)),
    np.reciprocal: lambda x: _dividing(Expr.__truediv__)(const(1, x.dtype), x),
    np.power: power,
    np.float_power: power,
    np.exp2: lambda x: apply(Op.POW, 2, x),
    np.square: lambda x: x * x,
    np.cbrt: _cube_root,
    np.positive: lambda x: x,
    np.conjugate: lambda x: x,
    np.absolute: lambda x: scalar.absolute(x) if x.dtype.lowest else x,
    np.sign: _sign,
    np.signbit: lambda x: scalar.less(apply(Op.REINTERPRET, x), 0),
    np.copysign: scalar.copy_sign,
    np.heaviside: _heaviside,
    np.hypot: scalar.hypot,
    np.logaddexp: _log_add_exp,
    np.floor: scalar.rounding(Op.FLOOR),
    np.ceil: scalar.rounding(Op.CEIL),
    np.trunc: scalar.rounding(Op.TRUNC),
    np.rint: scalar.rounding(Op.RINT),
    np.deg2rad: lambda x: x * (math.pi / 180),
    np.radians: lambda x: x * (math.pi / 180),
    np.rad2deg: lambda x: x * (180 / math.pi),
    np.degrees: lambda x: x * (180 / math.pi),
    np.not_equal: scalar.not_equal,
    np.less: _ordering(scalar.less),
    np.less_equal: _ordering(scalar.less_equal),
    np.greater: _ordering(scalar.greater),
    np.greater_equal: _ordering(scalar.greater_equal),
    np.logical_and: _logical(Op.AND),
    np.logical_or: _logical(Op.OR),
    np.logical_xor: _logical(Op.XOR),
    np.logical_not: _logical(Op.NOT),
    np.isnan: scalar.is_nan,
    np.isinf: scalar.is_inf,
    np.isfinite: _is_finite,
}
