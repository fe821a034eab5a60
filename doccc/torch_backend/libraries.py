"""Builds and calls a library for each set of shapes that a pure graph is called with."""

import re
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from doccc.api import compile
from doccc.options import Precision
from doccc.torch_backend.calls import Caller, picker

_LIBRARIES_KEPT = 64
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_HALVES = (torch.float16, torch.bfloat16)
_CONVOLUTION = re.compile("conv(?!ert)")


class Libraries:
    """Runs `graph`, which returns tensors and numbers. `options` are keywords of `doccc.compile`.

    The arguments at the positions `constants` are built into each library, so they must never change.
    """

    def __init__(self, graph: Any, options: Mapping[str, Any], constants: Collection[int] = ()) -> None:
        self._graph, self._device = graph, _device_of(graph)
        self._options = {"target": "cuda" if self._device.type == "cuda" else "cpu", **options}
        self._follows_flags = self._options["target"] == "cuda" and options.get("precision") is None
        self._convolves = _convolves_in_float32(graph)
        self._needs_library = any(map(_needs_library, graph.graph.nodes))
        reads_memory = any("as_strided" in str(node.target) for node in graph.graph.nodes)
        # Dynamo compiles again for another type or device, so only the shapes and the numbers can differ.
        self._describe = geometry if reads_memory else attrgetter("shape")
        is_tensor = [
            torch.is_tensor(node.meta.get("val")) for node in graph.graph.find_nodes(op="placeholder")
        ]
        self._inputs = [n for n, wanted in enumerate(is_tensor) if wanted and n not in constants]
        self._tensors_of = picker(self._inputs)
        self._numbers_of = picker([n for n, wanted in enumerate(is_tensor) if not wanted])
        self._built: dict[tuple[Any, ...], _Specialized] = {}

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if not self._needs_library:
            return list(self._graph(*arguments))
        precision = (
            allowed_precision(self._convolves) if self._follows_flags else self._options.get("precision")
        )
        tensors = self._tensors_of(arguments)
        key = precision, *self._numbers_of(arguments), *map(self._describe, tensors)
        if (library := self._built.get(key)) is None:
            options = self._options | {"precision": precision}
            with _disable_current_modes():  # PyTorch watches a first call through one, which breaks tracing
                library = _Specialized(self._graph, arguments, self._inputs, self._device, options)
            if len(self._built) >= _LIBRARIES_KEPT:
                self._built.pop(next(iter(self._built)), None)
            self._built[key] = library
        return library(tensors)


def allowed_precision(convolves: bool) -> Precision | None:
    """What PyTorch's flags now allow float32 on CUDA. Their older spellings set these two as well.

    cuDNN's count only for a graph that convolves in float32, since `fp32` also slows attention in float16.
    """
    if convolves and torch.backends.cudnn.conv.fp32_precision != "tf32":
        return "fp32"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    # With cuDNN turned off, PyTorch's convolutions are matrix products.
    return "fp32" if convolves and not torch.backends.cudnn.enabled else None


def _convolves_in_float32(graph: Any) -> bool:
    """Its branches and loops count too."""
    parts = (part for part in graph.modules() if isinstance(part, torch.fx.GraphModule))
    nodes = (node for part in parts for node in part.graph.nodes if _CONVOLUTION.search(str(node.target)))
    return any(getattr(node.meta.get("val"), "dtype", torch.float32) not in _HALVES for node in nodes)


def geometry(argument: Any) -> Any:
    """Where a tensor's elements lie in its storage. A number stands for itself."""
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.stride(), argument.storage_offset()
    return argument


def _device_of(graph: Any) -> Any:
    """The first GPU that the graph uses, or else the CPU. The whole graph runs there."""
    values = (node.meta.get("val") for node in graph.graph.nodes)
    return next((x.device for x in values if torch.is_tensor(x) and x.is_cuda), torch.device("cpu"))


def _needs_library(node: Any) -> bool:
    """Whether the node makes a tensor or reads one's elements. Any other is Python's arithmetic on sizes."""
    if node.op in ("placeholder", "output") or str(node.target).startswith("aten.sym_"):
        return False
    return any(torch.is_tensor(other.meta.get("val")) for other in (node, *node.all_input_nodes))


class _Specialized:
    """The graph, compiled for one call's shapes and numbers. It takes the tensors that lay at `inputs`."""

    def __init__(
        self,
        graph: Any,
        arguments: Sequence[Any],
        inputs: Sequence[int],
        device: Any,
        options: Mapping[str, Any],
    ) -> None:
        self._fixed: dict[int, Any] = {}  # the numbers that follow from the shapes alone, by their positions
        module = _as_module(graph, arguments, inputs, self._fixed)
        # A call's outputs are tensors on the device of its inputs, and the graph may have no input there.
        anchor = torch.empty(0, device=device)
        model = compile(module, (anchor, *(arguments[n].detach() for n in inputs)), **options)
        self._call = Caller(model, anchor)
        traced = [node.meta["val"] for node in graph.graph.output_node().args[0]]
        self._devices = [y.device if torch.is_tensor(y) else None for y in traced]
        self._outputs_are_results = set(self._devices) == {anchor.device}

    def __call__(self, tensors: Sequence[Any]) -> Sequence[Any]:
        outputs = self._call(tensors)
        if self._outputs_are_results:
            return outputs
        found, results = iter(outputs), []
        for position, wanted in enumerate(self._devices):
            if position in self._fixed:
                results.append(self._fixed[position])
            elif wanted is None:  # a number that the data decide
                results.append(next(found).item())
            else:
                results.append(next(found).to(wanted))
        return results


def _as_module(graph: Any, arguments: Sequence[Any], inputs: Sequence[int], fixed: dict[int, Any]) -> Any:
    """The graph as a module of an anchor and of the tensors at `inputs`. Its other arguments are built in.

    Tracing the module puts the results that are plain numbers in `fixed`, since a library returns tensors.
    """
    numbers = {n: x for n, x in enumerate(arguments) if not torch.is_tensor(x)}
    weights = {n: f"weight{n}" for n in range(len(arguments)) if n not in numbers and n not in inputs}

    class Tensors(torch.nn.Module):  # type: ignore[misc]
        def forward(self, anchor: Any, *tensors: Any) -> list[Any]:
            given = dict(zip(inputs, tensors, strict=True)) | numbers
            given |= {n: self.get_buffer(name) for n, name in weights.items()}
            with torch.fx.traceback.preserve_node_meta():  # so that errors name the user's line
                results = torch.fx.Interpreter(self.graph).run(*(given[n] for n in sorted(given)))
            is_found = [isinstance(y, (torch.Tensor, *_SYMBOLIC)) for y in results]
            fixed.update((n, y) for n, y in enumerate(results) if not is_found[n])
            # A graph that only checks its arguments still needs an output.
            return [y for n, y in enumerate(results) if is_found[n]] or [anchor.clone()]

    module = Tensors()
    module.graph = graph
    for position, name in weights.items():
        module.register_buffer(name, arguments[position].detach())
    return module
