"""The modules that are exported: a transformers model's own forward, between plain tensors."""

import inspect
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from doccc.frontend.language import cache
from doccc.frontend.sizes import require


class Decode(torch.nn.Module):  # type: ignore[misc]
    """Adds tokens to the cache, and gives the last one's logits. `kept` is what any `Encode` gave."""

    def __init__(self, model: Any, storage: Any) -> None:
        super().__init__()
        self.model, self.storage = model, storage
        self.layers = cache.layer_count(model.config)

    def forward(self, input_ids: Any, past: Any, kept: list[Any]) -> dict[str, Any]:
        layers = [cache.GrowingLayer(f"cache.{n}", past, self.storage) for n in range(self.layers)]
        if kept:
            encoded, *projections = kept
            sources = list(map(cache.SourceLayer, projections[0::2], projections[1::2]))
            logits = _logits(self.model, cache.cache_of(layers, sources), input_ids, encoded)
        else:
            logits = _logits(self.model, cache.cache_of(layers), input_ids)
        require(
            any(layer.is_initialized for layer in layers),
            f"{type(self.model).__name__} does not use a cache of keys and values",
        )
        return {"logits": logits[:, -1].float()}


class Encode(torch.nn.Module):  # type: ignore[misc]
    """Gives the encoder's result, and the keys and values that each layer of the decoder makes of it.

    Those are caught as the decoder runs on one token. The rest of that run is unused, and is not built.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.layers = cache.layer_count(model.config)

    def forward(self, source: Any) -> dict[str, Any]:
        given = source.to(self.model.dtype) if source.is_floating_point() else source
        encoded = self.model.get_encoder()(given, return_dict=True).last_hidden_state
        own, sources = ([cache.SourceLayer() for _ in range(self.layers)] for _ in range(2))
        _logits(self.model, cache.cache_of(own, sources), source.new_zeros(1, 1, dtype=torch.int64), encoded)
        kept = {"encoded": encoded}
        for n, layer in enumerate(sources):
            require(layer.is_initialized, f"{type(self.model).__name__} does not cache its encoder's keys")
            kept |= {f"encoded.{n}.keys": layer.keys, f"encoded.{n}.values": layer.values}
        return kept


def _logits(model: Any, layers: Any, tokens: Any, encoded: Any = None) -> Any:
    accepted = inspect.signature(model.forward).parameters
    keywords = {"cache" if "cache" in accepted else "past_key_values": layers}
    if "logits_to_keep" in accepted:
        keywords["logits_to_keep"] = 1
    if encoded is None:
        keywords["input_ids"] = tokens
    else:
        keywords |= {"decoder_input_ids": tokens, "encoder_outputs": BaseModelOutput(encoded)}
    return model(**keywords, use_cache=True, return_dict=True).logits
