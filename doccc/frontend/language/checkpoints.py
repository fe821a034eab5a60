"""Downloads and loads a transformers checkpoint. Its own code is never run, and nothing is unpickled."""

import codecs
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from doccc.errors import InputError
from doccc.frontend.language import HUB_PREFIX
from doccc.frontend.language.cache import layer_count
from doccc.frontend.language.exporting import context_of
from doccc.frontend.language.settings import json_in
from doccc.frontend.model_files import ADAPTER_CONFIG, start_of, without_config
from doccc.frontend.sizes import require
from doccc.frontend.torch.exporting import blaming
from doccc.options import Options, Progress

_CONFIG, _GENERATION = "config.json", "generation_config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer*", "vocab.*", "merges.txt", "*.model", "*_tokens*.json", "chat_template.*")
EXTRACTOR_FILES = ("preprocessor_config.json", "processor_config.json")
_ONNX_DECODERS = ("model*.onnx", "onnx/model*.onnx", "*_merged.onnx", "onnx/*_merged.onnx")
_MOST_NAMED = 3


@contextlib.contextmanager
def bars_on_terminal_only() -> Iterator[None]:
    """Those of the hub and of transformers, which show the bytes of a download."""
    bars = transformers.utils.logging
    if sys.stderr.isatty() or not bars.is_progress_bar_enabled():
        yield
        return
    bars.disable_progress_bar()
    try:
        yield
    finally:
        bars.enable_progress_bar()


def load(checkpoint: str, options: Options, progress: Progress) -> Any:
    """A model that cannot be compiled is refused by its config.json, before its weights are fetched."""
    progress("download", 0, 2)
    folder = _fetched(checkpoint, [_CONFIG, _GENERATION, _INDEX, ADAPTER_CONFIG])
    config = _config(checkpoint, folder)
    kind, generation = _model_class(checkpoint, config), _generation_config(checkpoint, folder)
    context_of(config, options.importing.context)
    layer_count(config)
    progress("download", 1, 2)
    _fetched(checkpoint, [_WEIGHTS, *TOKENIZER_FILES, *EXTRACTOR_FILES])
    for shard in _weight_files(checkpoint, folder):
        require((folder / shard).exists(), f"{checkpoint} lacks {shard}, which its {_INDEX} lists")
        start_of(folder / shard)

    progress("load", 0, 1)
    with blaming(f"cannot load {checkpoint}"):
        # A config may name kernels to fetch from the hub, and those are code.
        model, found = kind.from_pretrained(
            folder,
            config=config,
            generation_config=generation,
            dtype=_float_type(options),
            use_safetensors=True,
            trust_remote_code=False,
            attn_implementation="eager",
            experts_implementation=None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # to name them below
        )
    for name, stored, wanted in sorted(found["mismatched_keys"]):
        raise InputError(f"{checkpoint} has {name} as {list(stored)}, but its {_CONFIG} needs {list(wanted)}")
    missing = sorted(found["missing_keys"])
    require(not missing, f"{checkpoint} lacks {len(missing)} weights: {', '.join(missing[:_MOST_NAMED])}")
    return model


def json_for_transformers(path: Path) -> dict[str, Any]:
    """Refuses what transformers cannot read, since its own errors name neither the file nor the cause."""
    contents = json_in(path)
    require(
        not start_of(path).startswith(codecs.BOM_UTF8),
        f"{path} starts with a byte order mark, which transformers cannot read: save it as plain UTF-8",
    )
    return contents


def _fetched(checkpoint: str, patterns: list[str]) -> Path:
    """The checkpoint's folder, which then holds those of its own files that match."""
    if not checkpoint.startswith(HUB_PREFIX):
        return Path(checkpoint)
    name, _, revision = checkpoint.removeprefix(HUB_PREFIX).partition("@")
    with blaming(f"cannot download {checkpoint}"):
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision or None, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )


def _config(checkpoint: str, folder: Path) -> Any:
    require((folder / _CONFIG).exists(), f"{checkpoint} {without_config(folder)}")
    settings = json_for_transformers(folder / _CONFIG)
    kind = settings.get("model_type")
    require(kind, f"{checkpoint} is no transformers checkpoint: its {_CONFIG} has no model_type")
    require(
        isinstance(kind, str) and kind in transformers.CONFIG_MAPPING,
        f"transformers {transformers.__version__} has no model of the type {kind!r}, and the code in "
        f"{checkpoint} is never run. A later transformers may have it",
    )
    require(
        not settings.get("quantization_config"),
        f"{checkpoint} is already quantized: compile the model that it was made from, with --weights",
    )
    require("transformers_weights" not in settings, f"{checkpoint} does not keep its weights in {_WEIGHTS}")
    with blaming(f"cannot load {checkpoint}"):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _generation_config(checkpoint: str, folder: Path) -> Any:
    """transformers would pass over a file that it cannot read, and so lose the tokens that end a text."""
    if not (folder / _GENERATION).exists():
        return None
    with blaming(f"cannot load the {_GENERATION} of {checkpoint}"):
        return transformers.GenerationConfig.from_dict(json_in(folder / _GENERATION))


def _model_class(checkpoint: str, config: Any) -> Any:
    tables = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
    if config.is_encoder_decoder:
        tables = [
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
            transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
        ]
    kinds = [table[type(config)] for table in tables if type(config) in table]
    saved: list[Any] = [getattr(transformers, str(name), None) for name in config.architectures or ()]
    require(
        kinds and all(kind.can_generate() for kind in saved if hasattr(kind, "can_generate")),
        f"{checkpoint} is no model that generates text. Load it with transformers, and compile that module "
        "with example inputs",
    )
    return kinds[0]


def _weight_files(checkpoint: str, folder: Path) -> list[str]:
    """It fetches any shards. Saving one file in place of those leaves their index behind."""
    if (folder / _WEIGHTS).exists():
        return [_WEIGHTS]
    if not (folder / _INDEX).exists():
        raise InputError(
            f"{checkpoint} has no {_WEIGHTS}, and only safetensors are read. {_remedy_in(folder)}"
        )
    with blaming(f"{_INDEX} of {checkpoint} is damaged"):
        shards = sorted(set(map(str, json_in(folder / _INDEX)["weight_map"].values())))
    for shard in shards:
        is_beside = shard == Path(shard).name and shard.endswith(".safetensors")
        require(is_beside, f"{checkpoint} keeps weights in {shard!r}; only its own safetensors are read")
    _fetched(checkpoint, shards)
    return shards


def _remedy_in(folder: Path) -> str:
    if exported := [path for pattern in _ONNX_DECODERS for path in sorted(folder.glob(pattern))]:
        return f"For a decoder in ONNX, give its file with --context, as in {exported[0]} --context 2048"
    return "Load it with transformers, and compile that model or what its save_pretrained writes"


def _float_type(options: Options) -> Any:
    """A CPU computes in float32 anyway, so it loses nothing to 16-bit roundings unless it is asked to."""
    if options.precision in ("fp16", "bf16"):
        return {"fp16": torch.float16, "bf16": torch.bfloat16}[options.precision]
    return torch.float32 if options.target == "cpu" or options.precision in ("fp32", "tf32") else "auto"
