"""Operators that PyTorch does not decompose, such as the fused ones of torch.nn's transformer layers.

Their arguments are named as in ATen's schemas.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.nn import functional

_KEY_PADDING = 1  # the mask_type of a mask [batch, keys]; the others broadcast to the scores


def _attention(
    query: Any,
    key: Any,
    value: Any,
    embed_dim: int,
    num_head: int,
    qkv_weight: Any,
    qkv_bias: Any,
    proj_weight: Any,
    proj_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    projected = map(functional.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (x.unflatten(-1, (num_head, -1)).transpose(1, 2) for x in projected)
    scores = q @ k.mT / math.sqrt(embed_dim // num_head)
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        scores = scores.masked_fill(hidden.bool(), -math.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), proj_weight, proj_bias)
    if not need_weights:
        return result, result.new_empty(0)
    return result, weights.mean(1) if average_attn_weights else weights


def _encoder_layer(src: Any, embed_dim: int, num_heads: int, *rest: Any) -> Any:
    projections, (use_gelu, norm_first, eps), norms, feeding = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Any) -> Any:
        arguments: Any = (x, x, x, embed_dim, num_heads, *projections, mask, False, False, mask_type)
        return _attention(*arguments)[0]

    def feed(x: Any) -> Any:
        activation = functional.gelu if use_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *feeding[:2])), *feeding[2:])

    for layer, weight, bias in ((attend, *norms[:2]), (feed, *norms[2:])):
        if norm_first:
            src = src + layer(functional.layer_norm(src, [embed_dim], weight, bias, eps))
        else:
            src = functional.layer_norm(src + layer(src), [embed_dim], weight, bias, eps)
    return src


def _as_strided_scatter(x: Any, source: Any, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """What a write through `as_strided` becomes, and so a write to one of several inputs that overlap."""
    positions = torch.arange(x.numel(), device=x.device).as_strided(size, stride, storage_offset)
    memory = x.as_strided([x.numel()], [1])
    return memory.index_put([positions], source).view(x.shape)


def _bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Any:
    pairs = (input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2)
    return functional.linear(pairs, weight.flatten(1), bias)


def _index_reduce(
    x: Any, dim: int, index: Any, source: Any, reduce: str, *, include_self: bool = True
) -> Any:
    table, values = torch.atleast_1d(x, source)
    along = [-1 if axis == dim % table.dim() else 1 for axis in range(table.dim())]
    positions = index.long().reshape(along).expand_as(values)
    return table.scatter_reduce(dim, positions, values, reduce, include_self=include_self).reshape(x.shape)


def _addbmm(x: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return torch.addmm(x, batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1), beta=beta, alpha=alpha)


def _take(x: Any, index: Any) -> Any:
    return x.reshape(-1)[index.reshape(-1)].reshape(index.shape)


def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    return x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate).reshape(x.shape)


def _scatter_with(x: Any, dim: int, index: Any, source: Any, *, reduce: str) -> Any:
    values = source if torch.is_tensor(source) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, values, {"add": "sum", "multiply": "prod"}[reduce])


def _nonzero_static(x: Any, *, size: int, fill_value: int = -1) -> Any:
    """What does not fit, or is zero, goes to a spare row."""
    is_kept = x.reshape(-1) != 0
    rows = torch.where(is_kept, is_kept.cumsum(0) - 1, size).clamp(max=size)
    addresses = torch.arange(x.numel(), device=x.device)
    places = addresses.new_full([size + 1], -1).index_put([rows], addresses)[:size, None]
    points = (places // math.prod(x.shape[axis + 1 :]) % max(x.shape[axis], 1) for axis in range(x.dim()))
    return torch.where(places < 0, fill_value, torch.cat([places[:, :0], *points], 1))


def _signbit(x: Any) -> Any:
    return torch.ones_like(x).copysign(x) < 0 if x.is_floating_point() else x < 0


def _pdist(x: Any, p: float = 2) -> Any:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, dim=1)


_aten = torch.ops.aten
_PYTORCHS_OWN = (_aten.as_strided_copy, _aten.dist, _aten.narrow_copy, _aten.tril_indices, _aten.triu_indices)

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **get_decompositions(_PYTORCHS_OWN),
    _aten.take.default: _take,
    _aten.put.default: _put,
    _aten.scatter.reduce: _scatter_with,
    _aten.scatter.value_reduce: _scatter_with,
    _aten.nonzero_static.default: _nonzero_static,
    _aten.signbit.default: _signbit,
    _aten._pdist_forward.default: _pdist,
    _aten.as_strided_scatter.default: _as_strided_scatter,
    _aten.addbmm.default: _addbmm,
    _aten.bilinear.default: _bilinear,
    _aten.index_reduce.default: _index_reduce,
    _aten._native_multi_head_attention.default: _attention,
    _aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
