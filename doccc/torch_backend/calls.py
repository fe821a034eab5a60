"""Calls a library without the runtime's checks of each input, where an earlier call has passed them.

Those checks take 2 µs a tensor, and a module has hundreds of weights. PyTorch's `TensorGuards` compares the
types, devices, shapes and strides of them all in C++. Dynamo's own guards are no substitute: they leave open
the strides of a dynamic shape, and a user may filter them out. Neither looks at a tensor's storage, which
sharding and offloading free while the tensor keeps its shape.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import add, itemgetter, le, mul
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from doccc.runtime.arrays import span_of
from doccc.runtime.model import Model


@dataclass(frozen=True)
class _Checked:
    """What holds for all tensors that pass `guards`. A kernel cannot read those at `copied` in place."""

    guards: Any
    copied: list[int]
    spans: list[int]
    itemsizes: list[int]
    alignment: int
    run: Callable[[list[int], int | None], Sequence[Any]]

    def admits(self, tensors: Sequence[Any]) -> bool:
        """Whether they pass the guards, and each ends within its storage. All the loops run in C."""
        ends = map(add, map(torch.Tensor.storage_offset, tensors), self.spans)
        stored = map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, tensors))
        return self.guards.check(*tensors) and all(map(le, map(mul, ends, self.itemsizes), stored))


class Caller:
    """Calls `model`, whose first input is the empty tensor `anchor`, on the anchor's device."""

    def __init__(self, model: Model, anchor: Any) -> None:
        self._model, self._anchor = model, anchor
        self._checked: _Checked | None = None

    def __call__(self, tensors: Sequence[Any]) -> Sequence[Any]:
        seed = self._seed() if self._model.is_random else None
        checked = self._checked
        if checked and checked.admits(tensors):
            inputs = self._inputs(tensors, checked.copied)
            addresses = list(map(torch.Tensor.data_ptr, inputs))
            if math.gcd(*addresses) % checked.alignment == 0:
                return checked.run(addresses, seed)
        return self._check_and_call(tensors, seed)

    def _check_and_call(self, tensors: Sequence[Any], seed: int | None) -> Sequence[Any]:
        device = self._anchor.device
        elsewhere = [n for n, x in enumerate(tensors) if x.device != device]
        inputs = self._inputs(tensors, elsewhere)
        outputs = self._model(*inputs, seed=seed)
        itemsizes = [x.itemsize for x in tensors]
        self._checked = _Checked(
            guards=TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None),
            copied=[
                n for n, x in enumerate(tensors) if n in elsewhere or x.is_neg() or not x.is_contiguous()
            ],
            spans=list(map(span_of, tensors)),
            itemsizes=itemsizes,
            alignment=max(itemsizes, default=1),
            run=self._model._prepare(inputs),
        )
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def _inputs(self, tensors: Sequence[Any], copied: Sequence[int]) -> list[Any]:
        inputs = [self._anchor, *tensors]
        for n in copied:
            inputs[1 + n] = tensors[n].to(
                self._anchor.device, copy=True, memory_format=torch.contiguous_format
            )
        return inputs

    def _seed(self) -> int | None:
        """From PyTorch's generator, so that `torch.manual_seed` counts. With none, a capture is refused."""
        if self._anchor.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        return int(torch.randint(1 << 62, (), device="cpu"))


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that takes the items at `positions`, in C. `itemgetter` would give a lone one bare."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
