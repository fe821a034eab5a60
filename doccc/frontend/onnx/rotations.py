"""Finds where a decoder's rotary embedding changes with the length of the text, as `longrope` does.

The keys in its cache were turned by the earlier angles, so it cannot go on from them past that length.
"""

from collections.abc import Iterator

import onnx

from doccc.analysis.reachability import reached
from doccc.frontend.onnx.loading import array_of

_NEVER = "generating/is_past_switch"
_ANGLE_INPUTS = {
    "Cos": slice(0, 1),
    "Sin": slice(0, 1),
    "RotaryEmbedding": slice(1, 4),
    "GroupQueryAttention": slice(7, 10),
}


class RotationSwitches:
    """The comparisons of the text's length with a constant, on which some rotation's angles depend."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        graphs = list(_graphs_in(graph))
        nodes = [node for each in graphs for node in each.node]
        self._makers = {name: node for node in nodes for name in node.output if name}
        self._constants = {tensor.name: tensor for each in graphs for tensor in each.initializer}
        self._constants |= {n.output[0]: a.t for n in nodes if n.op_type == "Constant" for a in n.attribute}
        sources = {name: list(node.input) for name, node in self._makers.items() if node.op_type != "Shape"}
        angles = {name for node in nodes for name in node.input[_ANGLE_INPUTS.get(node.op_type, slice(0))]}
        behind = reached(angles, sources) & self._makers.keys()
        self._switches = {name: most for name in behind if (most := self._longest_before(self._makers[name]))}
        self._graph = graph

    @property
    def first(self) -> int | None:
        """The most tokens at which no rotation has changed."""
        return min(self._switches.values(), default=None)

    def decide_branches(self) -> None:
        """For texts that stay within `first`. The tables for the longer ones then drop out."""
        self._graph.initializer.append(onnx.helper.make_tensor(_NEVER, onnx.TensorProto.BOOL, [], [False]))
        for node in self._makers.values():
            if node.op_type == "If" and self._switches.keys() & set(node.input):
                node.input[:] = [_NEVER]

    def _longest_before(self, node: onnx.NodeProto) -> int | None:
        if node.op_type not in ("Greater", "GreaterOrEqual") or len(node.input) != 2:
            return None
        excess, limit = self._excess_over_length(node.input[0]), self._integer(node.input[1])
        if excess is None or limit is None:
            return None
        return max(limit - excess - (node.op_type == "GreaterOrEqual"), 0)

    def _excess_over_length(self, name: str) -> int | None:
        """If the value is the length of the text plus a constant, that constant."""
        node, excess = self._makers.get(self._uncast(name), onnx.NodeProto()), 0
        if node.op_type == "Add" and len(node.input) == 2 and (step := self._integer(node.input[1])):
            node, excess = self._makers.get(self._uncast(node.input[0]), onnx.NodeProto()), step
        match node.op_type, *node.input:
            case "ReduceMax", source, *_ if self._uncast(source) == "position_ids":
                return excess - 1
            case "Gather", source, axis if self._integer(axis) in (1, -1):
                shape = self._makers.get(source, onnx.NodeProto())
                return excess if (shape.op_type, *shape.input) == ("Shape", "attention_mask") else None
        return None

    def _uncast(self, name: str) -> str:
        node = self._makers.get(name)
        return node.input[0] if node and node.op_type == "Cast" and node.input else name

    def _integer(self, name: str) -> int | None:
        tensor = self._constants.get(name)
        if tensor is None or tensor.data_type not in (onnx.TensorProto.INT32, onnx.TensorProto.INT64):
            return None
        is_scalar = set(tensor.dims) <= {1} and not tensor.external_data
        return int(array_of(tensor, None).item()) if is_scalar else None


def _graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from _graphs_in(attribute.g)
