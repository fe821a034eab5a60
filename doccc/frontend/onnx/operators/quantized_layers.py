"""The whole layers that ONNX Runtime's dynamic quantizer writes as one node: attention and the LSTM."""

from dataclasses import replace

import onnx

from doccc.frontend.graph import Tensor
from doccc.frontend.onnx.contrib import translates_contrib
from doccc.frontend.onnx.node import TRANSLATIONS, Node, Value
from doccc.frontend.onnx.operators.fused_attention import MASK_FILTER_VALUE, self_attention
from doccc.frontend.onnx.operators.quantized_contrib import matmul_to_float
from doccc.frontend.ops import quantization, views


@translates_contrib(
    "QAttention",
    "input:bytes weight:bytes bias:floats input_scale:floats weight_scale:floats mask_index?:int32 "
    "input_zero_point?:bytes weight_zero_point?:bytes past?:floats",
    "num_heads",
    num_heads=int,
    unidirectional=0,
    do_rotary=0,
    past_present_share_buffer=0,
    mask_filter_value=MASK_FILTER_VALUE,
    scale=0.0,
)
def _attention(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
) -> tuple[Tensor, ...]:
    projected = matmul_to_float(node, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return self_attention(node, projected, mask, past)


@translates_contrib(
    "DynamicQuantizeLSTM",
    "X:float W:bytes R:bytes B?:float sequence_lens?:int32 initial_h?:float initial_c?:float P?:float "
    "W_scale:float W_zero_point:bytes R_scale:float R_zero_point:bytes",
    activation_alpha=list[float],
    activation_beta=list[float],
    activations=list[str],
    clip=float,
    direction="forward",
    hidden_size=int,
    input_forget=0,
)
def _lstm(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    first_hidden: Tensor | None,
    first_memory: Tensor | None,
    peepholes: Tensor | None,
    *parameters: Tensor,
) -> Value | tuple[Value, ...]:
    """The inputs of all steps are quantized at once. The state stays in float32, which only errs less."""

    def decoded(codes: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        """The codes lie transposed, and have a scale for each direction or for each of its gates' units."""
        scale, zero = (views.unsqueeze(each, range(each.rank, 3)) for each in (scale, zero))
        return quantization.dequantize(views.swap(codes, 1, 2), scale, zero)

    plain = replace(node, proto=onnx.NodeProto(op_type="LSTM", attribute=node.proto.attribute))
    rounded = quantization.dequantize(*quantization.quantize_dynamically(x))
    weights = decoded(w, *parameters[:2]), decoded(r, *parameters[2:])
    return TRANSLATIONS["LSTM"](
        plain, rounded, *weights, bias, lengths, first_hidden, first_memory, peepholes
    )
