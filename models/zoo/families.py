"""One seeded model of each family of timm and of transformers, named `timm.FAMILY` or `transformers.FAMILY`.

A model of timm is the first that its family lists. One of transformers has its default configuration, with
fewer layers and experts, and is narrowed if it is very wide.
"""

import inspect
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from models.zoo.networks import BERT_TOKENS, seed_weights
from models.zoo.operators import Call, run_module

Example = tuple[nn.Module, tuple[Tensor, ...]]

_TASKS = ("MASKED_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_CLASSIFICATION", "CTC")
_DEPTHS = "num_hidden_layers num_layers num_decoder_layers n_layer encoder_layers decoder_layers"
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_MOST = {
    **dict.fromkeys(_DEPTHS.split(), 2),
    **dict.fromkeys(_EXPERT_COUNTS, 8),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "ffn_dim"), 4096),
    "num_experts_per_tok": 2,
}
_WIDEST = 1024
_NARROWED = {"hidden_size": _WIDEST, "num_attention_heads": 8, "num_key_value_heads": 8}
_MOST_PARAMETERS = 500_000_000
_AUDIO_SAMPLES = 16_000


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

    library, _, family = name.partition(".")
    settings = inspect.signature(CONFIG_MAPPING[family]).parameters if library == "transformers" else {}
    return any(key in settings for key in _EXPERT_COUNTS)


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

    config = _small_config(kind)
    with torch.device("meta"):
        count = AutoModel.from_config(config).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    model = AutoModel.from_config(config, dtype=torch.float32)
    inputs = {model.main_input_name: _draw(model.main_input_name, config, batch)}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = _draw("input_ids", config, batch)

    def first_output(model: nn.Module, *tensors: Tensor) -> Any:
        return model(**dict(zip(inputs, tensors, strict=True)))[0]

    return Call(first_output, model), tuple(inputs.values())


def _small_config(kind: str) -> Any:
    """It is made anew, so that whatever the class derives from these sizes follows them."""
    from transformers import AutoConfig

    default = AutoConfig.for_model(kind)
    settings = vars(default)
    changes = {key: min(settings[key], most) for key, most in _MOST.items() if type(settings.get(key)) is int}
    if (settings.get("hidden_size") or 0) > _WIDEST:
        changes |= {key: size for key, size in _NARROWED.items() if key in settings}
    return AutoConfig.for_model(kind, use_cache=False, **changes)


def _draw(input_name: str, config: Any, batch: int) -> Tensor:
    if input_name == "input_ids":
        return torch.randint(config.get_text_config().vocab_size, (batch, BERT_TOKENS))
    if input_name == "input_values":
        return torch.randn(batch, _AUDIO_SAMPLES)
    if input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        return torch.randn(batch, 3, *((size, size) if isinstance(size, int) else size))
    raise ValueError(f"no {input_name} can be drawn for it")
