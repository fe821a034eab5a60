"""Quantized operators. Sums of bytes' products are exact in float64, where they get the fast recipes."""

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.onnx.loading import element_type
from doccc.frontend.onnx.node import Node, translates
from doccc.frontend.onnx.operators.layers import conv
from doccc.frontend.ops import contractions, scalar, views
from doccc.frontend.sizes import axis_of, replaced
from doccc.ir.expr import Expr, cast, where
from doccc.ir.types import DType


def _spread(node: Node, parameter: Tensor, x: Tensor) -> Tensor:
    """A scale or a zero point, given for the tensor, an axis or blocks, in a shape that broadcasts to `x`."""
    if all(size == 1 for size in parameter.shape):
        return views.reshape(parameter, ())
    axis, block = axis_of(node.get("axis", 1), x.rank), node.get("block_size")
    if not block:
        return views.along(parameter, axis, x.rank)
    return node.graph.map(x.shape, lambda i: parameter[replaced(i, axis, i[axis] // block)], parameter.dtype)


def _chosen_type(node: Node, attribute: str, otherwise: DType) -> DType:
    return element_type(code) if (code := node.get(attribute)) else otherwise


def _centred(x: Tensor, zero: Tensor | None) -> Tensor:
    """In float32, which holds the difference of two short integers exactly."""
    exact = DType.F32 if x.dtype.size <= 2 else DType.I32
    return (x.to(exact) if zero is None else x.to(exact) - zero.to(exact)).to(DType.F32)


def _factor(node: Node, x: Tensor, zero: Tensor | None) -> Tensor:
    node.graph.remark("this product of integers runs in floating point")
    return _centred(x, zero).to(DType.F64)


def _saturated(steps: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    def value(step: Expr, offset: Expr | float) -> Expr:
        level = scalar.clamp(scalar.rint(step) + offset, dtype.lowest, dtype.highest)
        return cast(where(scalar.is_nan(level), dtype.lowest, level), dtype)

    return pointwise(value, steps, zero.to(steps.dtype.value_type) if zero else 0, dtype=dtype)


@translates("QuantizeLinear")
def _quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = zero.dtype if zero else _chosen_type(node, "output_dtype", DType.U8)
    precision = _chosen_type(node, "precision", scale.dtype)
    precision = precision if precision.is_float else DType.F64
    return _saturated(
        x.to(precision) / _spread(node, scale, x).to(precision), zero and _spread(node, zero, x), dtype
    )


@translates("DequantizeLinear")
def _dequantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    node.graph.remark("the operators that read this quantized tensor run in floating point")
    dtype = _chosen_type(node, "output_dtype", scale.dtype)
    return (_centred(x, zero and _spread(node, zero, x)) * _spread(node, scale, x)).to(dtype)


def _by_row(parameter: Tensor) -> Tensor:
    return views.unsqueeze(parameter, [1]) if parameter.rank == 1 and parameter.shape != (1,) else parameter


@translates("MatMulInteger")
def _matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    sums = contractions.matmul(_factor(node, a, a_zero and _by_row(a_zero)), _factor(node, b, b_zero))
    return sums.to(DType.I32)


@translates("ConvInteger")
def _conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    sums = conv(node, _factor(node, x, x_zero), _factor(node, w, w_zero and views.along(w_zero, 0, w.rank)))
    return sums.to(DType.I32)


@translates("QLinearMatMul")
def _qlinear_matmul(node: Node, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    sums = _matmul_integer(node, a, b, a_zero, b_zero).to(DType.F32)
    return _saturated(sums * (_by_row(a_scale).widened() * b_scale / scale), zero, zero.dtype)


@translates("QLinearConv")
def _qlinear_conv(node: Node, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    sums = _conv_integer(node, x, w, x_zero, w_zero)
    sums = sums + views.along(bias[0], 1, x.rank) if any(bias) else sums
    return _saturated(
        sums.to(DType.F32) * (x_scale * views.along(w_scale, 1, x.rank) / scale), zero, zero.dtype
    )
