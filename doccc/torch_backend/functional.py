"""Has PyTorch turn Dynamo's graph into a pure one of ATen's operators, and itself write to the arguments."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.attention import SDPBackend, sdpa_kernel

from doccc.torch_backend.libraries import geometry
from doccc.torch_backend.views import inverse, memory_order


class Functionalized:
    """Dynamo's graph, run through what `compiler` makes of its pure form.

    The pure graph is right only for arguments that overlap in memory as the traced ones did, and Dynamo does
    not check that. So a call in which a written argument overlaps another gets a trace of its own.
    """

    def __init__(self, graph: Any, examples: Sequence[Any], compiler: Callable[[Any], Any]) -> None:
        _keep_attention_strides(graph)
        self._graph, self._compiler = graph, compiler
        self.written = _written_arguments(graph)
        self._apart = None if self._overlapping(examples) else self._trace(examples)
        self._by_overlap: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        overlapping = self._overlapping(arguments)
        if self._apart and not overlapping:
            return self._apart(*arguments)
        key = overlapping, tuple(map(geometry, arguments))
        if key not in self._by_overlap:
            self._by_overlap[key] = self._trace(arguments)
        return self._by_overlap[key](*arguments)

    def _trace(self, examples: Sequence[Any]) -> Any:
        functionalize = aot_autograd(
            fw_compiler=lambda pure, _: make_boxed_func(self._compiler(pure)),
            keep_inference_input_mutations=False,
        )
        # Attention is written out, since each device's own kernel is another operator.
        with sdpa_kernel(SDPBackend.MATH):
            return functionalize(self._graph, examples)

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


def _written_arguments(graph: Any) -> list[int]:
    """The positions of the arguments whose fake tensors were written to while Dynamo traced."""
    arguments = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    return [n for n, x in enumerate(arguments) if torch.is_tensor(x) and x._version]


def _keep_attention_strides(graph: Any) -> None:
    """Written out, attention has other strides than a device's kernel gives, so a view of it may fail.

    Its result is therefore copied into the order that Dynamo saw.
    """
    attention = torch.nn.functional.scaled_dot_product_attention
    for node in graph.graph.find_nodes(op="call_function", target=attention):
        users = list(node.users)
        with graph.graph.inserting_after(node):
            copy = graph.graph.call_function(_in_order, (node, memory_order(node.meta["example_value"])))
        copy.meta.update(node.meta)
        for user in users:
            user.replace_input_with(node, copy)
    graph.recompile()


def _in_order(tensor: Any, order: Sequence[int]) -> Any:
    return tensor.permute(order).contiguous().permute(inverse(order))
