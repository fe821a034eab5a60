"""Lets sorts, scans and compactions read and write their neighbours' buffers, where a nest would only copy.

A primitive is a region of its own, so such a copy could not be fused with it, and would cost a kernel.
"""

from dataclasses import replace

from doccc.ir.addressing import ravel
from doccc.ir.expr import Buffer, Load
from doccc.ir.program import Nest, Program, merged_sources
from doccc.ir.transform import replace_buffers


def bypass_copies(program: Program) -> Program:
    primitives = {nest.buffer.name: nest for nest in program.nests if nest.primitive}
    operands = {read.buffer.name for nest in primitives.values() for read in nest.reads}
    renamed: dict[str, Buffer] = {}
    copies: dict[str, Nest] = {}  # by the result that each one copied
    kept = []
    for nest in program.nests:
        source, name = _copied(nest), nest.buffer.name
        if source and source.name in primitives and source.name not in (*program.pinned, *renamed):
            renamed[source.name], copies[source.name] = nest.buffer, nest
        elif source and name in operands and name not in program.pinned:
            renamed[name] = renamed.get(source.name, source)
        else:
            kept.append(nest)

    def credited(nest: Nest) -> Nest:
        copy = copies.get(nest.buffer.name)
        return replace(nest, sources=merged_sources((nest, copy))) if copy else nest

    return program.with_nests(replace_buffers(credited(nest), renamed) for nest in kept)


def _copied(nest: Nest) -> Buffer | None:
    """The buffer whose bytes the nest stores again, all of them and in their order."""
    read = nest.value
    if nest.over or nest.guard or not isinstance(read, Load) or read.guard:
        return None
    is_whole = (read.buffer.size, read.buffer.dtype) == (nest.buffer.size, nest.buffer.dtype)
    return read.buffer if is_whole and read.address == ravel(nest.indices, nest.buffer.shape) else None
