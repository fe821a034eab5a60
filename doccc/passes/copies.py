"""Drops the copies that only give another shape to a table, which is a buffer that must be in memory.

Other views are inlined. A gather or a primitive, though, reads a buffer of its own shape, and a primitive
writes one. Where the buffer at the other end of the copy has a fixed order too, the two become one.
"""

from dataclasses import replace

from doccc.ir.addressing import ravel
from doccc.ir.expr import Buffer, Load
from doccc.ir.index import substitute
from doccc.ir.nests import Nest, merged_sources
from doccc.ir.program import Program
from doccc.ir.transform import replace_buffers


def bypass_copies(program: Program) -> Program:
    tables, stays = program.tables - program.updated, program.pinned | program.updated
    in_order = tables | program.signature.storages
    results = {nest.buffer.name for nest in program.nests if nest.primitive}
    renamed: dict[str, Buffer] = {}
    copies: dict[str, Nest] = {}  # by the primitive's result that each one copied
    kept = []
    for nest in program.nests:
        source, name = copied_buffer(nest), nest.buffer.name
        if source and source.name in in_order and name in tables and name not in stays:
            renamed[name] = source
        elif source and source.name in results - stays and name in in_order - program.updated:
            results.remove(source.name)
            renamed[source.name], copies[source.name] = nest.buffer, nest
        else:
            kept.append(nest)

    def final(buffer: Buffer) -> Buffer:
        return final(renamed[buffer.name]) if buffer.name in renamed else buffer

    def credited(nest: Nest) -> Nest:
        copy = copies.get(nest.buffer.name)
        return replace(nest, sources=merged_sources((nest, copy))) if copy else nest

    buffers = {name: final(buffer) for name, buffer in renamed.items()}
    return program.with_nests(replace_buffers(credited(nest), buffers) for nest in kept)


def copied_buffer(nest: Nest) -> Buffer | None:
    """The buffer whose bytes the nest stores again, all of them and in their order."""
    read = nest.value
    if nest.combiner or not isinstance(read, Load) or read.guard:
        return None
    is_whole = (read.buffer.size, read.buffer.dtype) == (nest.buffer.size, nest.buffer.dtype)
    units = {axis: 0 for axis in nest.axes if axis.extent == 1}
    is_in_order = substitute(read.address - ravel(nest.indices, nest.buffer.shape), units) == 0
    return read.buffer if is_whole and is_in_order else None
