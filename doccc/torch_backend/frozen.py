"""`options={"freeze": True}`: builds a module's weights into its libraries, as constants.

Dynamo runs one graph for every instance of a class, and for one instance before and after `load_state_dict`.
So a library must not outlive the values that it was built from, and each set of weights gets its own.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from doccc.torch_backend.libraries import Libraries
from doccc.torch_backend.writes import written_arguments


def weight_addresses(graph: Any, examples: Sequence[Any]) -> set[int]:
    """Where the parameters and buffers lie that Dynamo's `graph` only reads."""
    written = written_arguments(graph)
    placeholders = graph.graph.find_nodes(op="placeholder")
    return {
        example.data_ptr()
        for position, (node, example) in enumerate(zip(placeholders, examples, strict=True))
        if _is_weight(node, example) and position not in written
    }


def _is_weight(placeholder: Any, example: Any) -> bool:
    """A buffer is a plain tensor, but Dynamo names its placeholder after the path that leads to it."""
    is_buffer = torch.is_tensor(example) and "_buffers_" in placeholder.name
    return is_buffer or isinstance(example, torch.nn.Parameter)


@dataclass(frozen=True)
class _Snapshot:
    """The libraries for one set of weights. `watchers` discard them when a weight's memory is freed."""

    versions: list[int]
    libraries: Callable[..., Any]
    watchers: list[weakref.ref[Any]]


class Frozen:
    """Runs the pure `graph`. Its weights are the arguments that lie at `addresses` in the first call."""

    def __init__(self, graph: Any, options: Mapping[str, Any], addresses: set[int]) -> None:
        self._graph, self._options, self._addresses = graph, options, addresses
        self._positions: list[int] | None = None
        self._snapshots: dict[tuple[int, ...], _Snapshot] = {}

    def __call__(self, *arguments: Any) -> Any:
        if self._positions is None:
            self._positions = [
                n for n, x in enumerate(arguments) if torch.is_tensor(x) and x.data_ptr() in self._addresses
            ]
        weights = [arguments[n] for n in self._positions]
        key = tuple(map(torch.Tensor.data_ptr, weights))
        # PyTorch counts the writes to each tensor, unless it was made in inference mode.
        versions = [0 if weight.is_inference() else weight._version for weight in weights]
        snapshot = self._snapshots.get(key)
        if snapshot is None or snapshot.versions != versions:
            libraries = Libraries(self._graph, self._options, constants=self._positions)
            snapshot = self._snapshots[key] = _Snapshot(versions, libraries, self._watch(weights, key))
        return snapshot.libraries(*arguments)

    def _watch(self, weights: Sequence[Any], key: tuple[int, ...]) -> list[weakref.ref[Any]]:
        """Other weights may come to lie at the addresses of freed ones."""
        return [weakref.ref(x.untyped_storage(), lambda _: self._snapshots.pop(key, None)) for x in weights]
