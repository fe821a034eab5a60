"""Pointwise operators and reductions."""

import math
from collections.abc import Callable
from functools import partial, reduce

from doccc.frontend.graph import Tensor, combine, pointwise
from doccc.frontend.onnx.loading import element_type
from doccc.frontend.onnx.node import TRANSLATIONS, Node, translates
from doccc.frontend.ops import indexing, prefix, quantization, reductions, scalar, views
from doccc.frontend.sizes import axis_of, fixed, require
from doccc.ir.expr import Expr, apply, const
from doccc.ir.index import is_nonnegative
from doccc.ir.operations import Op
from doccc.ir.primitives import RowFunction
from doccc.ir.types import DType

_SAME_NAME = (
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Expm1 Floor Log Log1p Mul "
    "Neg Not Or Sin Sinh Sqrt Sub Tan Tanh Xor"
)

# Each function takes the node's inputs, and then the attributes named here.
_POINTWISE: dict[str, tuple[Callable[..., Expr], str]] = {
    **{name: (partial(apply, Op[name.upper()]), "") for name in _SAME_NAME.split()},
    **{f"Bitwise{name}": (partial(apply, Op[name.upper()]), "") for name in ("And", "Not", "Or", "Xor")},
    "Celu": (lambda x, alpha: scalar.elu(x, alpha, 1, 1 / alpha), "alpha"),
    "Elu": (scalar.elu, "alpha"),
    "Equal": (scalar.equal, ""),
    "Greater": (scalar.greater, ""),
    "GreaterOrEqual": (scalar.greater_equal, ""),
    "HardSigmoid": (scalar.hard_sigmoid, "alpha beta"),
    "HardSwish": (scalar.hard_swish, ""),
    "IsNaN": (scalar.is_nan, ""),
    "LeakyRelu": (scalar.leaky_relu, "alpha"),
    "Less": (scalar.less, ""),
    "LessOrEqual": (scalar.less_equal, ""),
    "Mish": (scalar.mish, ""),
    "PRelu": (scalar.leaky_relu, ""),
    "Reciprocal": (scalar.reciprocal, ""),
    "Relu": (scalar.relu, ""),
    "Round": (scalar.rint, ""),
    "Selu": (scalar.elu, "alpha gamma"),
    "Sigmoid": (scalar.sigmoid, ""),
    "Sign": (scalar.sign, ""),
    "Softplus": (scalar.softplus, ""),
    "Softsign": (scalar.softsign, ""),
    "ThresholdedRelu": (scalar.thresholded_relu, "alpha"),
}


@translates(*_POINTWISE)
def _pointwise(node: Node, *inputs: Tensor) -> Tensor:
    function, attributes = _POINTWISE[node.operator]
    require(node.operator != "Erf" or inputs[0].dtype.is_float, "it is defined only for floats")
    return pointwise(function, *inputs, *map(node.get, attributes.split()))


@translates("Gelu")
def _gelu(node: Node, x: Tensor) -> Tensor:
    return pointwise(partial(scalar.gelu, approximate=node.choice("approximate", "none", "tanh")), x)


@translates("Max", "Min", "Sum", "Mean")
def _variadic(node: Node, first: Tensor, *others: Tensor) -> Tensor:
    op = {"Max": Op.MAX, "Min": Op.MIN}.get(node.operator, Op.ADD)
    result = reduce(partial(combine, op), others, first.widened())
    return (result / (1 + len(others)) if node.operator == "Mean" else result).to(first.dtype)


