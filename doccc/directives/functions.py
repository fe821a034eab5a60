"""Shares a schedule file's entries out among a library's functions."""

from collections.abc import Mapping, Sequence

from doccc.directives.entries import Entry, Nodes, Ranges
from doccc.directives.matching import Directives
from doccc.directives.reading import unknown_name
from doccc.ir.buckets import TIMES


def directives_by_function(
    entries: Sequence[Entry], target: str, archs: Sequence[str], ranges: Mapping[str, Ranges]
) -> dict[str, Directives]:
    """An entry that names no function is for all that have its dimensions."""

    def functions_of(entry: Entry) -> list[str]:
        if entry.function is None:
            return [name for name, own in ranges.items() if _has_dims(own, entry)] or list(ranges)
        if entry.function not in ranges:
            raise entry.error(f"it is for the {unknown_name('function', entry.function, ranges)}")
        return [entry.function]

    return {
        name: Directives([entry for entry in entries if name in functions_of(entry)], target, archs, own)
        for name, own in ranges.items()
    }


def warnings_by_function(
    directives: Mapping[str, Directives], nodes: Mapping[str, Nodes]
) -> dict[str, list[str]]:
    matching = {number for name, own in directives.items() for number in own.matching(nodes[name])}
    return {name: list(own.warnings(matching)) for name, own in directives.items()}


def _has_dims(ranges: Ranges, entry: Entry) -> bool:
    return all(key in ranges or set(key.split(TIMES)) <= ranges.keys() for key in entry.dims)
