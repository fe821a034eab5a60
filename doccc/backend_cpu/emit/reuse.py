"""Finds what a step can leave out, because its thread's previous step left the same results in scratch."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from doccc.ir.index import Axis, Binary, Index, axes_of, substitute, terms_of, upper
from doccc.ir.program import Loop, Region, Stmt
from doccc.ir.transform import indices_of


def shared_start(loop: Loop) -> tuple[Stmt, ...]:
    """The leading statements that only fill locals, and fill them alike in neighbouring steps."""
    step = loop.axis

    def repeats(statement: Stmt) -> bool:
        keys = keys_of([statement], step)
        is_alike = all(substitute(key, {step: 0}) == substitute(key, {step: 1}) for key in keys)
        return is_alike and not _has_flag(statement)

    count = len(list(takewhile(repeats, loop.body))) if upper(step.extent) > 1 else 0
    while count and not _is_kept(loop.body[:count], loop.body[count:]):
        count -= 1
    return loop.body[:count]


def _has_flag(statement: Stmt) -> bool:
    """Whether the data decide what the statement does."""
    return isinstance(statement, Loop) and (bool(statement.only_if) or any(map(_has_flag, statement.body)))


def keys_of(statements: Sequence[Stmt], step: Axis) -> list[Index]:
    """The indices through which the statements depend on the step."""
    indices = (index for nest in Region(tuple(statements)).nests for index in indices_of(nest))
    return list(dict.fromkeys(key for index in indices for key in _keys(index, step)))


def _keys(index: Index, step: Axis) -> Iterator[Index]:
    for atom in (atom for monomial in terms_of(index) for atom in monomial):
        if axes_of(atom) == {step}:
            yield atom
        elif isinstance(atom, Binary):
            yield from (key for operand in atom.operands for key in _keys(operand, step))


def _is_kept(start: tuple[Stmt, ...], rest: tuple[Stmt, ...]) -> bool:
    """Whether `start` fills only locals, which `rest` leaves as they are."""
    changed = {nest.buffer.name for nest in Region(rest).nests}
    return all(nest.buffer.is_private and nest.buffer.name not in changed for nest in Region(start).nests)