@translates("Mod")
def _mod(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if node.get("fmod"):
        return combine(Op.REM, a, b)
    result = pointwise(scalar.modulo, a, b)
    if a.dtype is not DType.I64 or node.graph.known(result) is not None:
        return result
    # The index algebra has this remainder, so one of sizes stays a size whatever the dividend's sign.
    dividends, divisors = (node.graph.sizes(views.expand(x, result.shape)) for x in (a, b))
    if not (dividends and divisors and all(is_nonnegative(divisor - 1) for divisor in divisors)):
        return result
    remainders = [dividend % divisor for dividend, divisor in zip(dividends, divisors, strict=True)]
    return views.reshape(views.vector_of(node.graph, remainders), result.shape)


@translates("Pow")
def _pow(node: Node, base: Tensor, exponent: Tensor) -> Tensor:
    value = node.graph.known(exponent) if all(size == 1 for size in exponent.shape) else None
    if value is None:
        return pointwise(scalar.power, base, exponent, dtype=base.dtype)
    return views.expand(pointwise(scalar.constant_power, base, value.item()), exponent.shape)


@translates("BitShift")
def _bit_shift(node: Node, x: Tensor, count: Tensor) -> Tensor:
    return combine(Op.SHL if node.choice("direction", "LEFT", "RIGHT") == "LEFT" else Op.SHR, x, count)


@translates("IsInf")
def _is_inf(node: Node, x: Tensor) -> Tensor:
    signs = [s for s, name in ((1, "detect_positive"), (-1, "detect_negative")) if node.get(name)]
    nothing: Expr = const(False, DType.BOOL)
    return pointwise(
        lambda v: reduce(scalar.either, (scalar.equal(v, s * math.inf) for s in signs), nothing), x
    )


@translates("Clip")
def _clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    for op, bound in ((Op.MAX, low or node.get("min")), (Op.MIN, high or node.get("max"))):
        x = x if bound is None else combine(op, x, bound)
    return x


@translates("Cast", "CastLike")
def _cast(node: Node, x: Tensor, like: Tensor | None = None) -> Tensor:
    dtype = like.dtype if like else element_type(node.get("to"))
    return quantization.to_float8(x, dtype, node.get("saturate", True)) if dtype.is_float8 else x.to(dtype)


def _log_sum(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    wide = x.widened() if x.dtype.is_float else x.to(DType.F64)
    return combine(Op.LOG, reductions.reduce(Op.ADD, wide, axes, keep)).to(x.dtype)


def _sum_of_squares(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    wide = x.widened()
    return reductions.reduce(Op.ADD, wide * wide, axes, keep).to(x.dtype)


_REDUCTIONS: dict[str, Callable[[Tensor, list[int], bool], Tensor]] = {
    "ReduceL1": lambda x, axes, keep: reductions.norm(x, 1, axes, keep),
    "ReduceL2": lambda x, axes, keep: reductions.norm(x, 2, axes, keep),
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": reductions.log_sum_exp,
    "ReduceMax": partial(reductions.reduce, Op.MAX),
    "ReduceMean": reductions.mean,
    "ReduceMin": partial(reductions.reduce, Op.MIN),
    "ReduceProd": partial(reductions.reduce, Op.MUL),
    "ReduceSum": partial(reductions.reduce, Op.ADD),
    "ReduceSumSquare": _sum_of_squares,
}


@translates(*_REDUCTIONS)
def _reduce(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    everything = [] if node.get("noop_with_empty_axes") else list(range(x.rank))
    return _REDUCTIONS[node.operator](x, node.integers(axes, "axes") or everything, node.get("keepdims"))


@translates("ArgMax", "ArgMin")
def _arg_extreme(node: Node, x: Tensor) -> Tensor:
    op = Op.MAX if node.operator == "ArgMax" else Op.MIN
    x = views.never_empty(x, node.get("axis"))
    return reductions.arg_extreme(
        op, x, node.get("axis"), node.get("keepdims"), node.get("select_last_index")
    )


@translates("CumSum", "CumProd")
def _cumulative(node: Node, x: Tensor, axis: Tensor) -> Tensor:
    (number,) = node.sizes(axis)
    op = Op.ADD if node.operator == "CumSum" else Op.MUL
    return prefix.cumulative(op, x, fixed(number), bool(node.get("exclusive")), node.get("reverse"))


TRANSLATIONS["LogCumSumExp"] = lambda node, x: prefix.scan(RowFunction.LOGCUMSUMEXP, x, node.get("axis"))


@translates("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node, x: Tensor) -> Tensor:
    axis = axis_of(node.get("axis"), x.rank)
    rows = x if node.opset >= 13 else views.flatten(x, axis)
    if node.operator == "Hardmax":
        winners = reductions.arg_extreme(Op.MAX, rows, axis, keep=False)
        result = indexing.one_hot(winners, rows.shape[axis], axis).to(x.dtype)
    else:
        result = (reductions.softmax if node.operator == "Softmax" else reductions.log_softmax)(rows, [axis])
    return views.reshape(result, x.shape)
