"""Runs many small ONNX models through one library, since most of a small build's time is fixed cost."""

import onnx
from onnx import helper

import doccc
from doccc.frontend.onnx.specializing import free_inputs


def run_merged(runs, **options):
    """The outputs of each (model, inputs), or the exception that it raises when it is built alone."""
    if not runs:
        return []
    try:
        with doccc.compile(merged(runs), **options) as library:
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
        ports = [
            helper.make_tensor_value_info(f"{name}_x{n}", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in enumerate(inputs)
        ]
        results = [f"{name}_y{n}" for n in range(len(model.graph.output))]
        graph.input.extend(ports)
        graph.output.extend(map(helper.make_empty_tensor_value_info, results))
        graph.node.append(helper.make_node(name, [p.name for p in ports], results, name, domain="merged"))
        functions += [_as_function(model, name), *model.functions]
    return helper.make_model(graph, functions=functions)


def _as_function(model, name):
    weights = [helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    inputs, outputs = ([v.name for v in values] for values in (free_inputs(model), model.graph.output))
    nodes = [*weights, *model.graph.node]
    return helper.make_function("merged", name, inputs, outputs, nodes, model.opset_import)
