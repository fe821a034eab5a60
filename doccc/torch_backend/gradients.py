"""Keeps autograd truthful about a graph that doccc runs for inference alone.

A tensor that autograd does not know to depend on a weight gives that weight too small a gradient, in
silence. So whatever would require a gradient in eager PyTorch requires one here, and a backward pass through
it is an error. All else stays outside autograd, so that a head can be trained on a frozen backbone.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from doccc.errors import InputError


def detached_examples(examples: Sequence[Any]) -> list[Any]:
    """The examples with no need of gradients, so that PyTorch traces no backward pass for them."""
    open_sizes = torch._guards.TracingContext.get().tensor_to_context
    detached = list(map(_detached, examples))
    for example, twin in zip(examples, detached, strict=True):
        if twin is not example and example in open_sizes:
            open_sizes[twin] = open_sizes[example]
    return detached


class WithoutGradients:
    """Runs `infer` in place of Dynamo's `graph`, which writes to the arguments at the positions `written`."""

    def __init__(self, graph: Any, infer: Callable[..., Any], written: Sequence[int]) -> None:
        # Dynamo ran the graph on fake tensors with autograd at work, and left them as the graph did.
        arguments = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
        results = [node and node.meta.get("example_value") for node in graph.graph.output_node().args[0]]
        self._infer = infer
        self._recorded_writes = [n for n in written if arguments[n].grad_fn is not None]
        differentiable = [n for n, result in enumerate(results) if _requires_grad(result)]
        self._viewed = {n: _viewed_argument(results[n], arguments) for n in differentiable}
        self._returned = {
            n for n, at in self._viewed.items() if at is not None and results[n] is arguments[at]
        }
        self._writes = bool(written)

    def run(self, *arguments: Any) -> Sequence[Any]:
        if forward_ad._current_level >= 0:
            _refuse()
        # Detaching each weight takes longer than a small model's run, and only a write needs it.
        given = list(map(_detached, arguments)) if self._writes else arguments
        results = list(map(_detached, self._infer(given)))
        if self._recorded_writes or self._viewed:
            self._record(arguments, results)
        return results

    def _record(self, arguments: Sequence[Any], results: list[Any]) -> None:
        """Gives the written arguments and the results their places in autograd's graph."""
        learning = list(filter(_requires_grad, arguments))
        if not learning:
            return
        with torch.enable_grad():
            for position in self._recorded_writes:
                _Written.apply(arguments[position], *learning)
            for position, viewed in self._viewed.items():
                if viewed is None:
                    results[position] = _Computed.apply([results[position]], *learning)
                elif position in self._returned:
                    results[position] = arguments[viewed]
                else:
                    results[position] = _view_like(results[position], arguments[viewed])


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _detached(value: Any) -> Any:
    return value.detach() if _requires_grad(value) else value


def _viewed_argument(result: Any, arguments: Sequence[Any]) -> int | None:
    """The position of the argument that autograd takes `result` to be a view of."""
    related = [n for n, x in enumerate(arguments) if torch.is_tensor(x) and _root(x) is _root(result)]
    return next((n for n in related if arguments[n] is result), related[0] if related else None)


def _root(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _view_like(result: Any, argument: Any) -> Any:
    """A view that autograd knows of, so that a later write through it enters the argument's history."""
    view = argument.as_strided(result.shape, result.stride(), result.storage_offset())
    view.register_hook(_refuse)  # The graph may have given this view a backward function of its own.
    return view


def _refuse(*_: Any) -> NoReturn:
    raise InputError(
        "doccc compiles for inference, so its results have no gradients; "
        "freeze the compiled part, or detach what it gives"
    )


class _Computed(torch.autograd.Function):  # type: ignore[misc]
    """Makes a result depend on `learning`. It comes in a list, as autograd would return a bare one's view."""

    @staticmethod
    def forward(context: Any, result: list[Any], *learning: Any) -> Any:
        return result[0].detach()

    backward = staticmethod(_refuse)


class _Written(torch.autograd.Function):  # type: ignore[misc]
    """Records in an argument's history that it was written with values that depend on `learning`."""

    @staticmethod
    def forward(context: Any, argument: Any, *learning: Any) -> Any:
        context.mark_dirty(argument)
        return argument

    backward = staticmethod(_refuse)
