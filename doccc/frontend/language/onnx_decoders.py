"""A language model from a decoder in ONNX and the files beside it. It needs no torch or transformers."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from doccc.errors import InputError
from doccc.frontend.language import sampling
from doccc.frontend.language.contexts import check_growth, chosen_context, ranges_for, when_full
from doccc.frontend.model_files import checked
from doccc.frontend.onnx.decoders import STATE, adapt_decoder, length_after_call, output_names
from doccc.frontend.onnx.importer import OnnxModel
from doccc.frontend.onnx.loading import read_model
from doccc.frontend.onnx.state import plan_state
from doccc.frontend.sizes import require
from doccc.ir.program import Program
from doccc.options import ImportOptions
from doccc.runtime.language import LanguageRecord, TextRecord


def import_decoder(path: Path, options: ImportOptions) -> tuple[dict[str, Program], LanguageRecord]:
    folder = path.parent.resolve()  # The file itself may be a link, as in the hub's cache.
    if folder.name == "onnx":
        folder = folder.parent
    builders = _json(folder / "genai_config.json").get("model", {})
    settings = _json(folder / "config.json") | builders | _json(folder / "generation_config.json")
    context = chosen_context(settings.get, options.context)
    ranges = ranges_for(options, context)

    proto = read_model(checked(path))
    adapt_decoder(proto, builders.get("decoder", {}).get("head_size"))
    dims = {name: ranges[name] for name in ("tokens", "past")}
    model = OnnxModel(proto, replace(options, dims=dims, output_names=output_names(proto)), path)
    model.require(context - length_after_call(model.inputs), when_full(context))
    program = model.imported(plan_state(STATE, [model]))
    check_growth(program.signature)

    functions = sampling.choosing_from(program, _tokens(settings, "suppress_tokens"))
    ends, never_first = _tokens(settings, "eos_token_id"), _tokens(settings, "begin_suppress_tokens")
    return {"decode": program, **functions}, LanguageRecord(
        context, [], ends, never_first, _text(folder), None
    )


def _tokens(settings: dict[str, Any], name: str) -> list[int]:
    value = settings.get(name)
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    require(all(isinstance(token, int) for token in tokens), f"the model's {name} is {value!r}, not tokens")
    return tokens


def _text(folder: Path) -> TextRecord | None:
    if not (folder / "tokenizer.json").exists():
        return None
    settings = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = _read(folder / "chat_template.jinja")
    elif isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    tokens = {name: value for name, value in settings.items() if name.endswith("_token")}
    texts = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()
    }
    return TextRecord(
        tokenizer=json.dumps(_json(folder / "tokenizer.json")),
        chat_template=template or "",
        special_tokens={name: text for name, text in texts.items() if isinstance(text, str)},
    )


def _json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        contents = json.loads(_read(path)) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    require(isinstance(contents, dict), f"{path} holds no JSON object")
    return dict(contents)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
