"""The front end for transformers' language models: their own code, around a cache that is state.

It gives plain programs, and a record of what generating text needs besides them.
"""

import os
import sys
from pathlib import Path
from typing import Any

from doccc.errors import InputError
from doccc.frontend.model_files import ONNX_SUFFIXES
from doccc.ir.program import Program
from doccc.options import ImportOptions, Options, Progress
from doccc.runtime.language import LanguageRecord

HUB_PREFIX = "hf:"
_EXPORTED = "model.onnx"  # as optimum and ONNX Runtime's GenAI builder call it


def is_checkpoint(model: Any) -> bool:
    """Whether it is a name on the hub, or a folder with a config.json."""
    if not isinstance(model, str | os.PathLike):
        return False
    return str(model).startswith(HUB_PREFIX) or os.path.isfile(Path(model, "config.json"))  # noqa: PTH113


def onnx_decoder_in(model: Any, options: ImportOptions) -> Path | None:
    """The file of an ONNX model that is given a context, or of a folder with no other weights than that."""
    if not isinstance(model, str | os.PathLike):
        return None
    path = Path(model)
    if path.suffix.lower() in ONNX_SUFFIXES and options.context:
        return path
    is_exported = os.path.isfile(path / _EXPORTED) and not any(path.glob("*.safetensors"))  # noqa: PTH113
    return path / _EXPORTED if is_exported else None


def is_language_model(model: Any, example_inputs: Any, options: ImportOptions) -> bool:
    """With examples, a transformers model is compiled like any other module."""
    modeling = sys.modules.get("transformers.modeling_utils")
    is_object = modeling and isinstance(model, modeling.PreTrainedModel) and model.can_generate()
    return example_inputs is None and bool(
        is_object or is_checkpoint(model) or onnx_decoder_in(model, options)
    )


def import_language_model(
    model: Any, options: Options, progress: Progress | None
) -> tuple[dict[str, Program], LanguageRecord]:
    """The library's functions, of which `decode` is the first."""
    if options.samples:
        raise InputError("a language model takes no samples to calibrate on: quantize it with --weights")
    if path := onnx_decoder_in(model, options.importing):
        from doccc.frontend.language.onnx_decoders import import_decoder

        return import_decoder(path, options.importing)
    try:
        from doccc.frontend.language import checkpoints, describing, exporting, sampling
    except ModuleNotFoundError as error:
        raise InputError(
            f"this model needs transformers: pip install 'doccc[transformers]' ({error})"
        ) from error

    announce = progress or (lambda stage, done, total: None)
    with checkpoints.bars_on_terminal_only():
        if is_checkpoint(model):
            model = checkpoints.load(str(model), options, announce)
        record = describing.describe(model, exporting.context_of(model.config, options.importing.context))
    suppressed = describing.listed_in(model.generation_config, "suppress_tokens")
    announce("export", 0, 1)
    functions = exporting.functions_of(model, record, options)
    return functions | sampling.choosing_from(functions["decode"], suppressed), record
