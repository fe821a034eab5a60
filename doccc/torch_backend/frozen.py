"""`options={"freeze": True}`: builds a module's weights into its libraries, as constants.

Dynamo runs one graph for every instance of a class, and for one instance before and after `load_state_dict`.
So a library must not outlive the values that it was built from, and each set of weights gets its own.
"""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.optim.optimizer import register_optimizer_step_post_hook

from doccc.torch_backend.calls import picker
from doccc.torch_backend.libraries import Libraries
from doccc.torch_backend.writes import written_arguments

_VERSION = attrgetter("_version")


def weight_addresses(graph: Any, examples: Sequence[Any]) -> set[int]:
    """Where the parameters and buffers lie that Dynamo's `graph` only reads."""
    written = written_arguments(graph)
    placeholders = graph.graph.find_nodes(op="placeholder")
    weights = [
        example
        for position, (node, example) in enumerate(zip(placeholders, examples, strict=True))
        if _is_weight(node, example) and position not in written
    ]
    if any(x.is_inference() for x in weights):
        warnings.warn(
            "doccc does not freeze weights that were made in inference mode, since PyTorch does not count "
            "the writes to them; create and load the module outside torch.inference_mode()",
            stacklevel=1,
        )
    return {x.data_ptr() for x in weights if not x.is_inference()}


def _is_weight(placeholder: Any, example: Any) -> bool:
    """A buffer is a plain tensor, but Dynamo names its placeholder after the path that leads to it."""
    is_buffer = torch.is_tensor(example) and "_buffers_" in placeholder.name
    return is_buffer or isinstance(example, torch.nn.Parameter)


@dataclass(frozen=True)
class _Snapshot:
    """The libraries for one set of weights. `watchers` discard them when a weight's memory is freed."""

    versions: list[int]
    libraries: Libraries
    watchers: list[weakref.ref[Any]]


class Frozen:
    """Runs the pure `graph`. Its weights are the arguments that lie at `addresses` in the first call."""

    def __init__(self, graph: Any, options: Mapping[str, Any], addresses: set[int]) -> None:
        self._graph, self._options, self._addresses = graph, options, addresses
        self._positions: list[int] = []
        self._weights_of: Callable[[Sequence[Any]], Sequence[Any]] | None = None
        self._snapshots: dict[tuple[int, ...], _Snapshot] = {}
        _watched_by_optimizers().add(self)

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        if self._weights_of is None:
            self._positions = self._find_weights(arguments)
            self._weights_of = picker(self._positions)
        weights = self._weights_of(arguments)
        key = tuple(map(torch.Tensor.data_ptr, weights))
        versions = list(map(_VERSION, weights))  # PyTorch's count of the writes to each
        snapshot = self._snapshots.get(key)
        if snapshot is None or snapshot.versions != versions:
            libraries = Libraries(self._graph, self._options, constants=self._positions)
            snapshot = self._snapshots[key] = _Snapshot(versions, libraries, self._watch(weights, key))
        return snapshot.libraries(arguments)

    def discard(self, addresses: set[int]) -> None:
        """Drops the libraries that were built from a weight at any of `addresses`."""
        for key in list(self._snapshots):
            if not addresses.isdisjoint(key):
                self._snapshots.pop(key, None)

    def _find_weights(self, arguments: Sequence[Any]) -> list[int]:
        """A constant's shape is not looked at again, so an argument whose shape is open stays an input."""
        traced = [node.meta.get("val") for node in self._graph.graph.find_nodes(op="placeholder")]
        return [
            position
            for position, (x, example) in enumerate(zip(arguments, traced, strict=True))
            if torch.is_tensor(x) and x.data_ptr() in self._addresses and not has_free_symbols(example)
        ]

    def _watch(self, weights: Sequence[Any], key: tuple[int, ...]) -> list[weakref.ref[Any]]:
        """Other weights may come to lie at the addresses of freed ones."""
        return [weakref.ref(x.untyped_storage(), lambda _: self._snapshots.pop(key, None)) for x in weights]


@cache
def _watched_by_optimizers() -> weakref.WeakSet[Frozen]:
    """The graphs that hear of each step of a fused optimizer, whose writes PyTorch does not count."""
    graphs: weakref.WeakSet[Frozen] = weakref.WeakSet()

    def after_step(optimizer: Any, *_: Any) -> None:
        stepped = {
            x.data_ptr() for group in optimizer.param_groups if group.get("fused") for x in group["params"]
        }
        if stepped:
            for graph in list(graphs):
                graph.discard(stepped)

    register_optimizer_step_post_hook(after_step)
    return graphs
