"""The `doccc` command. Each subcommand imports what it needs when it runs, so that --help answers at once."""

import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import doccc
from doccc.cli import bench, cache, check, compile, doctor, explain, generate, profile, run, trace, tuner
from doccc.cli.failures import report_failure

app = typer.Typer(
    help="Compile ONNX and PyTorch models and NumPy functions to fast shared libraries.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(compile.compile)
app.command()(run.run)
app.command()(generate.generate)
app.command()(check.check)
app.command()(bench.bench)
app.command()(explain.explain)
app.command()(profile.profile)
app.command()(doctor.doctor)
app.add_typer(trace.app, name="trace")
app.add_typer(tuner.app, name="tuner")
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"doccc {doccc.__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")] = False,
) -> None:
    """Declares the options; `main` has already taken --debug."""


def _discard_closed_outputs() -> None:
    """Python has None for a closed stream, and `print` takes that to mean standard output."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w", errors="backslashreplace"))  # noqa: SIM115


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 0 if it is done, 2 if the input is at fault, and 1 otherwise."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    # --debug may stand anywhere, because people add it to the end of the command that just failed.
    end = words.index("--") if "--" in words else len(words)
    debug = "--debug" in words[:end]
    words[:end] = [word for word in words[:end] if word != "--debug"]
    _discard_closed_outputs()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the locale cannot spell
    try:
        app(words, prog_name="doccc", obj=debug)
    except Exception as error:
        sys.exit(report_failure(error, debug))
