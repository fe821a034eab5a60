"""Proves things about indices from the inequalities that hold at a place, such as `j < i` inside a loop.

The index algebra knows only each atom's own range. Here a claim is proved by showing that its negation has no
solution, with Fourier-Motzkin elimination. Each step rounds to integers, which includes the GCD test. A
product of atoms is one more unknown, and a minimum or a maximum is tried as each of its operands in turn.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from doccc.ir.index import (
    Atom,
    Axis,
    Binary,
    Dim,
    Index,
    Maximum,
    Minimum,
    Monomial,
    Quotient,
    Remainder,
    bounds,
    is_nonnegative,
    maximum,
    minimum,
    product,
    terms_of,
    total,
    upper,
)

# Past these, a question is given up as unknown.
_MOST_INEQUALITIES = 400
_MOST_CASE_SPLITS = 6

_MOST_SLACK = 4  # by which a simpler size's bound may exceed the size's own

_Row = tuple[int, ...]
"""The coefficients of the unknowns in one inequality."""


@dataclass(frozen=True)
class Facts:
    """Each of the `conditions` is at least zero. An axis in a question lies below its extent."""

    conditions: frozenset[Index] = frozenset()

    def given(self, *conditions: Index) -> Facts:
        return Facts(self.conditions | {c for c in conditions if bounds(c)[0] < 0})

    def allows(self, *conditions: Index) -> bool:
        """False if the conditions cannot all be at least zero at once. True means that they may."""
        if any(bounds(condition)[1] < 0 for condition in conditions):
            return False
        return _may_hold(_connected(conditions, self.conditions))

    def proves(self, *conditions: Index) -> bool:
        """Whether each is at least zero. False means unknown."""
        return all(is_nonnegative(condition) or not self.allows(-1 - condition) for condition in conditions)

    def bounds(self, index: Index) -> tuple[int, int]:
        """The narrowest inclusive interval that can be proved."""
        low, high = bounds(index)
        values = range(low, high)
        least = low + bisect_left(values, True, key=lambda value: self.allows(value - index))
        most = low + bisect_left(values, True, key=lambda value: self.proves(value - index))
        return least, max(most, least)

    def simplified(self, index: Index) -> Index:
        """The index without the extremes, quotients and remainders whose outcome is known."""
        terms = terms_of(index)
        if not any(isinstance(atom, Binary) for monomial in terms for atom in monomial):
            return index
        return total(scale * product(map(self._simplified_atom, atoms)) for atoms, scale in terms.items())

    def simplified_size(self, size: Index, most: int | None = None) -> Index:
        """Room is set aside by a size's own bounds, with no facts, so it keeps a clamp that those need.

        `most` is a bound that it is known to keep to, if its own is not the best.
        """
        simple, most = self.simplified(size), upper(size) if most is None else most
        return minimum(simple, most) if upper(simple) > _MOST_SLACK * max(most, 1) else simple

    def _simplified_atom(self, atom: Atom) -> Index:
        if not isinstance(atom, Binary):
            return atom
        left, right = self.simplified(atom.left), self.simplified(atom.right)
        if isinstance(atom, Minimum | Maximum):
            for lower, higher in ((left, right), (right, left)):
                if self.proves(higher - lower):
                    return lower if isinstance(atom, Minimum) else higher
            return minimum(left, right) if isinstance(atom, Minimum) else maximum(left, right)
        for quotient in (0, -1):
            rest = left - quotient * right
            if self.proves(rest, right - 1 - rest):
                return quotient if isinstance(atom, Quotient) else rest
        return left // right if isinstance(atom, Quotient) else left % right


@lru_cache(maxsize=1 << 14)
def _variables(index: Index) -> frozenset[Atom]:
    """Its axes and dimensions, and those in the extents of its axes."""
    if isinstance(index, int):
        return frozenset()
    if isinstance(index, Axis | Dim):
        return frozenset((index,)) | _variables(index.extent if isinstance(index, Axis) else 0)
    return frozenset().union(*map(_variables, index.operands))


def _connected(question: Iterable[Index], facts: Iterable[Index]) -> frozenset[Index]:
    """The question, with those facts that bear on it."""
    chosen, others = set(question), set(facts)
    variables = frozenset[Atom]().union(*map(_variables, chosen))
    while found := {fact for fact in others if not variables.isdisjoint(_variables(fact))}:
        chosen |= found
        others -= found
        variables = variables.union(*map(_variables, found))
    return frozenset(chosen)


@lru_cache(maxsize=1 << 16)
def _may_hold(conditions: frozenset[Index]) -> bool:
    system = sorted(conditions, key=str)
    unknowns: dict[Monomial, None] = {}
    for condition in system:  # It grows by what each new unknown means.
        for monomial in terms_of(condition):
            if monomial and monomial not in unknowns:
                unknowns[monomial] = None
                system += _meaning(monomial)
    extremes = [atoms[0] for atoms in unknowns if len(atoms) == 1 and isinstance(atoms[0], Minimum | Maximum)]
    return _holds_in_some_case(system, list(unknowns), extremes[:_MOST_CASE_SPLITS])


def _meaning(monomial: Monomial) -> Iterator[Index]:
    """Inequalities that the unknown meets. That an extreme equals one of its operands is no inequality."""
    unknown = product(monomial)
    low, high = bounds(unknown)
    yield from (unknown - low, high - unknown)
    match monomial:
        case (Axis(extent=extent),):
            yield extent - 1 - unknown
        case (Minimum(left=left, right=right),):
            yield from (left - unknown, right - unknown)
        case (Maximum(left=left, right=right),):
            yield from (unknown - left, unknown - right)
        case (Quotient(left=left, right=int(divisor)),):
            yield from (left - unknown * divisor, unknown * divisor + divisor - 1 - left)
        case (Remainder(left=left, right=int(divisor)),):
            whole = left // divisor * divisor
            yield from (left - whole - unknown, unknown + whole - left)
        case (Remainder(right=divisor),) if is_nonnegative(divisor - 1):
            yield divisor - 1 - unknown


def _holds_in_some_case(
    system: list[Index], unknowns: Sequence[Monomial], extremes: Sequence[Binary]
) -> bool:
    if not _has_solution(system, unknowns):
        return False
    if not extremes:
        return True
    extreme, *others = extremes
    sign = 1 if isinstance(extreme, Minimum) else -1
    cases = ([*system, sign * (extreme - operand)] for operand in extreme.operands)
    return any(_holds_in_some_case(case, unknowns, others) for case in cases)


def _has_solution(system: Iterable[Index], unknowns: Sequence[Monomial]) -> bool:
    """`rows` holds each inequality's constant."""
    rows: dict[_Row, int] = {}
    for terms in map(terms_of, system):
        if not _add(rows, tuple(terms.get(unknown, 0) for unknown in unknowns), terms.get((), 0)):
            return False
    while rows and len(rows) <= _MOST_INEQUALITIES:
        column = _cheapest_column(rows)
        below = [(row, constant) for row, constant in rows.items() if row[column] > 0]
        above = [(row, constant) for row, constant in rows.items() if row[column] < 0]
        rows = {row: constant for row, constant in rows.items() if not row[column]}
        for floor, first in below:
            for ceiling, second in above:
                a, b = -ceiling[column], floor[column]
                combined = tuple([a * x + b * y for x, y in zip(floor, ceiling, strict=True)])
                if not _add(rows, combined, a * first + b * second):
                    return False
    return True


def _add(rows: dict[_Row, int], row: _Row, constant: int) -> bool:
    """Adds the inequality in lowest terms. False if it has no unknowns, and fails."""
    divisor = math.gcd(*row)
    if not divisor:
        return constant >= 0
    if divisor > 1:
        row, constant = tuple(x // divisor for x in row), constant // divisor
    rows[row] = min(constant, rows.get(row, constant))
    return True


def _cheapest_column(rows: Iterable[_Row]) -> int:
    """An unknown with coefficients of one goes first, as that loses no rounding. Then the fewest pairs."""
    costs = {}
    for number, column in enumerate(zip(*rows, strict=True)):
        counts = Counter(column)
        below = sum(count for value, count in counts.items() if value > 0)
        above = sum(count for value, count in counts.items() if value < 0)
        if below or above:
            costs[number] = (min(max(counts), -min(counts)) > 1, below * above - below - above)
    return min(costs, key=costs.__getitem__)
