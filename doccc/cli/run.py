"""`doccc run`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from doccc.cli.parsing import FunctionOption, InputOption, LibraryArgument
from doccc.cli.printing import print_table
from doccc.cli.reporting import one_function
from doccc.errors import InputError

_VALUES_SHOWN = 6


def run(
    library: LibraryArgument,
    function: FunctionOption = None,
    inputs: InputOption = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="OUT.npz", help="Save the outputs, by name.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="For random operators. Without it, each run draws anew.")
    ] = None,
) -> None:
    """Run a library once, and print the start of each output."""
    from doccc.cli.inputs import read_inputs, sample_inputs
    from doccc.runtime.model import load

    signature = one_function(library, function).signature
    arrays = read_inputs(signature, inputs) if inputs else sample_inputs(signature, {})
    if arrays and not inputs:
        print("no --input was given, so the inputs are made up", file=sys.stderr)
    with load(library).functions[signature.function] as model:
        named = {tensor.name: array for tensor, array in zip(model.inputs, arrays, strict=True)}
        outputs = model.run(named, seed=seed)
    if output:
        _save(output, outputs)
    print_table((name, array.dtype, list(array.shape), _start_of(array)) for name, array in outputs.items())


def _start_of(array: Any) -> str:
    more = " ..." if array.size > _VALUES_SHOWN else ""
    return " ".join(map(str, array.flat[:_VALUES_SHOWN])) + more


def _save(path: Path, arrays: Mapping[str, Any]) -> None:
    import zipfile

    import numpy as np

    from doccc.files import replacing

    if path.suffix != ".npz":
        raise InputError(f"the output {path} must end in .npz")
    # numpy.savez takes the names as keywords, so it cannot save an output that is called "file".
    try:
        with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
