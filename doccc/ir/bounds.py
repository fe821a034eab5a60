"""Searches for a point at which an index is negative although its guard holds."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from doccc.ir.addressing import Guard, dims_in, evaluate, stride
from doccc.ir.index import Atom, Axis, Dim, Index, axes_of, extreme, product, terms_of, total

_SAMPLES = 1 << 14


@dataclass(frozen=True)
class _Part:
    """Some of an index's terms and of its guard's conditions, which share no axis with the others."""

    axes: frozenset[Axis]
    terms: tuple[Index, ...] = ()
    guard: Guard = ()


def can_be_negative(index: Index, guard: Guard, sizes: Mapping[Dim, int], most_points: int) -> bool | None:
    """None if there are too many points to try them all, and a sample of them holds no fault."""
    least, is_exact = 0, True
    for part in _independent_parts(index, guard):
        found, are_all = _least(part, tuple(sizes.items()), most_points)
        if found is None:
            return False if are_all else None
        least += found
        is_exact &= are_all
    return True if least < 0 else False if is_exact else None


@lru_cache(maxsize=4096)
def extreme_sizes(dims: tuple[Dim, ...], limits: Guard = ()) -> tuple[Mapping[Dim, int], ...]:
    """The largest sizes and the smallest. Where `limits` bound a sum, each term is largest in turn."""
    joined = dims_in(*limits)
    smallest = {dim: dim.low for dim in (*dims, *joined)}
    found = []
    for order in itertools.permutations(joined):
        sizes = smallest | {dim: dim.high for dim in dims if dim not in joined}
        for dim in order:
            sizes[dim] = _largest_within(limits, dim, sizes)
        found.append(sizes)
    return (*found, smallest) if smallest else (smallest,)


def _largest_within(limits: Guard, dim: Dim, sizes: Mapping[Dim, int]) -> int:
    def is_too_large(size: int) -> bool:
        values: dict[Atom, Any] = dict([*sizes.items(), (dim, size)])
        return any(evaluate(limit, values) < 0 for limit in limits)

    return dim.low + bisect_left(range(dim.low + 1, dim.high + 1), True, key=is_too_large)


@lru_cache(maxsize=4096)  # a program's layers, and a region's accesses, share most of their parts
def _least(part: _Part, sizes: tuple[tuple[Dim, int], ...], most_points: int) -> tuple[int | None, bool]:
    """The least value found where the part's guard holds, if any; and whether all points were tried."""
    values: dict[Atom, Any] = dict(sizes)
    axes = sorted(part.axes, key=str)
    # A loop's extent may depend on the loops around it. Its longest run is tried.
    extents = [int(evaluate(extreme(axis.extent, highest=True), values)) for axis in axes]
    if min(extents, default=1) <= 0:
        return None, True
    positions, are_all = _positions(part, axes, extents, most_points)
    values.update(zip(axes, positions, strict=True))
    found, *conditions = np.broadcast_arrays(*(evaluate(i, values) for i in (total(part.terms), *part.guard)))
    found = found[np.all([condition >= 0 for condition in conditions], axis=0)] if conditions else found
    return int(found.min()) if found.size else None, are_all


def _independent_parts(index: Index, guard: Guard) -> list[_Part]:
    """The index is least where each part is, so the parts can be searched one at a time."""
    terms = (coefficient * product(monomial) for monomial, coefficient in terms_of(index).items())
    pieces = [_Part(axes_of(term), terms=(term,)) for term in terms]
    pieces += [_Part(axes_of(condition), guard=(condition,)) for condition in guard]
    parts: list[_Part] = []
    for piece in pieces:
        for other in [other for other in parts if other.axes & piece.axes]:
            parts.remove(other)
            piece = _Part(piece.axes | other.axes, piece.terms + other.terms, piece.guard + other.guard)
        parts.append(piece)
    return parts


def _positions(
    part: _Part, axes: Sequence[Axis], extents: Sequence[int], most_points: int
) -> tuple[Sequence[Any], bool]:
    """The values to try for each axis, and whether the least of the part is sure to be among them."""
    if len(axes) == 1 and not part.guard and stride(total(part.terms), axes[0]) is not None:
        return [np.array([0, extents[0] - 1])], True
    if math.prod(extents) <= most_points:
        return np.indices(extents, sparse=True), True
    # Faults gather at the ends of the axes, so half of the draws land there.
    random = np.random.default_rng(0)
    return [random.integers(-n // 2, n + n // 2, _SAMPLES).clip(0, n - 1) for n in extents], False
