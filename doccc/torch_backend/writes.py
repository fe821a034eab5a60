"""Keeps a graph's writes to its arguments right, however those overlap in memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors

from doccc.torch_backend import tracing
from doccc.torch_backend.libraries import geometry


class Functionalized:
    """Dynamo's graph, run through what `compiler` makes of its pure form.

    The pure graph is right only for arguments that overlap in memory as the traced ones did, and Dynamo does
    not check that. So a call in which a written argument overlaps another gets a trace of its own.
    """

    def __init__(self, graph: Any, examples: Sequence[Any], compiler: Callable[[Any], Any]) -> None:
        tracing.prepare(graph)
        self._graph, self._compiler = graph, compiler
        self.written = written_arguments(graph)
        self._apart = None if self._overlapping(examples) else tracing.traced(graph, examples, compiler)
        self._by_overlap: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, arguments: Sequence[Any]) -> Any:
        overlapping = self._overlapping(arguments)
        if self._apart and not overlapping:
            return self._apart(*arguments)
        key = overlapping, tuple(map(geometry, arguments))
        if key not in self._by_overlap:
            self._by_overlap[key] = tracing.traced(self._graph, arguments, self._compiler)
        return self._by_overlap[key](*arguments)

    def _overlapping(self, arguments: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
        """The groups of arguments that share elements, and of which one is written, by their positions."""
        if not self.written:
            return ()
        by_storage = defaultdict(list)
        for position, argument in enumerate(arguments):
            if torch.is_tensor(argument):
                by_storage[argument.untyped_storage().data_ptr()].append(position)
        groups = []
        for positions in by_storage.values():
            if len(positions) > 1:
                found = compute_overlapping_tensors([arguments[n] for n in positions], symbolic=False)
                groups.append(tuple(positions[n] for n in sorted(found)))
        return tuple(group for group in groups if any(n in self.written for n in group))


def written_arguments(graph: Any) -> list[int]:
    """The positions of the arguments whose fake tensors were written to while Dynamo traced."""
    arguments = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    return [n for n, x in enumerate(arguments) if torch.is_tensor(x) and x._version]
