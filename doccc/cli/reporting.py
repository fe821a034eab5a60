"""The options and files that `compile`, `explain`, `profile` and `bench` share."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from doccc.cli.parsing import parse_dims
from doccc.errors import InputError
from doccc.files import replacing
from doccc.report.remarks import KINDS, PASSES, RemarkFilter

if TYPE_CHECKING:
    from doccc.cli.inputs import ValuesAt
    from doccc.runtime.metadata import Metadata, SignatureRecord

RemarksOption = Annotated[bool, typer.Option("--remarks", help="Print what the compiler did, and why.")]
RemarkKindOption = Annotated[
    list[str] | None, typer.Option(metavar="KIND", help=f"Print only remarks of a kind: {', '.join(KINDS)}.")
]
RemarkPassOption = Annotated[
    list[str] | None, typer.Option(metavar="PASS", help=f"Print only remarks of a pass: {', '.join(PASSES)}.")
]
HtmlOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report as one web page.")]
SizeOption = Annotated[
    list[str] | None, typer.Option(metavar="NAME=N", help="The size of a dimension, if not its smallest.")
]


def remark_filter(
    asked: bool, kinds: Sequence[str] | None, passes: Sequence[str] | None
) -> RemarkFilter | None:
    """None if no remarks are wanted. A filter asks for them too."""
    return RemarkFilter(kinds or (), passes or ()) if asked or kinds or passes else None


def one_function(library: Path, function: str | None) -> "Metadata":
    """The one that --function names, which a library with several needs."""
    from doccc.runtime.metadata import read_metadata

    metadata = read_metadata(library, function)
    if function is None and len(names := metadata.signature.functions) > 1:
        raise InputError(f"{library} has several functions: choose with --function {' or '.join(names)}")
    return metadata


def timed_inputs(
    signature: "SignatureRecord",
    files: Sequence[str] | None,
    sizes: Sequence[str] | None,
    values_at: "ValuesAt | None" = None,
) -> list[Any]:
    """The arrays that --input or --dim call for."""
    from doccc.cli.inputs import read_inputs, sample_inputs

    if files and sizes:
        raise InputError("--dim is for made-up inputs: the files of --input have their own sizes")
    return read_inputs(signature, files) if files else sample_inputs(signature, parse_dims(sizes), values_at)


def check_outputs(library: Path, *paths: Path | None) -> None:
    """Refuses, before any work is done, a path that cannot be written or that would destroy another file."""
    taken = {library.resolve(): "the library itself"}
    for path in (path for path in paths if path):
        if path.resolve() in taken:
            raise InputError(f"cannot write {path}: it is {taken[path.resolve()]}")
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write {path}: it is not an ordinary file")
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputError(f"cannot write {path}: its folder is missing or read-only")
        taken[path.resolve()] = "given twice"


def write_text(path: Path, text: str) -> None:
    try:
        with replacing(path.resolve()) as draft:
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
