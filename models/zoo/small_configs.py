"""Shrinks the default configuration of a family of transformers, by rules that know no family.

A small model keeps what shapes its kernels: each kind of layer, the size of a head, and grouped heads.
"""

import inspect
import math
import re
from typing import Any

Settings = dict[str, Any]

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")

_DEPTH = re.compile(
    r"(num_|n_|\w*coder_)(hidden_|decoder_|encoder_)?layers?|depth|num_self_attends_per_block"
)
_HEADS = re.compile(r"n_head|(\w+_)?heads")
_LAYER_NUMBERS = re.compile(r"\w+_(layers|layer_ids|layer_indices|layers_indices)")
_LAYERS = 2
_MOST_KINDS_OF_LAYER = 4
_WIDEST = 1024
_VOCABULARY = 4096
_MOST = {
    "|".join(EXPERT_COUNTS): 8,
    r"num_experts_per_tok(en)?": 2,
    r"(\w+_)?(intermediate_size|ffn_dim)": 4096,
    r"(\w+_)?vocab(_size)?(_per_layer_input|_base)?": _VOCABULARY,
    r"n_group|num_expert_group": 2,
    r"topk_group": 1,
    r"num_kv_shared_layers": 0,
}
_WHERE_UNSET = {
    "vocab_size": _VOCABULARY,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
}


def small_config(kind: str) -> Any:
    from transformers import AutoConfig

    return _shrunk(AutoConfig.for_model(kind), use_cache=False, architectures=[])


def parts_of(config: Any) -> dict[str, Any]:
    """The configurations inside this one, such as those of a text model and a vision tower."""
    parts = {key: getattr(config, key, None) for key in config.sub_configs}
    return {key: part for key, part in parts.items() if part is not None}


def _shrunk(config: Any, **given: Any) -> Any:
    """It is made anew, so that whatever the class derives from the changed sizes follows them."""
    parts = parts_of(config)
    settings = {key: value for key, value in _settings_of(config).items() if key not in parts}
    default = _settings_of(type(config)())
    changes = {key: value for key, value in settings.items() if value != default.get(key)}
    for rule in (_fewer_layers, _capped, _narrowed, _completed):
        changes |= rule(config, settings | changes)
    changes |= {key: _shrunk(part) for key, part in parts.items()}
    if "use_cache" in settings:
        changes["use_cache"] = False
    return type(config)(**changes | given)


def _settings_of(config: Any) -> Settings:
    """Those that its class takes. Some are stored under another name."""
    stored = vars(config)
    names = {key: config.attribute_map.get(key, key) for key in inspect.signature(type(config)).parameters}
    return {key: stored[name] for key, name in names.items() if name in stored}


def _sizes(settings: Settings, names: str | re.Pattern[str]) -> dict[str, int]:
    return {key: value for key, value in settings.items() if type(value) is int and re.fullmatch(names, key)}


def _fewer_layers(config: Any, settings: Settings) -> Settings:
    """Where lists describe each layer, the first layer of each kind stays."""
    changes: Settings = {key: min(depth, _LAYERS) for key, depth in _sizes(settings, _DEPTH).items()}
    key = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if key not in changes or settings[key] <= _LAYERS:
        return changes
    depth = settings[key]
    lists = {key: value for key, value in settings.items() if isinstance(value, list | tuple)}
    per_layer = {key: value for key, value in lists.items() if len(value) == depth}
    kinds = [[value[n] for value in per_layer.values() if isinstance(value[n], str)] for n in range(depth)]
    firsts = [n for n, kind in enumerate(kinds) if kinds.index(kind) == n][:_MOST_KINDS_OF_LAYER]
    kept = firsts if len(firsts) >= _LAYERS else range(_LAYERS)
    for name, numbers in lists.items():
        if _LAYER_NUMBERS.fullmatch(name):
            changes[name] = [new for new, old in enumerate(kept) if old in numbers]
    return changes | {key: len(kept)} | {name: [value[n] for n in kept] for name, value in per_layer.items()}


def _capped(config: Any, settings: Settings) -> Settings:
    changes = {
        key: most
        for names, most in _MOST.items()
        for key, size in _sizes(settings, names).items()
        if size > most
    }
    return changes | {
        key: _VOCABULARY - 1
        for key, id_ in _sizes(settings, r"(pad|bos|eos|blank)_token_id").items()
        if id_ >= _VOCABULARY
    }


def _narrowed(config: Any, settings: Settings) -> Settings:
    """The width and every count of heads are divided alike, so each head keeps its size."""
    key = config.attribute_map.get("hidden_size", "hidden_size")
    width, counts = settings.get(key), _sizes(settings, _HEADS)
    if type(width) is not int or width <= _WIDEST:
        return {}
    heads = counts.get(config.attribute_map.get("num_attention_heads", "num_attention_heads"), width)
    common = math.gcd(width, heads)
    divisor = next((n for n in range(2, common) if common % n == 0 and width // n <= _WIDEST), common)
    return {key: width // divisor} | {name: n // math.gcd(n, divisor) for name, n in counts.items()}


def _completed(config: Any, settings: Settings) -> Settings:
    """Some defaults leave a size to the checkpoint, and no model can be made without it."""
    usual = dict(_WHERE_UNSET)
    width, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
    if type(width) is int and type(heads) is int:
        usual |= {"head_dim": width // heads, "num_key_value_heads": heads}
    return {key: size for key, size in usual.items() if key in settings and settings[key] is None}
