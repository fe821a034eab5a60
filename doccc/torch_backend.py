"""`torch.compile(backend="doccc")`. PyTorch finds it through the package's entry point.

Dynamo passes a module's weights as arguments, so they stay inputs here, and may change between calls.
`doccc.compile` makes them constants, which gives faster code.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

from doccc.api import compile
from doccc.errors import InputError

_LIBRARIES_KEPT = 64


def backend(
    graph: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are keywords of `doccc.compile`."""
    if mode not in (None, "default"):
        raise InputError(f"doccc has no mode {mode!r}; give the keywords of doccc.compile as options=")
    # This hands over a pure graph, and itself writes to inputs and makes the results that are views.
    # Attention is written out in it, since each device's own kernel is another operator.
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        compiler = partial(_for_each_shape, options=options or {})
        infer = aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=False)(graph, examples)

    def run(*arguments: Any) -> Any:
        results = infer(*arguments)
        learning = [x for x in arguments if torch.is_grad_enabled() and getattr(x, "requires_grad", False)]
        if not learning:
            return results
        return [_Inference.apply([y], *learning) if torch.is_tensor(y) else y for y in results]

    return run


def _for_each_shape(graph: Any, examples: Sequence[Any], options: Mapping[str, Any]) -> Any:
    libraries: dict[tuple[Any, ...], _Specialized] = {}

    def run(*arguments: Any) -> list[Any]:
        key = tuple((x.shape, x.dtype, x.device) if torch.is_tensor(x) else x for x in arguments)
        if (library := libraries.get(key)) is None:
            if len(libraries) >= _LIBRARIES_KEPT:
                libraries.pop(next(iter(libraries)), None)
            with _disable_current_modes():  # PyTorch watches a first call through one, which breaks tracing
                library = libraries[key] = _Specialized(graph, arguments, options)
        return library(*arguments)

    return make_boxed_func(run)


class _Specialized:
    """The graph, compiled for one call's shapes and numbers, which fix any result that is no tensor."""

    def __init__(self, graph: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
        others: dict[int, Any] = {}
        layouts: list[tuple[int, ...] | None] = []

        class Tensors(torch.nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.graph = graph

            def forward(self, *tensors: Any) -> list[Any]:
                given = iter(tensors)
                results = self.graph(*(next(given) if torch.is_tensor(x) else x for x in arguments))
                others.update((n, y) for n, y in enumerate(results) if not torch.is_tensor(y))
                results = [y for y in results if torch.is_tensor(y)]
                layouts[:] = (None if y.is_contiguous() else torch.empty_like(y).stride() for y in results)
                return results

        tensors = tuple(x.detach() for x in arguments if torch.is_tensor(x))
        target: Any = "cuda" if any(x.is_cuda for x in tensors) else "cpu"
        self._model = compile(Tensors(), tensors, **{"target": target, **options})
        self._others, self._layouts = others, layouts

    def __call__(self, *arguments: Any) -> list[Any]:
        outputs = self._model(*(x.detach() for x in arguments if torch.is_tensor(x)))
        results = list(map(_laid_out, outputs if isinstance(outputs, tuple) else (outputs,), self._layouts))
        for position, value in self._others.items():
            results.insert(position, value)
        return results


def _laid_out(output: Any, strides: tuple[int, ...] | None) -> Any:
    """With the strides that eager PyTorch gives, on which the views that follow depend."""
    tensor = torch.as_tensor(output)
    return tensor if strides is None else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


class _Inference(torch.autograd.Function):  # type: ignore[misc]
    """Makes a backward pass an error, where it would otherwise leave out gradients in silence."""

    @staticmethod
    def forward(context: Any, result: list[Any], *learning: Any) -> Any:
        return result[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Any) -> None:
        raise InputError("doccc compiles for inference, so its results have no gradients")
