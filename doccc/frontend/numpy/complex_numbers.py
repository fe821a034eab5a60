"""NumPy's elementwise functions of complex numbers, in terms of their parts."""

import math
from collections.abc import Callable

import numpy as np

from doccc.frontend.numpy.values import Element
from doccc.frontend.ops import scalar
from doccc.ir.expr import Const, Expr, apply, const, where
from doccc.ir.fourier import ComplexValue
from doccc.ir.operations import Op

_LARGEST_MULTIPLIED_POWER = 100  # as in NumPy


def _is_zero(part: Expr) -> bool:
    """Whether a number is plainly real or plainly imaginary, which spares half of the arithmetic."""
    return isinstance(part, Const) and part.value == 0


def _chosen(condition: Expr, a: ComplexValue, b: ComplexValue) -> ComplexValue:
    return ComplexValue(where(condition, a.real, b.real), where(condition, a.imag, b.imag))


def _constant(value: complex, like: ComplexValue) -> ComplexValue:
    return ComplexValue(const(value.real, like.real.dtype), const(value.imag, like.real.dtype))


def multiply(a: ComplexValue, b: ComplexValue) -> ComplexValue:
    for x, y in ((a, b), (b, a)):
        if _is_zero(y.imag):
            return ComplexValue(x.real * y.real, x.imag if _is_zero(x.imag) else x.imag * y.real)
    return a * b


def divide(a: ComplexValue, b: ComplexValue) -> ComplexValue:
    """Smith's method, in which no square overflows."""
    if _is_zero(b.imag):
        return ComplexValue(a.real / b.real, a.imag / b.real)
    is_steep = scalar.less(scalar.absolute(b.real), scalar.absolute(b.imag))
    a, b = _chosen(is_steep, a.times_i, a), _chosen(is_steep, b.times_i, b)
    ratio = where(scalar.equal(b.real, 0), 0, b.imag / b.real)
    scale = b.real + b.imag * ratio
    return ComplexValue((a.real + a.imag * ratio) / scale, (a.imag - a.real * ratio) / scale)


def absolute(z: ComplexValue) -> Expr:
    return scalar.hypot(z.real, z.imag)


def angle(z: ComplexValue) -> Expr:
    return apply(Op.ATAN2, z.imag, z.real)


def exp(z: ComplexValue) -> ComplexValue:
    length = scalar.exp(z.real)
    imag = where(scalar.equal(z.imag, 0), z.imag, length * apply(Op.SIN, z.imag))
    return ComplexValue(length * apply(Op.COS, z.imag), imag)


def log(z: ComplexValue) -> ComplexValue:
    return ComplexValue(scalar.log(absolute(z)), angle(z))


def sqrt(z: ComplexValue) -> ComplexValue:
    larger = scalar.sqrt(absolute(z) * 0.5 + scalar.absolute(z.real) * 0.5)
    smaller = where(scalar.equal(larger, 0), 0, scalar.absolute(z.imag) / (larger * 2))
    root = _chosen(scalar.less(z.real, 0), ComplexValue(smaller, larger), ComplexValue(larger, smaller))
    return ComplexValue(root.real, scalar.copy_sign(root.imag, z.imag))


def power(base: ComplexValue, exponent: ComplexValue) -> ComplexValue:
    count = exponent.real.value if isinstance(exponent.real, Const) and _is_zero(exponent.imag) else math.nan
    if count % 1 == 0 and abs(count) < _LARGEST_MULTIPLIED_POWER:
        whole = _repeated(base, int(abs(count)))
        return whole if count >= 0 else divide(_constant(1, base), whole)
    zero, one = _constant(0, base), _constant(1, base)
    at_zero = _chosen(equal(exponent, zero), one, zero)
    return _chosen(equal(base, zero), at_zero, exp(multiply(log(base), exponent)))


def _repeated(z: ComplexValue, count: int) -> ComplexValue:
    if count < 2:
        return z if count else _constant(1, z)
    half = _repeated(z, count // 2)
    return half * half * z if count % 2 else half * half


def equal(a: ComplexValue, b: ComplexValue) -> Expr:
    return scalar.both(scalar.equal(a.real, b.real), scalar.equal(a.imag, b.imag))


def cosh(z: ComplexValue) -> ComplexValue:
    real = apply(Op.COSH, z.real) * apply(Op.COS, z.imag)
    return ComplexValue(real, apply(Op.SINH, z.real) * apply(Op.SIN, z.imag))


def sinh(z: ComplexValue) -> ComplexValue:
    real = apply(Op.SINH, z.real) * apply(Op.COS, z.imag)
    return ComplexValue(real, apply(Op.COSH, z.real) * apply(Op.SIN, z.imag))


def tanh(z: ComplexValue) -> ComplexValue:
    """By the addition theorem, whose terms stay finite."""
    along, across = scalar.tanh(z.real), apply(Op.TAN, z.imag)
    return divide(ComplexValue(along, across), ComplexValue(const(1, along.dtype), along * across))


def _over_i(z: ComplexValue) -> ComplexValue:
    return ComplexValue(z.imag, -z.real)


def _in_either_part(test: Callable[[Expr], Expr]) -> Callable[[ComplexValue], Expr]:
    return lambda z: scalar.either(test(z.real), test(z.imag))


FUNCTIONS: dict[np.ufunc, Callable[..., Element]] = {
    np.add: ComplexValue.__add__,
    np.subtract: ComplexValue.__sub__,
    np.multiply: multiply,
    np.divide: divide,
    np.power: power,
    np.float_power: power,
    np.negative: lambda z: ComplexValue(-z.real, -z.imag),
    np.positive: lambda z: z,
    np.conjugate: lambda z: z.conjugate,
    np.square: lambda z: z * z,
    np.reciprocal: lambda z: divide(_constant(1, z), z),
    np.absolute: absolute,
    np.rint: lambda z: ComplexValue(scalar.rint(z.real), scalar.rint(z.imag)),
    np.exp: exp,
    np.log: log,
    np.log2: lambda z: log(z).scaled(1 / math.log(2)),
    np.log10: lambda z: log(z).scaled(1 / math.log(10)),
    np.sqrt: sqrt,
    np.cosh: cosh,
    np.sinh: sinh,
    np.tanh: tanh,
    np.cos: lambda z: cosh(z.times_i),
    np.sin: lambda z: _over_i(sinh(z.times_i)),
    np.tan: lambda z: _over_i(tanh(z.times_i)),
    np.equal: equal,
    np.not_equal: lambda a, b: scalar.invert(equal(a, b)),
    np.isnan: _in_either_part(scalar.is_nan),
    np.isinf: _in_either_part(scalar.is_inf),
    np.isfinite: lambda z: scalar.both(*(scalar.less(scalar.absolute(part), math.inf) for part in z)),
}
