"""The sizes of a dimension that a library serves, where those are not its whole range.

A U-Net's skip connections fit only if its input halves evenly at each level, and a user may ask for every
32nd size. Either way the valid sizes repeat with a period. The model is then imported with the dimension
rounded down to a valid size. So its shapes agree, and its kernels are safe, at every size in the range, and
a condition refuses the calls in which the rounding would change anything.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from doccc.ir.addressing import dims_in, evaluate
from doccc.ir.index import Atom, Dim, Index, maximum, minimum
from doccc.ir.types import Array

_MOST_TRIALS = 1 << 22
_LONGEST_PERIOD = 4096
_MOST_RUNS = 8  # of consecutive valid sizes in one period, each of which lengthens every index


@dataclass(frozen=True)
class ValidSizes:
    """Those of `dim` that leave one of `remainders` when divided by `period`. Both its ends are valid."""

    dim: Dim
    period: int
    remainders: tuple[int, ...]

    @staticmethod
    def among(dim: Dim, is_valid: Array) -> ValidSizes | None:
        """`is_valid` has a flag for each size. None unless several are valid, and in a simple pattern."""
        (valid,) = np.nonzero(is_valid)
        if len(valid) < 2:
            return None
        flags, low = is_valid[valid[0] : valid[-1] + 1], dim.low + int(valid[0])
        shifts = (int(shift) for shift in valid[1:] - valid[0] if shift <= _LONGEST_PERIOD)
        period = next((shift for shift in shifts if np.array_equal(flags[shift:], flags[:-shift])), None)
        if period is None:
            return None
        remainders = sorted((low + int(offset)) % period for offset in np.nonzero(flags[:period])[0])
        found = ValidSizes(Dim(dim.name, low, low + len(flags) - 1), period, tuple(remainders))
        return found if len(found._runs) <= _MOST_RUNS else None

    @cached_property
    def rounded(self) -> Index:
        """The largest valid size that is no larger than the dimension."""
        if self.period == 1:
            return self.dim
        origin = self._runs[0].start
        place = (self.dim - origin) % self.period + origin
        size = (self.dim - origin) // self.period * self.period + minimum(place, self._runs[0][-1])
        for before, run in pairwise(self._runs):
            is_reached = minimum(maximum(place - run.start + 1, 0), 1)
            size += is_reached * (run.start - before[-1]) + minimum(
                maximum(place - run.start, 0), len(run) - 1
            )
        return size

    @property
    def requirement(self) -> str:
        if self.remainders == (0,):
            return f"{self.dim.name} must be a multiple of {self.period}"
        *others, last = map(str, self.remainders)
        choices = f"{', '.join(others)} or {last}" if others else last
        return f"{self.dim.name} % {self.period} must be {choices}"

    @cached_property
    def _runs(self) -> list[range]:
        """One period's runs of consecutive valid sizes. The last may reach into the next period."""
        valid = set(self.remainders)
        runs = []
        for start in (n for n in self.remainders if (n - 1) % self.period not in valid):
            stop = next(n for n in range(start, start + self.period) if n % self.period not in valid)
            runs.append(range(start, stop))
        return runs


def where_equal(a: Index, b: Index, roundings: dict[Dim, Index]) -> dict[Dim, ValidSizes]:
    """For each dimension with some valid sizes at which `a` never equals `b`, the sizes that remain.

    `roundings` gives what the dimensions are rounded to so far.
    """
    trials = {dim: np.arange(dim.low, dim.high + 1) for dim in dims_in(a - b) if dim.high < _MOST_TRIALS}
    if len(trials) < len(dims_in(a - b)) or math.prod(map(len, trials.values())) > _MOST_TRIALS:
        return {}
    grid: dict[Atom, Any] = dict(zip(trials, np.ix_(*trials.values()), strict=True))
    with np.errstate(all="ignore"):
        agrees = np.asarray(evaluate(a - b, grid)) == 0
    found = {}
    for axis, (dim, sizes) in enumerate(trials.items()):
        was_valid = evaluate(roundings.get(dim, dim), {dim: sizes}) == sizes
        is_valid = was_valid & agrees.any(tuple(other for other in range(agrees.ndim) if other != axis))
        if (is_valid != was_valid).any() and (valid := ValidSizes.among(dim, is_valid)):
            found[dim] = valid
    return found
