"""The attention layers and rotary embeddings of ONNX Runtime. Their operands hold all heads in one axis."""

from doccc.errors import InputError
from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.onnx.contrib import translates_contrib
from doccc.frontend.onnx.node import Node
from doccc.frontend.ops import caches, checks, contractions, indexing, normalization, scalar, updates, views
from doccc.frontend.sizes import equal, require, require_equal, same_shape, text
from doccc.ir.expr import Collisions, Expr, cast, const, holds, index_value, where
from doccc.ir.index import Index, maximum, upper
from doccc.ir.types import DType

MASK_FILTER_VALUE = -10000.0


def refuse_options(node: Node, *attributes: str, **inputs: Tensor | None) -> None:
    given = [*(name for name in attributes if node.get(name)), *(name for name in inputs if inputs[name])]
    require(not given, f"{' and '.join(given)} is not supported; export the model without it")


def _by_head(x: Tensor, heads: int) -> Tensor:
    """From [batch, length, width] to [batch, heads, length, size]."""
    require(x.rank == 3 and heads > 0, f"it cannot cut {text(x.shape)} into {heads} heads")
    return views.swap(views.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), 1, 2)


def _joined_heads(x: Tensor) -> Tensor:
    return views.flatten(views.swap(x, 1, 2), 2)


@translates_contrib(
    "Attention",
    "input:floats weights:floats bias?:floats mask_index?:int32 past?:floats attention_bias?:floats "
    "past_sequence_length?:int32",
    "num_heads",
    do_rotary=0,
    mask_filter_value=MASK_FILTER_VALUE,
    num_heads=int,
    past_present_share_buffer=0,
    qkv_hidden_sizes=list[int],
    rotary_embedding_dim=0,
    scale=0.0,
    unidirectional=0,
)
def _attention(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    addend: Tensor | None = None,
    past_length: Tensor | None = None,
) -> tuple[Tensor, ...]:
    return self_attention(node, contractions.gemm(x, weight, bias, 1, 1), mask, past, addend)


