"""The operators that ONNX Runtime's quantizers and optimizers write for 8-bit activations."""

from collections.abc import Callable
from typing import Any

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.onnx.contrib import translates_contrib
from doccc.frontend.onnx.node import Node
from doccc.frontend.onnx.operators.layers import average_pool, windows_of
from doccc.frontend.onnx.operators.quantized import along, by_row, qlinear_conv
from doccc.frontend.ops import contractions, quantization, reductions, scalar, views, windows
from doccc.frontend.ops.quantization import dequantize, quantize
from doccc.frontend.sizes import axis_of, require, text
from doccc.ir.expr import where
from doccc.ir.operations import Op
from doccc.ir.types import DType

_WINDOW: dict[str, Any] = dict.fromkeys(("kernel_shape", "pads", "strides"), list[int]) | {
    "auto_pad": "NOTSET"
}


def _operand(name: str) -> str:
    return f"{name}:bytes {name}_scale:float {name}_zero_point?:bytes"


_RESULT = "y_scale:float y_zero_point?:bytes"


def _translates_unary(
    operator: str, required: str = "", **attributes: Any
) -> Callable[[Callable[[Node, Tensor], Tensor]], None]:
    """Registers a function of floats as the QLinear operator that applies it to bytes."""

    def register(function: Callable[[Node, Tensor], Tensor]) -> None:
        @translates_contrib(operator, f"{_operand('x')} {_RESULT}", required=required, **attributes)
        def translation(
            node: Node,
            x: Tensor,
            x_scale: Tensor,
            x_zero: Tensor | None,
            scale: Tensor,
            zero: Tensor | None = None,
        ) -> Tensor:
            return quantize(function(node, dequantize(x, x_scale, x_zero)), scale, zero, x.dtype)

    return register


def _with_channels_first(is_last: bool, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    if not is_last:
        return function(x)
    result = function(views.permute(x, [0, x.rank - 1, *range(1, x.rank - 1)]))
    return views.permute(result, [0, *range(2, x.rank), 1])


@_translates_unary("QLinearSigmoid")
def _sigmoid(node: Node, x: Tensor) -> Tensor:
    return pointwise(scalar.sigmoid, x)


@_translates_unary("QLinearLeakyRelu", alpha=0.01)
def _leaky_relu(node: Node, x: Tensor) -> Tensor:
    return pointwise(scalar.leaky_relu, x, node.get("alpha"))


@_translates_unary("QLinearSoftmax", required="opset", axis=-1, opset=int)
def _softmax(node: Node, x: Tensor) -> Tensor:
    axis = axis_of(node.get("axis"), x.rank)
    return reductions.softmax(x, [axis] if node.get("opset") >= 13 else range(axis, x.rank))


@_translates_unary("QLinearReduceMean", required="axes keepdims", axes=list[int], keepdims=int)
def _mean(node: Node, x: Tensor) -> Tensor:
    return reductions.mean(x, node.get("axes") or range(x.rank), bool(node.get("keepdims")))


@_translates_unary("QLinearGlobalAveragePool", channels_last=0)
def _global_average_pool(node: Node, x: Tensor) -> Tensor:
    return reductions.mean(x, range(1, x.rank - 1) if node.get("channels_last") else range(2, x.rank))


@_translates_unary(
    "QLinearAveragePool", "kernel_shape", ceil_mode=0, count_include_pad=0, channels_last=0, **_WINDOW
)
def _average_pool(node: Node, x: Tensor) -> Tensor:
    return _with_channels_first(node.get("channels_last"), x, lambda image: average_pool(node, image))


@translates_contrib("NhwcMaxPool", "x:bytes", "kernel_shape", ceil_mode=0, dilations=list[int], **_WINDOW)
def _max_pool(node: Node, x: Tensor) -> Tensor:
    sliding = windows_of(node, x.shape[1:-1], node.get("kernel_shape"))
    return _with_channels_first(True, x, lambda image: windows.pool(Op.MAX, image, sliding))


@translates_contrib(
    "QLinearConv",
    "x:bytes x_scale:float x_zero_point:bytes w:bytes w_scale:float w_zero_point:bytes "
    "y_scale:float y_zero_point:bytes B?:int32",
    channels_last=0,
    group=1,
    dilations=list[int],
    **_WINDOW,
)
def _conv(node: Node, x: Tensor, *others: Tensor) -> Tensor:
    return _with_channels_first(
        node.get("channels_last"), x, lambda image: qlinear_conv(node, image, *others)
    )


@translates_contrib("QLinearAdd", f"{_operand('A')} {_operand('B')} {_RESULT}")
@translates_contrib("QLinearMul", f"{_operand('A')} {_operand('B')} {_RESULT}")
def _binary(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    scale: Tensor,
    zero: Tensor | None = None,
) -> Tensor:
    left, right = dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)
    return quantize(left + right if node.operator == "QLinearAdd" else left * right, scale, zero, a.dtype)


