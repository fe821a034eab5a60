"""Gives a decoder, as optimum or ONNX Runtime's GenAI builder exports it, the ports that generating needs.

It then takes only the new tokens, and gives only the last one's logits. Nodes that are added to its graph
work out its mask and its positions from the length of its cache.
"""

import copy
from collections import Counter
from collections.abc import Collection, Mapping

import onnx
import onnx.parser

from doccc.frontend.sizes import Shape, require
from doccc.ir.index import Index

STATE = {"present.*": "past_key_values.*"}

_BRANCH = "use_cache_branch"
_CACHE_PREFIX = "past_key_values."
_TOKENS, _MASK, _LOGITS = "input_ids", "attention_mask", "logits"
_OLDEST_OPSET = 11  # that has all of the added nodes

# Their names get a prefix. `cache` is the first cache, and `all_logits` the model's own output.
_BEFORE = """before () => () {
    zero = Constant<value=int64 {0}>()  one = Constant<value=int64 {1}>()  two = Constant<value=int64 {2}>()
    row = Constant<value=int64[2] {1, -1}>()  unit = Constant<value=int64[1] {1}>()
    last_row = Constant<value=int64[1] {-1}>()  end = Constant<value=int64[1] {9223372036854775807}>()
    token_shape = Shape(input_ids)  tokens = Gather(token_shape, one)
    cache_shape = Shape(cache)  past = Gather(cache_shape, two)
    total = Add(past, tokens)  totals = Reshape(total, unit)  mask_shape = Concat<axis=0>(unit, totals)
    attention_mask = ConstantOfShape<value=int64[1] {1}>(mask_shape)
    positions = Range(past, total, one)  position_ids = Reshape(positions, row)
    has_past = Greater(past, zero)  use_cache_branch = Reshape(has_past, unit)
    last = Sub(totals, unit)  seqlens_k = Cast<to=6>(last)
}"""
_AFTER = """after () => () {
    last_logits = Slice(all_logits, last_row, end, unit)  flat = Reshape(last_logits, row)
    logits = Cast<to=1>(flat)
}"""
_MADE_INPUTS = (_MASK, "position_ids", _BRANCH)
_PREFIX = "generating/"
_PRODUCTS = ("MatMul", "MatMulNBits")
_MAPS = ("Identity", "Cast", "Tanh", "Add", "Mul", "Div")
_SEQLENS_K = 5  # its position among GroupQueryAttention's inputs


def can_generate(inputs: Collection[str]) -> bool:
    """Whether it takes tokens and caches, and nothing else that generating has no values for."""
    others = {name for name in inputs if not name.startswith(_CACHE_PREFIX)}
    return len(others) < len(inputs) and others - set(_MADE_INPUTS) == {_TOKENS}


def check_one_decoder(inputs: Collection[str], state: Collection[str]) -> None:
    """The two decoders that are merged for T5 or Whisper keep different state, so they are two functions."""
    require(
        not (_BRANCH in inputs and any(".encoder." in name for name in state if name in inputs)),
        "this file merges two decoders, of which only the first fills the encoder's cache. For state, "
        "compile the files that it was made from as two functions: "
        "start=decoder_model.onnx next=decoder_with_past_model.onnx",
    )


def with_whole_mask(inputs: list[onnx.ValueInfoProto]) -> list[onnx.ValueInfoProto]:
    """A merged file may declare its mask as for the prompt alone, though it covers the cache too."""
    lengths = {value.name: [dim.dim_param for dim in value.type.tensor_type.shape.dim] for value in inputs}
    cache = next((sizes for name, sizes in lengths.items() if name.startswith(_CACHE_PREFIX)), [])
    tokens = lengths.get(_TOKENS, [])
    is_short = _BRANCH in lengths and lengths.get(_MASK) == tokens
    if not (is_short and (len(tokens), len(cache)) == (2, 4) and tokens[1] and cache[2]):
        return inputs
    corrected = [copy.deepcopy(value) for value in inputs]
    mask = next(value for value in corrected if value.name == _MASK)
    mask.type.tensor_type.shape.dim[1].dim_param = f"{cache[2]} + {tokens[1]}"
    return corrected


