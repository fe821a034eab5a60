"""Marks the sums of a product that nothing reads, such as those above a mask's diagonal."""

from collections import defaultdict
from dataclasses import replace

from doccc.analysis.needs import Conditions, common_conditions, may_skip_sums
from doccc.ir.expr import Gather, Load, holds, where
from doccc.ir.index import Axis, axes_of, substitute
from doccc.ir.nests import Nest
from doccc.ir.program import Program, Region


def mask_unread(program: Program) -> Program:
    """A product that is read only under a guard stores zero elsewhere, and so needs no sum there."""
    reads: defaultdict[str, list[Load | Gather]] = defaultdict(list)
    for read in (read for nest in program.nests for read in nest.reads):
        reads[read.buffer.name].append(read)
    fixed = program.signature.storages | program.mutable

    def masked(region: Region) -> Region:
        found = region.contraction
        if not found or not may_skip_sums(region):
            return region
        nests = list(region.nests)
        for position, nest in enumerate(nests):
            if nest.over or nest.buffer.is_private or nest.buffer.name in fixed:
                continue
            shared = common_conditions(_conditions_at_source(read, nest) for read in reads[nest.buffer.name])
            # A condition on rows or columns alone only trims an edge.
            if guard := [c for c in shared if all(map(axes_of(c).intersection, (found.rows, found.columns)))]:
                nests[position] = replace(nest, value=where(holds(guard), nest.value, 0))
        return replace(region, body=tuple(nests))

    return replace(program, regions=tuple(map(masked, program.regions)))


def _conditions_at_source(read: Load | Gather, writer: Nest) -> Conditions:
    """A read's conditions, over the axes of the nest that wrote the element."""
    if not isinstance(read, Load) or read.buffer != writer.buffer:
        return frozenset()
    pairs = zip(read.indices, writer.indices, strict=True)
    mapping = {index: source for index, source in pairs if isinstance(index, Axis)}
    return frozenset(substitute(c, mapping) for c in read.guard if axes_of(c) <= set(mapping))
