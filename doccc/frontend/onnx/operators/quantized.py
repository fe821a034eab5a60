"""ONNX's quantized operators. A QLinear operator is the float one, between dequantizing and quantizing."""

from doccc.frontend.graph import Tensor
from doccc.frontend.onnx.contrib import translates_contrib
from doccc.frontend.onnx.loading import element_type
from doccc.frontend.onnx.node import Node, translates
from doccc.frontend.onnx.operators.layers import conv
from doccc.frontend.ops import contractions, quantization, views
from doccc.frontend.ops.quantization import centred, dequantize, quantize
from doccc.frontend.sizes import axis_of, replaced, require, require_equal, text
from doccc.ir.index import ceil_div, product
from doccc.ir.types import DType

_CODES = "bytes|int16|uint16|int4|uint4"
_FIRST_WITH_PRECISION = 23  # the opset


def along(parameter: Tensor, axis: int, rank: int) -> Tensor:
    """A scale or a zero point, given for the tensor or for an axis, in a shape that broadcasts."""
    if all(size == 1 for size in parameter.shape):
        return views.reshape(parameter, ())
    return views.along(parameter, axis_of(axis, rank), rank)


def by_row(parameter: Tensor) -> Tensor:
    return views.unsqueeze(parameter, [1]) if parameter.rank == 1 and parameter.shape != (1,) else parameter


def _spread(node: Node, parameter: Tensor, x: Tensor) -> Tensor:
    """Like `along`, but the parameter may also be given for blocks."""
    if all(size == 1 for size in parameter.shape):
        return views.reshape(parameter, ())
    block, axis = node.get("block_size"), axis_of(node.get("axis", 1), x.rank)
    wanted = replaced(x.shape, axis, ceil_div(x.shape[axis], block)) if block else x.shape[axis : axis + 1]
    given = parameter.shape if block else (product(parameter.shape),)
    complaint = f"its scales and zero points need the shape {text(wanted)}, not {text(parameter.shape)}"
    require(len(given) == len(wanted), complaint)
    for size, needed in zip(given, wanted, strict=True):
        require_equal(size, needed, complaint)
    if not block:
        return views.along(parameter, axis, x.rank)
    return node.graph.map(x.shape, lambda i: parameter[replaced(i, axis, i[axis] // block)], parameter.dtype)


def _chosen_type(node: Node, attribute: str, otherwise: DType) -> DType:
    return element_type(code) if (code := node.get(attribute)) else otherwise


@translates("QuantizeLinear")
@translates_contrib("QuantizeLinear", f"x:floats y_scale:floats y_zero_point?:{_CODES}", axis=1)
def _quantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = zero.dtype if zero else _chosen_type(node, "output_dtype", DType.U8)
    # Earlier opsets leave the division's type open. ONNX Runtime takes float32, which also errs least.
    unless_chosen = scale.dtype if node.opset >= _FIRST_WITH_PRECISION else scale.dtype.value_type
    precision = _chosen_type(node, "precision", unless_chosen)
    precision = precision if precision.is_float else DType.F64
    steps = x.to(precision) / _spread(node, scale, x).to(precision)
    if dtype.is_float8:
        level = steps.widened() + _spread(node, zero, x).widened() if zero else steps
        return quantization.to_float8(level, dtype, node.get("saturate", True))
    return quantization.rounded(steps, zero and _spread(node, zero, x), dtype)


@translates("DequantizeLinear")
@translates_contrib(
    "DequantizeLinear", f"x:{_CODES}|int32 x_scale:floats x_zero_point?:{_CODES}|int32", axis=1
)
def _dequantize(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = _chosen_type(node, "output_dtype", scale.dtype)
    return dequantize(x, _spread(node, scale, x).widened(), zero and _spread(node, zero, x), dtype)


@translates("DynamicQuantizeLinear")
def _quantize_dynamically(node: Node, x: Tensor) -> tuple[Tensor, ...]:
    return quantization.quantize_dynamically(x)


@translates("MatMulInteger")
def _matmul_integer(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return contractions.matmul(centred(a, a_zero and by_row(a_zero)), centred(b, b_zero))


@translates("ConvInteger")
def _conv_integer(
    node: Node, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return conv(node, centred(x, x_zero), centred(w, w_zero and along(w_zero, 0, w.rank)))


@translates("QLinearMatMul")
def _qlinear_matmul(node: Node, *inputs: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    left = dequantize(a, by_row(a_scale).widened(), by_row(a_zero))
    sums = contractions.matmul(left, dequantize(b, b_scale.widened(), b_zero))
    return quantize(sums, by_row(scale).widened(), by_row(zero), zero.dtype)


@translates("QLinearConv")
def qlinear_conv(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    weights = dequantize(w, along(w_scale, 0, w.rank), along(w_zero, 0, w.rank))
    shift = bias and dequantize(bias, x_scale * w_scale, None)
    return quantize(conv(node, dequantize(x, x_scale, x_zero), weights, shift), scale, zero, zero.dtype)
