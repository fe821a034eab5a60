"""Cuts a region of reductions into stages, for where no one worker can see all the terms of a result.

A normalization becomes its sums, any further sums that need those, and a last pass over its elements. The
stages pass their results through memory, and each one computes the elements that it needs again.
"""

from collections.abc import Iterator, Sequence, Set

from doccc.ir.expr import Buffer, Expr
from doccc.ir.index import Axis
from doccc.ir.nests import Nest
from doccc.ir.program import Region
from doccc.ir.transform import map_loads, result_of
from doccc.schedule.delegation import into_memory


def in_stages(region: Region, reduced: Set[Axis]) -> Iterator[Region]:
    """Each stage is some reductions that need none of each other, and then the maps of their results.

    The last may instead be the maps that store the elements, which are those that range over `reduced`.
    """
    stages: list[list[Nest]] = [[]]
    elements: dict[Buffer, Expr] = {}
    stores = []
    for original in region.nests:
        nest = _reading(original, elements)
        if reduced.isdisjoint(nest.axes):
            if nest.over and _reads_any(nest, stages[-1]):
                stages.append([])
            stages[-1].append(nest)
        elif nest.buffer.is_private:
            elements[nest.buffer] = nest.value
        else:
            stores.append(nest)
    stages = [sorted(stage, key=lambda nest: not nest.over) for stage in (*stages, stores) if stage]

    kept: dict[Buffer, Expr] = {}
    for number, stage in enumerate(stages):
        later = [nest for other in stages[number + 1 :] for nest in other]
        needed = [nest for nest in stage if any(_reads_any(reader, [nest]) for reader in later)]
        copies = {nest.buffer: into_memory(f"{nest.buffer.name}_kept", nest) for nest in needed}
        yield Region((*(_reading(nest, kept) for nest in stage), *copies.values()))
        kept |= {buffer: result_of(copy) for buffer, copy in copies.items()}


def _reads_any(nest: Nest, others: Sequence[Nest]) -> bool:
    return any(read.buffer == other.buffer for read in nest.reads for other in others)


def _reading(nest: Nest, values: dict[Buffer, Expr]) -> Nest:
    """With these values in place of locals, which a region reads only at the indices where it fills them."""
    return map_loads(nest, lambda read: values.get(read.buffer, read))
