"""Keeps ONNX Runtime's sums of bytes exact, so that it can serve as a reference.

On x86 without VNNI it multiplies unsigned bytes by signed ones with an instruction that saturates at 16 bits.
It multiplies two unsigned bytes exactly. Adding 128 to the weights and their zero point changes no product.
"""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import onnx
from onnx import TensorProto
from onnx.helper import make_node, make_tensor


class _Layout(NamedTuple):
    """Positions among an operator's inputs. One that quantizes its own activations has none for those."""

    weights_and_zeros: tuple[tuple[int, int], ...]
    activation_zero: int | None = None


_LAYOUTS = {
    "MatMulInteger": _Layout(((1, 3),), 2),
    "ConvInteger": _Layout(((1, 3),), 2),
    "QLinearMatMul": _Layout(((3, 5),), 2),
    "QLinearConv": _Layout(((3, 5),), 2),
    "QGemm": _Layout(((3, 5),), 2),
    "MatMulIntegerToFloat": _Layout(((1, 5),), 4),
    "QAttention": _Layout(((1, 7),), 6),
    "DynamicQuantizeMatMul": _Layout(((1, 3),)),
    "DynamicQuantizeLSTM": _Layout(((1, 9), (2, 11))),
}


def make_weights_unsigned(graph: onnx.GraphProto) -> None:
    """Rewrites, in place, each product of unsigned activations and signed weights."""
    _rewrite(graph, {}, (f"unsigned weights {number}" for number in count()))


def _rewrite(graph: onnx.GraphProto, outer_types: dict[str, int], names: Iterator[str]) -> None:
    types = outer_types | {tensor.name: tensor.data_type for tensor in graph.initializer}
    types |= {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
    nodes = []
    for node in graph.node:
        if node.op_type == "DynamicQuantizeLinear":
            types[node.output[0]] = TensorProto.UINT8
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rewrite(attribute.g, types, names)
        for weights, zero in _mixed_signs(node, types):
            node.input.extend([""] * (zero + 1 - len(node.input)))
            for position in (weights, zero):
                nodes += _plus_128(node.input[position], names)
                node.input[position] = nodes[-1].output[0]
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _mixed_signs(node: onnx.NodeProto, types: dict[str, int]) -> list[tuple[int, int]]:
    if (layout := _LAYOUTS.get(node.op_type)) is None:
        return []
    if (zero := layout.activation_zero) is not None:
        activation = (node.input[0], *node.input[zero : zero + 1])
        if TensorProto.UINT8 not in map(types.get, activation):
            return []
    return [pair for pair in layout.weights_and_zeros if types.get(node.input[pair[0]]) == TensorProto.INT8]


def _plus_128(signed: str, names: Iterator[str]) -> list[onnx.NodeProto]:
    """An absent input stands for zero."""
    offset, wide, total, unsigned = (next(names) for _ in range(4))
    nodes = [make_node("Constant", [], [offset], value=make_tensor(offset, TensorProto.INT32, [], [128]))]
    if signed:
        nodes.append(make_node("Cast", [signed], [wide], to=TensorProto.INT32))
        nodes.append(make_node("Add", [wide, offset], [total]))
    return [*nodes, make_node("Cast", nodes[-1].output, [unsigned], to=TensorProto.UINT8)]