@translates_contrib(
    "QLinearWhere",
    "condition:bool X:bytes x_scale:float x_zero_point:bytes Y:bytes y_scale:float y_zero_point:bytes "
    "z_scale:float z_zero_point:bytes",
)
def _where(node: Node, condition: Tensor, *inputs: Tensor) -> Tensor:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    chosen = pointwise(where, condition, dequantize(x, x_scale, x_zero), dequantize(y, y_scale, y_zero))
    return quantize(chosen, scale, zero, zero.dtype)


@translates_contrib("QLinearConcat", "Y_scale:float Y_zero_point:bytes inputs*:bytes|float", "axis", axis=int)
def _concat(node: Node, scale: Tensor, zero: Tensor, *inputs: Tensor) -> Tensor:
    require(len(inputs) % 3 == 0, "each of its parts needs a scale and a zero point")
    parts = [dequantize(inputs[n], inputs[n + 1], inputs[n + 2]) for n in range(0, len(inputs), 3)]
    return quantize(views.concat(parts, node.get("axis")), scale, zero, zero.dtype)


@translates_contrib(
    "QGemm",
    "A:bytes a_scale:float a_zero_point:bytes B:bytes b_scale:float b_zero_point:bytes C?:int32 "
    "y_scale?:float y_zero_point?:bytes",
    alpha=1.0,
    transA=0,
    transB=0,
)
def _gemm(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
) -> Tensor:
    require(a.rank == b.rank == 2, f"it needs matrices, not {text(a.shape)} and {text(b.shape)}")
    a, b = (views.swap(x, 0, 1) if node.get(flag) else x for x, flag in ((a, "transA"), (b, "transB")))
    left, right = dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)
    addend = c and dequantize(c, a_scale * b_scale, None)
    result = contractions.gemm(left, right, addend, alpha=node.get("alpha"), beta=node.get("alpha"))
    return quantize(result, scale, zero, zero.dtype if zero else DType.U8) if scale else result


@translates_contrib(
    "MatMulIntegerToFloat",
    "A:bytes B:bytes a_scale:floats b_scale:floats a_zero_point?:bytes b_zero_point?:bytes bias?:floats",
)
def matmul_to_float(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    left = dequantize(a, along(a_scale, -1, a.rank).widened(), a_zero and by_row(a_zero))
    sums = contractions.matmul(left, dequantize(b, b_scale.widened(), b_zero))
    return contractions.add_bias(sums, bias, a_scale.dtype)


@translates_contrib("DynamicQuantizeMatMul", "A:float B:bytes b_scale:float b_zero_point?:bytes bias?:float")
def _dynamic_matmul(
    node: Node, a: Tensor, b: Tensor, scale: Tensor, zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, a_scale, a_zero = quantization.quantize_dynamically(a)
    return matmul_to_float(node, codes, b, a_scale, scale, a_zero, zero, bias)
