"""The index algebra: integer polynomials over axes, named dimensions, quotients and remainders.

An index is canonical when built. A constant is a Python `int`, so static sizes need no ceremony, and
a lone atom is itself, so `indices == axes` asks whether an access is the identity. Division rounds
down, and divisors are positive and free of a nest's own axes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias, overload

from doccc.ir.interning import Interned

# Passes rebuild the same few indices many times over, and equal ones are one object.
_remembered = lru_cache(maxsize=1 << 14, typed=True)


class Symbolic(metaclass=Interned):
    """An index that is not a constant."""

    def __add__(self, other: Index) -> Index:
        return total((self, other))

    def __sub__(self, other: Index) -> Index:
        return total((self, -other))

    def __rsub__(self, other: Index) -> Index:
        return total((other, -self))

    def __mul__(self, other: Index) -> Index:
        return _multiply(self, other)

    def __neg__(self) -> Index:
        return _multiply(self, -1)

    def __floordiv__(self, other: Index) -> Index:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return _quotient(other, self)

    def __mod__(self, other: Index) -> Index:
        return _remainder(self, other)

    def __rmod__(self, other: Index) -> Index:
        return _remainder(other, self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return self.text

    @property
    def operands(self) -> tuple[Index, ...]:
        return ()

    @cached_property
    def text(self) -> str:
        return _text(self)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return _bounds(self)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset((self,)) if isinstance(self, Axis) else axes_of(*self.operands)


class Atom(Symbolic):
    """A factor of a monomial."""


Index: TypeAlias = int | Symbolic
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


@dataclass(frozen=True, eq=False, repr=False)
class Dim(Atom):
    """A size that the caller gives, from `low` to `high` inclusive. Its name is the user's text."""

    name: str
    low: int
    high: int


@dataclass(frozen=True, eq=False, repr=False)
class Axis(Atom):
    """A loop variable, from 0 up to but excluding `extent`."""

    name: str
    extent: Index


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Atom):
    left: Index
    right: Index

    @property
    def operands(self) -> tuple[Index, ...]:
        return (self.left, self.right)


class Quotient(Binary):
    """Build it with `//`."""


class Remainder(Binary):
    """Build it with `%`."""


class Minimum(Binary):
    """Build it with `minimum`."""


class Maximum(Binary):
    """Build it with `maximum`."""


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Symbolic):
    """Monomials with their coefficients, sorted, with the constant last."""

    terms: tuple[tuple[Monomial, int], ...]

    @property
    def operands(self) -> tuple[Index, ...]:
        return tuple(atom for monomial, _ in self.terms for atom in monomial)


def terms_of(index: Index) -> Terms:
    if isinstance(index, Sum):
        return dict(index.terms)
    if isinstance(index, Atom):
        return {(index,): 1}
    assert not isinstance(index, Symbolic)
    return {(): int(index)} if index else {}


def axes_of(*indices: Index) -> frozenset[Axis]:
    return frozenset().union(*(index.axes for index in indices if isinstance(index, Symbolic)))


def bounds(index: Index) -> tuple[int, int]:
    """An inclusive interval that holds every value of `index`."""
    return index.bounds if isinstance(index, Symbolic) else (index, index)


def upper(index: Index) -> int:
    return bounds(index)[1]


def total(indices: Iterable[Index]) -> Index:
    return _total(*indices)


@_remembered
def _total(*indices: Index) -> Index:
    terms: Terms = {}
    for index in indices:
        for monomial, coefficient in terms_of(index).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return _rejoin(terms)


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index
    return result


@overload
def ceil_div(size: int, divisor: int) -> int: ...
@overload
def ceil_div(size: Index, divisor: Index) -> Index: ...
def ceil_div(size: Index, divisor: Index) -> Index:
    return (size + divisor - 1) // divisor


def minimum(a: Index, b: Index) -> Index:
    return a if is_nonnegative(b - a) else b if is_nonnegative(a - b) else Minimum(*sorted((a, b), key=str))


def maximum(a: Index, b: Index) -> Index:
    return b if is_nonnegative(b - a) else a if is_nonnegative(a - b) else Maximum(*sorted((a, b), key=str))


@_remembered
def is_nonnegative(index: Index) -> bool:
    """Whether `index >= 0` can be proved. False means unknown."""
    if not isinstance(index, Symbolic):
        return index >= 0
    return index.bounds[0] >= 0 or (index.bounds[1] >= 0 and bounds(extreme(index, highest=False))[0] >= 0)


