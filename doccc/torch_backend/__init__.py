"""`torch.compile(backend="doccc")`. PyTorch finds it through the package's entry point.

Dynamo passes a module's weights as arguments, so they stay inputs here, and may change between calls.
The option `freeze` makes them constants, as `doccc.compile` does, which gives faster code.

A call passes through four layers:

- `gradients` hides the arguments from autograd, and makes a backward pass through the results an error.
- `writes` runs a pure graph, which `tracing` makes, and has its results copied to the written arguments.
- `views` makes the results that are views, so that they share memory as they do in eager PyTorch.
- `libraries` computes all the rest, with one library for each set of shapes. With `freeze`, `frozen` keeps
  those apart for each set of weights. `calls` hands a library its tensors.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from doccc.errors import InputError
from doccc.torch_backend.frozen import Frozen, weight_addresses
from doccc.torch_backend.gradients import WithoutGradients, detached_examples
from doccc.torch_backend.libraries import Libraries
from doccc.torch_backend.views import with_views_outside
from doccc.torch_backend.writes import Functionalized


def backend(
    graph: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are keywords of `doccc.compile`, and `freeze`."""
    if mode not in (None, "default"):
        raise InputError(f"doccc has no mode {mode!r}; give the keywords of doccc.compile as options=")
    keywords = dict(options or {})
    compiler: Callable[[Any], Any] = partial(Libraries, options=keywords)
    if keywords.pop("freeze", False):
        compiler = partial(Frozen, options=keywords, addresses=weight_addresses(graph, examples))
    infer = Functionalized(graph, detached_examples(examples), partial(with_views_outside, compiler=compiler))
    return WithoutGradients(graph, infer, infer.written).run
