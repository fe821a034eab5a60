"""What a program needs of its dimensions besides their ranges. Each call is checked against it.

No pass may rely on a condition: a kernel must be safe at every size in the ranges, since the tuner runs it
alone. Only a cache's capacity follows from them, and the tuner gives its kernels a larger one.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from doccc.errors import InputError
from doccc.ir.addressing import dims_in, evaluate
from doccc.ir.expr import Apply, Const, Expr, Holds, IndexValue
from doccc.ir.index import Atom, Dim, Index, upper
from doccc.ir.operations import compute
from doccc.ir.traversal import indices_in, postorder
from doccc.ir.types import Array

_MOST_POINTS = 1 << 20  # that a search tries at once


@dataclass(frozen=True)
class Condition:
    """`test` is a bool that reads only the caller's dimensions, and cannot fault. `text` is for the user."""

    test: Expr
    text: str

    @cached_property
    def dims(self) -> tuple[Dim, ...]:
        return dims_in(*(index for node in postorder(self.test) for index in indices_in(node)))

    def holds_at(self, sizes: Mapping[Atom, Any]) -> Array:
        """The sizes are integers, or arrays that broadcast."""
        values: dict[Expr, Array] = {}
        for node in postorder(self.test):
            match node:
                case Const():
                    values[node] = np.asarray(node.value, node.dtype.numpy)
                case IndexValue():
                    values[node] = np.asarray(evaluate(node.index, sizes), np.int64)
                case Holds():
                    margins = np.broadcast_arrays(*(evaluate(index, sizes) for index in node.guard))
                    values[node] = np.asarray(np.min(margins, axis=0) >= 0)
                case Apply():
                    values[node] = compute(node.op, [values[x] for x in node.operands], node.dtype)
        return values[self.test]

    @property
    def always_holds(self) -> bool:
        """False also where there are too many sizes to try."""
        if math.prod(map(_count, self.dims)) > _MOST_POINTS:
            return False
        return bool(self.holds_at(_grid({dim: _first_sizes(dim) for dim in self.dims})).all())


def largest_allowed(size: Index, conditions: Iterable[Condition]) -> int:
    """A bound on `size` in the calls that pass. They have no negative margin, so adding one keeps a bound."""
    tests = (condition.test for condition in conditions)
    margins = (margin for test in tests if isinstance(test, Holds) for margin in test.guard)
    return min(upper(size + margin) for margin in (0, *margins))


def passing_sizes(conditions: Sequence[Condition]) -> dict[Dim, int]:
    """Small sizes at which all the conditions hold. Conditions that no size can pass are refused.

    The search is whole unless the ranges are vast. If it is cut short and finds nothing, it gives no sizes.
    """
    candidates = {dim: _first_sizes(dim) for condition in conditions for dim in condition.dims}
    is_whole = all(_count(dim) <= _MOST_POINTS for dim in candidates)
    for condition in conditions:
        if len(condition.dims) == 1:
            (dim,) = condition.dims
            candidates[dim] = candidates[dim][condition.holds_at({dim: candidates[dim]})]
            if not candidates[dim].size:
                return _none_passes(condition, is_whole)

    # Of the dimensions that conditions join, every combination of their first candidates is tried.
    others = [condition for condition in conditions if len(condition.dims) != 1]
    joined = {dim: candidates[dim] for condition in others for dim in condition.dims}
    while math.prod(map(len, joined.values())) > _MOST_POINTS:
        longest = max(joined, key=lambda dim: len(joined[dim]))
        joined[longest], is_whole = joined[longest][: len(joined[longest]) // 2], False
    passes = np.ones([len(sizes) for sizes in joined.values()], bool)
    for condition in others:
        passes &= condition.holds_at(_grid(joined))
        if not passes.any():
            return _none_passes(condition, is_whole)
    first = dict(zip(joined, np.unravel_index(passes.argmax(), passes.shape), strict=True))
    return {dim: int(sizes[first.get(dim, 0)]) for dim, sizes in candidates.items()}


def _none_passes(condition: Condition, is_certain: bool) -> dict[Dim, int]:
    if is_certain:
        ranges = " and ".join(f"{dim.name} in {dim.low}..{dim.high}" for dim in condition.dims)
        raise InputError(f"no call could pass with {ranges or 'the sizes that were given'}: {condition.text}")
    return {}


def _count(dim: Dim) -> int:
    return dim.high - dim.low + 1


def _first_sizes(dim: Dim) -> Array:
    """In rising order, but with an empty size last, since it makes a poor example."""
    sizes = np.arange(dim.low, dim.low + min(_count(dim), _MOST_POINTS))
    return np.roll(sizes, -1) if dim.low == 0 else sizes


def _grid(sizes: Mapping[Dim, Array]) -> dict[Atom, Any]:
    return dict(zip(sizes, np.ix_(*sizes.values()), strict=True))
