"""Applies the user's options to the inputs and outputs that a model declares."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace

from doccc.errors import InputError
from doccc.frontend.sizes import require
from doccc.ir.index import Dim, Index
from doccc.options import ImportOptions, best_match


def dimension(name: str, low: int, high: int) -> Index:
    require(0 <= low <= high, f"the dimension {name!r} cannot range from {low} to {high}")
    return low if low == high else Dim(name, low, high)


def open_dimensions(names: Sequence[str]) -> InputError:
    """The error for dimensions that have no range."""
    flags = " ".join(f"--dim {shlex.quote(f'{name}=1')}" for name in names)
    return InputError(
        f"the model leaves {', '.join(map(repr, names))} open. Add {flags} with the size you need, "
        f"or with a range, as in --dim {shlex.quote(f'{names[0]}=1..32')}"
    )


def known_options(options: ImportOptions, dims: Sequence[str], inputs: Sequence[str]) -> ImportOptions:
    """The options that bear on this model."""
    matched = {pattern for pattern in options.dims for name in dims if best_match(name, [pattern])}
    for option, kind, used, known in (
        ("dims", "dimension", matched, dims),
        ("shapes", "input", inputs, inputs),
    ):
        choices = ", ".join(map(repr, dict.fromkeys(known))) or "none"
        if unused := unused_keys(options, option, used):
            raise InputError(f"the model has no {kind} {unused[0]!r}; it has {choices}")
    return replace(options, shapes={name: shape for name, shape in options.shapes.items() if name in inputs})


def unused_keys(options: ImportOptions, option: str, used: Collection[str]) -> list[str]:
    """Those that would have no effect. For one of several functions that is not yet known."""
    keys = getattr(options, option)
    if options.used_keys is None:
        return sorted(key for key in keys if key not in used)
    options.used_keys.update((option, key) for key in keys if key in used)
    return []


def renamed(own: Sequence[str], given: Sequence[str] | None, kind: str) -> list[str]:
    """The names of the inputs or the outputs: the user's if there are any, or else the model's."""
    if given is None:
        return list(own)
    require(len(given) == len(own), f"{len(given)} {kind} names were given, but the model has {len(own)}")
    require(len(set(given)) == len(given), f"the {kind} names repeat: {', '.join(map(repr, given))}")
    return list(given)
