"""Corrects the types and shapes that PyTorch before 2.13 infers wrongly while it traces.

It takes the inverse and the counts of `unique` to have the operand's type, and gives an LSTM's last states an
extra axis unless oneDNN would run it. Whatever follows inherits the mistake, and the model's own code sees
it too, so it is corrected inside the trace and not afterwards.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._decomp import decompositions
from torch._subclasses import fake_impls

_UNIQUES = {"aten::_unique2", "aten::unique_dim", "aten::unique_consecutive"}


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    if torch.__version__ >= (2, 13):
        yield
        return
    with (
        mock.patch.object(fake_impls, "_unique", _with_integer_places(fake_impls._unique)),
        mock.patch.object(decompositions, "one_layer_lstm", _with_alike_state(decompositions.one_layer_lstm)),
    ):
        yield


def _with_integer_places(unique: Callable[..., Any]) -> Callable[..., Any]:
    def infer(*arguments: Any, **options: Any) -> tuple[Any, ...]:
        values, *places = unique(*arguments, **options)
        return values, *(x.new_empty(x.shape, dtype=torch.int64) for x in places)

    return infer


def _with_alike_state(layer: Callable[..., Any]) -> Callable[..., Any]:
    def infer(x: Any, first: Any, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        output, last = layer(x, first, *arguments, **options)
        return output, tuple(new.reshape(old.shape) for new, old in zip(last, first, strict=True))

    return infer


def is_mistaken(node: Any) -> bool:
    """Whether the node was traced without the corrections, so that its program must be traced again."""
    name = node.target.name() if isinstance(node.target, torch._ops.OpOverload) else None
    if name != "aten::lstm.input" and name not in _UNIQUES:
        return False
    others = [x for x in node.meta["val"][1:] if x is not None]
    return any(x.dtype != torch.int64 if name in _UNIQUES else x.dim() != 3 for x in others)