def adapt_decoder(model: onnx.ModelProto, head_size: int | None) -> None:
    """Its dimensions become `tokens` and `past`. `head_size` is for caches that leave theirs open."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in weights}
    caches = [value for name, value in inputs.items() if name.startswith(_CACHE_PREFIX)]
    _check_ports(model, [name for name in inputs if not name.startswith(_CACHE_PREFIX)], caches)

    _set_shape(inputs[_TOKENS], [1, "tokens"])
    for cache in caches:
        _, heads, _, size = (dim.dim_value for dim in cache.type.tensor_type.shape.dim)
        require(heads and (size or head_size), f"nothing gives the sizes of the heads in {cache.name!r}")
        _set_shape(cache, [1, heads, "past", size or head_size or 0])

    # The importer runs nodes in the order of their dependences, wherever they stand.
    _narrow_head(graph, _LOGITS, set())
    given = {_TOKENS: _TOKENS, "cache": caches[0].name, "all_logits": _LOGITS}
    for position, node in enumerate(_added(_BEFORE, given)):
        graph.node.insert(position, node)
    graph.node.extend(_added(_AFTER, given))
    for name in (name for name in _MADE_INPUTS if name in inputs):
        kind = inputs[name].type.tensor_type.elem_type
        graph.node.append(onnx.helper.make_node("Cast", [_PREFIX + name], [name], to=kind))
        graph.input.remove(inputs[name])
    for node in (node for node in graph.node if node.op_type == "GroupQueryAttention"):
        # The model sums up its mask for this, which would hide that the new rows follow the old ones.
        node.input[_SEQLENS_K] = _PREFIX + "seqlens_k"
        # A cache that keeps every token gives the same attention as one that holds only the window.
        for attribute in [each for each in node.attribute if each.name == "sliding_window_cache"]:
            node.attribute.remove(attribute)
    for value in [value for value in graph.output if not value.name.startswith("present.")]:
        graph.output.remove(value)
    graph.output.append(onnx.helper.make_tensor_value_info(_PREFIX + _LOGITS, onnx.TensorProto.FLOAT, None))


def _narrow_head(graph: onnx.GraphProto, logits: str, constants: set[str]) -> None:
    """Gives the product that makes the logits only the last token's row, if nothing else needs its result."""
    makers = {name: node for node in graph.node for name in node.output}
    constants = constants | {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type != "If" and constants.issuperset(filter(None, node.input)):
            constants.update(node.output)
    readers = Counter(name for node in graph.node for name in node.input)
    node = makers.get(logits)
    if node and node.op_type == "If":
        for arm in (attribute.g for attribute in node.attribute):
            _narrow_head(arm, arm.output[list(node.output).index(logits)].name, constants)
    while node and node.op_type in _MAPS + _PRODUCTS and constants.issuperset(filter(None, node.input[1:])):
        source = node.input[0]
        if node.op_type in _PRODUCTS:
            operands = (_PREFIX + name for name in ("last_row", "end", "unit"))
            node.input[0] = f"{_PREFIX}last_of_{logits}"
            graph.node.append(onnx.helper.make_node("Slice", [source, *operands], [node.input[0]]))
            return
        node = makers.get(source) if readers[source] == 1 else None


def length_after_call(inputs: Mapping[str, Shape]) -> Index:
    """Of the caches of a decoder that has been adapted."""
    cache = next(shape for name, shape in inputs.items() if name.startswith(_CACHE_PREFIX))
    return cache[2] + inputs[_TOKENS][1]


def output_names(model: onnx.ModelProto) -> tuple[str, ...]:
    return tuple(value.name.removeprefix(_PREFIX) for value in model.graph.output)


def _check_ports(model: onnx.ModelProto, others: list[str], caches: list[onnx.ValueInfoProto]) -> None:
    remedy = "Export the decoder with its past, or compile it without --context and call it yourself"
    has_logits = any(value.name == _LOGITS for value in model.graph.output)
    require(
        _TOKENS in others and caches and has_logits,
        f"generating needs the inputs {_TOKENS} and {_CACHE_PREFIX}*, and the output {_LOGITS}. {remedy}",
    )
    unknown = [name for name in others if name not in (_TOKENS, *_MADE_INPUTS)]
    require(not unknown, f"generating has no values for {', '.join(map(repr, unknown))}. {remedy}")
    for cache in caches:
        is_by_head = len(cache.type.tensor_type.shape.dim) == 4
        require(is_by_head, f"the cache {cache.name!r} is not [batch, heads, length, size]. {remedy}")
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
    require(opset >= _OLDEST_OPSET, f"generating needs opset {_OLDEST_OPSET} or later")


def _set_shape(value: onnx.ValueInfoProto, shape: list[int | str]) -> None:
    value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))


def _added(text: str, given: dict[str, str]) -> list[onnx.NodeProto]:
    nodes = list(onnx.parser.parse_graph(text).node)
    for names in (names for node in nodes for names in (node.input, node.output)):
        names[:] = [given.get(name, _PREFIX + name) for name in names]
    return nodes
