"""The report that a library carries, and `doccc explain` prints."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from doccc.ir.addressing import volume
from doccc.ir.expr import Apply, Space
from doccc.ir.index import upper
from doccc.ir.program import Nest, Program, Region, Remark, Source
from doccc.ir.traversal import axes_in, postorder
from doccc.passes.canonical import region_hash
from doccc.passes.classify import kind_of
from doccc.schedule.scheduler import Plan

REPORT_VERSION = 1


def describe_build(
    program: Program, plans: Sequence[Plan], registers: Mapping[tuple[str, int], int], workspace_bytes: int
) -> dict[str, Any]:
    """`program` holds the canonical regions, and each plan their schedules in the same order."""
    homes = {source: position for position, r in enumerate(program.regions) for source in r.sources}
    return {
        "version": REPORT_VERSION,
        "regions": [
            {
                "id": position,
                "hash": region_hash(region),
                "kind": kind_of(region).value,
                "nodes": list(dict.fromkeys(source.name for source in region.sources)),
                "flops": sum(map(_operations, region.nests)),
                "bytes": _traffic(region),
                "variants": [_variant(plan, position, registers) for plan in plans],
            }
            for position, region in enumerate(program.regions)
        ],
        "remarks": [_remark(remark, homes) for remark in dict.fromkeys(program.remarks)],
        "tuner": {"requests": 0, "measured": 0},
        "workspace_bytes": workspace_bytes,
    }


def _variant(plan: Plan, position: int, registers: Mapping[tuple[str, int], int]) -> dict[str, Any]:
    schedule = plan.schedules[position]
    return {
        "arch": plan.arch,
        "dims": {dim.name: [dim.low, dim.high] for dim in plan.program.signature.dims},
        "recipe": schedule.recipe,
        "parameters": asdict(schedule),
        "source": "default",
        "registers": registers.get((plan.arch, position)),
    }


def _remark(remark: Remark, homes: Mapping[Source, int]) -> dict[str, Any]:
    source = remark.source
    return {
        "kind": remark.kind,
        "pass": remark.origin,
        "region": homes.get(source) if source else None,
        "node": source and source.name,
        "file": source and source.file,
        "line": source and source.line,
        "message": remark.message,
    }


def _operations(nest: Nest) -> int:
    """Floating-point operations at the largest dimensions, each function counting as one."""
    each = sum(isinstance(node, Apply) and node.dtype.is_float for node in postorder(nest.value))
    return (each + bool(nest.combiner)) * upper(volume(nest.all_axes))


def _traffic(region: Region) -> int:
    """The fewest bytes to move: what is read of each input, once, and each output."""
    touched = dict.fromkeys((buffer.name for buffer in region.inputs), 0)
    element_bytes = {buffer.name: buffer.dtype.size for buffer in region.inputs}
    for nest in region.nests:
        for read in (read for read in nest.reads if read.buffer.name in touched):
            touched[read.buffer.name] += upper(volume(axes_in(read)))
            if read.buffer.space is Space.CONSTANT and nest.multiply:
                element_bytes[read.buffer.name] = min(read.buffer.dtype.size, nest.multiply.size)
    read_bytes = sum(min(touched[b.name], upper(b.size)) * element_bytes[b.name] for b in region.inputs)
    return read_bytes + sum(buffer.most_bytes for buffer in region.outputs)
