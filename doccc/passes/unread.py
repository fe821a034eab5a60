"""Finds the sums of a product that nothing reads, such as those above a mask's diagonal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from doccc.ir.addressing import Guard, guard_of
from doccc.ir.expr import Apply, Expr, Gather, Holds, Load, holds, where
from doccc.ir.index import Axis, Index, axes_of, substitute
from doccc.ir.operations import Op
from doccc.ir.program import Nest, Program, Region
from doccc.ir.transform import may_fault
from doccc.ir.traversal import postorder

Conditions = frozenset[Index]


def mask_unread(program: Program) -> Program:
    """A product that is read only under a guard stores zero elsewhere, and so needs no sum there."""
    reads: defaultdict[str, list[Load | Gather]] = defaultdict(list)
    for read in (read for nest in program.nests for read in nest.reads):
        reads[read.buffer.name].append(read)

    def masked(region: Region) -> Region:
        found = region.contraction
        if not found or not _may_skip(region):
            return region
        nests = list(region.nests)
        for position, nest in enumerate(nests):
            if nest.over or nest.buffer.is_private or nest.buffer.name in program.signature.storages:
                continue
            shared = _common(_conditions_at_source(read, nest) for read in reads[nest.buffer.name])
            # A condition on rows or columns alone only trims an edge.
            if guard := [c for c in shared if all(map(axes_of(c).intersection, (found.rows, found.columns)))]:
                nests[position] = replace(nest, value=where(holds(guard), nest.value, 0))
        return replace(region, body=tuple(nests))

    return replace(program, regions=tuple(map(masked, program.regions)))


def needed_where(region: Region) -> Guard:
    """Outside this guard, no result of the region depends on its first nest."""
    if not _may_skip(region):
        return ()
    needs: defaultdict[str, list[Conditions]] = defaultdict(list)
    for nest in reversed(region.nests[1:]):
        own = _common(needs[nest.buffer.name]) if nest.buffer.is_private else frozenset()
        for read, conditions in _reads_under_conditions(nest.value, own):
            needs[read.buffer.name].append(conditions)
    first = region.nests[0]
    conditions = _common(needs[first.buffer.name]) if first.buffer.is_private else frozenset()
    return guard_of(condition for condition in conditions if axes_of(condition) <= set(first.axes))


def _may_skip(region: Region) -> bool:
    """What is computed from a skipped sum is thrown away, but it must not fault or reach a neighbour."""
    return not (region.attention or region.row_axes or any(map(may_fault, region.nests)))


def _common(sets: Iterable[Conditions]) -> Conditions:
    first, *others = list(sets) or [frozenset()]
    return first.intersection(*others)


def _conditions_at_source(read: Load | Gather, writer: Nest) -> Conditions:
    """A read's conditions, over the axes of the nest that wrote the element."""
    if not isinstance(read, Load) or read.buffer != writer.buffer:
        return frozenset()
    pairs = zip(read.indices, writer.indices, strict=True)
    mapping = {index: source for index, source in pairs if isinstance(index, Axis)}
    return frozenset(substitute(c, mapping) for c in read.guard if axes_of(c) <= set(mapping))


def _reads_under_conditions(value: Expr, outer: Conditions) -> Iterator[tuple[Load, Conditions]]:
    """Each load, and what holds wherever `value` depends on it."""
    uses: defaultdict[Expr, list[Conditions]] = defaultdict(list, {value: [outer]})
    for node in reversed(postorder(value)):
        conditions = _common(uses[node])
        if isinstance(node, Load):
            yield node, conditions.union(node.guard)
        for position, operand in enumerate(node.operands):
            uses[operand].append(conditions.union(_choice_of(node) if position == 1 else ()))


def _choice_of(node: Expr) -> Sequence[Index]:
    """The guard under which a choice takes its first value."""
    is_choice = isinstance(node, Apply) and node.op is Op.WHERE
    return node.operands[0].guard if is_choice and isinstance(node.operands[0], Holds) else ()
