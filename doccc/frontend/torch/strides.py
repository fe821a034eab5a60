"""Refuses a program whose values depend on a memory order that the tracer got wrong.

The tracer infers each result's strides without running the operator. Where an operand is not contiguous,
the real kernel may choose others, as that of `roll` does. Two things show the difference: `as_strided`, and
a write before or after a `reshape`, which is a view of one order and a copy of another.
"""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from doccc.errors import InputError
from doccc.frontend.torch.call import operator_of

_VIEWS_OR_COPIES = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}


def check_strides(graph: Any, written: set[Any]) -> None:
    """`written` are the nodes whose memory the graph writes to."""
    readers = [
        node
        for node in graph.nodes
        if operator_of(node).startswith("as_strided")
        or (operator_of(node) in _VIEWS_OR_COPIES and written & {node, node.args[0]})
    ]
    checked = set()
    for reader in readers:
        waiting = [reader.args[0]]
        while waiting:
            node = waiting.pop()
            if node in checked or node.kwargs.get("memory_format") == torch.contiguous_format:
                continue
            checked.add(node)
            if not _has_inferred_strides(node):
                raise InputError(
                    f"node {reader.name!r} depends on the memory order of node {node.name!r}, which "
                    "torch.export does not know; clone(memory_format=torch.contiguous_format) its operand"
                )
            waiting += node.all_input_nodes


def _has_inferred_strides(node: Any) -> bool:
    """Runs the operator on zeros, unless its result can have only one order."""
    if not operator_of(node):
        return True
    is_view = any(result.alias_info for result in node.target._schema.returns)
    examples = torch.fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
    operands = filter(torch.is_tensor, pytree.tree_leaves(examples))
    if is_view or all(map(_is_row_major, operands)):
        return True
    try:
        args, kwargs = pytree.tree_map(_zeros_like, examples)
        pairs = zip(
            pytree.tree_leaves(node.target(*args, **kwargs)),
            pytree.tree_leaves(node.meta["val"]),
            strict=True,
        )
        return all(
            _steps(real) == _steps(_zeros_like(inferred)) for real, inferred in pairs if torch.is_tensor(real)
        )
    except (RuntimeError, TypeError):
        return False  # The data decide a size, or the operator does not take zeros.


def _is_row_major(example: Any) -> bool:
    strides = list(map(_hint, example.stride()))
    return None not in strides and strides == sorted(strides, reverse=True)


def _hint(size: Any) -> Any:
    """A dynamic size's value in the example, without the guard that `int` would add."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def _zeros_like(example: Any) -> Any:
    if not torch.is_tensor(example):
        return _hint(example)
    shape, strides = [*map(_hint, example.shape)], [*map(_hint, example.stride())]
    result = torch.empty_strided(shape, strides, dtype=example.dtype, device=example.device)
    result.untyped_storage().fill_(0)
    return result


def _steps(tensor: Any) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
