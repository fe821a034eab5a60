"""`doccc trace`: split a profiler trace, and list its kernels."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Split and summarize profiler traces.", no_args_is_help=True)

Trace = Annotated[Path, typer.Argument(metavar="TRACE", help="A doccc or PyTorch trace, as JSON or gzip.")]


@app.command()
def split(
    trace: Trace,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")],
    ignore_annotations: Annotated[
        bool, typer.Option("--ignore-annotations", help="Find the iterations from the calls alone.")
    ] = False,
) -> None:
    """Write a trace for each iteration, the steady window and each phase."""
    from doccc.trace.split import split as split_trace
    from doccc.trace.summary import format_split

    result = split_trace(trace, output, use_annotations=not ignore_annotations)
    _print_notes(result["notes"])
    typer.echo(format_split(result))


@app.command()
def summary(
    trace: Trace,
    other: Annotated[Path | None, typer.Argument(metavar="[OTHER]", help="A trace to compare with.")] = None,
) -> None:
    """List kernel time per steady iteration, for one trace or two side by side."""
    from doccc.trace.analysis import analyse
    from doccc.trace.summary import format_kernels

    analyses = [analyse(path) for path in (trace, other) if path is not None]
    _print_notes([note for analysis in analyses for note in analysis.notes])
    typer.echo(format_kernels(analyses))


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        typer.echo(f"note: {note}", err=True)
