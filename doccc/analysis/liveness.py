"""What an imperative program reads and writes, and what is known at each place in it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass

from doccc.analysis.facts import Facts
from doccc.ir.addressing import NEVER, Guard, dims_in, extents, volume
from doccc.ir.expr import Apply, Expr, Gather, Holds, Load
from doccc.ir.imperative import Body, For, If, Let, Statement, walk
from doccc.ir.index import Dim, Index
from doccc.ir.nests import Nest
from doccc.ir.operations import CHECKS, Op
from doccc.ir.transform import result_of
from doccc.ir.traversal import accesses, indices_in, postorder


def value_of(statement: Statement) -> Expr | None:
    """What the statement itself evaluates, apart from any statements inside it."""
    if isinstance(statement, For):
        return statement.condition[()] if statement.condition else None
    if isinstance(statement, If):
        return statement.condition
    return statement.value if isinstance(statement, Nest | Let) else None


def reads_of(statement: Statement) -> tuple[Load | Gather, ...]:
    if isinstance(statement, Nest):
        return (
            (*statement.reads, *accesses(result_of(statement))) if statement.accumulates else statement.reads
        )
    value = value_of(statement)
    return accesses(value) if value else ()


def nests_of(body: Iterable[Statement]) -> Iterator[Nest]:
    return (statement for statement in walk(body) if isinstance(statement, Nest))


def names_read(body: Iterable[Statement]) -> set[str]:
    return {read.buffer.name for statement in walk(body) for read in reads_of(statement)}


def names_written(body: Iterable[Statement]) -> set[str]:
    return {nest.buffer.name for nest in nests_of(body)}


def names_used(body: Body) -> set[str]:
    return names_read(body) | names_written(body)


def dims_used(body: Iterable[Statement]) -> set[Dim]:
    return set(dims_in(*(index for statement in walk(body) for index in _indices_of(statement))))


def _indices_of(statement: Statement) -> Iterator[Index]:
    if isinstance(statement, For):
        yield statement.count
    if isinstance(statement, Nest):
        yield from (*statement.indices, *statement.buffer.shape, *extents(statement.all_axes))
    for node in postorder(value) if (value := value_of(statement)) else ():
        yield from indices_in(node)
        if isinstance(node, Load | Gather):
            yield from node.buffer.shape
        if isinstance(node, Gather):
            yield from (node.step, node.limit)


def is_allocation(statement: Statement) -> bool:
    return isinstance(statement, Nest) and statement.guard == NEVER


def has_check(nest: Nest) -> bool:
    """Such a nest must run even if nothing reads its result."""
    return any(isinstance(node, Apply) and node.op in CHECKS for node in postorder(nest.value))


def fills(nest: Nest) -> bool:
    """Whether nothing is left of what its buffer held. Only a scatter's points can store at one element."""
    return not nest.scatter and volume(nest.axes) == nest.buffer.size


def live_before(body: Iterable[Statement], live_after: Set[str] = frozenset()) -> frozenset[str]:
    """The buffers whose present values may be read, in the body or after it."""
    live = frozenset(live_after)
    for statement in reversed(tuple(body)):
        if isinstance(statement, Nest) and fills(statement):
            live -= {statement.buffer.name}
        elif isinstance(statement, If):
            live = live_before(statement.then, live) | live_before(statement.otherwise, live)
        elif isinstance(statement, For):
            live |= live_before(statement.body)
        live |= {read.buffer.name for read in reads_of(statement)}
    return live


def guard_implied(condition: Expr, outcome: bool) -> Guard:
    """What holds of the dimensions where the condition has that outcome."""
    match condition:
        case Holds(guard) if outcome:
            return guard
        case Holds((only,)):
            return (-1 - only,)
        case Apply(Op.NOT, (operand,)):
            return guard_implied(operand, not outcome)
        case Apply(op, (first, second)) if op is (Op.AND if outcome else Op.OR):
            return guard_implied(first, outcome) + guard_implied(second, outcome)
    return ()


@dataclass(frozen=True)
class Place:
    """The `facts` that hold at a statement or a body, and the buffers that are `live` after it."""

    facts: Facts
    live: frozenset[str]

    def of_each(self, body: Body) -> list[Place]:
        """The places of the statements of a body that is at this one."""
        places, live = [], self.live
        for statement in reversed(body):
            places.append(Place(self.facts, live))
            live = live_before([statement], live)
        return places[::-1]

    def inside(self, loop: For) -> Place:
        """The next iteration may follow the body, too."""
        return Place(self.facts.given(loop.count - 1 - loop.counter), live_before([loop], self.live))

    def in_arm(self, branch: If, outcome: bool) -> Place:
        return Place(self.facts.given(*guard_implied(branch.condition, outcome)), self.live)

    def of_bodies(self, statement: Statement) -> list[Place]:
        """The places of a loop's body, or of a branch's arms."""
        if isinstance(statement, If):
            return [self.in_arm(statement, True), self.in_arm(statement, False)]
        return [self.inside(statement)] if isinstance(statement, For) else []

    def private_to(self, loop: For) -> set[str]:
        """The buffers that pass no value into the loop, out of it, or from one iteration to the next."""
        return names_written(loop.body) - self.inside(loop).live
