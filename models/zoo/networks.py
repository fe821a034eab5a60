"""The models that doccc is checked and timed on.

Each function of `MODELS` returns `(module, example_inputs)`, so
`doccc compile models/zoo/networks.py:resnet18` works. This file imports nothing of its package, which lets
it load by path from any folder.
"""

import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

SEEDED = "seeded"
HUB_PATIENCE_SECONDS = 5.0
BERT_TOKENS = 128


class Network(nn.Module):  # type: ignore[misc]
    """A model with one output, which can draw inputs for itself."""

    weights = SEEDED
    """Where the weights came from: a checkpoint's name, or `SEEDED`."""

    def draw_inputs(self, batch: int, seed: int = 0) -> tuple[Tensor, ...]:
        raise NotImplementedError


Example = tuple[Network, tuple[Tensor, ...]]


def resnet18(batch: int = 1) -> Example:
    """ResNet-18 at 224x224, with timm's ImageNet weights."""
    from safetensors.torch import load_file

    network = ResNet18()
    checkpoint = "timm/resnet18.a1_in1k"
    if path := hub_file(checkpoint, "model.safetensors", otherwise="using seeded weights"):
        network.load_state_dict(load_file(path))
        network.weights = checkpoint
    return _example(network, batch)


def segformer(batch: int = 1) -> Example:
    """SegFormer-B0 with a 150-class head at 512x512, or the checkpoint that SEGFORMER_CHECKPOINT names."""
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    checkpoint = os.environ.get("SEGFORMER_CHECKPOINT")
    if checkpoint and hub_file(checkpoint, "config.json", otherwise="using seeded weights"):
        network = ImageLogits(SegformerForSemanticSegmentation.from_pretrained(checkpoint), side=512)
        network.weights = checkpoint
    else:
        config = SegformerConfig(num_labels=150)  # type: ignore[call-arg]
        network = ImageLogits(SegformerForSemanticSegmentation(config), side=512)
    return _example(network, batch)


def resnet50(batch: int = 1) -> Example:
    """ResNet-50 at 224x224, seeded."""
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(num_labels=1000)  # type: ignore[call-arg]
    return _example(ImageLogits(ResNetForImageClassification(config), side=224), batch)


def bert(batch: int = 1) -> Example:
    """BERT-base on 128 tokens, of which the last are masked padding; seeded."""
    from transformers import BertConfig, BertModel

    config = BertConfig()
    return _example(TextEncoder(BertModel(config, add_pooling_layer=False), config.vocab_size), batch)


def vit(batch: int = 1) -> Example:
    """ViT-B/16 at 224x224, seeded."""
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(num_labels=1000)  # type: ignore[call-arg]
    return _example(ImageLogits(ViTForImageClassification(config), side=224), batch)


def mobilenet(batch: int = 1) -> Example:
    """MobileNetV2 at 224x224, seeded: depthwise windows between narrow contractions."""
    return _classifier("mobilenet_v2", batch)


def efficientnet(batch: int = 1) -> Example:
    """EfficientNet-B0 at 224x224, seeded: 5x5 depthwise windows, SiLU and squeeze-and-excitation."""
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
    return _classifier("efficientnet", batch, **sizes)


def regnet(batch: int = 1) -> Example:
    """RegNetY-4GF at 224x224, seeded: grouped convolutions."""
    return _classifier("regnet", batch)


def convnext(batch: int = 1) -> Example:
    """ConvNeXt-T at 224x224, seeded: 7x7 depthwise windows and LayerNorm."""
    return _classifier("convnext", batch)


def unet(batch: int = 1) -> Example:
    """A U-Net at 256x256, seeded: pools, transposed convolutions and concatenations."""
    return _example(UNet(), batch)


def swin(batch: int = 1) -> Example:
    """Swin-T at 224x224, seeded: attention in shifted windows."""
    return _classifier("swin", batch)


