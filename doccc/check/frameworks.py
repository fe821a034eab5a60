"""Runs a model in its own framework: ONNX Runtime with no optimizations, or eager PyTorch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from doccc.errors import InputError
from doccc.ir.types import Array

Values = dict[str, list[Array]]

# The types in which ONNX Runtime can give a NumPy array.
_PLAIN_TENSOR = re.compile(r"tensor\((u?int(8|16|32|64)|float|float16|double|bool)\)")


@dataclass(frozen=True)
class Reference:
    """`values` has the results of each node, by the node's name, if those were asked for."""

    framework: str
    outputs: list[Array]
    values: Values


def run_reference(model: Any, inputs: Sequence[Array], with_values: bool = False) -> Reference:
    """`model` is the path of an ONNX file, or an ExportedProgram."""
    is_onnx = isinstance(model, Path)
    framework = "ONNX Runtime" if is_onnx else "PyTorch"
    try:
        return Reference(framework, *(_run_onnx if is_onnx else _run_torch)(model, inputs, with_values))
    except ModuleNotFoundError as error:
        raise InputError(f"the check needs {framework}: pip install 'doccc[check]' ({error})") from error
    except Exception as error:  # Neither framework has a base class for its errors.
        raise InputError(f"{framework} cannot run the model on these inputs: {error}") from error


def _run_onnx(path: Path, inputs: Sequence[Array], with_values: bool) -> tuple[list[Array], Values]:
    import onnx
    import onnxruntime

    from doccc.check.unsigned_weights import make_weights_unsigned
    from doccc.frontend.onnx.specializing import free_inputs

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    model = onnx.load(path, load_external_data=False)
    outputs = [value.name for value in model.graph.output]
    feed = {value.name: array for value, array in zip(free_inputs(model), inputs, strict=True)}
    nodes = {n.name or n.output[0]: list(n.output) for n in model.graph.node if with_values and n.output}
    inner = [name for names in nodes.values() for name in names if name and name not in outputs]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    make_weights_unsigned(model.graph)
    _keep_rows_in_floats(model.graph)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    plain = [value.name for value in session.get_outputs() if _PLAIN_TENSOR.fullmatch(value.type)]
    asked = list(dict.fromkeys(outputs + plain))
    results = dict(zip(asked, session.run(asked, feed), strict=True))
    arrays = {name: result for name, result in results.items() if isinstance(result, np.ndarray)}
    values = {node: [arrays[name] for name in names if name in arrays] for node, names in nodes.items()}
    return [results[name] for name in outputs], values


def _keep_rows_in_floats(graph: Any) -> None:
    """MatMulNBits' `accuracy_level` only allows a rounding, which each runtime and target does otherwise."""
    for node in graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                attribute.i = 0
            _keep_rows_in_floats(attribute.g)


def _run_torch(program: Any, inputs: Sequence[Array], with_values: bool) -> tuple[list[Array], Values]:
    import torch
    from torch.export.graph_signature import InputKind

    from doccc.frontend.torch.call import array_of

    values: Values = {}

    class Recorder(torch.fx.Interpreter):  # type: ignore[misc]
        def run_node(self, node: Any) -> Any:
            result = super().run_node(node)
            if with_values and node.op == "call_function" and torch.is_tensor(result):
                values[node.name] = [array_of(result).copy()]  # a later operator may write to it
            return result

    weights, given = {**program.state_dict, **program.constants}, iter(inputs)

    def argument(node: Any, spec: Any) -> Any:
        example = node.meta["val"]
        if spec.kind != InputKind.USER_INPUT:
            return weights[spec.target]
        if not torch.is_tensor(example):
            return example
        array = next(given)
        bits = torch.from_numpy(array.view(f"i{array.itemsize}").copy())  # NumPy itself has no bfloat16
        return bits.view(example.dtype).to(example.device)

    arguments = map(argument, program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    with torch.no_grad():
        results = Recorder(program.graph_module).run(*arguments)
    return [array_of(y) if torch.is_tensor(y) else np.asarray(y) for y in results if y is not None], values
