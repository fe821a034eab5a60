"""Llama 3.2 1B's shape with seeded weights, and its step for one token as PyTorch runs it fastest."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}
LAYERS, VOCABULARY = 16, 128256


def seeded(layers: int, vocabulary: int) -> Any:
    """transformers' model, in halves on the GPU. Every process gets the same weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model("llama", num_hidden_layers=layers, vocab_size=vocabulary, **_SIZES)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval().requires_grad_(False)


class Step(nn.Module):  # type: ignore[misc]
    """The token after `ids`, with joined projections and a cache that is written in place.

    The cache has room for just that token, so attention needs no mask. A real decoder's would.
    """

    def __init__(self, model: Any, ids: Tensor) -> None:
        super().__init__()
        cache = model(ids, use_cache=True, logits_to_keep=1).past_key_values
        pairs = zip(model.model.layers, cache.layers, strict=True)
        self.layers = nn.ModuleList(_Layer(layer, kept.keys, kept.values) for layer, kept in pairs)
        self.embed, self.norm, self.head = model.model.embed_tokens, model.model.norm, model.lm_head
        self.position = nn.Buffer(torch.tensor([ids.shape[1]], device="cuda"))
        positions = torch.arange(ids.shape[1] + 1, device="cuda")[None]
        self.cos, self.sin = map(nn.Buffer, model.model.rotary_emb(self.head.weight, positions))

    def forward(self, token: Tensor) -> tuple[Tensor, Tensor]:
        x, cos, sin = self.embed(token), self.cos[:, self.position], self.sin[:, self.position]
        for layer in self.layers:
            x = layer(x, self.position, cos, sin)
        logits = self.head(self.norm(x))[:, 0]
        return logits, logits.argmax(-1)


class _Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.first_norm, self.second_norm = layer.input_layernorm, layer.post_attention_layernorm
        self.split = _joined(attention.q_proj, attention.k_proj, attention.v_proj)
        self.widen, self.merge, self.narrow = (
            _joined(mlp.gate_proj, mlp.up_proj),
            attention.o_proj,
            mlp.down_proj,
        )
        self.keys, self.values = (nn.Buffer(functional.pad(kept, (0, 0, 0, 1))) for kept in (keys, values))

    def forward(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        _, groups, _, width = self.keys.shape
        heads = functional.linear(self.first_norm(x), self.split).view(1, -1, 1, width)
        query, key, value = heads.tensor_split((-2 * groups, -groups), dim=1)
        self.keys[:, :, position] = _rotated(key, cos, sin)
        self.values[:, :, position] = value
        query = _rotated(query, cos, sin)
        mixed = functional.scaled_dot_product_attention(query, self.keys, self.values, enable_gqa=True)
        x = x + self.merge(mixed.reshape(x.shape))
        gate, up = functional.linear(self.second_norm(x), self.widen).chunk(2, dim=-1)
        return x + self.narrow(functional.silu(gate) * up)


def _joined(*layers: Any) -> Any:
    return nn.Parameter(torch.cat([layer.weight for layer in layers]), requires_grad=False)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-high, low), dim=-1) * sin
