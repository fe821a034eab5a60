"""What a trace takes for granted. It starts with the weakest assumptions, and again with each new one."""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from doccc.analysis.facts import Facts
from doccc.ir.index import Dim, Index


class RetryError(Exception):
    """An assumption has been added, under which the function must be traced again."""


class Data:
    """The contents of an array, which nothing can make known at build time."""


DATA = Data()

Cause: TypeAlias = str | ast.AST | Data
"""Why a number is not known: it follows from the argument of this name, from this loop, or from data."""


@dataclass
class Assumptions:
    """A library serves only the calls whose numbers lie in `ranges`, and have the `fixed` values."""

    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    fixed: set[str] = field(default_factory=set)
    unrolled: set[ast.AST] = field(default_factory=set)
    peeled: set[ast.AST] = field(default_factory=set)  # loops whose first iteration is traced apart
    tracked: set[ast.AST] = field(default_factory=set)  # loops whose arrays have states, and no slots
    compacted: set[ast.AST] = field(default_factory=set)  # places where `x[mask]` makes its array at once

    def make_known(self, causes: Iterable[Cause]) -> None:
        """Starts again with these arguments fixed and these loops unrolled, unless data are among them."""
        causes = list(causes)
        names = {cause for cause in causes if isinstance(cause, str)}
        loops = {cause for cause in causes if isinstance(cause, ast.AST)}
        if DATA not in causes and not (names <= self.fixed and loops <= self.unrolled):
            self.fixed |= names
            self.unrolled |= loops
            raise RetryError

    def narrow(self, conditions: Iterable[Index], facts: Facts, examples: dict[Dim, int]) -> None:
        """Starts again with ranges in which the conditions hold, if they do for the example's integers.

        So `for i in range(n): x[i] = 0` needs no check in the library, and serves each n up to `len(x)`.
        """
        conditions = list(conditions)
        ranges = {dim: (value, value) for dim, value in examples.items()}

        def suffices(dim: Dim | None = None, start: int = 0, end: int = 0) -> bool:
            """With the range of `dim` from `start` to `end`, in either direction."""
            tried = ranges | ({dim: (min(start, end), max(start, end))} if dim else {})
            limits = (limit for each, (low, high) in tried.items() for limit in (each - low, high - each))
            return facts.given(*limits).proves(*conditions)

        if not (examples and suffices()):
            return
        for dim, value in examples.items():
            high = _farthest(value, dim.high, partial(suffices, dim, value))
            ranges[dim] = _farthest(value, dim.low, partial(suffices, dim, high)), high
        if narrowed := {dim.name: ends for dim, ends in ranges.items() if ends != (dim.low, dim.high)}:
            self.ranges |= narrowed
            self.fixed |= {name for name, (low, high) in narrowed.items() if low == high}
            raise RetryError


def _farthest(good: int, limit: int, holds: Callable[[int], bool]) -> int:
    """The nearest number to `limit` up to which `holds` is true, as it is at `good`."""
    if holds(limit):
        return limit
    bad = limit
    while abs(bad - good) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good
