"""One seeded model of each family of timm and of transformers, named `timm.FAMILY` or `transformers.FAMILY`.

A model of timm is the first that its family lists. One of transformers has its default configuration, which
`small_configs` shrinks.
"""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from models.zoo.networks import BERT_TOKENS, seed_weights
from models.zoo.operators import Call, run_module
from models.zoo.small_configs import EXPERT_COUNTS, parts_of, small_config

Example = tuple[nn.Module, tuple[Tensor, ...]]

_TASKS = ("MASKED_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_CLASSIFICATION", "CTC")
_MOST_PARAMETERS = 500_000_000
_PADDING = 5  # tokens at the end of a masked sequence
_AUDIO_SAMPLES = 16_000
_AUDIO_FRAMES = 400
_FRAME_SIZES = ("num_mel_bins", "feature_projection_input_dim", "input_dim")


def names() -> list[str]:
    """The families of timm are among them only where it is installed."""
    from transformers.models.auto import modeling_auto

    kinds = {kind for task in _TASKS for kind in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")}
    found = [f"transformers.{kind}" for kind in sorted(kinds & set(modeling_auto.MODEL_MAPPING_NAMES))]
    if not find_spec("timm"):
        return found
    import timm

    return [*(f"timm.{family}" for family in timm.list_modules()), *found]


def has_experts(name: str) -> bool:
    from transformers import CONFIG_MAPPING

    def classes(config: Any) -> list[Any]:
        return [config, *getattr(config, "sub_configs", {}).values()]

    library, _, family = name.partition(".")
    own = classes(CONFIG_MAPPING[family]) if library == "transformers" else []
    return any(hasattr(each, key) for each in own for key in EXPERT_COUNTS)


def example(name: str, batch: int) -> Example:
    torch.manual_seed(0)
    library, _, family = name.partition(".")
    module, inputs = (_of_timm if library == "timm" else _of_transformers)(family, batch)
    seed_weights(module.eval().requires_grad_(False), inputs)
    return module, inputs


def _of_timm(family: str, batch: int) -> Example:
    import timm

    model = timm.create_model(timm.list_models(module=family)[0])
    return Call(run_module, model), (torch.randn(batch, *model.pretrained_cfg["input_size"]),)


def _of_transformers(kind: str, batch: int) -> Example:
    from transformers import AutoModel

    config = small_config(kind)
    with torch.device("meta"):
        count = AutoModel.from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    model = AutoModel.from_config(config, dtype=torch.float32)
    inputs = {name: _draw(name, config, batch) for name in _input_names(model)}

    def first_output(model: nn.Module, *tensors: Tensor) -> Any:
        first = model(**dict(zip(inputs, tensors, strict=True)))[0]
        return first[-1] if isinstance(first, tuple | list) else first  # a backbone's deepest features

    return Call(first_output, model), tuple(inputs.values())


def _input_names(model: Any) -> list[str]:
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features"):
        return ["input_ids", "pixel_values"]
    if not model.config.is_encoder_decoder:
        return [model.main_input_name]
    masks = ["attention_mask"] if model.main_input_name == "input_ids" else []
    return [model.main_input_name, *masks, "decoder_input_ids"]


def _draw(input_name: str, config: Any, batch: int) -> Tensor:
    if input_name in ("input_ids", "decoder_input_ids"):
        text = config.get_text_config(decoder=input_name == "decoder_input_ids" or None)
        positions = getattr(text, "max_position_embeddings", None) or 0
        return torch.randint(
            text.vocab_size, (batch, positions if 0 < positions < BERT_TOKENS else BERT_TOKENS)
        )
    if input_name == "attention_mask":
        return (torch.arange(BERT_TOKENS) < BERT_TOKENS - _PADDING).long().repeat(batch, 1)
    if input_name == "input_values":
        return torch.randn(batch, _AUDIO_SAMPLES)
    if input_name == "input_features":
        return _draw_frames(config, batch)
    if input_name == "inputs":
        return torch.randn(batch, BERT_TOKENS, config.d_model)
    if input_name == "pixel_values":
        size = getattr(parts_of(config).get("vision_config", config), "image_size", 224)
        return torch.randn(batch, 3, *((size, size) if isinstance(size, int) else size))
    raise ValueError(f"no {input_name} can be drawn for it")


def _draw_frames(config: Any, batch: int) -> Tensor:
    """An encoder with a table of positions for a spectrogram takes two frames for each, and time last."""
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    parts = (config, *parts_of(config).values())
    sizes = [getattr(part, key) for part in parts for key in _FRAME_SIZES if hasattr(part, key)]
    if not sizes:
        raise ValueError("its configuration does not give the size of a frame")
    return torch.randn(batch, _AUDIO_FRAMES, sizes[0])