def self_attention(
    node: Node, projected: Tensor, mask: Tensor | None, past: Tensor | None, addend: Tensor | None = None
) -> tuple[Tensor, ...]:
    """`projected` holds the queries, keys and values side by side, and `past` the last two in a stack."""
    refuse_options(node, "do_rotary", "past_present_share_buffer")
    widths = node.get("qkv_hidden_sizes") or [projected.shape[-1] // 3] * 3
    q, k, v = (_by_head(part, node.get("num_heads")) for part in views.split(projected, -1, widths))
    if past:
        k, v = (views.concat([views.select(past, 0, n), new], 2) for n, new in enumerate((k, v)))
    mixed = _masked_attention(node, q, k, v, mask, addend)
    return (mixed, views.stack([k, v], 0)) if node.wants(1) else (mixed,)


@translates_contrib(
    "MultiHeadAttention",
    "query:floats key?:floats value?:floats bias?:floats key_padding_mask?:int32 attention_bias?:floats "
    "past_key?:floats past_value?:floats past_sequence_length?:int32 cache_indirection?:int32",
    "num_heads",
    mask_filter_value=MASK_FILTER_VALUE,
    num_heads=int,
    scale=0.0,
    unidirectional=0,
)
def _multi_head_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    addend: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    indirection: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    refuse_options(node, past_sequence_length=past_length, cache_indirection=indirection)
    heads, parts = node.get("num_heads"), []
    for x in filter(None, (query, key, value)):
        if x.rank == 5:  # [batch, length, heads, parts, size]
            parts += [views.swap(views.select(x, 3, n), 1, 2) for n in range(upper(x.shape[3]))]
        else:
            parts.append(x if x.rank == 4 else _by_head(x, heads))
    require(len(parts) == 3, "it needs queries, keys and values")
    if bias:
        biases = views.split(bias, 0, [heads * part.shape[3] for part in parts])
        # Keys and values that come by head are those of an earlier call, and have their biases.
        for n in range(1 if key and key.rank == 4 else 3):
            parts[n] += views.reshape(biases[n], [heads, 1, -1])
    q, k, v = parts
    if past_key and past_value:
        k, v = caches.concat([past_key, k], 2), caches.concat([past_value, v], 2)
    return _masked_attention(node, q, k, v, mask, addend), k, v


def _masked_attention(
    node: Node, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, addend: Tensor | None
) -> Tensor:
    if hiding := _mask_addend(node, mask, q.shape[0], q.shape[2], k.shape[2]):
        addend = addend.widened() + hiding if addend else hiding
    return _joined_heads(contractions.attention(q, k, v, addend, False, node.get("scale") or None))


def _mask_addend(node: Node, mask: Tensor | None, batch: Index, queries: Index, keys: Index) -> Tensor | None:
    """A mask has each sequence's end, or the ends and then the starts, or else flags for the keys."""
    if mask and mask.rank == 2 and mask.shape[1] == 1:
        mask = None  # ONNX Runtime takes such a one for a placeholder.
    if not (mask or node.get("unidirectional")):
        return None
    if mask and not same_shape(mask.shape, [2 * batch]):
        wanted = {1: [batch], 2: [batch, keys]}.get(mask.rank, [batch, queries, keys])
        complaint = f"its mask is {text(mask.shape)}, not {text(wanted)}"
        require(mask.rank == len(wanted), complaint)
        for own, size in zip(mask.shape, wanted, strict=True):
            require_equal(own, size, complaint)

    def is_shown(mask: Tensor, sequence: Index, query: Index, key: Index) -> Expr:
        if mask.rank > 1:
            return scalar.less(0, mask[(sequence, query, key) if mask.rank == 3 else (sequence, key)])
        position = cast(index_value(key), DType.I32)
        is_before_end = scalar.less(position, mask[(sequence,)])
        if equal(mask.shape[0], batch):
            return is_before_end
        return scalar.both(is_before_end, scalar.greater_equal(position, mask[(batch + sequence,)]))

    def addend(i: Point) -> Expr:
        sequence, _, query, key = i
        value: Expr = const(0, DType.F32)
        if mask:
            value = where(is_shown(mask, sequence, query, key), value, node.get("mask_filter_value"))
        is_earlier = holds([keys - queries + query - key])
        return where(is_earlier, value, DType.F32.lowest) if node.get("unidirectional") else value

    varies_by_query = node.get("unidirectional") or (mask and mask.rank == 3)
    return node.graph.map([batch, 1, queries if varies_by_query else 1, keys], addend, DType.F32)


@translates_contrib(
    "RotaryEmbedding",
    "input:floats position_ids:int64 cos_cache:floats sin_cache:floats",
    interleaved=0,
    is_packed_batching=0,
    num_heads=0,
    rotary_embedding_dim=0,
    scale=1.0,
)
def _rotary_embedding(node: Node, x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    refuse_options(node, "is_packed_batching")
    heads = (
        x
        if x.rank == 4
        else _by_head(x, node.get("num_heads") or upper(x.shape[-1] // (2 * cosines.shape[-1])))
    )
    if positions.rank < 2:  # only the first token's
        positions = views.reshape(positions, [1, 1]) + indexing.iota(x, heads.shape[2])
    width = node.get("rotary_embedding_dim") or heads.shape[3]
    turned = _rotated(heads, positions, cosines, sines, width, node.get("interleaved"))
    return turned if x.rank == 4 else _joined_heads(turned)


def _rotated(
    x: Tensor, positions: Tensor, cosines: Tensor, sines: Tensor, width: Index, interleaved: bool
) -> Tensor:
    """Turns pairs among each head's first `width` elements: neighbours, or else one from each half."""
    require(
        upper(width) <= min(2 * upper(cosines.shape[-1]), upper(x.shape[3])),
        "its tables do not fit its heads",
    )
    half, (cosine, sine) = width // 2, (indexing.take(table, positions, 0) for table in (cosines, sines))

    def value(i: Point) -> Expr:
        sequence, head, token, element = i
        pair, side = (element // 2, element % 2) if interleaved else (element % half, element // half)
        other = x[sequence, head, token, pair * 2 + 1 - side if interleaved else pair + (1 - side) * half]
        angle = (sequence, token, pair)
        return x[i] * cosine.stretched(angle) + where(holds([side - 1]), other, -other) * sine.stretched(
            angle
        )

    turned = x.graph.map([*x.shape[:3], width], value, x.dtype)
    if equal(width, x.shape[3]):
        return turned
    return views.concat([turned, views.strided(x, 3, width, x.shape[3] - width)], 3)


@translates_contrib(
    "GroupQueryAttention",
    "query:floats key?:floats value?:floats past_key?:floats past_value?:floats seqlens_k:int32 "
    "total_sequence_length:int32 cos_cache?:floats sin_cache?:floats position_ids?:int64 "
    "attention_bias?:floats head_sink?:floats k_scale?:floats v_scale?:floats "
    "q_norm_weight?:floats k_norm_weight?:floats",
    "num_heads kv_num_heads",
    do_rotary=0,
    kv_num_heads=int,
    local_window_size=-1,
    num_heads=int,
    qk_norm_epsilon=1e-6,
    qk_output=0,
    rotary_interleaved=0,
    scale=0.0,
    sliding_window_cache=0,
    smooth_softmax=-1,
    softcap=0.0,
)
def _group_query_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    longest: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    positions: Tensor | None = None,
    addend: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence has its own length. Its new tokens follow its earlier ones in the cache."""
    refuse_options(node, "qk_output", k_scale=key_scale, v_scale=value_scale)
    require(
        not node.get("sliding_window_cache"),
        "its cache holds only a window. Give --context to generate with it, or export the model with "
        "windowed_kv_cache=false",
    )
    heads, groups = node.get("num_heads"), node.get("kv_num_heads")
    if sinks:
        require(sinks.shape == (heads,), f"head_sink has the shape {text(sinks.shape)}, not [{heads}]")
    elif node.get("smooth_softmax") == 1:
        sinks = node.graph.full([heads], 0, query.dtype)
    if key and value:
        q, k, v = _by_head(query, heads), _by_head(key, groups), _by_head(value, groups)
    else:
        q, k, v = views.split(_by_head(query, heads + 2 * groups), 1, [heads, groups, groups])
    q, k = _normalized_heads(node, q, query_norm), _normalized_heads(node, k, key_norm)
    batch, _, new, _ = q.shape
    held = past_key.shape[2] if past_key else 0
    is_state = bool(past_key) and caches.growing_axis(past_key or k) == 2
    room = (
        _grown(longest, held + new)
        if is_state
        else maximum(node.found_sizes(longest, upper(held + new))[0], held)
    )
    last = views.reshape(last_positions, [batch, 1]).to(DType.I64)
    ends = node.graph.sizes(last)
    appends = equal(room, held + new) and ends is not None and all(equal(end + 1, room) for end in ends)
    first = pointwise(lambda position: scalar.larger(position + 1 - index_value(new), 0), last)
    places = first + indexing.iota(q, new)
    if appends:
        places = node.graph.map([batch, new], lambda i: index_value(held + i[1]), DType.I64)
    elif is_state:  # The scatter would let any place within the capacity pass.
        places = indexing.take(indexing.iota(q, room), places, 0)
    if node.get("do_rotary"):
        if not (cosines and sines):
            raise InputError("do_rotary needs cos_cache and sin_cache")
        turn = (positions or places, cosines, sines, 2 * cosines.shape[-1], node.get("rotary_interleaved"))
        q, k = _rotated(q, *turn), _rotated(k, *turn)

    def cached(past: Tensor | None, x: Tensor) -> Tensor:
        empty = node.graph.full([batch, groups, 0, x.shape[3]], 0, x.dtype)
        if appends:
            return caches.concat([past or empty, x], 2)
        table = caches.table_for(past, room) if past and caches.growing_axis(past) == 2 else None
        grown = table or views.pad(past or empty, [0] * 4, [0, 0, room - held, 0])
        filled = updates.scatter(
            grown, views.reshape(places, [batch, 1, new, 1]), x, 2, None, Collisions.NONE
        )
        return caches.filled_part(filled, 2, room) if table else filled

    def is_shown(i: Point) -> Expr:
        sequence, _, token, position = i
        window, farthest = node.get("local_window_size"), held + token - position
        if appends:
            return holds([farthest, window - 1 - farthest] if window >= 0 else [farthest])
        distance = places[sequence, token] - index_value(position)
        shown = scalar.both(
            scalar.less_equal(0, distance), scalar.less_equal(index_value(position), last[sequence, 0])
        )
        if is_state:  # This follows from the rest, and lets kernels skip the later keys.
            shown = scalar.both(shown, holds([farthest]))
        return scalar.both(shown, scalar.less(distance, window)) if window >= 0 else shown

    keys, values = cached(past_key, k), cached(past_value, v)
    mask = node.graph.map([batch, 1, new, room], is_shown, DType.BOOL)
    if addend:
        whole = views.pad(addend.widened(), [0] * 4, [0, 0, 0, room - addend.shape[3]])
        mask = pointwise(where, mask, whole, whole.dtype.lowest)
    k, v = (contractions.share_heads(each, heads) for each in (keys, values))
    mixed = contractions.attention(
        q, k, v, mask, False, node.get("scale") or None, node.get("softcap"), sinks
    )
    return _joined_heads(mixed), keys, values


def _normalized_heads(node: Node, x: Tensor, weight: Tensor | None) -> Tensor:
    return normalization.rms_norm(x, [3], weight, node.get("qk_norm_epsilon")) if weight else x


def _grown(longest: Tensor, length: Index) -> Index:
    """A cache that is state has no spare room, so its new `length` must be that of the longest sequence."""
    graph, complaint = longest.graph, f"its total_sequence_length is not {text(length)}"
    if given := graph.sizes(longest):
        require_equal(given[0], length, complaint)
    else:
        checks.check(pointwise(scalar.equal, longest.to(DType.I64), graph.size(length)), complaint)
    return length
