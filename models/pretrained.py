"""Published models with their own weights, as `make test-zoo` checks them.

Each is a module of transformers behind a wrapper that takes and gives plain tensors.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

SENTENCES = (
    "A compiler that knows every shape ahead of time can fuse what a framework runs apart.",
    "The river was high that spring, and the ferry stayed tied up for a week.",
    "Short ones are padded.",
)
LONGEST_PAST = 96
LONGEST_PROMPT = 32


@dataclass(frozen=True)
class Pretrained:
    """The first of `samples` is the one to export with and to time. `ranges` has each input's open axes."""

    module: nn.Module
    samples: list[tuple[Tensor, ...]]
    ranges: Sequence[Mapping[int, tuple[int, int]]] = ()


class Flat(nn.Module):
    """Passes its arguments under the names `inputs`, and returns the fields `outputs` of the result."""

    def __init__(self, model: nn.Module, inputs: str, outputs: str, **fixed: Any) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs, self.fixed = model, inputs.split(), outputs.split(), fixed
        self.eval().requires_grad_(False)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)), **self.fixed)
        return tuple(result[name] for name in self.outputs)


class CachedDecoder(nn.Module):
    """One step of a language model. Each layer's cached keys and values go in and come out."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval().requires_grad_(False)

    def forward(self, tokens: Tensor, mask: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        result = self.model(input_ids=tokens, attention_mask=mask, past_key_values=cache, use_cache=True)
        return result.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def empty_cache(self) -> list[Tensor]:
        config = self.model.config
        shape = (1, config.n_head, 0, config.n_embd // config.n_head)
        return [torch.zeros(shape) for _ in range(2 * config.n_layer)]


def resnet50() -> Pretrained:
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return Pretrained(Flat(model, "pixel_values", "logits"), photographs(224, 224))


def vit() -> Pretrained:
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Pretrained(Flat(model, "pixel_values", "logits"), photographs(224, 224))


def dinov2() -> Pretrained:
    model = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")
    return Pretrained(Flat(model, "pixel_values", "last_hidden_state pooler_output"), photographs(224, 224))


def bert() -> Pretrained:
    name = "google-bert/bert-base-uncased"
    model = transformers.BertModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = (" ".join(SENTENCES * 2), SENTENCES[1])
    encoded = [tokenizer(text, padding="max_length", max_length=128, return_tensors="pt") for text in texts]
    module = Flat(model, "input_ids attention_mask", "last_hidden_state pooler_output")
    return Pretrained(module, [(each.input_ids, each.attention_mask) for each in encoded])


def gpt2() -> Pretrained:
    name = "openai-community/gpt2"
    module = CachedDecoder(transformers.GPT2LMHeadModel.from_pretrained(name))
    tokens = transformers.AutoTokenizer.from_pretrained(name)(SENTENCES[1], return_tensors="pt").input_ids
    mask = torch.ones_like(tokens)

    def step(known: int) -> tuple[Tensor, ...]:
        _, *cache = module(tokens[:, :known], mask[:, :known], *module.empty_cache())
        return tokens[:, known:].clone(), mask, *(tensor.contiguous() for tensor in cache)

    samples = [step(tokens.shape[1] - 3), step(tokens.shape[1] - 1), (tokens, mask, *module.empty_cache())]
    new, past, total = (1, LONGEST_PROMPT), (0, LONGEST_PAST), (1, LONGEST_PAST + LONGEST_PROMPT)
    return Pretrained(module, samples, [{1: new}, {1: total}, *({2: past} for _ in module.empty_cache())])


def whisper() -> Pretrained:
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    seconds = torch.arange(16_000 * 8) / 16_000
    sounds = [torch.sin(pitch * seconds**2) * torch.sin(9 * seconds) for pitch in (400, 1500)]
    listen = transformers.WhisperFeatureExtractor()
    features = [listen(x.numpy(), sampling_rate=16_000, return_tensors="pt").input_features for x in sounds]
    start = torch.tensor([[50258, 50259, 50359, 50363]])  # a transcript in English, with no timestamps
    module = Flat(model, "input_features decoder_input_ids", "logits", use_cache=False)
    return Pretrained(module, [(each, start) for each in features])


def detr() -> Pretrained:
    """The checkpoint's backbone is timm's. This one is transformers' own ResNet-50, under other names."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    name = "facebook/detr-resnet-50"
    settings, _ = transformers.DetrConfig.get_config_dict(name)
    settings = {key: value for key, value in settings.items() if "backbone" not in key}
    config = transformers.DetrConfig(**settings, backbone_config=transformers.ResNetConfig(out_indices=[4]))
    weights = {_from_timm(k): v for k, v in load_file(hf_hub_download(name, "model.safetensors")).items()}
    model, loaded = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    if loaded["missing_keys"]:
        raise ValueError(f"the checkpoint lacks {sorted(loaded['missing_keys'])}")
    return Pretrained(Flat(model, "pixel_values", "logits pred_boxes"), photographs(384, 512))


def _from_timm(key: str) -> str:
    prefix, found, rest = key.partition("conv_encoder.model.")
    if not found:
        return key
    rest = re.sub(r"^(conv|bn)1", r"embedder.embedder.\1", rest)
    rest = re.sub(r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers", rest)
    rest = re.sub(r"(conv|bn)(\d)", lambda match: f"layer.{int(match[2]) - 1}.{match[1]}", rest)
    rest = rest.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    return prefix + found + rest.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")


def photographs(height: int, width: int) -> list[tuple[Tensor, ...]]:
    from skimage import data

    images = (torch.from_numpy(x).permute(2, 0, 1)[None] / 255 for x in (data.astronaut(), data.coffee()))
    resized = (nn.functional.interpolate(x, (height, width), mode="bilinear", antialias=True) for x in images)
    return [(((x - 0.45) / 0.225).contiguous(),) for x in resized]


MODELS: dict[str, Callable[[], Pretrained]] = {
    function.__name__: function for function in (resnet50, vit, bert, gpt2, whisper, detr, dinov2)
}
