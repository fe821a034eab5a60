"""A language model from a decoder in ONNX and the files beside it. It needs no torch or transformers."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers

from doccc.errors import InputError
from doccc.frontend.language import sampling
from doccc.frontend.language.contexts import check_growth, chosen_context, ranges_for, when_full
from doccc.frontend.language.settings import json_in, text_in, tokens_of
from doccc.frontend.model_files import checked
from doccc.frontend.onnx.decoders import STATE, adapt_decoder, length_after_call, output_names
from doccc.frontend.onnx.importer import OnnxModel
from doccc.frontend.onnx.loading import read_model
from doccc.frontend.onnx.rotations import RotationSwitches
from doccc.frontend.onnx.state import plan_state
from doccc.frontend.sizes import require
from doccc.ir.program import Program
from doccc.options import ImportOptions
from doccc.runtime.language import LanguageRecord, TextRecord


def import_decoder(path: Path, options: ImportOptions) -> tuple[dict[str, Program], LanguageRecord]:
    folder = path.parent.resolve()  # The file itself may be a link, as in the hub's cache.
    if folder.name == "onnx":
        folder = folder.parent
    builders, head_size = _builders_settings(folder / "genai_config.json")
    settings = json_in(folder / "config.json") | builders | json_in(folder / "generation_config.json")
    proto = read_model(checked(path))
    switches = RotationSwitches(proto.graph)
    context = chosen_context(settings.get, options.context, switches.first)
    ranges = ranges_for(options, context)
    ends, never_first, suppressed = (
        tokens_of(name, settings.get(name))
        for name in ("eos_token_id", "begin_suppress_tokens", "suppress_tokens")
    )
    record = LanguageRecord(context, [], ends, never_first, _text(folder), None)

    switches.decide_branches()
    adapt_decoder(proto, head_size)
    dims = {name: ranges[name] for name in ("tokens", "past")}
    model = OnnxModel(proto, replace(options, dims=dims, output_names=output_names(proto)), path)
    model.require(context - length_after_call(model.inputs), when_full(context))
    program = model.imported(plan_state(STATE, [model]))
    check_growth(program.signature)

    return {"decode": program, **sampling.choosing_from(program, suppressed)}, record


def _builders_settings(path: Path) -> tuple[dict[str, Any], int | None]:
    """Those of the model, and the size of its heads."""
    settings = json_in(path).get("model", {})
    with _reading(path):
        head_size = settings.get("decoder", {}).get("head_size")
        return settings, None if head_size is None else int(head_size)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The package `tokenizers` raises nothing narrower.
        raise InputError(f"{path} is damaged: {type(error).__name__}: {error}") from error


def _text(folder: Path) -> TextRecord | None:
    if not (folder / "tokenizer.json").exists():
        return None
    settings = json_in(folder / "special_tokens_map.json") | json_in(folder / "tokenizer_config.json")
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = text_in(folder / "chat_template.jinja")
    elif isinstance(template, list):
        with _reading(folder / "tokenizer_config.json"):
            template = next((each["template"] for each in template if each["name"] == "default"), None)
    require(isinstance(template, str | None), f"the chat_template in {folder} is no text")
    with _reading(folder / "tokenizer.json"):
        tokenizer = tokenizers.Tokenizer.from_str(text_in(folder / "tokenizer.json"))
    tokens = {name: value for name, value in settings.items() if name.endswith("_token")}
    texts = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()
    }
    return TextRecord(
        tokenizer=tokenizer.to_str(),
        chat_template=template or "",
        special_tokens={name: text for name, text in texts.items() if isinstance(text, str)},
    )
