"""Takes graphs to one library, through torch.export or through ONNX, and makes their calls."""

import io
import warnings

import onnx
import torch

import doccc
from doccc.frontend import import_model
from doccc.options import ImportOptions
from tests.fuzz.builder import CALLS


class ExportError(Exception):
    """PyTorch could not export the graph, which says nothing of doccc."""


class _SideBySide(torch.nn.Module):
    """Most of a small build's time is fixed cost, so many graphs share one."""

    def __init__(self, graphs):
        super().__init__()
        self.graphs = graphs
        for graph in graphs:
            for name, weight in graph.weights.items():
                self.register_buffer(f"g{graph.seed}_{name}", weight)

    def forward(self, *tensors):
        remaining, outputs = iter(tensors), []
        for graph in self.graphs:
            weights = {name: getattr(self, f"g{graph.seed}_{name}") for name in graph.weights}
            outputs += graph.run({name: next(remaining) for name in graph.inputs}, weights)
        return tuple(outputs)


def _arguments(graphs, call):
    return tuple(x for graph in graphs for x in graph.calls[call].inputs.values())


def _through_torch(graphs):
    shapes = tuple(
        {axis: torch.export.Dim.DYNAMIC(min=size.low, max=size.high) for axis, size in port.open_axes.items()}
        for graph in graphs
        for port in graph.inputs.values()
    )
    module, example = _SideBySide(graphs).eval(), _arguments(graphs, 0)
    return torch.export.export(module, example, dynamic_shapes=(shapes,) if any(shapes) else None), {}


def _through_onnx(graphs):
    """The TorchScript exporter is many times faster than the newer one."""
    ports = {f"g{g.seed}_{name}": port.open_axes for g in graphs for name, port in g.inputs.items()}
    file = io.BytesIO()
    torch.onnx.export(
        _SideBySide(graphs).eval(),
        _arguments(graphs, 0),
        file,
        dynamo=False,
        opset_version=20,
        do_constant_folding=False,
        input_names=list(ports),
        dynamic_axes={name: {axis: size.name for axis, size in axes.items()} for name, axes in ports.items()},
    )
    dims = {size.name: (size.low, size.high) for axes in ports.values() for size in axes.values()}
    return onnx.load_from_string(file.getvalue()), dims


def exported(graphs, route):
    """The model that holds all the graphs, and the ranges that it does not state itself."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return {"torch": _through_torch, "onnx": _through_onnx}[route](graphs)
    except Exception as error:
        raise ExportError(f"{type(error).__name__}: {error}") from error


def check_import(graph, route):
    """Raises what exporting or importing this graph alone raises, with no build."""
    model, dims = exported([graph], route)
    import_model(model, None, ImportOptions(dims))


def compiled_outputs(graphs, route, **options):
    """For each graph, the outputs of each of its calls."""
    model, dims = exported(graphs, route)
    results = [[] for _ in graphs]
    with doccc.compile(model, dims=dims, **options) as library:
        for call in range(CALLS):
            returned = library(*_arguments(graphs, call))
            outputs = iter(returned if isinstance(returned, tuple) else [returned])
            for graph, own in zip(graphs, results, strict=True):
                own.append([next(outputs) for _ in graph.outputs])
    return results
