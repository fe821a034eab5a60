"""Folds constants, merges duplicates and drops dead code.

Folding trades file size for run time, so it stops at results that are much larger than their operands,
and it leaves quantized weights as they are.
"""

from collections.abc import Iterable
from dataclasses import replace

from doccc.analysis.softmax_chains import logit_sources
from doccc.ir.expr import Buffer, Space
from doccc.ir.folding import LARGEST_GROWN_CONSTANT, dequantizes, grows, is_affordable, is_static
from doccc.ir.index import upper
from doccc.ir.interpreter import fold
from doccc.ir.nests import Nest, merged_sources
from doccc.ir.program import Program
from doccc.ir.transform import replace_buffers
from doccc.passes.inline import is_free
from doccc.passes.known import with_known_values

_LARGEST_FOLDED_MASK = 1 << 16
_MOST_MASK_GROWTH = 64


def simplify(program: Program) -> Program:
    constants = dict(program.constants)
    tables, logits = program.tables | _updated_with_constants(program), logit_sources(program)
    renamed: dict[str, Buffer] = {}
    distinct: dict[Nest, Nest] = {}
    for original in live_nests(program.nests, program.pinned):
        nest = with_known_values(replace_buffers(original, renamed), constants)
        name = nest.buffer.name
        if name in program.pinned:
            distinct[nest] = nest
        elif _is_foldable(nest, is_table=name in tables) and not (name in logits and _is_large_formula(nest)):
            constants[name] = fold(nest, constants)
            renamed[name] = replace(nest.buffer, space=Space.CONSTANT)
        elif twin := distinct.get(key := replace(nest, buffer=replace(nest.buffer, name=""))):
            renamed[name] = twin.buffer
            distinct[key] = replace(twin, sources=merged_sources((twin, nest)))
        else:
            distinct[key] = nest
    return program.with_nests(live_nests(distinct.values(), program.pinned), constants)


def live_nests(nests: Iterable[Nest], pinned: Iterable[str]) -> list[Nest]:
    needed = set(pinned)
    kept = []
    for nest in reversed(list(nests)):
        if nest.buffer.name in needed and upper(nest.buffer.size):
            needed.update(read.buffer.name for read in nest.reads)
            kept.append(nest)
    return kept[::-1]


def _updated_with_constants(program: Program) -> set[str]:
    """Folding such a destination, even if it is a mere fill, lets its update fold too."""
    return {
        nest.destination.name
        for nest in program.nests
        if nest.destination and all(read.buffer.space is Space.CONSTANT for read in nest.operands)
    }


def _is_foldable(nest: Nest, is_table: bool) -> bool:
    if nest.update and not nest.destination:
        return False
    if any(read.buffer.space is not Space.CONSTANT for read in nest.reads):
        return False
    if dequantizes(nest, is_table) or not (is_static(nest) and is_affordable(nest)):
        return False
    is_small = upper(nest.buffer.size) <= LARGEST_GROWN_CONSTANT
    return not grows(nest) or (is_small and (is_table or not is_free(nest)))


def _is_large_formula(nest: Nest) -> bool:
    """A mask or a bias that is computed from positions would grow with the square of the length."""
    size, read = upper(nest.buffer.size), sum(upper(access.buffer.size) for access in nest.reads)
    return size > max(_LARGEST_FOLDED_MASK, _MOST_MASK_GROWTH * read)
