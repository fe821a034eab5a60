"""Reads the settings that lie beside a model's weights, for checkpoints and exported decoders alike."""

import json
from numbers import Real
from pathlib import Path
from typing import Any

from doccc.errors import InputError
from doccc.frontend.model_files import start_of
from doccc.frontend.sizes import require


def text_in(path: Path) -> str:
    start_of(path)  # which refuses a Git LFS pointer
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def json_in(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        contents = json.loads(text_in(path)) if path.exists() else {}
    except ValueError as error:
        raise InputError(f"cannot read {path} as JSON: {error}") from error
    require(isinstance(contents, dict), f"{path} holds no JSON object")
    return dict(contents)


def tokens_of(name: str, value: Any) -> list[int]:
    """A setting may be one token, several, or none."""
    value = value.tolist() if hasattr(value, "tolist") else value
    tokens = [] if value is None else value if isinstance(value, list | tuple) else [value]
    are_ids = all(isinstance(token, Real) and token % 1 == 0 for token in tokens)
    require(are_ids, f"the model's {name} is {value!r}, and must be token ids")
    return list(map(int, tokens))
