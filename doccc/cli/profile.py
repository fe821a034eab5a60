"""`doccc profile`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from doccc.cli.parsing import FunctionOption, InputOption, LibraryArgument
from doccc.cli.printing import print_table
from doccc.cli.reporting import HtmlOption, SizeOption, check_outputs, one_function, timed_inputs, write_text
from doccc.report.text import node_list


def profile(
    library: LibraryArgument,
    function: FunctionOption = None,
    inputs: InputOption = None,
    dim: SizeOption = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="TRACE.json", help="Write a Chrome trace.")
    ] = None,
    html: HtmlOption = None,
) -> None:
    """Time each region of a library, and compare it with this machine's peak."""
    from doccc.profile.chrome import chrome_trace
    from doccc.profile.measure import profile_library
    from doccc.profile.plots import page_parts
    from doccc.profile.summary import figures, totals
    from doccc.report.page import render_page

    metadata = one_function(library, function)
    check_outputs(library, output, html)
    measured = profile_library(metadata, timed_inputs(metadata.signature, inputs, dim))

    rows = [
        {
            "region": region.id,
            "kind": region.kind,
            **figures(measured, region),
            "nodes": node_list(region.nodes),
        }
        for region in measured.regions
    ]
    if rows:
        print_table([list(rows[0]), *(list(row.values()) for row in rows)])
        print()
    print_table(totals(measured))
    if output:
        write_text(output, json.dumps(chrome_trace(measured, library.name)))
    if html:
        write_text(html, render_page(metadata, page_parts(measured)))
