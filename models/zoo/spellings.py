"""Second spellings of the zoo's transformers, with the same weights, for the peers.

A peer's speed depends on how a model is written. These are written as timm writes its vision transformers:
one product gives the queries, keys and values, and attention gets no mask that it does not need.

They take the layers of transformers' models by type and order, since the names differ between its releases.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

Layer = TypeVar("Layer", bound=nn.Module)


class Block(nn.Module):  # type: ignore[misc]
    """The layers of one transformer block. The model puts the norms before or after the residual sums."""

    def __init__(self, block: nn.Module, heads: int) -> None:
        super().__init__()
        *projections, self.merge, self.widen, self.narrow = _layers_of(block, nn.Linear)
        self.first_norm, self.second_norm = _layers_of(block, nn.LayerNorm)
        self.heads = heads
        self.joined = nn.Linear(self.merge.in_features, 3 * self.merge.in_features)
        self.joined.weight = nn.Parameter(torch.cat([each.weight for each in projections]))
        self.joined.bias = nn.Parameter(torch.cat([each.bias for each in projections]))

    def attend(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        batch, tokens, width = x.shape
        joined = self.joined(x).reshape(batch, tokens, 3, self.heads, width // self.heads)
        queries, keys, values = joined.permute(2, 0, 3, 1, 4).unbind(0)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
        return self.merge(mixed.transpose(1, 2).reshape(batch, tokens, width))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.narrow(functional.gelu(self.widen(x)))


class JoinedViT(nn.Module):  # type: ignore[misc]
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        model = network.model
        (self.patches,) = _layers_of(model, nn.Conv2d)
        self.class_token = model.vit.embeddings.cls_token
        self.positions = model.vit.embeddings.position_embeddings
        self.blocks = _blocks_of(model)
        self.norm, self.head = model.vit.layernorm, model.classifier

    def forward(self, image: Tensor) -> Tensor:
        x = self.patches(image).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], dim=1) + self.positions
        for block in self.blocks:
            x = x + block.attend(block.first_norm(x))
            x = x + block.feed_forward(block.second_norm(x))
        return self.head(self.norm(x)[:, 0])


class JoinedBert(nn.Module):  # type: ignore[misc]
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        model = network.model
        self.words, self.positions, self.segments = _layers_of(model, nn.Embedding)
        (self.norm,) = _layers_of(model.embeddings, nn.LayerNorm)
        self.blocks = _blocks_of(model)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        places = self.segments.weight[0] + self.positions.weight[: input_ids.shape[1]]
        x = self.norm(self.words(input_ids) + places)
        mask = attention_mask.bool()[:, None, None, :]
        for block in self.blocks:
            x = block.first_norm(x + block.attend(x, mask))
            x = block.second_norm(x + block.feed_forward(x))
        return x


_JOINED: dict[str, Callable[[nn.Module], nn.Module]] = {"vit": JoinedViT, "bert": JoinedBert}


def spellings_of(name: str, network: nn.Module) -> dict[str, nn.Module]:
    """Each spelling of the zoo's model `name`. The first is `network` itself, which doccc gets."""
    spellings = {"zoo": network}
    if name in _JOINED:
        spellings["joined"] = _JOINED[name](network).eval().requires_grad_(False)
    return spellings


def _layers_of(module: nn.Module, kind: type[Layer]) -> list[Layer]:
    return [layer for layer in module.modules() if isinstance(layer, kind)]


def _blocks_of(model: nn.Module) -> nn.ModuleList:
    (blocks,) = _layers_of(model, nn.ModuleList)
    return nn.ModuleList(Block(block, model.config.num_attention_heads) for block in blocks)
