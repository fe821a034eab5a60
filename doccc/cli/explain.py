"""`doccc explain`."""

import json
from collections.abc import Mapping
from typing import Any

from doccc.cli.parsing import JsonOption, LibraryArgument
from doccc.cli.printing import print_table, quantity

_NODES_SHOWN = 3


def explain(library: LibraryArgument, as_json: JsonOption = False) -> None:
    """Show a library's signature and regions, without running it."""
    from doccc.runtime.metadata import read_metadata
    from doccc.runtime.shapes import spell_shape

    metadata = read_metadata(library)
    signature, report = metadata.signature, metadata.report()
    if as_json:
        print(json.dumps(report, indent=2))
        return

    regions = report["regions"]
    print_table(
        [
            ("target", signature.target, ", ".join(signature.archs)),
            *(("dim", dim.name, f"{dim.min}..{dim.max}") for dim in signature.dims),
            *(("input", t.name, f"{t.dtype} {spell_shape(t.shape)}") for t in signature.inputs),
            *(("output", t.name, f"{t.dtype} {spell_shape(t.shape)}") for t in signature.outputs),
        ]
    )
    print()
    print_table([("region", "kind", "work", "traffic", "recipe", "nodes"), *map(_row, regions)])
    work = quantity(sum(region["flops"] for region in regions), "FLOP")
    print(f"\nregions: {len(regions)}, work: {work}, workspace: {quantity(report['workspace_bytes'], 'B')}")


def _row(region: Mapping[str, Any]) -> tuple[object, ...]:
    nodes = region["nodes"]
    more = f" and {len(nodes) - _NODES_SHOWN} more" * (len(nodes) > _NODES_SHOWN)
    return (
        region["id"],
        region["kind"],
        quantity(region["flops"], "FLOP"),
        quantity(region["bytes"], "B"),
        ", ".join(dict.fromkeys(variant["recipe"] for variant in region["variants"])),
        ", ".join(nodes[:_NODES_SHOWN]) + more,
    )
