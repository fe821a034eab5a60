"""Indices as addresses: row-major flattening, strides, guards and evaluation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from doccc.ir.index import (
    Atom,
    Axis,
    Binary,
    Dim,
    Index,
    Minimum,
    Quotient,
    Remainder,
    Sum,
    Symbolic,
    axes_of,
    is_nonnegative,
    product,
    terms_of,
    total,
    upper,
)

Guard: TypeAlias = tuple[Index, ...]
"""Holds where every one of its indices is at least zero. The empty guard always holds."""

NEVER: Guard = (-1,)


def guard_of(conditions: Iterable[Index]) -> Guard:
    """The canonical guard for `conditions`, without those that always hold."""
    open_conditions = {condition for condition in conditions if not is_nonnegative(condition)}
    if any(is_nonnegative(-1 - condition) for condition in open_conditions):
        return NEVER
    return tuple(sorted(open_conditions, key=str))


def within(indices: Sequence[Index], shape: Sequence[Index]) -> Guard:
    """The guard that `indices` lie inside `shape`."""
    return guard_of(c for i, size in zip(indices, shape, strict=True) for c in (i, size - 1 - i))


def extents(axes: Iterable[Axis]) -> tuple[Index, ...]:
    return tuple(axis.extent for axis in axes)


def volume(axes: Iterable[Axis]) -> Index:
    return product(extents(axes))


def ravel(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The row-major position of `indices` in `shape`."""
    position: Index = 0
    for index, size in zip(indices, shape, strict=True):
        position = position * size + index
    return position


def unravel(position: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The inverse of `ravel`. The first index is not wrapped, so a position past the end stays past it."""
    indices: list[Index] = []
    for size in reversed(shape[1:]):
        indices.append(position % size)
        position = position // size
    return (position, *reversed(indices)) if shape else ()


def atoms_of(*indices: Index) -> Iterator[Atom]:
    """Every atom in `indices`, at any depth, but not in the extents of axes."""
    for index in indices:
        if isinstance(index, Atom):
            yield index
        if isinstance(index, Symbolic):
            yield from atoms_of(*index.operands)


def dims_in(*indices: Index) -> tuple[Dim, ...]:
    """The named dimensions among the atoms, in the order of their first use."""
    return tuple(dict.fromkeys(atom for atom in atoms_of(*indices) if isinstance(atom, Dim)))


def stride(index: Index, axis: Axis) -> Index | None:
    """How much `index` grows with each step of `axis`; None if that is not the same everywhere."""
    parts: list[Index] = []
    for monomial, coefficient in terms_of(index).items():
        if axis in axes_of(*monomial):
            others = [atom for atom in monomial if atom is not axis]
            if len(others) != len(monomial) - 1 or axes_of(*others):
                return None
            parts.append(coefficient * product(others))
    return total(parts)


def mean_stride(index: Index, axis: Axis) -> float:
    """How far `index` moves on average with a step of `axis`, at the largest sizes. For heuristics."""
    # The other axes are halfway, since at its start an axis may be clamped or reflected.
    values: dict[Atom, Any] = {a: upper(a) if isinstance(a, Dim) else upper(a) // 2 for a in atoms_of(index)}
    last = max(upper(axis.extent) - 1, 1)
    return float(abs(evaluate(index, {**values, axis: last}) - evaluate(index, {**values, axis: 0}))) / last


def is_multiple(index: Index, factor: int) -> bool:
    """Whether every value of `index` is provably a multiple of `factor`."""
    return all(coefficient % factor == 0 for coefficient in terms_of(index).values())


def evaluate(index: Index, values: Mapping[Atom, Any]) -> Any:
    """The value of `index`, where its axes and dimensions are integers or arrays that broadcast."""
    if isinstance(index, Axis | Dim):
        return values[index]
    if isinstance(index, Sum):
        result = 0
        for monomial, term in index.terms:
            for atom in monomial:
                term = term * evaluate(atom, values)
            result = result + term
        return result
    if not isinstance(index, Binary):
        return index
    left, right = evaluate(index.left, values), evaluate(index.right, values)
    if isinstance(index, Quotient | Remainder) and isinstance(right, int) and right == 0:
        return 0  # A divisor is zero only where the result is empty, as for a roll of no elements.
    if isinstance(index, Quotient | Remainder) and isinstance(right, np.ndarray):
        right = np.maximum(right, 1)
    if isinstance(index, Quotient):
        return left // right
    if isinstance(index, Remainder):
        return left % right
    return np.minimum(left, right) if isinstance(index, Minimum) else np.maximum(left, right)
