"""The layers of a transformers cache whose keys and values are the library's state.

While a model is traced, adding to a cache is an operator that gives a tensor of the right shape. Its
translation declares a state tensor, and writes the new rows in place. The length so far is the size of an
example that holds nothing else, so all the layers share one dimension.
"""

from typing import Any

import torch
from transformers import cache_utils

from doccc.frontend.graph import Tensor
from doccc.frontend.ops import caches, updates
from doccc.frontend.sizes import replaced, require
from doccc.frontend.torch.call import Call, element_type, translates
from doccc.ir.conditions import largest_allowed
from doccc.ir.index import Dim
from doccc.ir.signature import Growth, Role

_TIME = 2  # the axis of a cache that grows, after the batch and the heads
_ATTENTION_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)

torch.library.define("doccc::append", "(Tensor rows, Tensor past, str name, ScalarType storage) -> Tensor")


@torch.library.register_fake("doccc::append")  # type: ignore[untyped-decorator]
def _appended_shape(rows: Any, past: Any, name: str, storage: Any) -> Any:
    return rows.new_empty(replaced(rows.shape, _TIME, past.shape[0] + rows.shape[_TIME]))


@translates("doccc::append")
def _append(call: Call, rows: Tensor, past: Tensor, name: str, storage: Any) -> Tensor:
    (length,) = past.shape
    assert isinstance(length, Dim)
    graph, total = call.graph, length + rows.shape[_TIME]
    capacity = replaced(rows.shape, _TIME, largest_allowed(total, graph.conditions))
    table = graph.input(name, capacity, element_type(storage), Role.STATE, Growth(_TIME, length, length))
    filled = updates.place(table, rows.to(table.dtype), _TIME, length)
    graph.write(table, filled, total)
    return caches.filled_part(filled, _TIME, total)


class GrowingLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """It keeps every token. A sliding window's mask hides the old ones, and attention skips them."""

    is_initialized: bool

    def __init__(self, name: str, past: Any, storage: Any) -> None:
        super().__init__()
        self.name, self.past, self.storage = name, past, storage

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        require(not self.is_initialized, f"the model writes to {self.name} twice in one call")
        self.keys, self.values = (
            torch.ops.doccc.append(rows, self.past, f"{self.name}.{kind}", self.storage or rows.dtype)
            for kind, rows in (("keys", keys), ("values", values))
        )
        self.is_initialized = True
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.keys.shape[_TIME] if self.is_initialized else self.past.shape[0]


class SourceLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """The keys and values that a decoder makes of its encoder's result, once for all of its tokens."""

    def __init__(self, keys: Any = None, values: Any = None) -> None:
        super().__init__()
        self.update(keys, values)

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        self.keys, self.values, self.is_initialized = keys, values, keys is not None
        return keys, values


def layer_count(config: Any) -> int:
    """Of a decoder that keeps nothing but keys and values."""
    layers = cache_utils.DynamicCache(config=config).layers
    others = sorted({type(layer).__name__ for layer in layers if type(layer) not in _ATTENTION_LAYERS})
    require(
        not others,
        f"{config.model_type} keeps more than keys and values between tokens ({', '.join(others)}), "
        "and only attention's caches are supported",
    )
    return int(getattr(config, "num_decoder_layers", None) or len(layers))


def cache_of(layers: list[Any], sources: list[Any] | None = None) -> Any:
    cache = cache_utils.DynamicCache()
    cache.layers, cache.layer_class_to_replicate = layers, None
    return cache if sources is None else cache_utils.EncoderDecoderCache(cache, cache_of(sources))
