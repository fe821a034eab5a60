"""ONNX's standard backend interface: `prepare`, `run_model`, `run_node` and `supports_device`.

A model is compiled for the shapes that it is run on, and for the values of any input that decides a shape.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from doccc.api import compile
from doccc.errors import InputError
from doccc.frontend.onnx.node import NeedsValuesError
from doccc.frontend.onnx.specializing import free_inputs, with_values
from doccc.ir.types import Array
from doccc.runtime.gpu import list_gpus
from doccc.runtime.model import Model

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_LIBRARIES_KEPT = 16

_Shapes = tuple[tuple[str, tuple[int, ...]], ...]
_Values = tuple[bytes, ...]  # serialized tensors, which can be part of a key


class _Prepared(BackendRep):
    def __init__(self, model: onnx.ModelProto, device: str, options: Mapping[str, Any]) -> None:
        self._model = with_values(model, [])
        self._names = [value.name for value in free_inputs(model)]
        self._deciding: set[str] = set()
        target, _, ordinal = device.lower().partition(":")
        self._device = ordinal if ordinal and target == "cuda" else None
        # ONNX's types are exact, so tf32 is used only on request.
        self._options = {"precision": "fp32", **options, "target": target}
        self._library = lru_cache(_LIBRARIES_KEPT)(self._compile)
        if (shapes := _fixed_shapes(model)) is not None:
            with suppress(NeedsValuesError):
                self._library(shapes, ())

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` is one array, a list of them or a dict by name. Outputs go by position or by name."""
        feed = self._by_name(inputs)
        while True:
            free = {name: array for name, array in feed.items() if name not in self._deciding}
            shapes = tuple((name, array.shape) for name, array in free.items())
            values = [onnx.numpy_helper.from_array(feed[name], name) for name in sorted(self._deciding)]
            try:
                library = self._library(shapes, tuple(value.SerializeToString() for value in values))
            except NeedsValuesError as error:
                self._deciding.update(error.inputs)
            else:
                outputs = library.run(free, **options)
                names = [value.name for value in self._model.graph.output]
                return namedtupledict("Outputs", names)(*(outputs[name] for name in names))

    def _compile(self, shapes: _Shapes, values: _Values) -> Model:
        model = with_values(self._model, map(onnx.load_tensor_from_string, values))
        library = compile(model, shapes=dict(shapes), **self._options)
        if self._device is None:
            return library
        return Model(library.path, device=self._device, scratch=library._instance.scratch)

    def _by_name(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(self._names):
                raise InputError(f"the model has the inputs {self._names}, but got {len(arrays)} arrays")
            inputs = dict(zip(self._names, arrays, strict=True))
        if set(inputs) != set(self._names):
            raise InputError(f"the model has the inputs {self._names}, but got {list(inputs)}")
        return {name: _array(inputs[name]) for name in self._names}


class _Backend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> _Prepared:
        """`device` is "CPU", "CUDA" or "CUDA:1". The options are those of `doccc.compile`."""
        return _Prepared(model, device, options)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the opset that the option `opset_version` gives, or else the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"the node has the inputs {names}, but got {len(inputs)} arrays")
            inputs = dict(zip(names, inputs, strict=True))
        feed = {name: _array(value) for name, value in inputs.items()}
        ports = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = onnx.helper.make_opsetid("", options.pop("opset_version", onnx.defs.onnx_opset_version()))
        graph = onnx.helper.make_graph([node], node.op_type, ports, results)
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device, **options).run(feed)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, ordinal = device.upper().partition(":")
        return kind == "CPU" or (kind == "CUDA" and (ordinal or "0") in map(str, range(len(list_gpus()))))


def _array(value: Any) -> Array:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _fixed_shapes(model: onnx.ModelProto) -> _Shapes | None:
    """None if the model leaves a shape open."""
    types = {value.name: value.type.tensor_type for value in free_inputs(model)}
    for tensor in types.values():
        is_fixed = (size.HasField("dim_value") and size.dim_value >= 0 for size in tensor.shape.dim)
        if not (tensor.HasField("shape") and all(is_fixed)):
            return None
    return tuple((name, tuple(size.dim_value for size in t.shape.dim)) for name, t in types.items())


is_compatible = _Backend.is_compatible
prepare = _Backend.prepare
run_model = _Backend.run_model
run_node = _Backend.run_node
supports_device = _Backend.supports_device
