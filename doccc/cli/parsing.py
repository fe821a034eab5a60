"""The arguments and NAME=VALUE options that several commands share."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from doccc.errors import InputError
from doccc.options import SizeRange

_FUNCTION = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.+)", re.DOTALL)

LibraryArgument = Annotated[Path, typer.Argument(metavar="LIB", help="A library from `doccc compile`.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
FunctionOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="One of the library's functions, if it has several.")
]
InputOption = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=FILE.npy", help="An input. With none, inputs are made up."),
]


def parse_functions(texts: Sequence[str]) -> dict[str, str] | None:
    """The models by function, if they are given as NAME=MODEL. A file's own name may have a `=` too."""
    matches = [None if Path(text).exists() else _FUNCTION.fullmatch(text) for text in texts]
    if not any(matches):
        return None
    functions: dict[str, str] = {}
    for text, match in zip(texts, matches, strict=True):
        if not match:
            raise InputError(f"each function of a library needs a name, as in NAME={text}")
        if match[1] in functions:
            raise InputError(f"two functions are called {match[1]!r}")
        functions[match[1]] = match[2]
    return functions


def parse_dims(texts: Sequence[str] | None) -> dict[str, SizeRange]:
    dims, form = {}, "NAME=N, NAME=MIN..MAX or NAME=MIN..MAX:STEP"
    for name, value in _assignments("--dim", texts, r"[0-9]+(\.\.[0-9]+(:[1-9][0-9]*)?)?", form):
        ends, _, step = value.partition(":")
        sizes = [int(size) for size in ends.split("..")]
        if sizes[0] > sizes[-1]:
            raise InputError(f"--dim {name}={value} is an empty range")
        dims[name] = SizeRange(sizes[0], sizes[-1], int(step or 1))
    return dims


def parse_bounds(texts: Sequence[str] | None) -> dict[str, int]:
    return {name: int(value) for name, value in _assignments("--bound", texts, r"[1-9][0-9]*", "NODE=N")}


def parse_shapes(texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    assignments = _assignments("--shape", texts, r"([0-9]+(x[0-9]+)*)?", "INPUT=1x3x224x224")
    return {name: tuple(int(size) for size in value.split("x") if size) for name, value in assignments}


def parse_state(texts: Sequence[str] | None) -> dict[str, str]:
    return dict(_assignments("--state", texts, r".+", "OUTPUT=INPUT"))


def _assignments(
    option: str, texts: Sequence[str] | None, pattern: str, form: str
) -> Iterator[tuple[str, str]]:
    seen = set()
    for text in texts or ():
        name, _, value = text.rpartition("=")
        if not name or not re.fullmatch(pattern, value):
            raise InputError(f"{option} takes {form}, not {text!r}")
        if name in seen:
            raise InputError(f"{option} gives {name!r} twice")
        seen.add(name)
        yield name, value
