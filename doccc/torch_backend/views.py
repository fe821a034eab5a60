"""Splits a pure graph into the tensors that it computes, and the views of them that it returns.

A library gives each output memory of its own, but a write through one result must reach every result that
shares its memory in eager PyTorch. So the library computes only the tensors that own memory, each with its
axes in eager's order, and PyTorch makes the views.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten._unsafe_view.default)


def with_views_outside(pure: Any, compiler: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    """A function that does what the graph `pure` does. `compiler` is given the part that computes."""
    views, computed = _returned_views(pure.graph)
    compute = compiler(_computing_part(pure, computed))
    if list(pure.graph.output_node().args[0]) == computed and not any(map(_permutation, computed)):
        return compute
    view = _viewing_part(pure, views, computed).forward

    def run(arguments: Sequence[Any]) -> Any:
        values = compute(arguments)
        # Autograd refuses some writes to a view that was made while gradients were off.
        with torch.enable_grad():
            return view(*arguments, *values)

    return run


def _memory_order(example: Any) -> list[int]:
    """The axes of a fake tensor, from the outermost in memory to the innermost."""

    def stride(axis: int) -> float:
        step = example.stride(axis)
        traced = step.node.hint if isinstance(step, torch.SymInt) else step
        return math.inf if traced is None else float(traced)  # A stride that the data decide has no value.

    return sorted(range(example.dim()), key=stride, reverse=True)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    # A library has no complex outputs, so it computes the real view of a complex tensor itself.
    return (node.target.is_view or node.target in _RESHAPES) and not node.args[0].meta["val"].is_complex()


def _returned_views(graph: Any) -> tuple[list[Any], list[Any]]:
    """The views that lead to the results, and the other nodes that those views and the results need."""
    needed = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in needed and _is_view(node):
            needed.update(node.all_input_nodes)
    nodes = [node for node in graph.nodes if node in needed and node.op != "placeholder"]
    return [node for node in nodes if _is_view(node)], [node for node in nodes if not _is_view(node)]


def _permutation(node: Any) -> list[int] | None:
    """The order in which a node's axes lie in memory, unless it is the plain one."""
    example = node.meta.get("val")
    if not torch.is_tensor(example):
        return None
    order = _memory_order(example)
    return None if order == sorted(order) else order


def _computing_part(pure: Any, computed: Sequence[Any]) -> Any:
    graph = torch.fx.Graph()
    copies: dict[Any, Any] = {}
    graph.graph_copy(pure.graph, copies)
    # Each later trace infers strides anew, and not always alike. A view may then fail, but a reshape cannot.
    for node in graph.nodes:
        if node.target in _RESHAPES:
            node.target = _aten.reshape.default
    outputs = []
    for node in computed:
        order = _permutation(node)
        output = graph.call_function(_aten.permute.default, (copies[node], order)) if order else copies[node]
        output.meta["val"] = node.meta.get("val") if not order else node.meta["val"].permute(order)
        outputs.append(output)
    graph.output(outputs)
    module = torch.fx.GraphModule(pure, graph)
    graph.eliminate_dead_code()
    module.recompile()
    return module


def _viewing_part(pure: Any, views: Sequence[Any], computed: Sequence[Any]) -> Any:
    """It takes the graph's arguments, and then what the computing part gives."""
    graph = torch.fx.Graph()
    given = [*pure.graph.find_nodes(op="placeholder"), *computed]
    copies = {node: graph.placeholder(node.name) for node in given}
    for node in computed:
        if order := _permutation(node):
            copies[node] = graph.call_function(_aten.permute.default, (copies[node], _inverse(order)))
    for node in [*views, pure.graph.output_node()]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    return torch.fx.GraphModule({}, graph)
