"""Lets a trace follow `ring[position] = x`, where the position is a tensor with no axes.

PyTorch would take that tensor's value as a Python int, which a trace does not have.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_POSITION_TYPES = (torch.int32, torch.int64)


class PositionsAsIndices(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__setitem__:
            target, key, value = args
            items = key if isinstance(key, tuple) else (key,)
            if any(map(_is_position, items)) and all(_is_position(x) or _is_basic(x) for x in items):
                return _store(target, items, value)
        return function(*args, **kwargs or {})


def _is_position(item: Any) -> bool:
    return bool(torch.is_tensor(item) and item.dim() == 0 and item.dtype in _POSITION_TYPES)


def _is_basic(item: Any) -> bool:
    return item is None or item is Ellipsis or type(item) in (int, slice)


def _store(target: Any, items: tuple[Any, ...], value: Any) -> None:
    """Into the view that the other items give, in which each position's axis is still whole."""
    view = target[tuple(slice(None) if _is_position(item) else item for item in items)]
    kept = [item for item in items if not isinstance(item, int)]
    indices = []
    for item in kept:
        if item is Ellipsis:
            indices += [None] * (view.dim() - len(kept) + 1)
        else:
            indices.append(item if _is_position(item) else None)
    values = value.to(target.dtype) if torch.is_tensor(value) else target.new_full((), value)
    while values.dim() > view.dim() - sum(map(_is_position, items)):
        values = values.view(values.shape[1:])  # An assignment drops leading axes of size one.
    torch.ops.aten.index_put_(view, indices, values)
