"""`torch.compile(backend="doccc")`. PyTorch finds it through the package's entry point.

Dynamo passes a module's weights as arguments, so they stay inputs here, and may change between calls.
`doccc.compile` makes them constants, which gives faster code.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from doccc.api import compile
from doccc.errors import InputError
from doccc.runtime.model import Model

_LIBRARIES_KEPT = 64


def backend(
    graph: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are keywords of `doccc.compile`. A library is built for each set of shapes that is met."""
    if mode not in (None, "default"):
        raise InputError(f"doccc has no mode {mode!r}; give the keywords of doccc.compile as options=")
    libraries: dict[tuple[Any, ...], _Specialized] = {}

    def run(*arguments: Any) -> list[Any]:
        key = tuple(map(_key, arguments))
        if (library := libraries.get(key)) is None:
            if len(libraries) >= _LIBRARIES_KEPT:
                libraries.pop(next(iter(libraries)), None)
            library = libraries[key] = _Specialized(graph, arguments, options or {})
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments):
            return library.with_results(_Inference.apply(library, *arguments))
        return library.with_results(library(*arguments))

    return torch.compiler.disable(run)  # type: ignore[no-any-return]


def _key(argument: Any) -> Any:
    return (argument.shape, argument.dtype, argument.device) if torch.is_tensor(argument) else argument


class _Specialized:
    """The graph, compiled for one call's shapes and numbers. Its other results follow from those."""

    def __init__(self, graph: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._others: dict[int, Any] = {}
        others = self._others

        class Tensors(torch.nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.graph = graph

            def forward(self, *tensors: Any) -> list[Any]:
                given = iter(tensors)
                results = self.graph(*(next(given) if torch.is_tensor(x) else x for x in arguments))
                others.update((n, y) for n, y in enumerate(results) if not torch.is_tensor(y))
                return [y for y in results if torch.is_tensor(y)]

        tensors = tuple(x.detach() for x in arguments if torch.is_tensor(x))
        target: Any = "cuda" if any(x.is_cuda for x in tensors) else "cpu"
        self._model: Model = compile(Tensors(), tensors, **{"target": target, **options})

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        results = self._model(*(x.detach() for x in arguments if torch.is_tensor(x)))
        return tuple(map(torch.as_tensor, results if isinstance(results, tuple) else (results,)))

    def with_results(self, tensors: Sequence[Any]) -> list[Any]:
        results = list(tensors)
        for position, value in self._others.items():
            results.insert(position, value)
        return results


class _Inference(torch.autograd.Function):  # type: ignore[misc]
    """Makes a backward pass an error, where it would otherwise leave out gradients in silence."""

    @staticmethod
    def forward(context: Any, library: _Specialized, *arguments: Any) -> tuple[Any, ...]:
        return library(*arguments)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> None:
        raise InputError("doccc compiles for inference, so its results have no gradients")
