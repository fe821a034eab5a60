"""Whole models that are timed on the GPU in halves, with random weights. The ViTs need timm."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.zoo.operators import Definition, run_module

_HEADS = 8
_CONTEXT_WIDTH = 768
_TIME_WIDTH = 1280


class Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = _norm_and_convolution(inputs, outputs)
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(_TIME_WIDTH, outputs))
        self.second = _norm_and_convolution(outputs, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, context_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.queries = nn.Linear(width, width, bias=False)
        self.keys = nn.Linear(context_width, width, bias=False)
        self.values = nn.Linear(context_width, width, bias=False)
        self.merge = nn.Linear(width, width)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        x = self.norm(x)
        context = x if context is None else context
        operands = self.queries(x), self.keys(context), self.values(context)
        heads = (each.unflatten(2, (_HEADS, -1)).transpose(1, 2) for each in operands)
        return self.merge(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class SpatialTransformer(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.GroupNorm(32, width), nn.Conv2d(width, width, 1))
        self.own, self.cross = Attention(width, width), Attention(width, _CONTEXT_WIDTH)
        self.widen = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 8 * width))
        self.narrow = nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, image: Tensor, context: Tensor) -> Tensor:
        x = self.enter(image).flatten(2).transpose(1, 2)
        x = x + self.own(x)
        x = x + self.cross(x, context)
        value, gate = self.widen(x).chunk(2, dim=-1)
        x = x + self.narrow(value * functional.gelu(gate))
        return image + self.leave(x.transpose(1, 2).reshape(image.shape))


class DiffusionUNet(nn.Module):  # type: ignore[misc]
    """The two outer levels of a latent diffusion model's U-Net, with one block on each side of each."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter = nn.Conv2d(4, width, 3, padding=1)
        self.outer, self.outer_attention = Residual(width, width), SpatialTransformer(width)
        self.down = nn.Conv2d(width, width, 3, stride=2, padding=1)
        self.inner, self.inner_attention = Residual(width, 2 * width), SpatialTransformer(2 * width)
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(2 * width, 2 * width, 3, padding=1))
        self.merge = Residual(3 * width, width)
        self.leave = _norm_and_convolution(width, 4)

    def forward(self, latent: Tensor, time: Tensor, context: Tensor) -> Tensor:
        outer = self.outer_attention(self.outer(self.enter(latent), time), context)
        inner = self.inner_attention(self.inner(self.down(outer), time), context)
        return self.leave(self.merge(torch.cat([self.up(inner), outer], dim=1), time))


def _norm_and_convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


def _llama_layers(layers: int) -> nn.Module:
    """With the sizes of Llama 3.2 1B, but for a smaller table of embeddings."""
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": layers, "vocab_size": 8000}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return AutoModel.from_config(AutoConfig.for_model("llama", use_cache=False, **sizes, **heads))


def _from_timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


BLOCKS: dict[str, Definition] = {
    "llama_prompt": lambda _: (
        lambda model, tokens: model(input_ids=tokens).last_hidden_state,
        _llama_layers(4),
        torch.randint(8000, (1, 2048)),
    ),
    "diffusion_unet": lambda _: (
        run_module,
        DiffusionUNet(320),
        torch.randn(2, 4, 64, 64),
        torch.randn(2, _TIME_WIDTH),
        torch.randn(2, 77, _CONTEXT_WIDTH),
    ),
    "vit_b14_518": lambda _: (run_module, _from_timm("vit_base_patch14_dinov2"), torch.randn(4, 3, 518, 518)),
    "vit_b16": lambda _: (run_module, _from_timm("vit_base_patch16_224"), torch.randn(32, 3, 224, 224)),
}
