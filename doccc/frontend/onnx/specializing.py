"""Fixes inputs of an ONNX model at given values."""

from collections.abc import Iterable

import onnx


def free_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a call must give. One that has an initializer is a weight."""
    graph = model.graph
    weights = {tensor.name for tensor in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    return [value for value in graph.input if value.name not in weights]


def with_values(model: onnx.ModelProto, values: Iterable[onnx.TensorProto]) -> onnx.ModelProto:
    """A copy of the model in which the inputs that `values` name are weights."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.initializer.extend(values)
    return copy
