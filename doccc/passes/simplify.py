"""Folds constants, merges duplicates and drops dead code.

Folding trades file size for run time, so it stops at results that are much larger than their operands.
"""

from collections.abc import Iterable
from dataclasses import replace

from doccc.ir.addressing import atoms_of, extents
from doccc.ir.expr import Buffer, Space
from doccc.ir.index import Dim, upper
from doccc.ir.interpreter import fold
from doccc.ir.program import Nest, Program, merged_sources
from doccc.ir.transform import indices_of, replace_buffers
from doccc.passes.inline import is_free
from doccc.passes.known import with_known_values

_LARGEST_GROWN_CONSTANT = 1 << 22


def simplify(program: Program) -> Program:
    constants = dict(program.constants)
    tables = program.tables
    renamed: dict[str, Buffer] = {}
    distinct: dict[Nest, Nest] = {}
    for original in _live(program.nests, program.signature.storages):
        nest = with_known_values(replace_buffers(original, renamed), constants)
        name = nest.buffer.name
        if name in program.signature.storages:
            distinct[nest] = nest
        elif _is_foldable(nest, is_table=name in tables):
            constants[name] = fold(nest, constants)
            renamed[name] = replace(nest.buffer, space=Space.CONSTANT)
        elif twin := distinct.get(key := replace(nest, buffer=replace(nest.buffer, name=""))):
            renamed[name] = twin.buffer
            distinct[key] = replace(twin, sources=merged_sources((twin, nest)))
        else:
            distinct[key] = nest
    return program.with_nests(_live(distinct.values(), program.signature.storages), constants)


def _live(nests: Iterable[Nest], outputs: Iterable[str]) -> list[Nest]:
    needed = set(outputs)
    kept = []
    for nest in reversed(list(nests)):
        if nest.buffer.name in needed and upper(nest.buffer.size):
            needed.update(read.buffer.name for read in nest.reads)
            kept.append(nest)
    return kept[::-1]


def _is_foldable(nest: Nest, is_table: bool) -> bool:
    if any(read.buffer.space is not Space.CONSTANT for read in nest.reads):
        return False
    if any(isinstance(atom, Dim) for atom in atoms_of(*indices_of(nest), *extents(nest.all_axes))):
        return False
    size = upper(nest.buffer.size)
    if size <= max(1, sum(upper(read.buffer.size) for read in nest.reads)):
        return True
    return (is_table or not is_free(nest)) and size <= _LARGEST_GROWN_CONSTANT
