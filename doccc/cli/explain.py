"""`doccc explain`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from doccc.cli.parsing import FunctionOption, JsonOption, LibraryArgument
from doccc.cli.printing import print_table
from doccc.cli.reporting import (
    HtmlOption,
    RemarkKindOption,
    RemarkPassOption,
    RemarksOption,
    check_outputs,
    one_function,
    remark_filter,
    write_text,
)
from doccc.errors import InputError
from doccc.report.remarks import remarks_of
from doccc.report.text import node_list, quantity

if TYPE_CHECKING:
    from doccc.runtime.metadata import Metadata


def explain(
    library: LibraryArgument,
    function: FunctionOption = None,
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
    first = read_metadata(library, function)
    functions, has_several = (
        [first] if function else first.of_each_function(),
        len(first.signature.functions) > 1,
    )
    reports = {each.signature.function: each.report() for each in functions}
    check_outputs(library, html, schedule)
    if html:
        from doccc.report.page import render_page

        write_text(html, render_page(one_function(library, function)))
    if schedule:
        from doccc.directives.writing import schedule_text

        write_text(schedule, schedule_text(reports, names_functions=has_several))
    if as_json:
        print(json.dumps({"functions": reports} if len(reports) > 1 else first.report(), indent=2))
    elif wanted:
        for line in remarks_of(functions, wanted):
            print(line)
    else:
        for position, each in enumerate(functions):
            print("\n" * bool(position), end="")
            _print_regions(each)


def _print_regions(metadata: "Metadata") -> None:
    from doccc.runtime.shapes import spell_shape

    signature, report = metadata.signature, metadata.report()
    regions = report["regions"]
    print_table(
        [
            *[("function", signature.function, "")] * (len(signature.functions) > 1),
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
