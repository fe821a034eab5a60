"""Reads directives, and checks all of them that can be checked without the model."""

import codecs
import difflib
import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

from doccc.directives.entries import VERSION, Entry, Parameter, Split
from doccc.errors import InputError
from doccc.options import Precision, WeightType

DEVICE_APIS = ("cuda", "metal", "vulkan", "opencl", "cpu")
_FEWEST_REGISTERS, _MOST_REGISTERS = 24, 255
# UTF-32's mark starts with UTF-16's, so it comes first.
_MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class _Malformed(Exception):
    """The text says what is wrong, but not where."""


def read_directives(schedule: object) -> tuple[Entry, ...]:
    """`schedule` is the path of a TOML file, a dict of the same form, or None."""
    if schedule is None:
        return ()
    if isinstance(schedule, Mapping):
        return _entries(schedule, "schedule")
    if not isinstance(schedule, str | os.PathLike):
        raise InputError(f"schedule must be a path or a dict, not {schedule!r}")
    path = Path(schedule)
    try:
        return _entries(tomllib.loads(_decoded(path.read_bytes())), str(path))
    except OSError as error:
        raise InputError(f"cannot read the schedule {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a TOML file: {error}") from error


def _decoded(data: bytes) -> str:
    """The text, however an editor saved it."""
    encoding = next(
        (name for name, marks in _MARKED_ENCODINGS.items() if data.startswith(marks)), "utf-8-sig"
    )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _entries(document: Mapping[Any, object], origin: str) -> tuple[Entry, ...]:
    try:
        # First, since a later version's keys would otherwise be blamed.
        if (version := _integer("version", document.get("version", VERSION))) != VERSION:
            raise _Malformed(f"its version is {version}, and this doccc reads version {VERSION}")
        tables = _table("the top level", document, ("version", "region")).get("region", [])
        if not isinstance(tables, list | tuple):
            raise _Malformed("region must be a list of tables: head each entry with [[region]]")
    except _Malformed as cause:
        raise InputError(f"{origin}: {cause}") from None
    return tuple(_entry(table, number, origin) for number, table in enumerate(tables, start=1))


def _entry(table: object, number: int, origin: str) -> Entry:
    try:
        given = _table("an entry", table, _READERS)
        if "match" not in given:
            raise _Malformed('it needs match, a glob over node names: "*" selects every region')
        if "fuse" in given and "part" in given:
            raise _Malformed("fuse acts on nodes before regions are formed, so it cannot go with part")
        return Entry(number, origin, **{key: _READERS[key](key, value) for key, value in given.items()})
    except _Malformed as cause:
        if isinstance(table, Mapping) and isinstance(table.get("match"), str):
            raise Entry(number, origin, table["match"]).error(str(cause)) from None
        raise InputError(f"{origin}: entry {number}: {cause}") from None


def unknown_name(what: str, name: object, known: Iterable[str]) -> str:
    known = list(known)
    near = difflib.get_close_matches(str(name), known, n=1)
    advice = f"did you mean {near[0]!r}?" if near else f"there are {', '.join(known) or 'none'}"
    return f"unknown {what} {name!r}; {advice}"


def _table(what: str, value: object, keys: Iterable[str] | None = None) -> dict[str, object]:
    """Sorted, so that the order of keys changes nothing."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise _Malformed(f"{what} must be a table, not {value!r}")
    for key in value:
        if keys is not None and key not in keys:
            raise _Malformed(f"{what} has the {unknown_name('key', key, keys)}")
    return dict(sorted(value.items()))


def _text(what: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise _Malformed(f"{what} must be a string that is not empty, not {value!r}")
    return value


def _flag(what: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _Malformed(f"{what} must be true or false, not {value!r}")
    return value


def _integer(what: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise _Malformed(f"{what} must be an integer, not {value!r}")
    if least is not None and int(value) < least:
        raise _Malformed(f"{what} must be at least {least}, not {value}")
    return int(value)


def _choice(what: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise _Malformed(f"{what} must be one of {', '.join(choices)}, not {value!r}")
    return value


def _ranges(what: str, value: object) -> dict[str, tuple[int, int]]:
    ranges = {}
    for name, sizes in _table(what, value).items():
        low, high = sizes if isinstance(sizes, list | tuple) and len(sizes) == 2 else (sizes, sizes)
        smallest = _integer(f"{what}.{name}, a size or [smallest, largest],", low, least=0)
        ranges[name] = smallest, _integer(f"the largest size of {what}.{name}", high, least=smallest)
    return ranges


def _split(what: str, value: object) -> Split:
    given = _table(what, value, ("axis", "chunks"))
    if len(given) < 2:
        raise _Malformed(f"{what} needs both axis and chunks")
    return Split(
        _integer(f"{what}.axis", given["axis"]), _integer(f"{what}.chunks", given["chunks"], least=1)
    )


def _parameters(what: str, value: object) -> dict[str, Parameter]:
    def parameter(name: str, given: object) -> Parameter:
        if isinstance(given, list | tuple):
            return tuple(_integer(f"each of {what}.{name}", item) for item in given)
        if not isinstance(given, Integral):
            raise _Malformed(
                f"{what}.{name} must be an integer, a list of them, true or false, not {given!r}"
            )
        return given if isinstance(given, bool) else int(given)

    return {name: parameter(name, given) for name, given in _table(what, value).items()}


def _register_limits(what: str, value: object) -> dict[str, int]:
    if not isinstance(value, Mapping):
        raise _Malformed(f"{what} must be a table by device API, such as {{ cuda = 64 }}, not {value!r}")
    limits = {api: _integer(f"{what}.{api}", n) for api, n in _table(what, value, DEVICE_APIS).items()}
    for api, limit in limits.items():
        if limit and not _FEWEST_REGISTERS <= limit <= _MOST_REGISTERS:
            allowed = f"from {_FEWEST_REGISTERS} to {_MOST_REGISTERS}, or 0 for automatic"
            raise _Malformed(f"{what}.{api} must be {allowed}, not {limit}")
    return limits


_READERS: dict[str, Callable[[str, object], Any]] = {
    "match": _text,
    "part": lambda what, value: _integer(what, value, least=0),
    "function": _text,
    "arch": _text,
    "dims": _ranges,
    "fuse": _flag,
    "precision": partial(_choice, choices=get_args(Precision)),
    "weights": partial(_choice, choices=(*get_args(WeightType), "float")),
    "stream": _split,
    "recipe": _text,
    "parameters": _parameters,
    "max_registers": _register_limits,
}
