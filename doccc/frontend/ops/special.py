"""Special functions, from the ones that the IR has. They are computed in float64, and rounded once."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import accumulate

from doccc.frontend.ops import scalar
from doccc.ir.expr import Expr, apply, cast, const, where
from doccc.ir.operations import Op
from doccc.ir.types import DType

_SHIFT = 8  # from which the asymptotic series are exact to float64
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, and so on
_FRACTION_FROM = 2.5  # below which 1 - erf(x) loses under four digits
_FRACTION_TERMS = 40
_NEWTON_STEPS = 3
_BESSEL_ASYMPTOTIC_FROM = 20
_BESSEL_POWERS, _BESSEL_INVERSE_POWERS = 36, 20


def _in_float64(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return wraps(function)(lambda x: cast(function(cast(x, DType.F64)), x.dtype))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant comes first."""
    result: Expr = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _scaled_tail(x: Expr) -> Expr:
    """erfc(x) exp(x^2) for a large x, by Laplace's continued fraction."""
    denominator = x
    for term in range(_FRACTION_TERMS, 0, -1):
        denominator = x + (term / 2) / denominator
    return 1 / (denominator * math.sqrt(math.pi))


@_in_float64
def erfc(x: Expr) -> Expr:
    return where(scalar.less(_FRACTION_FROM, x), _scaled_tail(x) * scalar.exp(-x * x), 1 - apply(Op.ERF, x))


@_in_float64
def erfcx(x: Expr) -> Expr:
    """erfc(x) exp(x^2)."""
    return where(scalar.less(_FRACTION_FROM, x), _scaled_tail(x), (1 - apply(Op.ERF, x)) * scalar.exp(x * x))


@_in_float64
def erfinv(y: Expr) -> Expr:
    x = _inverse_erf(scalar.absolute(y), 1 - scalar.absolute(y))
    return where(scalar.less(y, 0), -x, x)


@_in_float64
def ndtri(p: Expr) -> Expr:
    """The quantile of the standard normal distribution."""
    x = _inverse_erf(scalar.absolute(2 * p - 1), 2 * scalar.smaller(p, 1 - p)) * math.sqrt(2)
    return where(scalar.less(p, 0.5), -x, x)


def _inverse_erf(size: Expr, rest: Expr) -> Expr:
    """Winitzki's approximation, which is good to three digits, and then Newton's steps.

    `rest` is 1 - size, with the digits that this difference would lose.
    """
    shape = 0.147
    logarithm = scalar.log(rest) + scalar.log1p(size)
    middle = logarithm / 2 + 2 / (math.pi * shape)
    guess = scalar.sqrt(scalar.sqrt(middle * middle - logarithm / shape) - middle)
    x = where(scalar.less(size, 0.01), size * (math.sqrt(math.pi) / 2), guess)
    for _ in range(_NEWTON_STEPS):
        excess = where(scalar.less(size, 0.5), apply(Op.ERF, x) - size, rest - erfc(x))
        step = excess * scalar.exp(x * x) * (math.sqrt(math.pi) / 2)
        x = x - step / (1 + x * step)  # Halley's correction
    return where(scalar.equal(rest, 0), math.inf, x)


def modified_bessel(order: int, is_scaled: bool) -> Callable[[Expr], Expr]:
    """I of order 0 or 1, by its power series or its asymptotic one. A scaled one is times exp(-|x|)."""
    powers = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_BESSEL_POWERS)]
    steps = (((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, _BESSEL_INVERSE_POWERS))
    inverse_powers = list(accumulate(steps, operator.mul, initial=1.0))

    @_in_float64
    def function(x: Expr) -> Expr:
        size = scalar.absolute(x)
        near = _polynomial(x * x / 4, powers) * (size / 2 if order else 1)
        far = _polynomial(1 / size, inverse_powers) / scalar.sqrt(2 * math.pi * size)
        near, far = (near * scalar.exp(-size), far) if is_scaled else (near, far * scalar.exp(size))
        value = where(scalar.less(size, _BESSEL_ASYMPTOTIC_FROM), near, far)
        return scalar.copy_sign(value, x) if order else value

    return function


def _sine_of_turns(x: Expr) -> Expr:
    """|sin(pi x)|, which is exactly zero at whole numbers."""
    return apply(Op.SIN, scalar.absolute(x - scalar.rint(x)) * math.pi)


@_in_float64
def lgamma(x: Expr) -> Expr:
    """Stirling's series, after the recurrence has moved a small operand up. A negative one is reflected."""
    positive = where(scalar.less(x, 0), 1 - x, x)
    is_small = scalar.less(positive, _SHIFT)
    z = where(is_small, positive + _SHIFT, positive)
    rising = math.prod((positive + n for n in range(1, _SHIFT)), start=positive)
    series = (
        _polynomial(1 / (z * z), [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, start=1)]) / z
    )
    value = (z - 0.5) * (scalar.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    value = value - scalar.log(where(is_small, rising, 1))
    value = where(scalar.either(scalar.equal(positive, 1), scalar.equal(positive, 2)), 0, value)
    reflected = math.log(math.pi) - scalar.log(_sine_of_turns(x)) - value
    return where(scalar.is_inf(x), math.inf, where(scalar.less(x, 0), reflected, value))


@_in_float64
def digamma(x: Expr) -> Expr:
    positive = where(scalar.less(x, 0), 1 - x, x)
    z = positive + _SHIFT
    series = _polynomial(1 / (z * z), [b / (2 * n) for n, b in enumerate(_BERNOULLI, start=1)]) / (z * z)
    value = (
        scalar.log(z)
        - 0.5 / z
        - series
        - sum((1 / (positive + n) for n in range(1, _SHIFT)), start=1 / positive)
    )
    fraction = x - scalar.rint(x)
    reflected = where(
        scalar.equal(fraction, 0), math.nan, value - math.pi / apply(Op.TAN, fraction * math.pi)
    )
    return where(scalar.less(x, 0), reflected, value)
