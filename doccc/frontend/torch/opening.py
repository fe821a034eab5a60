"""Opens the axes of a module's examples that `dims` names, so that the user needs no `torch.export.Dim`."""

import inspect
import re
from typing import Any

import torch
from torch.utils import _pytree as pytree

from doccc.frontend.torch.shapes import SMALLEST_TRACED
from doccc.options import ImportOptions


def opened(module: Any, examples: tuple[Any, Any], options: ImportOptions) -> tuple[tuple[Any, Any], Any]:
    """The examples, which are arguments and keywords, and the `dynamic_shapes` to export them with."""
    if options.dynamic_shapes is not None or not options.dims:
        return examples, options.dynamic_shapes
    tensors = _tensors_by_name(module, examples)
    shapes, grown = torch.export.ShapesCollection(), {}
    for name, tensor in zip(options.input_names or tensors, tensors.values(), strict=False):
        axes = [axis for axis in range(tensor.dim()) if options.range_of(f"{name}_{axis}")]
        example = grown[id(tensor)] = _traceable(tensor, axes)
        shapes[example] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: grown.get(id(x), x), examples)
    return (args, kwargs), shapes.dynamic_shapes(module, args, kwargs)


def _tensors_by_name(module: Any, examples: tuple[Any, Any]) -> dict[str, Any]:
    """Each input is named after the path to it, as `torch.export` names it."""
    args, kwargs = examples
    signature = inspect.signature(module.forward)
    positional = signature.bind_partial(*args).arguments
    leaves = [*pytree.tree_leaves_with_path(dict(positional)), *pytree.tree_leaves_with_path(kwargs)]
    return {
        re.sub(r"[\W_]+", "_", pytree.keystr(path)).strip("_").lower(): leaf
        for path, leaf in leaves
        if torch.is_tensor(leaf)
    }


def _traceable(tensor: Any, axes: list[int]) -> Any:
    """Only an example's shape matters, so one that is too small is replaced by zeros."""
    shape = [max(size, SMALLEST_TRACED) if axis in axes else size for axis, size in enumerate(tensor.shape)]
    return tensor if shape == list(tensor.shape) else tensor.new_zeros(shape)
