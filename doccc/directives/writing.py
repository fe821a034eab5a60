"""Writes a library's schedule, from its report, as the directives that give the same kernels."""

import glob
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from doccc.directives.entries import SHARED_KEYS, VERSION, Entry, Nodes

_HEADING = "# Give this file to `doccc compile --schedule`, with the same model and options as before."
_SELECTING_KEYS = ("match", "part", "arch", "dims")


def schedule_text(reports: Mapping[str, Mapping[str, Any]], names_functions: bool = False) -> str:
    """`reports` are by function."""
    parts = [f"{_HEADING}\nversion = {VERSION}\n"]
    for function, report in reports.items():
        parts += _tables(report, {"function": function} if names_functions else {})
    return "\n".join(parts)


def _tables(report: Mapping[str, Any], scope: Mapping[str, str]) -> Iterator[str]:
    regions = report["regions"]
    for table in report.get("directives", []):
        if any(key in table for key in SHARED_KEYS):
            kept = {key: table[key] for key in (*_SELECTING_KEYS, *SHARED_KEYS) if key in table}
            yield _table({**scope, **kept})
    for region, selector in zip(regions, _selectors([region["nodes"] for region in regions]), strict=True):
        archs = Counter(variant["arch"] for variant in region["variants"])
        for variant in region["variants"]:
            table = {**scope, **selector.table, "arch": variant["arch"]}
            if archs[variant["arch"]] > 1:
                table["dims"] = variant["dims"]
            table |= {"recipe": variant["recipe"], "parameters": variant["parameters"]}
            if limit := variant.get("max_registers"):
                table["max_registers"] = {"cuda": limit}
            yield f"# region {region['id']}: {region['kind']}\n{_table(table)}"


def _selectors(nodes: Nodes) -> Iterator[Entry]:
    """For each region, an entry that selects it alone. A node may lie in several regions."""
    spread = Counter(name for names in nodes for name in names)
    for position, names in enumerate(nodes):
        name = min(filter(None, names), key=spread.__getitem__, default=None)
        entry = Entry(0, "", "*" if name is None else glob.escape(name))
        positions = entry.selects(nodes)
        yield entry if positions == [position] else replace(entry, part=positions.index(position))


def _table(table: Mapping[str, Any]) -> str:
    return "[[region]]\n" + "".join(f"{_pair(key, value)}\n" for key, value in table.items())


def _pair(key: str, value: Any) -> str:
    return f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else _value(key)} = {_value(value)}"


def _value(value: Any) -> str:
    """TOML spells all but tables as JSON does, and escapes one more character."""
    if isinstance(value, Mapping):
        return "{ " + ", ".join(_pair(*pair) for pair in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