def substitute(
    index: Index, mapping: Mapping[Axis, Index] | Mapping[Dim, Index] | Mapping[Atom, Index]
) -> Index:
    """Replaces axes or dimensions, all at once."""
    if not isinstance(index, Symbolic):
        return index
    if isinstance(index, Sum):
        return total(c * product(substitute(atom, mapping) for atom in atoms) for atoms, c in index.terms)
    if isinstance(index, Binary):
        left, right = substitute(index.left, mapping), substitute(index.right, mapping)
        return index if (left, right) == index.operands else _BUILDERS[type(index)](left, right)
    return mapping.get(index, index)  # type: ignore[call-overload,no-any-return]


def split_multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """(q, r) with `index == q * divisor + r`, where q takes the terms that the divisor divides."""
    if len(terms_of(divisor)) != 1:
        return (1, 0) if index == divisor else (0, index)
    ((factors, scale),) = terms_of(divisor).items()
    whole: Terms = {}
    rest: Terms = {}
    for monomial, coefficient in terms_of(index).items():
        if not monomial and not factors:
            whole[()], rest[()] = divmod(coefficient, scale)
        elif coefficient % scale == 0 and not (factors and Counter(factors) - Counter(monomial)):
            others = (Counter(monomial) - Counter(factors)).elements() if factors else monomial
            whole[tuple(others)] = coefficient // scale
        else:
            rest[monomial] = coefficient
    return _from_terms(whole), _from_terms(rest)


def _from_terms(terms: Terms) -> Index:
    kept = [(monomial, coefficient) for monomial, coefficient in terms.items() if coefficient]
    if len(kept) > 1:
        kept.sort(key=lambda term: (not term[0], [atom.text for atom in term[0]]))
    match kept:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    return Sum(tuple(kept))


def _monomial(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.text))


@_remembered
def _multiply(a: Index, b: Index) -> Index:
    terms: Terms = {}
    for left, x in terms_of(a).items():
        for right, y in terms_of(b).items():
            monomial = _monomial(left + right) if left and right else left + right
            terms[monomial] = terms.get(monomial, 0) + x * y
    return _from_terms(terms)


def _rejoin(terms: Terms) -> Index:
    """Sums the terms, putting digits back together: x // n * n + x % n is x."""
    for monomial, coefficient in terms.items():
        for low in monomial:
            if not isinstance(low, Remainder) or not coefficient:
                continue
            scale = _from_terms({tuple(atom for atom in monomial if atom is not low): coefficient})
            carried = low.left // low.right
            joins: list[tuple[Index, Index]] = [(carried, low.left)]
            for high in (atom for other in terms for atom in other if isinstance(atom, Remainder)):
                if high.left == carried:
                    joins.append((high, low.left % (low.right * high.right)))
            for digit, joined in joins:
                wanted = terms_of(digit * low.right * scale)
                if wanted and monomial not in wanted and wanted.items() <= terms.items():
                    rest = {m: c for m, c in terms.items() if m != monomial and m not in wanted}
                    return _from_terms(rest) + joined * scale
    return _from_terms(terms)


def _is_digit(index: Index, base: Index) -> bool:
    return is_nonnegative(index) and is_nonnegative(base - 1 - index)


def _common_radix(index: Index, divisor: Index) -> tuple[Index, Index, Index] | None:
    """(g, high, low) with `index == high * g + low`, `0 <= low < g`, and g a proper factor of the divisor."""
    if len(terms_of(divisor)) != 1:
        return None
    ((factors, scale),) = terms_of(divisor).items()
    candidates = {
        _from_terms({tuple((Counter(factors) & Counter(monomial)).elements()): math.gcd(scale, coefficient)})
        for monomial, coefficient in terms_of(index).items()
        if monomial
    }
    for radix in sorted(candidates - {1, divisor}, key=lambda g: (-upper(g), str(g))):
        high, low = split_multiples(index, radix)
        if _is_digit(low, radix):
            return radix, high, low
    return None


def _fixed_quotient(index: Index, divisor: Index) -> int | None:
    if _is_digit(index, divisor):
        return 0
    low, high = _quotient_bounds(index, divisor)
    return low if low == high else None


@_remembered
def _quotient(index: Index, divisor: Index) -> Index:
    whole, rest = split_multiples(index, divisor)
    if (fixed := _fixed_quotient(rest, divisor)) is not None:
        return whole + fixed
    if digits := _common_radix(rest, divisor):
        radix, high, _ = digits
        return whole + high // (divisor // radix)
    if isinstance(rest, Quotient):
        return whole + rest.left // (rest.right * divisor)
    if isinstance(rest, Remainder) and split_multiples(rest.right, divisor)[1] == 0:
        return whole + rest.left // divisor % (rest.right // divisor)
    return whole + Quotient(rest, divisor)


