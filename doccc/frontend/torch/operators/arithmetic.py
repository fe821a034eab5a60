"""Pointwise operators and reductions. Operands are first promoted to the result's type."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from doccc.frontend.graph import Tensor, combine, pointwise
from doccc.frontend.ops import normalization, prefix, reductions, scalar, special, views
from doccc.frontend.torch.call import Call, Scalar, translates
from doccc.frontend.torch.operators.numbers import COMPARISONS
from doccc.ir.expr import Expr, apply, const, where
from doccc.ir.operations import Op
from doccc.ir.primitives import RowFunction
from doccc.ir.types import DType

_SAME_NAME = (
    "abs acos acosh asin asinh atan atan2 atanh cos cosh erf exp expm1 log log10 log1p log2 neg sin sinh "
    "sqrt tan tanh"
)


def _binary(*names: str) -> str:
    return " ".join(f"{name}.{overload}" for name in names for overload in ("Tensor", "Scalar"))


def _add(a: Expr, b: Expr, alpha: Expr | float = 1) -> Expr:
    return scalar.either(a, b) if a.dtype is DType.BOOL else a + b * alpha


def _divide(a: Expr, b: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor":
        return scalar.floor_divide(a, b)
    return scalar.rounding(Op.TRUNC)(a / b) if rounding_mode else a / b


def _round_to_decimals(x: Expr, decimals: int) -> Expr:
    """A float holds 100 exactly and 0.01 not, so the power of ten is never a fraction."""
    power = 10.0 ** abs(decimals)
    return scalar.rint(x * power) / power if decimals >= 0 else scalar.rint(x / power) * power


def _softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return where(scalar.less(threshold, x * beta), x, scalar.softplus(x * beta) / beta)


def _ignoring_nan(op: Op) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: where(scalar.is_nan(a), b, where(scalar.is_nan(b), a, apply(op, a, b)))


_POINTWISE: dict[str, Callable[..., Expr]] = {
    **{name: partial(apply, Op[name.upper()]) for name in _SAME_NAME.split()},
    **{name: scalar.rounding(Op[name.upper()]) for name in ("ceil", "floor", "trunc")},
    _binary("add"): _add,
    _binary("sub"): lambda a, b, alpha=1: a - b * alpha,
    _binary("rsub"): lambda a, b, alpha=1: b - a * alpha,
    _binary("mul"): lambda a, b: scalar.both(a, b) if a.dtype is DType.BOOL else a * b,
    _binary("div") + " div.Tensor_mode div.Scalar_mode": _divide,
    "floor_divide floor_divide.Scalar": scalar.floor_divide,
    _binary("fmod"): partial(apply, Op.REM),
    _binary("remainder") + " remainder.Scalar_Tensor": scalar.modulo,
    _binary("bitwise_and", "__and__"): scalar.both,
    _binary("bitwise_or", "__or__"): scalar.either,
    _binary("bitwise_xor", "__xor__"): partial(apply, Op.XOR),
    _binary("__lshift__") + " bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": partial(
        apply, Op.SHL
    ),
    _binary("__rshift__") + " bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": partial(
        apply, Op.SHR
    ),
    "bitwise_not": scalar.invert,
    "maximum max.other clamp_min clamp_min.Tensor": scalar.larger,
    "minimum min.other clamp_max clamp_max.Tensor": scalar.smaller,
    "fmax": _ignoring_nan(Op.MAX),
    "fmin": _ignoring_nan(Op.MIN),
    "pow.Tensor_Tensor pow.Scalar": scalar.power,
    "hypot": scalar.hypot,
    _binary("copysign"): scalar.copy_sign,
    "erfc special_erfc": special.erfc,
    "erfinv special_erfinv": special.erfinv,
    "special_erfcx": special.erfcx,
    "special_ndtri": special.ndtri,
    "i0 special_i0 special_modified_bessel_i0": special.modified_bessel(0, is_scaled=False),
    "special_i1 special_modified_bessel_i1": special.modified_bessel(1, is_scaled=False),
    "special_i0e": special.modified_bessel(0, is_scaled=True),
    "special_i1e": special.modified_bessel(1, is_scaled=True),
    "lgamma special_gammaln": special.lgamma,
    "digamma special_digamma special_psi": special.digamma,
    "_neg_view": partial(apply, Op.NEG),
    "square": lambda x: x * x,
    "exp2": lambda x: scalar.power(const(2, x.dtype), x),
    "round": scalar.rounding(Op.RINT),
    "round.decimals": _round_to_decimals,
    "sign": lambda x: where(scalar.is_nan(x), 0, scalar.sign(x)),
    "reciprocal": scalar.reciprocal,
    "rsqrt": scalar.rsqrt,
    "relu": scalar.relu,
    "relu6": lambda x: scalar.clamp(x, 0, 6),
    "hardtanh": scalar.clamp,
    "leaky_relu": scalar.leaky_relu,
    "elu": scalar.elu,
    "sigmoid": scalar.sigmoid,
    "silu": scalar.silu,
    "hardsigmoid": scalar.hard_sigmoid,
    "hardswish": scalar.hard_swish,
    "softplus": _softplus,
    "mish": scalar.mish,
    "gelu": lambda x, approximate="none": scalar.gelu(x, approximate),
}


# Of two operands, these round a scalar to a 16-bit type first, as they do any tensor.
_ROUND_SCALARS = {"atan2", "fmax", "fmin", "fmod", "hypot", "maximum", "minimum", "pow", "remainder"}
# These do so on the CPU alone.
_SUMS = {"add", "rsub", "sub"}


def _keeps_scalar(call: Call, position: int) -> bool:
    """Whether the operand reaches a 16-bit operator in float32, as the 70000 of `x / 70000` does."""
    if position == 0 or not call.is_scalar(position) or call.operator in _ROUND_SCALARS:
        return False
    return call.operator not in _SUMS or call.result.device.type != "cpu"


def _operand(call: Call, value: Tensor | Scalar, dtype: DType) -> Tensor | Expr:
    return const(value, dtype) if isinstance(value, int | float) else call.tensor(value, dtype)


def _promoting(
    function: Callable[..., Expr], call: Call, *operands: Tensor | Scalar, **options: Any
) -> Tensor:
    dtype = call.computed_type
    if "alpha" in options:
        operands = (*operands, options.pop("alpha"))
    promoted: list[Any] = [
        _operand(call, operand, dtype.value_type if _keeps_scalar(call, position) else dtype)
        for position, operand in enumerate(operands)
    ]
    return pointwise(partial(function, **options), *promoted, dtype=dtype)


for _operators, _function in _POINTWISE.items():
    translates(_operators)(partial(_promoting, _function))


@translates("logical_and logical_or logical_xor logical_not")
def _logical(call: Call, *operands: Tensor) -> Tensor:
    return combine(Op[call.operator.removeprefix("logical_").upper()], *(x.to(DType.BOOL) for x in operands))


@translates(_binary(*COMPARISONS))
def _compare(call: Call, a: Tensor, b: Tensor | Scalar) -> Tensor:
    dtype = call.common_type
    return pointwise(COMPARISONS[call.operator], a.to(dtype), call.tensor(b, dtype))


@translates("ldexp.Tensor")
def _ldexp(call: Call, x: Tensor, exponent: Tensor) -> Tensor:
    """In float64, where the power alone overflows only if the result does."""
    return pointwise(
        lambda a, n: a * scalar.power(const(2, a.dtype), n), x.to(DType.F64), exponent.to(DType.F64)
    )


translates("isnan")(lambda call, x: pointwise(scalar.is_nan, x))
translates("isinf")(lambda call, x: pointwise(scalar.is_inf, x))


@translates("pow.Tensor_Scalar")
def _pow(call: Call, x: Tensor, exponent: Tensor | Scalar) -> Tensor:
    if not isinstance(exponent, int | float):
        return _promoting(scalar.power, call, x, exponent)
    rounded = const(exponent, call.dtype).value if call.dtype.is_half else exponent
    return pointwise(scalar.constant_power, call.tensor(x), rounded)


@translates("clamp clamp.Tensor")
def _clamp(call: Call, x: Tensor, low: Tensor | Scalar | None, high: Tensor | Scalar | None) -> Tensor:
    dtype = call.computed_type
    x = x.to(dtype)
    for op, bound in ((Op.MAX, low), (Op.MIN, high)):
        x = x if bound is None else combine(op, x, call.tensor(bound, dtype))
    return x


@translates("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(call: Call, condition: Tensor, chosen: Tensor | Scalar, otherwise: Tensor | Scalar) -> Tensor:
    return pointwise(where, condition.to(DType.BOOL), call.tensor(chosen), call.tensor(otherwise))


translates(_binary("masked_fill"))(lambda call, x, mask, value: _where(call, mask, value, x))


def _axes(x: Tensor, dims: Any) -> list[int]:
    """No dimensions means all of them, and a scalar has none whatever is asked."""
    return [dims] if x.rank and isinstance(dims, int) else list(dims if x.rank and dims else range(x.rank))


_COMBINERS = {
    "sum": Op.ADD,
    "prod": Op.MUL,
    "amax": Op.MAX,
    "amin": Op.MIN,
    "max": Op.MAX,
    "min": Op.MIN,
    "argmax": Op.MAX,
    "argmin": Op.MIN,
    "any": Op.MAX,
    "all": Op.MIN,
    "cumsum": Op.ADD,
    "cumprod": Op.MUL,
}


@translates("sum sum.dim_IntList prod prod.dim_int amax amin max min")
def _reduce(call: Call, x: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
    combiner, axes = _COMBINERS[call.operator], _axes(x, dims)
    x = _with_extremes(x, axes) if combiner in (Op.MAX, Op.MIN) else x
    return reductions.reduce(combiner, call.tensor(x), axes, keep)


def _with_extremes(x: Tensor, axes: list[int]) -> Tensor:
    """PyTorch refuses to take the largest or the smallest of no elements, so a call that would is a fault."""
    for axis in axes:
        x = views.never_empty(x, axis)
    return x


@translates("any any.dim any.dims all all.dim all.dims")
def _any(call: Call, x: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
    axes = [] if dims == [] else _axes(x, dims)
    return reductions.reduce(_COMBINERS[call.operator], x.to(DType.BOOL), axes, keep)


@translates("mean mean.dim")
def _mean(call: Call, x: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
    return reductions.mean(call.tensor(x), _axes(x, dims), keep)


@translates("argmax argmin")
def _arg_extreme(call: Call, x: Tensor, dim: int | None, keep: bool) -> Tensor:
    if dim is not None and x.rank:
        return reductions.arg_extreme(_COMBINERS[call.operator], views.never_empty(x, dim), dim, keep)
    flat = views.never_empty(views.flatten(x), 0)
    return views.reshape(reductions.arg_extreme(_COMBINERS[call.operator], flat, 0), [1] * x.rank * keep)


@translates("max.dim min.dim")
def _extreme(call: Call, x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    return _reduce(call, x, dim, keep), _arg_extreme(call, x, dim, keep)


@translates("cumsum cumprod")
def _cumulative(call: Call, x: Tensor, dim: int) -> Tensor:
    return prefix.cumulative(_COMBINERS[call.operator], call.tensor(x), dim) if x.rank else x


@translates("logcumsumexp")
def _log_cumulative(call: Call, x: Tensor, dim: int) -> Tensor:
    return prefix.scan(RowFunction.LOGCUMSUMEXP, x, dim) if x.rank else x


@translates("cummax cummin")
def _cumulative_extreme(call: Call, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    combiner = Op.MAX if call.operator == "cummax" else Op.MIN
    return prefix.cumulative_extreme(combiner, x, dim) if x.rank else (x, call.graph.size(0))


@translates("var.correction std.correction")
def _variance(call: Call, x: Tensor, dims: Any, correction: float = 1, keepdim: bool = False) -> Tensor:
    axes = _axes(x, dims)
    squares = normalization.squared_deviations(x, axes)
    freedom = scalar.relu(scalar.number(reductions.count(x, axes), x.dtype) - correction)
    variance = pointwise(lambda total: total / freedom, squares if keepdim else views.squeeze(squares, axes))
    return combine(Op.SQRT, variance) if call.operator == "std" else variance


@translates("var_mean.correction")
def _variance_and_mean(
    call: Call, x: Tensor, dims: Any, correction: float = 1, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    axes = _axes(x, dims)
    mean = normalization.moments(x, axes)[0].to(x.dtype)
    return _variance(call, x, dims, correction, keepdim), mean if keepdim else views.squeeze(mean, axes)


@translates("linalg_vector_norm")
def _vector_norm(call: Call, x: Tensor, order: float, dims: Any, keep: bool) -> Tensor:
    x = _with_extremes(x, _axes(x, dims)) if math.isinf(order) else x
    return reductions.norm(call.tensor(x), order, _axes(x, dims), keep)


@translates("_cdist_forward")
def _distances(call: Call, a: Tensor, b: Tensor, order: float, _: Any) -> Tensor:
    return reductions.norm(
        views.unsqueeze(a.widened(), [-2]) - views.unsqueeze(b, [-3]), order, [-1], keep=False
    )


@translates("logsumexp")
def _log_sum_exp(call: Call, x: Tensor, dims: Any, keep: bool) -> Tensor:
    return reductions.log_sum_exp(call.tensor(x), _axes(x, dims), keep)


@translates("softmax.int _softmax _safe_softmax")
def _softmax(call: Call, x: Tensor, dim: int, _: Any) -> Tensor:
    return reductions.softmax(call.tensor(x), _axes(x, dim), safe=call.operator == "_safe_softmax")


@translates("log_softmax.int _log_softmax")
def _log_softmax(call: Call, x: Tensor, dim: int, _: Any) -> Tensor:
    return reductions.log_softmax(call.tensor(x), _axes(x, dim))
