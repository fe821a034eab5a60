"""Exports a transformers model as a function that adds tokens to its cache."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from doccc.frontend.language import cache
from doccc.frontend.sizes import require
from doccc.frontend.torch.exporting import exported
from doccc.frontend.torch.importer import import_exported
from doccc.ir.conditions import Condition
from doccc.ir.expr import holds
from doccc.ir.program import Program
from doccc.options import ImportOptions

_DEFAULT_CONTEXT = 4096


class Step(torch.nn.Module):  # type: ignore[misc]
    """Adds tokens to the cache, and gives the last one's logits."""

    def __init__(self, model: Any, storage: Any) -> None:
        super().__init__()
        self.model, self.storage = model, storage
        self.layers = cache.layer_count(model.config)

    def forward(self, input_ids: Any, past: Any) -> dict[str, Any]:
        layers = [cache.GrowingLayer(f"cache.{n}", past, self.storage) for n in range(self.layers)]
        accepted = inspect.signature(self.model.forward).parameters
        keywords: dict[str, Any] = {
            "cache" if "cache" in accepted else "past_key_values": cache.cache_of(layers)
        }
        if "logits_to_keep" in accepted:
            keywords["logits_to_keep"] = 1
        logits = self.model(input_ids=input_ids, use_cache=True, return_dict=True, **keywords).logits
        require(
            any(layer.is_initialized for layer in layers),
            f"{type(self.model).__name__} does not use a cache of keys and values",
        )
        return {"logits": logits[:, -1].float()}


def import_causal(model: Any, options: ImportOptions, storage: Any = None) -> Program:
    context = options.context or _DEFAULT_CONTEXT
    ranges = {"tokens": (1, context), "past": (0, context - 1)}
    tokens, past = (torch.export.Dim(name, min=low, max=max(high, 8)) for name, (low, high) in ranges.items())
    options = replace(options, dims=ranges | dict(options.dims), dynamic_shapes=({1: tokens}, {0: past}))
    examples = torch.zeros(1, 2, dtype=torch.int64, device=model.device), torch.zeros(3)
    with _for_export(model):
        program = exported(Step(model, storage), examples, options, defers_guards=True)
    imported = import_exported(program, options, stand_ins=["past"])
    signature = imported.signature
    (total,) = {port.growth.next for port in signature.state if port.growth}
    fits = Condition(holds([context - total]), f"the context holds {context} tokens")
    return replace(imported, signature=replace(signature, conditions=(fits, *signature.conditions)))


@contextlib.contextmanager
def _for_export(model: Any) -> Iterator[None]:
    """In eval mode, and with an attention that can be traced. Only `eager` can cap its scores."""
    attention, modes = model.config._attn_implementation, {m: m.training for m in model.modules()}
    is_capped = getattr(model.config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    model.set_attn_implementation("eager" if is_capped or not model._supports_sdpa else "sdpa")
    model.eval()
    try:
        yield
    finally:
        model.set_attn_implementation(attention)
        for module, is_training in modes.items():
            module.training = is_training