def mobilevit(batch: int = 1) -> Example:
    """MobileViT-S at 256x256, seeded: attention over unfolded patches, with heads of 36 to 60."""
    return _classifier("mobilevit", batch, side=256)


def llama(batch: int = 1) -> Example:
    """Eight Llama layers of width 768 on 128 tokens, seeded: causal attention, shared keys and rotations."""
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 8, "vocab_size": 8000}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4}
    config = AutoConfig.for_model("llama", use_cache=False, **sizes, **heads)
    return _example(TextEncoder(AutoModel.from_config(config), config.vocab_size), batch)


def _classifier(kind: str, batch: int, side: int = 224, **settings: float) -> Example:
    from transformers import AutoConfig, AutoModelForImageClassification

    config = AutoConfig.for_model(kind, num_labels=1000, **settings)
    return _example(ImageLogits(AutoModelForImageClassification.from_config(config), side), batch)


_HEADLINES = (resnet18, segformer, resnet50, bert, vit)
_OTHERS = (mobilenet, efficientnet, regnet, convnext, unet, swin, mobilevit, llama)
MODELS: dict[str, Callable[[int], Example]] = {each.__name__: each for each in (*_HEADLINES, *_OTHERS)}


class BasicBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = torch.relu(self.bn1(self.conv1(x)))
        return torch.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(Network):
    """Its attributes are named as the checkpoint's keys are."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(BasicBlock(64, 64, 1), BasicBlock(64, 64, 1))
        self.layer2 = nn.Sequential(BasicBlock(64, 128, 2), BasicBlock(128, 128, 1))
        self.layer3 = nn.Sequential(BasicBlock(128, 256, 2), BasicBlock(256, 256, 1))
        self.layer4 = nn.Sequential(BasicBlock(256, 512, 2), BasicBlock(512, 512, 1))
        self.fc = nn.Linear(512, 1000)

    def forward(self, image: Tensor) -> Tensor:
        x = torch.relu(self.bn1(self.conv1(image)))
        x = functional.max_pool2d(x, 3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: Tensor = self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))
        return logits

    def draw_inputs(self, batch: int, seed: int = 0) -> tuple[Tensor, ...]:
        return (_draw_images(batch, 224, seed),)


class UNet(Network):
    def __init__(self) -> None:
        super().__init__()
        widths = (32, 64, 128, 256)
        self.down = nn.ModuleList(map(_twice_convolved, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, stride=2) for n in widths[-2::-1])
        self.merge = nn.ModuleList(_twice_convolved(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 4, 1)

    def forward(self, image: Tensor) -> Tensor:
        levels = [self.down[0](image)]
        for block in self.down[1:]:
            levels.append(block(functional.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([levels.pop(), up(x)], dim=1))
        logits: Tensor = self.head(x)
        return logits

    def draw_inputs(self, batch: int, seed: int = 0) -> tuple[Tensor, ...]:
        return (_draw_images(batch, 256, seed),)


def _twice_convolved(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (inputs, outputs):
        layers += [nn.Conv2d(width, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class ImageLogits(Network):
    """An image model of transformers, reduced to its logits."""

    def __init__(self, model: nn.Module, side: int) -> None:
        super().__init__()
        self.model = model
        self.side = side

    def forward(self, image: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=image).logits
        return logits

    def draw_inputs(self, batch: int, seed: int = 0) -> tuple[Tensor, ...]:
        return (_draw_images(batch, self.side, seed),)


class TextEncoder(Network):
    """A text model of transformers, reduced to its last hidden state."""

    def __init__(self, model: nn.Module, vocabulary: int) -> None:
        super().__init__()
        self.model = model
        self.vocabulary = vocabulary

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        hidden: Tensor = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return hidden

    def draw_inputs(self, batch: int, seed: int = 0) -> tuple[Tensor, ...]:
        generator = torch.Generator().manual_seed(seed)
        tokens = torch.randint(self.vocabulary, (batch, BERT_TOKENS), generator=generator)
        lengths = torch.randint(BERT_TOKENS // 4, BERT_TOKENS * 3 // 4, (batch, 1), generator=generator)
        mask = (torch.arange(BERT_TOKENS) < lengths).long()
        return tokens * mask, mask  # Token 0 is the padding.


def hub_file(repository: str, name: str, otherwise: str) -> Path | None:
    """A file from Hugging Face or its local cache. If neither has it, says why, and what happens instead."""
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(repository, name)
    if isinstance(cached, str):
        return Path(cached)

    # With no network a download retries for a long time, and name resolution obeys no timeout.
    # So one request goes ahead, in a thread that can be left behind.
    obstacle: str | None = "no answer"

    def probe() -> None:
        nonlocal obstacle
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, name))
            obstacle = None
        except Exception as error:  # The types differ between releases of the hub's HTTP client.
            obstacle = type(error).__name__

    thread = threading.Thread(target=probe, daemon=True)
    thread.start()
    thread.join(HUB_PATIENCE_SECONDS)
    if obstacle is None:
        return Path(hub.hf_hub_download(repository, name))
    print(f"cannot fetch {repository} from Hugging Face ({obstacle}): {otherwise}", file=sys.stderr)
    return None


def _example(network: Network, batch: int) -> Example:
    network.eval().requires_grad_(False)
    if network.weights == SEEDED:
        seed_weights(network, network.draw_inputs(batch=4, seed=1000))
    return network, network.draw_inputs(batch)


def seed_weights(network: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Draws every parameter, and fits the batch norms to `inputs`."""
    _draw_weights(network)
    _calibrate_batch_norms(network, inputs)


