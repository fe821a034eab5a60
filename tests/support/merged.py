"""Runs many small ONNX models through one library, since most of a small build's time is fixed cost."""

import onnx
from onnx import helper

import doccc
from doccc.frontend.onnx.specializing import free_inputs


def run_merged(runs, **options):
    """The outputs of each (model, inputs), or the exception that it raises when it is built alone.

    A size that a model calls `upto40` stays open from 1 to 40. Any other is that of the input given.
    """
    if not runs:
        return []
    try:
        model = merged(runs)
        with doccc.compile(model, dims=ranges_of(model), **options) as library:
            feed = zip(library.inputs, (x for _, inputs in runs for x in inputs), strict=True)
            outputs = iter(library.run({port.name: x for port, x in feed}).values())
    except Exception as error:
        if len(runs) == 1:
            return [error]
        return run_merged(runs[: len(runs) // 2], **options) + run_merged(runs[len(runs) // 2 :], **options)
    return [[next(outputs) for _ in model.graph.output] for model, _ in runs]


def merged(runs):
    """One model that calls each of the others as a function, which keeps its own opset and its own names."""
    graph, functions = onnx.GraphProto(name="merged"), []
    for number, (model, inputs) in enumerate(runs):
        name = f"m{number}"
        ports = [_port(name, value, x) for value, x in zip(free_inputs(model), inputs, strict=True)]
        results = [f"{name}_y{n}" for n in range(len(model.graph.output))]
        graph.input.extend(ports)
        graph.output.extend(map(helper.make_empty_tensor_value_info, results))
        graph.node.append(helper.make_node(name, [p.name for p in ports], results, name, domain="merged"))
        functions += [_as_function(model, name), *model.functions]
    return helper.make_model(graph, functions=functions)


def ranges_of(model):
    names = (size.dim_param for value in model.graph.input for size in value.type.tensor_type.shape.dim)
    return {name: (1, int(name.partition("upto")[2])) for name in names if "upto" in name}


def _port(prefix, declared, array):
    shape = list(array.shape)
    for axis, size in enumerate(declared.type.tensor_type.shape.dim):
        if size.dim_param.startswith("upto"):
            shape[axis] = f"{prefix}_{size.dim_param}"
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(f"{prefix}_x_{declared.name}", code, shape)


def _as_function(model, name):
    weights = [helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    inputs, outputs = ([v.name for v in values] for values in (free_inputs(model), model.graph.output))
    nodes = [*weights, *model.graph.node]
    return helper.make_function("merged", name, inputs, outputs, nodes, model.opset_import)
