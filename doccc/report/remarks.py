"""Prints a report's remarks as a compiler prints its diagnostics."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from doccc.errors import InputError
from doccc.report.text import printable

if TYPE_CHECKING:
    from doccc.runtime.metadata import Metadata

KINDS = ("passed", "missed", "analysis")
PASSES = (
    *("import", "loops", "algebra", "fuse", "storage", "precision", "layout"),
    *("schedule", "matrix", "pipeline", "vectorize", "resources"),
)


@dataclass(frozen=True)
class RemarkFilter:
    """Keeps the remarks of any of `kinds` from any of `passes`. To name none is to name all."""

    kinds: Sequence[str] = ()
    passes: Sequence[str] = ()

    def __post_init__(self) -> None:
        for what, given, known in (("kind", self.kinds, KINDS), ("pass", self.passes, PASSES)):
            if unknown := [name for name in given if name not in known]:
                raise InputError(f"a remark's {what} is one of {', '.join(known)}, not {unknown[0]!r}")

    def keeps(self, remark: Mapping[str, Any]) -> bool:
        is_of_kind = not self.kinds or remark["kind"] in self.kinds
        return is_of_kind and (not self.passes or remark["pass"] in self.passes)


def remarks_of(functions: Sequence["Metadata"], wanted: RemarkFilter) -> Iterator[str]:
    for each in functions:
        function = each.signature.function if len(each.signature.functions) > 1 else None
        yield from remark_lines(each.report(), wanted, function)


def remark_lines(
    report: Mapping[str, Any], wanted: RemarkFilter, function: str | None = None
) -> Iterator[str]:
    has_archs = any(len(region["variants"]) > 1 for region in report["regions"])
    for remark in filter(wanted.keeps, report["remarks"]):
        tags = [remark["kind"], remark["pass"]]
        tags += [] if function is None else [f"function {function}"]
        tags += [] if remark["region"] is None else [f"region {remark['region']}"]
        tags += [remark["arch"]] if has_archs and remark["arch"] else []
        yield printable(f"{place_of(remark)}: remark: {remark['message']} [{', '.join(tags)}]")


def place_of(remark: Mapping[str, Any]) -> str:
    return f"{remark['file']}:{remark['line']}" if remark["file"] else remark["node"] or "model"