def _draw_images(batch: int, side: int, seed: int) -> Tensor:
    """Coloured stripes under noise at several scales.

    Plain noise will not do: after pooling, one noisy image looks like any other.
    """
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, generator=generator)

    pixels = torch.arange(side)
    stripes = torch.sin(0.4 * (draw(1, 1, 1) * pixels + draw(1, 1, 1) * pixels[:, None]))
    noise = [functional.interpolate(draw(3, n, n), side, mode="bilinear") for n in (2, 7, 29, side)]
    return 1.5 * draw(3, 1, 1) * stripes + noise[0] + noise[1] + 0.3 * noise[2] + 0.1 * noise[3]


def _draw_weights(network: nn.Module) -> None:
    """Make every parameter count in the output.

    The usual initialization has zero biases, unit scales and nearly uniform attention, so a compiler
    that lost any of these would still pass. Batch norms get shifts near 0.5, which keeps most ReLUs open
    and stops a deep network from amplifying rounding errors.
    """
    generator = torch.Generator().manual_seed(0)
    for path, module in network.named_modules():
        # At full strength, a stack of attention layers averages all tokens into the same vector.
        gain = 0.4 if ".output." in path else 1.0
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, nn.LayerNorm) and name == "weight":
                parameter.uniform_(0.8, 1.2, generator=generator)
            elif isinstance(module, nn.BatchNorm2d) and name == "weight":
                parameter.uniform_(0.5, 1.0, generator=generator)
            elif isinstance(module, nn.BatchNorm2d):
                parameter.normal_(0.5, 0.1, generator=generator)
            elif isinstance(module, nn.Conv2d | nn.Linear) and name == "weight":
                parameter.normal_(0.0, gain * parameter[0].numel() ** -0.5, generator=generator)
            elif type(module).__name__ == "Conv1D" and name == "weight":  # GPT-2's transposed linear layer
                parameter.normal_(0.0, len(parameter) ** -0.5, generator=generator)
            else:
                parameter.normal_(0.0, 0.1, generator=generator)


def _calibrate_batch_norms(network: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Give each batch norm the statistics of what really reaches it."""
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    if not norms:
        return
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    network(*inputs)
    network.eval()
