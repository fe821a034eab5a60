"""Gathers what generating needs besides the weights: the tokenizer, the chat template and special tokens."""

from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import tokenizers
import transformers

from doccc.frontend.language.checkpoints import TOKENIZER_FILES
from doccc.frontend.sizes import require
from doccc.frontend.torch.exporting import blaming
from doccc.runtime.language import LanguageRecord, SpeechRecord, TextRecord

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model")


def describe(model: Any, context: int) -> LanguageRecord:
    settings, start = model.generation_config, []
    if model.config.is_encoder_decoder:
        start = _listed(settings.decoder_start_token_id) or _listed(settings.bos_token_id)
        require(start, "the model's generation_config has no decoder_start_token_id")
        start += _listed(settings.forced_bos_token_id)
    return LanguageRecord(
        context=context,
        start_tokens=start,
        end_tokens=_listed(settings.eos_token_id),
        never_first=_listed(settings.begin_suppress_tokens),
        text=_text(model.name_or_path),
        speech=_speech(model) if model.config.model_type == "whisper" else None,
    )


def _listed(tokens: Any) -> list[int]:
    return [] if tokens is None else list(map(int, np.ravel(tokens)))


def _text(origin: str) -> TextRecord | None:
    """The tokenizer that lies with the checkpoint which the model came from, if any does."""
    folder = _folder_of(origin)
    if folder is None or not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        return None
    with blaming(f"cannot load the tokenizer of {origin}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not tokenizer.is_fast:  # It is Python code, which a library cannot hold.
        return None
    template, backend = tokenizer.chat_template, tokenizer.backend_tokenizer
    keeps_spaces = isinstance(backend.model, tokenizers.models.BPE)  # Its tokens spell the text exactly.
    return TextRecord(
        tokenizer=backend.to_str(),
        chat_template=(template.get("default") if isinstance(template, dict) else template) or "",
        special_tokens={name: str(token) for name, token in tokenizer.special_tokens_map.items()},
        drops_spaces=bool(tokenizer.clean_up_tokenization_spaces) and not keeps_spaces,
    )


def _folder_of(origin: str) -> Path | None:
    """A model that was loaded by its name has brought only its weights from the hub."""
    if not origin:
        return None
    if Path(origin).is_dir():
        return Path(origin)
    try:
        folder = huggingface_hub.snapshot_download(
            origin, allow_patterns=list(TOKENIZER_FILES), ignore_patterns="*/*"
        )
    except (OSError, ValueError):
        return None
    return Path(folder)


def _speech(model: Any) -> SpeechRecord:
    settings = model.generation_config
    extractor = transformers.WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
    return SpeechRecord(
        sample_rate=extractor.sampling_rate,
        window=extractor.n_fft,
        hop=extractor.hop_length,
        filters=extractor.mel_filters.T.tolist(),
        languages={name.strip("<|>"): token for name, token in getattr(settings, "lang_to_id", {}).items()},
        tasks=getattr(settings, "task_to_id", {}),
        after_task=_listed(getattr(settings, "no_timestamps_token_id", None)),
    )
