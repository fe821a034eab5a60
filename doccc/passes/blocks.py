"""Runs a pass on each block of a program with control flow, so that passes see only straight-line ones."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from doccc.ir.control import Block, blocks_in, map_blocks, scalar_of, walk
from doccc.ir.expr import Buffer, Space
from doccc.ir.program import Program, Region, Remark
from doccc.ir.signature import Port, Signature
from doccc.ir.transform import Names, replace_buffers_in
from doccc.ir.types import Array


def in_each_block(program: Program, run: Callable[[Program], Program]) -> Program:
    if not program.control:
        return run(program)
    crossing = crossing_buffers(program)
    names = Names(program)
    regions: list[Region] = []
    constants: dict[str, Array] = {}
    remarks: list[Remark] = []

    def changed(block: Block) -> Block:
        before = _alone(program, block, crossing)
        after = run(before)
        # What a pass adds has a name that is new only within its block.
        old = _shared(before.regions)
        added = {
            n: replace(b, name=names.fresh("b")) for n, b in _shared(after.regions).items() if n not in old
        }
        for name, array in after.constants.items():
            if name in old and array is not program.constants.get(name):
                added[name] = replace(old[name], name=names.fresh("b"), space=Space.CONSTANT)
            constants[added[name].name if name in added else name] = array
        regions.extend(replace(r, body=replace_buffers_in(r.body, added)) for r in after.regions)
        remarks.extend(after.remarks)
        return Block(range(len(regions) - len(after.regions), len(regions)))

    control = map_blocks(program.control, changed)
    return replace(program, control=control).with_regions(regions, constants, remarks)


def _shared(regions: Iterable[Region]) -> dict[str, Buffer]:
    return {buffer.name: buffer for region in regions for buffer in region.buffers if not buffer.is_private}


def crossing_buffers(program: Program) -> set[str]:
    """The buffers that anything outside one block knows of."""
    blocks = (_shared(program.regions[n] for n in block.regions) for block in blocks_in(program.control))
    uses = Counter(name for buffers in blocks for name in buffers)
    scalars = (scalar.name for scalar in map(scalar_of, walk(program.control)) if scalar)
    subviews = (buffer.name for subview in program.subviews for buffer in (subview.buffer, subview.base))
    return {*program.signature.storages, *scalars, *subviews, *(name for name in uses if uses[name] > 1)}


def _alone(program: Program, block: Block, crossing: set[str]) -> Program:
    regions = [program.regions[position] for position in block.regions]
    written = {buffer.name for region in regions for buffer in region.outputs}
    ports = [
        Port(name, buffer.shape, buffer.dtype, name)
        for name, buffer in _shared(regions).items()
        if name in crossing and buffer.space is Space.GLOBAL
    ]
    inputs = tuple(port for port in ports if port.storage not in written)
    outputs = tuple(port for port in ports if port.storage in written)
    signature = Signature(program.signature.all_dims, inputs, outputs)
    empty = Program(signature, (), barriers=program.barriers, mutable=program.mutable)
    return empty.with_regions(regions, program.constants)
