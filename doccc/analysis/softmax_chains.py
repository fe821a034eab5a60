"""Finds where attention may be, before fusion: a product whose values all flow into one other product."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set

from doccc.ir.kinds import as_sum_of_products, is_constant, is_window
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Program

_LONGEST_CHAIN = 16


def softmax_chains(program: Program) -> Iterator[list[Nest]]:
    """Each chain's nests in program order, from the first product to the second. One takes a maximum."""
    nests = {nest.buffer.name: nest for nest in program.nests}
    order = {name: position for position, name in enumerate(nests)}
    readers = defaultdict(list)
    for nest in nests.values():
        for name in dict.fromkeys(read.buffer.name for read in nest.reads):
            readers[name].append(nest)
    kept = program.pinned | program.updated
    for nest in filter(may_be_scores, nests.values()):
        if chain := _chain_from(nest, readers, kept):
            yield [nests[name] for name in sorted(chain, key=order.__getitem__)]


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


def _chain_from(scores: Nest, readers: Mapping[str, Sequence[Nest]], pinned: Set[str]) -> set[str] | None:
    """The buffers from `scores` to the one sum of products that all their values flow into, inclusive."""
    chain, ends, waiting = {scores.buffer.name}, set(), [scores]
    has_maximum = False
    while waiting and len(chain) <= _LONGEST_CHAIN:
        nest = waiting.pop()
        has_maximum |= nest.combiner is Op.MAX
        for reader in readers.get(nest.buffer.name, ()):
            if as_sum_of_products(reader):
                ends.add(reader.buffer.name)
            elif reader.buffer.name not in chain:
                chain.add(reader.buffer.name)
                waiting.append(reader)
    is_closed = not waiting and len(ends) == 1 and not chain & pinned
    return chain | ends if is_closed and has_maximum else None
