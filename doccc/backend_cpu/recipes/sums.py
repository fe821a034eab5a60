"""Cascade summation for the reductions of one tile.

A lane adds a block of terms, a few such blocks are added in the terms' own type, and the rest in float64.
"""

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.lanes import vector_loops
from doccc.ir.index import upper
from doccc.ir.nests import Nest
from doccc.ir.program import Stmt
from doccc.schedule.summation import BLOCK, in_blocks, in_strips, rounded_terms, side_by_side

MOST_CHUNKS = 128
"""How many chunks of a contraction's depth are added in the terms' own type. More are added in float64."""


def cascaded(nest: Stmt, chain: int, chip: Chip, strip: int = 0) -> list[Stmt]:
    """Statements that do what `nest` does, and in which no lane adds more than `chain` terms in a row.

    With a `strip`, any reduction goes that many terms at a time through all of its results.
    """
    if not isinstance(nest, Nest):
        return [nest]
    terms = rounded_terms(nest)
    if terms <= chain:
        return in_strips(nest, strip) if strip else [nest]

    lanes = 1 if strip else _lanes_along_terms(nest, chip)
    block = min(strip, chain) if strip else BLOCK * lanes
    if terms > max(BLOCK * block, chain * lanes):
        return in_blocks(nest, BLOCK * block, lanes, lambda one: cascaded(one, chain, chip, strip))
    if lanes == 1:
        return in_strips(nest, block)
    return [nest] if terms <= chain * lanes else [*side_by_side(nest, block, lanes)]


def _lanes_along_terms(nest: Nest, chip: Chip) -> int:
    """How many lanes share each sum. That is one if vectors lie across the results, or there are none."""
    if vector_loops(nest, nest.value.dtype, chip) != nest.all_axes:
        return 1
    return min(chip.lanes(nest.value.dtype), upper(nest.over[-1].extent))
