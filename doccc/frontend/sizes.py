"""Reasoning about sizes that may hold named dimensions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from doccc.errors import InputError
from doccc.ir.addressing import atoms_of, dims_in, evaluate
from doccc.ir.index import Atom, Binary, Dim, Index, is_nonnegative, maximum, minimum, terms_of, upper

Shape: TypeAlias = tuple[Index, ...]

_MOST_TRIALS = 1 << 22


class SizeMismatchError(InputError):
    """Two `sizes` that an operator needs to be equal are not."""

    sizes: tuple[Index, Index]
    is_conditional = False  # whether a branch may keep the operator from running


def equal(a: Index, b: Index) -> bool:
    """Whether two sizes agree at every value of the dimensions, however they are spelled."""
    difference = a - b
    if isinstance(difference, int):
        return difference == 0
    atoms = set(atoms_of(difference))
    divided = set(atoms_of(*(atom for atom in atoms if isinstance(atom, Binary))))
    # A polynomial that vanishes at more points than its degree vanishes everywhere.
    enough = max(map(len, terms_of(difference))) + 1
    trials = {
        dim: range(dim.low, dim.high + 1)[: None if dim in divided else enough]
        for dim in atoms
        if isinstance(dim, Dim)
    }
    if math.prod(map(len, trials.values())) > _MOST_TRIALS:
        return False
    grid: dict[Atom, Any] = dict(zip(trials, np.ix_(*trials.values()), strict=True))
    with np.errstate(all="ignore"):
        return not np.any(evaluate(difference, grid))


def mismatch(a: Index, b: Index) -> Index:
    """0 where two sizes agree and 1 where they differ. Wherever `a` is empty, it may be either."""
    if equal(a, b):
        return 0
    trials = {dim: range(dim.low, dim.high + 1) for dim in dims_in(a, b)}
    if math.prod(map(len, trials.values())) <= _MOST_TRIALS:
        grid: dict[Atom, Any] = dict(zip(trials, np.ix_(*trials.values()), strict=True))
        with np.errstate(all="ignore"):
            if not np.any((evaluate(a - b, grid) == 0) & (evaluate(a, grid) > 0)):
                return 1
    return minimum(maximum(a - b, b - a), 1)


def require_equal(a: Index, b: Index, complaint: str) -> None:
    if not equal(a, b):
        error = SizeMismatchError(complaint)
        error.sizes = (a, b)
        raise error


def same_shape(a: Sequence[Index], b: Sequence[Index]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def is_empty(shape: Iterable[Index]) -> bool:
    return any(upper(size) <= 0 for size in shape)


def or_empty(size: Index) -> Index:
    """`size`, or zero at dimensions so small that it would be negative."""
    require(upper(size) >= 0, f"the result would have the size {text(size)}")
    return maximum(size, 0)


def is_negative(index: Index) -> bool:
    """Whether `index` is below zero, which must not depend on the dimensions."""
    require(is_nonnegative(index) or is_nonnegative(-1 - index), f"the sign of {text(index)} is not fixed")
    return not is_nonnegative(index)


def fixed(size: Index) -> int:
    if not isinstance(size, int):
        raise InputError(f"this needs a fixed size, not {text(size)}; fix it with --dim NAME=N")
    return size


def broadcast(*shapes: Sequence[Index]) -> Shape:
    """NumPy's rule. A named dimension never stretches, even though it may be 1 at run time."""
    result: list[Index] = []
    for back in range(max(map(len, shapes)), 0, -1):
        first, *others = [s[-back] for s in shapes if len(s) >= back and s[-back] != 1] or [1]
        for other in (other for other in others if other != first):
            require_equal(first, other, f"the shapes {' and '.join(map(text, shapes))} do not broadcast")
        result.append(first)
    return tuple(result)


def axis_of(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    require(-rank <= axis < rank, f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def replaced(values: Sequence[Index], axis: int, *new: Index) -> Shape:
    """`values` with the one at `axis` replaced by any number of others."""
    return (*values[:axis], *new, *values[axis + 1 :])


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise InputError(complaint)


def text(value: Index | Sequence[Index]) -> str:
    """A size or a shape, for a message."""
    if isinstance(value, Sequence):
        return f"[{', '.join(map(text, value))}]"
    result = str(value)
    for dim in dims_in(value):
        result = result.replace(str(dim), dim.name)
    return result