@_remembered
def _remainder(index: Index, divisor: Index) -> Index:
    _, rest = split_multiples(index, divisor)
    if (fixed := _fixed_quotient(rest, divisor)) is not None:
        return rest - fixed * divisor
    if digits := _common_radix(rest, divisor):
        radix, high, low = digits
        return high % (divisor // radix) * radix + low
    if isinstance(rest, Remainder) and split_multiples(rest.right, divisor)[1] == 0:
        return rest.left % divisor
    return Remainder(rest, divisor)


_BUILDERS: dict[type[Binary], Callable[[Index, Index], Index]] = {
    Quotient: _quotient,
    Remainder: _remainder,
    Minimum: minimum,
    Maximum: maximum,
}


def extreme(index: Index, highest: bool, along: Axis | None = None) -> Index:
    """A bound that is free of axes, or else only of the axis `along`.

    Unlike `bounds`, it knows that an axis lies below its own extent.
    """

    def varies(*indices: Index) -> bool:
        return along in axes_of(*indices) if along else bool(axes_of(*indices))

    if not varies(index):
        return index
    match index:
        case Axis(extent=extent):
            return extreme(extent, highest, along) - 1 if highest else 0
        case Remainder(right=divisor):
            return extreme(divisor, highest, along) - 1 if highest else 0
        case Quotient(right=divisor) if varies(divisor):
            return bounds(index)[highest]
        case Quotient(left=left, right=divisor):
            return extreme(left, highest, along) // divisor
        case Minimum(left=left, right=right) | Maximum(left=left, right=right):
            return _BUILDERS[type(index)](extreme(left, highest, along), extreme(right, highest, along))
    parts: list[Index] = []
    for monomial, coefficient in terms_of(index).items():
        if len(monomial) > 1 and any(atom.bounds[0] < 0 for atom in monomial):
            parts.append(bounds(_from_terms({monomial: coefficient}))[highest])
        else:
            factors = (extreme(atom, highest == (coefficient > 0), along) for atom in monomial)
            parts.append(coefficient * product(factors))
    return total(parts)


def _quotient_bounds(index: Index, divisor: Index) -> tuple[int, int]:
    if isinstance(index, Axis) and isinstance(divisor, Symbolic):
        # An axis over a product of sizes, divided by some of them, stays under the product of the others.
        others, rest = split_multiples(index.extent, divisor)
        if rest == 0:
            return 0, max(upper(others) - 1, 0)
    corners = [n // max(d, 1) for n in bounds(index) for d in bounds(divisor)]
    return min(corners), max(corners)


def _bounds(index: Symbolic) -> tuple[int, int]:
    match index:
        case Dim(low=low, high=high):
            return low, high
        case Axis(extent=extent):
            return 0, max(upper(extent) - 1, 0)
        case Quotient(left=left, right=right):
            return _quotient_bounds(left, right)
        case Remainder(right=right):
            return 0, max(upper(right) - 1, 0)
        case Binary(left=left, right=right):
            pick = min if isinstance(index, Minimum) else max
            return pick(bounds(left)[0], bounds(right)[0]), pick(upper(left), upper(right))
    low = high = 0
    for monomial, coefficient in terms_of(index).items():
        corners = [coefficient]
        for atom in monomial:
            corners = [corner * bound for corner in corners for bound in atom.bounds]
        low, high = low + min(corners), high + max(corners)
    return low, high


def _text(index: Symbolic) -> str:
    def grouped(operand: Index) -> str:
        return f"({operand})" if isinstance(operand, Sum | Quotient | Remainder) else str(operand)

    match index:
        case Dim(name=name):
            return f"dim({name!r})"
        case Axis(name=name):
            return name
        case Quotient(left=left, right=right) | Remainder(left=left, right=right):
            return f"{grouped(left)} {'//' if isinstance(index, Quotient) else '%'} {grouped(right)}"
        case Binary(left=left, right=right):
            return f"{'min' if isinstance(index, Minimum) else 'max'}({left}, {right})"
    text = ""
    for monomial, coefficient in terms_of(index).items():
        factors = [grouped(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.append(str(abs(coefficient)))
        text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
    return text[3:] if text.startswith(" + ") else "-" + text[3:]
