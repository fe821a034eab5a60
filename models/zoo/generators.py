"""Tiny seeded models that generate text, one for each way in which architectures differ."""

from typing import Any

import torch
import transformers

VOCABULARY = 320
POSITIONS = 64

_WIDTHS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _WIDTHS | {"num_key_value_heads": 2, "max_position_embeddings": POSITIONS}
_ALTERNATING = {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
}
_ROUTED = {
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
_TWO_STACKS = {
    "d_model": 64,
    **{f"{stack}_layers": layers for stack, layers in (("encoder", 1), ("decoder", 2))},
    **{f"{stack}_attention_heads": 4 for stack in ("encoder", "decoder")},
    **{f"{stack}_ffn_dim": 96 for stack in ("encoder", "decoder")},
    "decoder_start_token_id": 1,
}

SETTINGS: dict[str, dict[str, Any]] = {
    "llama": _GROUPED,
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": POSITIONS},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 32},
    "gemma": _GROUPED | {"head_dim": 16},
    "gemma2": _GROUPED | _ALTERNATING | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": _GROUPED | _ALTERNATING,
    "phi": _GROUPED,
    "phi3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 6},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "deepseek_v3": _GROUPED | _LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 1} | _ROUTED,
    "t5": {
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 96,
        "num_heads": 4,
        "num_layers": 2,
        "decoder_start_token_id": 0,
    },
    "bart": _TWO_STACKS | {"max_position_embeddings": POSITIONS, "forced_eos_token_id": None},
    "whisper": _TWO_STACKS
    | {"num_mel_bins": 16, "max_source_positions": 10, "max_target_positions": POSITIONS},
}


def seeded(kind: str, **changes: Any) -> Any:
    """No token ends its text. Its weights are large, so that each token depends on all before it."""
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **tokens | SETTINGS.get(kind, _GROUPED) | changes)
    family = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        is_speech = kind == "whisper"
        family = transformers.AutoModelForSpeechSeq2Seq if is_speech else transformers.AutoModelForSeq2SeqLM
    torch.manual_seed(0)
    is_capped = getattr(config, "attn_logit_softcapping", None)
    model = family.from_config(config, **{"attn_implementation": "eager"} if is_capped else {})
    for weight in model.requires_grad_(False).parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.2)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.2)
    return model.eval()


def prompt_for(model: Any, length: int) -> Any:
    """Tokens, or a spectrogram of the only length that the model takes."""
    generator = torch.Generator().manual_seed(length)
    if model.config.model_type == "whisper":
        frames = 2 * model.config.max_source_positions
        return torch.randn(1, model.config.num_mel_bins, frames, generator=generator)
    return torch.randint(3, VOCABULARY, (1, length), generator=generator)
