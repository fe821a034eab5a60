"""Blocked summation for the terms that one thread adds up."""

from doccc.ir.nests import Nest
from doccc.ir.program import Stmt
from doccc.ir.threads import ThreadLayout
from doccc.schedule.summation import in_blocks, rounded_terms


def in_short_chains(nest: Nest, chain: int, layout: ThreadLayout) -> list[Stmt]:
    """The nest, in blocks if it sums more than `chain` terms in a thread's own loops."""
    is_shared = any(map(layout.is_column, nest.over))
    if is_shared or rounded_terms(nest) <= chain:
        return [nest]
    return in_blocks(nest, chain // 2)
