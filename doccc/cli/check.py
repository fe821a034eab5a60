"""`doccc check`."""

from functools import partial
from typing import Annotated

import typer

from doccc.cli.parsing import FunctionOption, InputOption, LibraryArgument
from doccc.cli.printing import print_table
from doccc.cli.reporting import one_function, timed_inputs

_BEYOND_SMALLEST = 2  # a size of 1 would hide a wrong stride
_LISTED_LAYERS = 10


def check(
    library: LibraryArgument,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="x.onnx, or trusted code: x.pt2 or file.py:function.")
    ],
    function: FunctionOption = None,
    inputs: InputOption = None,
    dim: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N", help="The size of a dimension in made-up inputs.")
    ] = None,
) -> None:
    """Compare a library with its model's own framework. On a mismatch, name the first wrong region."""
    from doccc.check.compare import compare

    metadata = one_function(library, function)
    given = {text.rpartition("=")[0] for text in dim or ()} | metadata.signature.passing_sizes.keys()
    others = () if inputs else (d for d in metadata.signature.dims if d.name not in given)
    sizes = [*(dim or ()), *(f"{d.name}={min(d.min + _BEYOND_SMALLEST, d.max)}" for d in others)]
    result = compare(metadata, model, partial(timed_inputs, metadata.signature, inputs, sizes))

    beyond = "WRONG" if result.finding else "quantized"
    rows = [
        (name, f"{e:.1e}", "ok" if e <= result.tolerance else beyond) for name, e in result.errors.items()
    ]
    print_table([("output", f"error against {result.framework}", f"tolerance {result.tolerance:.0e}"), *rows])
    if finding := result.finding:
        where = "" if finding.region is None else f"the first wrong region is {finding.region}: "
        print(f"\n{where}{finding.reason}")
        print_table(("  node", s.name, f"{s.file}:{s.line}" if s.file else "") for s in finding.sources)
        raise typer.Exit(1)
    if max(result.errors.values()) > result.tolerance:
        seen = "each region before the first loop or branch" if result.has_control else "each region"
        print(f"\n{seen} is right on its own inputs, and the errors of quantization add up")
    if result.added:
        print("\nthe layers to which quantization adds the most error; a directive can widen them")
        worst = result.added[:_LISTED_LAYERS]
        layers = (("" if a.region is None else a.region, f"{a.error:.1e}", a.node.names[-1]) for a in worst)
        print_table([("region", "error", "node"), *layers])
