"""Traces Dynamo's graph to a pure one of ATen's operators, and keeps what PyTorch's tracing would lose."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.nn import functional

# PyTorch's decompositions of these lack its kernels' special cases, such as an axis that keeps its size.
_RESIZES = (
    "upsample_nearest2d upsample_linear1d upsample_bilinear2d upsample_trilinear3d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
# Their decompositions return LU factors, and raise their errors through an operator with effects.
_LINEAR_ALGEBRA = "linalg_inv linalg_solve linalg_solve_ex linalg_cholesky linalg_det linalg_slogdet"
# It would become one device's own kernel, or else products in float32 whatever its operands' type.
_ATTENTION = "scaled_dot_product_attention"


def prepare(graph: Any) -> None:
    """Edits Dynamo's graph, once, before it is traced."""
    for node in list(graph.graph.nodes):
        if node.target is functional.dropout:
            _keep_alias(node)
        elif node.target is torch._assert_async and len(node.args) == 1 and not node.kwargs:
            node.args += ("an assertion failed",)  # Tracing drops one that has no message.
    graph.recompile()


def traced(graph: Any, examples: Sequence[Any], compiler: Callable[[Any], Any]) -> Any:
    """A function that runs what `compiler` makes of the pure graph, and then writes to its arguments."""

    def compile_pure(pure: Any, _: Any) -> Any:
        run = partial(compiler(pure))
        run._boxed_call = True  # type: ignore[attr-defined]  # It takes its arguments as one list.
        return run

    functionalize = aot_autograd(fw_compiler=compile_pure, keep_inference_input_mutations=False)
    with _keeping_whole():
        return functionalize(graph, examples)


def _keep_alias(dropout: Any) -> None:
    """In eval mode dropout returns its operand, but tracing makes a copy, which hides a write from it."""
    given = inspect.signature(functional.dropout).bind(*dropout.args, **dropout.kwargs).arguments
    if given.get("training") is False:
        dropout.replace_all_uses_with(given["input"])
        dropout.graph.erase_node(dropout)


def _keeping_whole() -> Any:
    """A context in which tracing leaves attention, linear algebra and the resizing of floats whole.

    doccc interpolates no integers.
    """

    def keep(*arguments: Any, **named: Any) -> Any:
        return NotImplemented

    def keep_for_floats(op: Any) -> Callable[..., Any]:
        decompose = op.py_kernels[torch._C.DispatchKey.CompositeImplicitAutograd]
        return lambda x, *rest: NotImplemented if x.is_floating_point() else decompose(x, *rest)

    resizes = (getattr(torch.ops.aten, name).vec for name in _RESIZES.split())
    rules = {op: keep_for_floats(op) for op in resizes}
    rules |= {getattr(torch.ops.aten, name).default: keep for name in (_ATTENTION, *_LINEAR_ALGEBRA.split())}
    return _override_composite_implicit_decomp(rules)
