"""`doccc explain`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from doccc.cli.parsing import JsonOption, LibraryArgument
from doccc.cli.printing import print_table
from doccc.cli.reporting import (
    HtmlOption,
    RemarkKindOption,
    RemarkPassOption,
    RemarksOption,
    check_outputs,
    remark_filter,
    write_text,
)
from doccc.errors import InputError
from doccc.report.remarks import remark_lines
from doccc.report.text import node_list, quantity

if TYPE_CHECKING:
    from doccc.runtime.metadata import Metadata


def explain(
    library: LibraryArgument,
    as_json: JsonOption = False,
    html: HtmlOption = None,
    schedule: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="Write the schedule as directives to edit.")
    ] = None,
    remarks: RemarksOption = False,
    remark_kind: RemarkKindOption = None,
    remark_pass: RemarkPassOption = None,
) -> None:
    """Show a library's signature and regions, or its remarks, without running it."""
    from doccc.runtime.metadata import read_metadata

    wanted = remark_filter(remarks, remark_kind, remark_pass)
    if wanted and as_json:
        raise InputError("--json prints the whole report, remarks included: leave out the remarks' options")
    metadata = read_metadata(library)
    check_outputs(library, html, schedule)
    if schedule:
        from doccc.directives.writing import schedule_text

        write_text(schedule, schedule_text(metadata.report()))
    if html:
        from doccc.report.page import render_page

        write_text(html, render_page(metadata))
    if as_json:
        print(json.dumps(metadata.report(), indent=2))
    elif wanted:
        for line in remark_lines(metadata.report(), wanted):
            print(line)
    else:
        _print_regions(metadata)


def _print_regions(metadata: "Metadata") -> None:
    from doccc.runtime.shapes import spell_shape

    signature, report = metadata.signature, metadata.report()
    regions = report["regions"]
    print_table(
        [
            ("target", signature.target, ", ".join(signature.archs)),
            *(("dim", dim.name, f"{dim.min}..{dim.max}") for dim in signature.dims),
            *(("condition", "", condition) for condition in signature.conditions),
            *(("input", t.name, f"{t.dtype} {spell_shape(t.shape)}") for t in signature.inputs),
            *(("state", t.name, f"{t.dtype} {spell_shape(t.shape)}") for t in signature.state),
            *(("output", t.name, f"{t.dtype} {spell_shape(t.shape)}") for t in signature.outputs),
        ]
    )
    print()
    print_table(
        [
            ("region", "kind", "precision", "weights", "work", "traffic", "recipe", "nodes"),
            *map(_row, regions),
        ]
    )
    work = quantity(sum(region["flops"] for region in regions), "FLOP")
    print(f"\nregions: {len(regions)}, work: {work}, workspace: {quantity(report['workspace_bytes'], 'B')}")
    if missed := sum(remark["kind"] == "missed" for remark in report["remarks"]):
        print(f"missed optimizations: {missed}; --remark-kind missed lists them")


def _row(region: Mapping[str, Any]) -> tuple[object, ...]:
    return (
        region["id"],
        region["kind"],
        region.get("precision", ""),
        region.get("weights") or "",
        quantity(region["flops"], "FLOP"),
        quantity(region["bytes"], "B"),
        ", ".join(dict.fromkeys(map(_schedule, region["variants"]))),
        node_list(region["nodes"]),
    )


def _schedule(variant: Mapping[str, Any]) -> str:
    recipe, source = variant["recipe"], variant.get("source", "default")
    return str(recipe) if source == "default" else f"{recipe} ({source})"
