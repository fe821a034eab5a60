"""Finds where a region's results depend on its anchor's sums. Elsewhere a recipe may skip those."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from doccc.ir.addressing import Guard, guard_of
from doccc.ir.expr import Apply, Expr, Holds, Load
from doccc.ir.index import Index, axes_of
from doccc.ir.operations import Op
from doccc.ir.program import Region
from doccc.ir.transform import may_fault
from doccc.ir.traversal import postorder

Conditions = frozenset[Index]


def needed_where(region: Region) -> Guard:
    """Outside this guard, no result of the region depends on its first nest."""
    if not may_skip_sums(region):
        return ()
    needs: defaultdict[str, list[Conditions]] = defaultdict(list)
    for nest in reversed(region.nests[1:]):
        own = common_conditions(needs[nest.buffer.name]) if nest.buffer.is_private else frozenset()
        for read, conditions in _reads_under_conditions(nest.value, own):
            needs[read.buffer.name].append(conditions)
    first = region.nests[0]
    conditions = common_conditions(needs[first.buffer.name]) if first.buffer.is_private else frozenset()
    return guard_of(condition for condition in conditions if axes_of(condition) <= set(first.axes))


def may_skip_sums(region: Region) -> bool:
    """What is computed from a skipped sum is thrown away, but it must not fault or reach a neighbour."""
    return not (region.attention or region.row_axes or any(map(may_fault, region.nests)))


def common_conditions(sets: Iterable[Conditions]) -> Conditions:
    first, *others = list(sets) or [frozenset()]
    return first.intersection(*others)


def _reads_under_conditions(value: Expr, outer: Conditions) -> Iterator[tuple[Load, Conditions]]:
    """Each load, and what holds wherever `value` depends on it."""
    uses: defaultdict[Expr, list[Conditions]] = defaultdict(list, {value: [outer]})
    for node in reversed(postorder(value)):
        conditions = common_conditions(uses[node])
        if isinstance(node, Load):
            yield node, conditions.union(node.guard)
        for position, operand in enumerate(node.operands):
            uses[operand].append(conditions.union(_choice_of(node) if position == 1 else ()))


def _choice_of(node: Expr) -> Sequence[Index]:
    """The guard under which a choice takes its first value."""
    is_choice = isinstance(node, Apply) and node.op is Op.WHERE
    return node.operands[0].guard if is_choice and isinstance(node.operands[0], Holds) else ()
