"""The small patterns that ONNX Runtime's optimizer fuses into one node. Each is taken apart again."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from doccc.errors import InputError
from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.onnx.contrib import translates_contrib
from doccc.frontend.onnx.node import Node
from doccc.frontend.onnx.operators import layers
from doccc.frontend.ops import contractions, indexing, normalization, reductions, scalar, views
from doccc.frontend.sizes import axis_of, require, text
from doccc.ir.expr import Expr
from doccc.ir.operations import Op
from doccc.ir.types import DType

_TINY_EPSILON = 1e-12

# Each takes its operand, and then as many parameters as it has defaults for.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "Clip": (scalar.clamp, (-math.inf, math.inf)),
    "Elu": (scalar.elu, (1,)),
    "HardSigmoid": (scalar.hard_sigmoid, (0.2, 0.5)),
    "HardSwish": (scalar.hard_swish, ()),
    "LeakyRelu": (scalar.leaky_relu, (0.01,)),
    "Relu": (scalar.relu, ()),
    "Selu": (scalar.elu, (1.6732632, 1.050701)),
    "Sigmoid": (scalar.sigmoid, ()),
    "Softplus": (scalar.softplus, ()),
    "Softsign": (scalar.softsign, ()),
    "Tanh": (scalar.tanh, ()),
    "ThresholdedRelu": (scalar.thresholded_relu, (1,)),
}


def _activated(node: Node, x: Tensor, parameters: Sequence[float | None]) -> Tensor:
    name = node.get("activation")
    if not name:
        return x
    if name not in _ACTIVATIONS:
        raise InputError(f"its activation is {name!r}, not one of {', '.join(_ACTIVATIONS)}")
    function, defaults = _ACTIVATIONS[name]
    given = [value for value in parameters if value is not None][: len(defaults)]
    return pointwise(function, x, *given, *defaults[len(given) :])


def _plus(x: Tensor, *addends: Tensor | None) -> Tensor:
    for addend in filter(None, addends):
        x = x + addend.to(x.dtype)
    return x


@translates_contrib("Gelu", "X:floats")
@translates_contrib("BiasGelu", "A:floats B:floats")
@translates_contrib("FastGelu", "X:floats bias?:floats")
def _gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    approximate = "tanh" if node.operator == "FastGelu" else "none"
    return pointwise(partial(scalar.gelu, approximate=approximate), _plus(x, bias))


@translates_contrib("QuickGelu", "X:floats", alpha=1.702)
def _quick_gelu(node: Node, x: Tensor) -> Tensor:
    return pointwise(lambda value: value * scalar.sigmoid(value * node.get("alpha")), x)


@translates_contrib("BiasSplitGelu", "X:floats bias:floats")
def _bias_split_gelu(node: Node, x: Tensor, bias: Tensor) -> Tensor:
    value, gate = views.split(x + bias, -1, [x.shape[-1] // 2] * 2)
    return value * pointwise(partial(scalar.gelu, approximate="none"), gate)


@translates_contrib("BiasAdd", "X:floats bias:floats skip:floats")
def _bias_add(node: Node, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return _plus(x, bias, skip)


@translates_contrib("TransposeMatMul", "A:floats B:floats", alpha=1.0, transA=0, transB=0)
@translates_contrib(
    "FusedMatMul",
    "A:floats|double B:floats|double",
    alpha=1.0,
    transA=0,
    transB=0,
    transBatchA=0,
    transBatchB=0,
)
def _fused_matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    def arranged(x: Tensor, side: str) -> Tensor:
        if node.get(f"transBatch{side}"):  # The rows come before the batch.
            x = views.permute(x, [*range(1, x.rank - 1), 0, x.rank - 1])
        return views.swap(x, -2, -1) if node.get(f"trans{side}") and x.rank > 1 else x

    return contractions.gemm(arranged(a, "A"), arranged(b, "B"), None, node.get("alpha"), 0)


@translates_contrib(
    "FusedGemm",
    "A:floats B:floats C?:floats",
    activation=str,
    activation_alpha=float,
    activation_beta=float,
    activation_gamma=float,
    alpha=1.0,
    beta=1.0,
    transA=0,
    transB=0,
)
def _fused_gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    parameters = [node.get(f"activation_{name}") for name in ("alpha", "beta", "gamma")]
    return _activated(node, layers.gemm(node, a, b, c), parameters)


@translates_contrib(
    "FusedConv",
    "X:floats W:floats B?:floats Z?:floats",
    activation=str,
    activation_params=list[float],
    auto_pad="NOTSET",
    dilations=list[int],
    group=1,
    kernel_shape=list[int],
    pads=list[int],
    strides=list[int],
)
def _fused_conv(
    node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    return _activated(
        node, _plus(layers.conv(node, x, weight, bias), residual), node.get("activation_params", ())
    )


@translates_contrib(
    "GroupNorm",
    "X:floats gamma:floats beta:floats",
    "groups activation",
    activation=int,
    channels_last=1,
    epsilon=1e-5,
    groups=int,
)
def _group_norm(node: Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    require(x.rank == 4, f"it needs images, not {text(x.shape)}")
    planes = views.permute(x, [0, 3, 1, 2]) if node.get("channels_last") else x
    y = normalization.group_norm(planes, node.get("groups"), weight, bias, node.get("epsilon")).values
    y = pointwise(scalar.silu, y) if node.get("activation") else y
    return views.permute(y, [0, 2, 3, 1]) if node.get("channels_last") else y


@translates_contrib(
    "SimplifiedLayerNormalization", "X:floats scale:floats", domain="", axis=-1, epsilon=1e-5, stash_type=1
)
def _simplified_layer_norm(node: Node, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    axes = range(axis_of(node.get("axis"), x.rank), x.rank)
    values = normalization.rms_norm(x, axes, weight, node.get("epsilon"))
    return values.to(weight.dtype), normalization.inverse_rms(x, axes, node.get("epsilon"))


@translates_contrib(
    "SkipLayerNormalization",
    "input:floats skip:floats gamma:floats beta?:floats bias?:floats",
    epsilon=_TINY_EPSILON,
)
def _skip_layer_norm(
    node: Node,
    x: Tensor,
    skip: Tensor,
    weight: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    total = _plus(x, bias, skip)
    return *normalization.layer_norm(total, [x.rank - 1], weight, shift, node.get("epsilon")), total


@translates_contrib(
    "SkipSimplifiedLayerNormalization",
    "input:floats skip:floats gamma:floats bias?:floats",
    epsilon=_TINY_EPSILON,
)
def _skip_simplified_layer_norm(
    node: Node, x: Tensor, skip: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    total, axes = _plus(x, bias, skip), [x.rank - 1]
    inverse = normalization.inverse_rms(total, axes, node.get("epsilon"))
    mean = node.graph.full(inverse.shape, 0, inverse.dtype)
    return normalization.rms_norm(total, axes, weight, node.get("epsilon")), mean, inverse, total


@translates_contrib(
    "EmbedLayerNormalization",
    "input_ids:int32 segment_ids?:int32 word_embedding:floats position_embedding:floats "
    "segment_embedding?:floats gamma:floats beta:floats mask?:int32 position_ids?:int32",
    epsilon=_TINY_EPSILON,
    mask_index_type=1,
)
def _embed_layer_norm(
    node: Node,
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    weight: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The second result is each sequence's length by its mask, which the attention layers take."""
    require(tokens.rank == 2, f"its tokens must be a batch of sequences, not {text(tokens.shape)}")
    batch, length = tokens.shape
    total = indexing.take(token_table, tokens, 0)
    total += indexing.take(position_table, positions or indexing.iota(tokens, length), 0)
    if segments and segment_table:
        total += indexing.take(segment_table, segments, 0)
    lengths = node.graph.full([batch], 0, DType.I32)
    if mask:
        lengths = reductions.reduce(Op.ADD, pointwise(scalar.equal, mask, 1).to(DType.I32), [1], keep=False)
    return normalization.layer_norm(total, [2], weight, shift, node.get("epsilon")).values, lengths, total
