"""Writes the new value of each state tensor, and of each written input, where its old value lies.

Unless it is an update in place, that value is still an output. Its writer takes the input's storage if
nothing reads the old value afterwards. Otherwise the new one waits in the arena, and is copied at the end.
"""

from collections.abc import Sequence
from dataclasses import replace

from doccc.ir.control import Block
from doccc.ir.expr import Buffer
from doccc.ir.nests import Source
from doccc.ir.program import Program, Region, Remark
from doccc.ir.signature import Port
from doccc.ir.transform import replace_buffers_in
from doccc.ir.updates import copy_of, may_read_in_place


def write_back(program: Program) -> Program:
    signature = program.signature
    successors = [port for port in signature.outputs if port.replaces]
    touching = _positions_by_buffer(program.regions)
    renamed: dict[str, Buffer] = {}
    copies, remarks = [], []
    for port in (port for port in successors if port.storage in touching):  # The others are empty.
        first, last_use = touching[port.storage][0], touching.get(port.replaces, [-1])[-1]
        if _runs_once(program, first) and (
            last_use < first or (last_use == first and _reads_only_in_place(program.regions[first], port))
        ):
            renamed[port.storage] = replace(port.buffer, name=port.replaces)
        else:
            source = program.regions[first].source or Source(port.name)
            copies.append(Region((copy_of(port.buffer, port.replaces, (source,)),)))
            message = (
                f"copies {port.buffer.most_bytes:,} bytes into {port.name!r}: its old values are still read"
            )
            remarks.append(Remark("analysis", "storage", message, source))

    regions = [Region(replace_buffers_in(region.body, renamed)) for region in program.regions] + copies
    control = program.control
    if control and copies:
        control += (Block(range(len(program.regions), len(regions))),)
    program = replace(
        program,
        signature=replace(signature, outputs=signature.results),
        control=control,
        mutable=program.mutable - set(renamed) | {port.replaces for port in successors},
    )
    return program.with_regions(regions, remarks=remarks)


def _positions_by_buffer(regions: Sequence[Region]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, region in enumerate(regions):
        for buffer in region.parameters:
            positions.setdefault(buffer.name, []).append(position)
    return positions


def _runs_once(program: Program, position: int) -> bool:
    return any(isinstance(step, Block) and position in step.regions for step in program.steps)


def _reads_only_in_place(region: Region, successor: Port) -> bool:
    nest, *others = region.nests
    old = (read for read in nest.reads if read.buffer.name == successor.replaces)
    return not others and all(may_read_in_place(read, nest) for read in old)
