"""Calls of the operators that users define with `doccc.operator`."""

import inspect
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import torch

from doccc.frontend.custom import custom_operator
from doccc.frontend.graph import Graph
from doccc.frontend.sizes import require


def function_for(target: Any) -> FunctionType | None:
    """The user's function for an operator, or for one of its overloads. It must write to no argument."""
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    namespace, _, name = target.name().partition("::")
    return custom_operator(namespace, name) or custom_operator(namespace, name.partition(".")[0])


def apply(graph: Graph, node: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An argument goes by its name if the schema or the function takes it only so, and otherwise in order."""
    from doccc.frontend.numpy.operators import apply_operator

    function = function_for(node.target)
    assert function
    parameters = inspect.signature(function).parameters
    positional, named = [], {}
    for position, formal in enumerate(node.target._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(formal.name, formal.default_value)
        own = parameters.get(formal.name)
        if not (formal.kwarg_only or (own and own.kind is own.KEYWORD_ONLY)):
            positional.append(value)
        elif own or value != formal.default_value:
            named[formal.name] = value
    results, expected = apply_operator(graph, function, positional, named), node.meta["val"]
    count = len(expected) if isinstance(expected, tuple | list) else 1
    require(
        len(results) == count, f"{function.__name__} returns {len(results)} values, not PyTorch's {count}"
    )
    return results if isinstance(expected, tuple | list) else results[0]
