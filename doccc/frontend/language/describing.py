"""Gathers what generating needs besides the weights: the tokenizer, the chat template and special tokens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import tokenizers
import transformers

from doccc.frontend.language.checkpoints import EXTRACTOR_FILES, TOKENIZER_FILES, json_for_transformers
from doccc.frontend.language.settings import tokens_of
from doccc.frontend.sizes import require
from doccc.frontend.torch.exporting import blaming
from doccc.runtime.language import LanguageRecord, SpeechRecord, TextRecord

_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model")
_TOKENIZER_SETTINGS = ("tokenizer.json", "tokenizer_config.json")


def describe(model: Any, context: int) -> LanguageRecord:
    settings, start = model.generation_config, []
    if model.config.is_encoder_decoder:
        start = listed_in(settings, "decoder_start_token_id") or listed_in(settings, "bos_token_id")
        require(start, "the model's generation_config has no decoder_start_token_id")
        start += listed_in(settings, "forced_bos_token_id")
    folder = _folder_of(model.name_or_path)
    return LanguageRecord(
        context=context,
        start_tokens=start,
        end_tokens=listed_in(settings, "eos_token_id"),
        never_first=listed_in(settings, "begin_suppress_tokens"),
        text=_text(model.name_or_path, folder),
        speech=None if model.main_input_name == "input_ids" else _speech(model, folder),
    )


def listed_in(settings: Any, name: str) -> list[int]:
    return tokens_of(name, getattr(settings, name, None))


def _holds(folder: Path | None, patterns: Sequence[str]) -> bool:
    return folder is not None and any(any(folder.glob(pattern)) for pattern in patterns)


def _text(origin: str, folder: Path | None) -> TextRecord | None:
    """The tokenizer that lies with the checkpoint which the model came from, if any does."""
    if folder is None or not _holds(folder, _VOCABULARIES):
        return None
    for path in filter(Path.exists, (folder / name for name in _TOKENIZER_SETTINGS)):
        json_for_transformers(path)
    with blaming(f"cannot load the tokenizer of {origin}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not tokenizer.is_fast:  # It is Python code, which a library cannot hold.
        return None
    template, backend = tokenizer.chat_template, tokenizer.backend_tokenizer
    template = (template.get("default") if isinstance(template, dict) else template) or ""
    require(isinstance(template, str), f"the chat_template of {origin} is no text")
    keeps_spaces = isinstance(backend.model, tokenizers.models.BPE)  # Its tokens spell the text exactly.
    return TextRecord(
        tokenizer=backend.to_str(),
        chat_template=template.removeprefix("\N{BYTE ORDER MARK}"),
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
            origin, allow_patterns=[*TOKENIZER_FILES, *EXTRACTOR_FILES], ignore_patterns="*/*"
        )
    except (OSError, ValueError):
        return None
    return Path(folder)


def _extractor(model: Any, folder: Path | None) -> Any:
    """The checkpoint's own, or else the usual one. The runtime makes only this kind of spectrogram."""
    kind = transformers.FEATURE_EXTRACTOR_MAPPING.get(type(model.config), None)
    require(
        kind is transformers.WhisperFeatureExtractor,
        f"{model.config.model_type} takes {model.main_input_name}, and doccc generates only from tokens "
        "or from a spectrogram like Whisper's. Compile its modules with example inputs",
    )
    if not _holds(folder, EXTRACTOR_FILES):
        return kind(feature_size=model.config.num_mel_bins)
    with blaming(f"cannot load the feature extractor of {model.name_or_path}"):
        return kind.from_pretrained(folder)


def _speech(model: Any, folder: Path | None) -> SpeechRecord:
    settings, extractor = model.generation_config, _extractor(model, folder)
    languages = {name.strip("<|>"): token for name, token in getattr(settings, "lang_to_id", {}).items()}
    tasks = getattr(settings, "task_to_id", {})
    language, task = _language_in(settings), getattr(settings, "task", None)
    forced = [] if language or task else _forced_tokens(model)
    others = [token for token in forced if token not in (*languages.values(), *tasks.values())]
    return SpeechRecord(
        sample_rate=extractor.sampling_rate,
        window=extractor.n_fft,
        hop=extractor.hop_length,
        filters=extractor.mel_filters.T.tolist(),
        languages=languages,
        tasks=tasks,
        after_task=list(dict.fromkeys(others + listed_in(settings, "no_timestamps_token_id"))),
        language=language or next((name for name in languages if languages[name] in forced), None),
        task=task or next((name for name in tasks if tasks[name] in forced), None),
    )


def _language_in(settings: Any) -> str | None:
    """Its code. A checkpoint that was tuned for one language gives that, its name or its token."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = str(getattr(settings, "language", None) or "").lower().strip("<|>")
    return TO_LANGUAGE_CODE.get(name, name) or None


def _forced_tokens(model: Any) -> list[int]:
    """The earlier way to give a language and a task, as pairs of a position and a token."""
    pairs = getattr(model.generation_config, "forced_decoder_ids", None)
    pairs = pairs or getattr(model.config, "forced_decoder_ids", None) or ()
    with blaming("the model's forced_decoder_ids are no pairs of a position and a token"):
        return tokens_of("forced_decoder_ids", [token for _, token in pairs if token is not None])
