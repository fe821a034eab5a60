"""Corrects the types and shapes that PyTorch infers wrongly while it traces.

Before 2.13 it takes the result of `bincount`, and the inverse and the counts of `unique`, to have the
operand's type, and gives an LSTM's last states an extra axis unless oneDNN would run it. Whatever follows
inherits the mistake, and the model's own code sees it too, so it is corrected inside the trace and not
afterwards.

Every release also unrolls a recurrent layer to find its shapes, which would fix the length of its input.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import _meta_registrations
from torch._decomp import decompositions
from torch._subclasses import fake_impls
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_UNIQUES = {"aten::_unique2", "aten::unique_dim", "aten::unique_consecutive"}
_RECURRENT_LAYERS = ("one_layer_rnn", "one_layer_lstm", "mkldnn_one_layer_lstm")


@contextlib.contextmanager
def corrected() -> Iterator[None]:
    layers = {name: _of_any_length(getattr(decompositions, name)) for name in _RECURRENT_LAYERS}
    with (
        mock.patch.object(_meta_registrations, "_meta_grouped_mm_common", _of_any_float),
        mock.patch.dict(vars(decompositions), layers),
        _as_in_2_13(),
    ):
        yield


def _of_any_length(layer: Callable[..., Any]) -> Callable[..., Any]:
    """One step tells the shapes. That is enough unless the steps are being recorded in a graph."""

    def infer(x: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(x.shape[0], int) or get_proxy_mode():
            return layer(x, *arguments, **options)
        output, last = layer(x.new_empty(1, *x.shape[1:]), *arguments, **options)
        return output.new_empty(x.shape[0], *output.shape[1:]), last

    return infer


def _of_any_float(
    a: Any, b: Any, *scales: Any, offs: Any = None, out_dtype: Any = None, **options: Any
) -> Any:
    """A grouped product runs on any floats, but every release infers it only for bfloat16."""
    return _meta_registrations._create_grouped_mm_output_tensor(a, b, offs, out_dtype)


@contextlib.contextmanager
def _as_in_2_13() -> Iterator[None]:
    if torch.__version__ >= (2, 13):
        yield
        return
    rules, bincount = fake_impls.op_implementations_dict, torch.ops.aten.bincount.default
    with (
        mock.patch.dict(rules, {bincount: _with_type_of_totals(rules[bincount])}),
        mock.patch.object(fake_impls, "_unique", _with_integer_places(fake_impls._unique)),
        mock.patch.object(decompositions, "one_layer_lstm", _with_alike_state(decompositions.one_layer_lstm)),
    ):
        yield


def _with_integer_places(unique: Callable[..., Any]) -> Callable[..., Any]:
    def infer(*arguments: Any, **options: Any) -> tuple[Any, ...]:
        values, *places = unique(*arguments, **options)
        return values, *(x.new_empty(x.shape, dtype=torch.int64) for x in places)

    return infer


def _with_type_of_totals(bincount: Callable[..., Any]) -> Callable[..., Any]:
    def infer(mode: Any, operator: Any, x: Any, weights: Any = None, minlength: Any = 0) -> Any:
        totals = bincount(mode, operator, x, weights, minlength)
        return totals.new_empty(totals.shape, dtype=_type_of_totals(weights))

    return infer


def _type_of_totals(weights: Any) -> Any:
    if weights is None:
        return torch.int64
    return torch.float32 if weights.dtype == torch.float32 else torch.float64


def _with_alike_state(layer: Callable[..., Any]) -> Callable[..., Any]:
    def infer(x: Any, first: Any, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        output, last = layer(x, first, *arguments, **options)
        return output, tuple(new.reshape(old.shape) for new, old in zip(last, first, strict=True))

    return infer


def is_mistaken(node: Any) -> bool:
    """Whether the node was traced without the corrections, so that its program must be traced again."""
    name = node.target.name() if isinstance(node.target, torch._ops.OpOverload) else None
    if name == "aten::bincount":
        weights = node.args[1] if node.args[1:] else node.kwargs.get("weights")
        return bool(node.meta["val"].dtype != _type_of_totals(weights and weights.meta["val"]))
    if name != "aten::lstm.input" and name not in _UNIQUES:
        return False
    others = [x for x in node.meta["val"][1:] if x is not None]
    return any(x.dtype != torch.int64 if name in _UNIQUES else x.dim() != 3 for x in others)
