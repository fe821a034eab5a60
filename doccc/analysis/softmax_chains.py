"""Finds where attention may be, before fusion: a product whose values all flow into one other product."""

from collections.abc import Callable, Iterator, Sequence

from doccc.ir.kinds import as_sum_of_products, is_constant, is_window
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Program

LONGEST_CHAIN = 16


def softmax_chains(program: Program) -> Iterator[list[Nest]]:
    """Each chain's nests in program order, from the first product to the second. One takes a maximum."""
    order = {nest.buffer.name: position for position, nest in enumerate(program.nests)}
    kept = program.pinned | program.updated
    for scores in filter(may_be_scores, program.nests):
        if chain := chain_from(scores, program.readers, lambda nest: nest.buffer.name in kept):
            yield sorted(chain, key=lambda nest: order[nest.buffer.name])


def may_be_scores(nest: Nest) -> bool:
    """Keys that several heads share look like a window, so with one query they pass for the rows."""
    products = as_sum_of_products(nest)
    return bool(products and (products.columns or (products.rows and not is_constant(products.right))))


def logit_sources(program: Program) -> set[str]:
    """The buffers that reach a row's maximum through maps alone, as a mask reaches a softmax."""
    found: set[str] = set()
    for nest in reversed(program.nests):
        finds_maxima = nest.combiner is Op.MAX and not is_window(nest.value)
        if finds_maxima or (not nest.combiner and nest.buffer.name in found):
            found.update(read.buffer.name for read in nest.reads)
    return found


def chain_from(
    scores: Nest, readers: Callable[[Nest], Sequence[Nest]], is_pinned: Callable[[Nest], bool]
) -> list[Nest]:
    """The nests from `scores` to the one sum of products that all their values flow into, or else none."""
    chain, ends, waiting = {scores.buffer.name: scores}, {}, [scores]
    while waiting and len(chain) <= LONGEST_CHAIN:
        for reader in readers(waiting.pop()):
            if as_sum_of_products(reader):
                ends[reader.buffer.name] = reader
            elif reader.buffer.name not in chain:
                chain[reader.buffer.name] = reader
                waiting.append(reader)
    is_closed = not waiting and len(ends) == 1 and not any(map(is_pinned, chain.values()))
    has_maximum = any(nest.combiner is Op.MAX for nest in chain.values())
    return [*chain.values(), *ends.values()] if is_closed and has_maximum else []
