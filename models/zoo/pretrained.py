"""Published models, with their own weights or with seeded ones, as `make test-zoo` checks them.

Each is a module of transformers behind a wrapper that takes and gives plain tensors.
"""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

from models.zoo import networks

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
    tied: Sequence[int] = ()  # the inputs whose open sizes follow from those of the others

    def dynamic_shapes(self) -> Any:
        """Only a named Dim can go below 2. Axes with one range share one."""
        shapes = torch.export.ShapesCollection()
        for position, (tensor, axes) in enumerate(zip(self.samples[0], self.ranges, strict=False)):
            shapes[tensor] = {
                axis: Dim.DYNAMIC if position in self.tied else Dim(f"size_{low}_{high}", min=low, max=high)
                for axis, (low, high) in axes.items()
            }
        return shapes or None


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


def load(architecture: Any, name: str, seeded: bool, **settings: Any) -> nn.Module:
    """The checkpoint `name`, or its architecture: `settings` are where that leaves the class's defaults."""
    if not seeded:
        return architecture.from_pretrained(name)
    model = architecture(architecture.config_class(**settings)).eval().requires_grad_(False)
    networks.seed_weights(model, (torch.cat([image for (image,) in photographs(224, 224)]),))
    return model


def tokenize(name: str, seeded: bool, text: str) -> Tensor:
    """One row of tokens. Seeded weights know no language, so for them each word is hashed to a token."""
    if seeded:
        return torch.tensor([[1 + zlib.crc32(word.encode()) % 30_000 for word in text.split()]])
    return transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids


def padded(rows: Sequence[Tensor], length: int) -> tuple[Tensor, Tensor]:
    """A batch of BERT's tokens, where 0 is the padding, and its mask."""
    tokens = torch.cat([nn.functional.pad(row, (0, length - row.shape[1])) for row in rows])
    return tokens, (tokens != 0).long()


def minilm(seeded: bool) -> Pretrained:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    module = Flat(
        load(transformers.BertModel, name, seeded, **sizes), "input_ids attention_mask", "last_hidden_state"
    )
    rows = [tokenize(name, seeded, text) for text in SENTENCES]
    batches = [(rows, 24), ([rows[0][:, :1]], 1), ((rows * 11)[:32], 40), ([rows[0].repeat(1, 40)], 512)]
    return Pretrained(module, [padded(*batch) for batch in batches], [{0: (1, 32), 1: (1, 512)}] * 2)


def resnet50(seeded: bool) -> Pretrained:
    model = load(transformers.ResNetForImageClassification, "microsoft/resnet-50", seeded, num_labels=1000)
    return Pretrained(Flat(model, "pixel_values", "logits"), photographs(224, 224))


def vit(seeded: bool) -> Pretrained:
    model = load(
        transformers.ViTForImageClassification, "google/vit-base-patch16-224", seeded, num_labels=1000
    )
    return Pretrained(Flat(model, "pixel_values", "logits"), photographs(224, 224))


def dinov2(seeded: bool) -> Pretrained:
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}
    model = load(transformers.Dinov2Model, "facebook/dinov2-small", seeded, **sizes)
    return Pretrained(Flat(model, "pixel_values", "last_hidden_state pooler_output"), photographs(224, 224))


def bert(seeded: bool) -> Pretrained:
    name = "google-bert/bert-base-uncased"
    model = load(transformers.BertModel, name, seeded)
    texts = (" ".join(SENTENCES * 2), SENTENCES[1])
    module = Flat(model, "input_ids attention_mask", "last_hidden_state pooler_output")
    return Pretrained(module, [padded([tokenize(name, seeded, text)], 128) for text in texts])


def gpt2(seeded: bool) -> Pretrained:
    name = "openai-community/gpt2"
    return cached_decoding(
        load(transformers.GPT2LMHeadModel, name, seeded), tokenize(name, seeded, SENTENCES[1])
    )


def cached_decoding(model: nn.Module, tokens: Tensor) -> Pretrained:
    module, mask = CachedDecoder(model), torch.ones_like(tokens)

    def step(known: int) -> tuple[Tensor, ...]:
        _, *cache = module(tokens[:, :known], mask[:, :known], *module.empty_cache())
        return tokens[:, known:].clone(), mask, *(tensor.contiguous() for tensor in cache)

    samples = [step(tokens.shape[1] - 3), step(tokens.shape[1] - 1), (tokens, mask, *module.empty_cache())]
    new, past, total = (1, LONGEST_PROMPT), (0, LONGEST_PAST), (1, LONGEST_PAST + LONGEST_PROMPT)
    ranges = [{1: new}, {1: total}, *({2: past} for _ in module.empty_cache())]
    return Pretrained(module, samples, ranges, tied=[1])


def whisper(seeded: bool) -> Pretrained:
    model = load(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny", seeded)
    seconds = torch.arange(16_000 * 8) / 16_000
    sounds = [torch.sin(pitch * seconds**2) * torch.sin(9 * seconds) for pitch in (400, 1500)]
    listen = transformers.WhisperFeatureExtractor()
    features = [listen(x.numpy(), sampling_rate=16_000, return_tensors="pt").input_features for x in sounds]
    start = torch.tensor([[50258, 50259, 50359, 50363]])  # a transcript in English, with no timestamps
    module = Flat(model, "input_features decoder_input_ids", "logits", use_cache=False)
    return Pretrained(module, [(each, start) for each in features])


def detr(seeded: bool) -> Pretrained:
    name, backbone = "facebook/detr-resnet-50", transformers.ResNetConfig(out_indices=[4])
    if seeded:
        model = load(
            transformers.DetrForObjectDetection, name, seeded, backbone_config=backbone, num_labels=91
        )
    else:
        model = _published_detr(name, backbone)
    return Pretrained(Flat(model, "pixel_values", "logits pred_boxes"), photographs(384, 512))


def _published_detr(name: str, backbone: Any) -> nn.Module:
    """The checkpoint's backbone is timm's. This one is transformers' own ResNet-50, under other names."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    settings, _ = transformers.DetrConfig.get_config_dict(name)
    settings = {key: value for key, value in settings.items() if "backbone" not in key}
    config = transformers.DetrConfig(**settings, backbone_config=backbone)
    weights = {_from_timm(k): v for k, v in load_file(hf_hub_download(name, "model.safetensors")).items()}
    model, loaded = transformers.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    if loaded["missing_keys"]:
        raise ValueError(f"the checkpoint lacks {sorted(loaded['missing_keys'])}")
    return model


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


MODELS: dict[str, Callable[[bool], Pretrained]] = {
    function.__name__: function for function in (minilm, resnet50, vit, bert, gpt2, whisper, detr, dinov2)
}
