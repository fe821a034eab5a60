"""The whole layers that ONNX Runtime's dynamic quantizer writes as one node: attention and the LSTM."""

from dataclasses import replace

import onnx

from doccc.frontend.graph import Point, Tensor
from doccc.frontend.onnx.contrib import translates_contrib
from doccc.frontend.onnx.node import TRANSLATIONS, Node, Value
from doccc.frontend.onnx.operators.quantized_contrib import matmul_to_float
from doccc.frontend.ops import contractions, quantization, scalar, views
from doccc.frontend.sizes import equal, require, same_shape, text
from doccc.ir.expr import Expr, apply, cast, const, holds, index_value, where
from doccc.ir.index import Index
from doccc.ir.operations import Op
from doccc.ir.types import DType


@translates_contrib(
    "QAttention",
    "input:bytes weight:bytes bias:floats input_scale:floats weight_scale:floats mask_index?:int32 "
    "input_zero_point?:bytes weight_zero_point?:bytes past?:floats",
    "num_heads",
    num_heads=int,
    unidirectional=0,
    do_rotary=0,
    past_present_share_buffer=0,
    mask_filter_value=-10000.0,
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
) -> tuple[Tensor, Tensor]:
    for attribute in ("do_rotary", "past_present_share_buffer"):
        require(not node.get(attribute), f"{attribute} is not supported")
    heads = node.get("num_heads")
    require(x.rank == 3 and weight.rank == 2, f"it cannot project {text(x.shape)} by {text(weight.shape)}")
    size = weight.shape[1] // max(3 * heads, 1)
    require(equal(3 * heads * size, weight.shape[1]), f"its weights do not hold Q, K and V for {heads} heads")
    batch, length, _ = x.shape

    projected = matmul_to_float(node, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    parts = views.permute(views.reshape(projected, [batch, length, 3, heads, size]), [2, 0, 3, 1, 4])
    q, present = views.select(parts, 0, 0), views.strided(parts, 0, 1, 2)
    present = views.concat([past, present], 3) if past else present
    k, v = (views.select(present, 0, part) for part in (0, 1))

    addend = _mask_addend(node, mask, batch, length, k.shape[2])
    mixed = contractions.attention(q, k, v, addend, causal=False, scale=node.get("scale") or None)
    return views.reshape(views.swap(mixed, 1, 2), [batch, length, heads * size]), present


def _mask_addend(node: Node, mask: Tensor | None, batch: Index, queries: Index, keys: Index) -> Tensor | None:
    """A mask has each sequence's end, or the ends and then the starts, or else flags for the keys."""
    if mask and mask.rank == 2 and mask.shape[1] == 1:
        mask = None  # ONNX Runtime takes such a one for a placeholder.
    if not (mask or node.get("unidirectional")):
        return None
    shapes = [[batch], [2 * batch], [batch, keys], [batch, queries, keys]]
    if mask:
        require(any(same_shape(mask.shape, each) for each in shapes), f"its mask is {text(mask.shape)}")

    def is_shown(mask: Tensor, sequence: Index, query: Index, key: Index) -> Expr:
        if mask.rank > 1:
            return scalar.less(0, mask[(sequence, query, key) if mask.rank == 3 else (sequence, key)])
        position = cast(index_value(key), DType.I32)
        is_before_end = scalar.less(position, mask[(sequence,)])
        if equal(mask.shape[0], batch):
            return is_before_end
        return apply(Op.AND, is_before_end, scalar.greater_equal(position, mask[(batch + sequence,)]))

    def addend(i: Point) -> Expr:
        sequence, _, query, key = i
        value: Expr = const(0, DType.F32)
        if mask:
            value = where(is_shown(mask, sequence, query, key), value, node.get("mask_filter_value"))
        is_earlier = holds([keys - queries + query - key])
        return where(is_earlier, value, DType.F32.lowest) if node.get("unidirectional") else value

    return node.graph.map([batch, 1, queries, keys], addend, DType.F32)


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
