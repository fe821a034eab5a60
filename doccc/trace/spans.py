"""Intervals of time, in nanoseconds, many at once."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.signedinteger[Any]]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Spans:
    """Half-open intervals, in order, of which no two overlap."""

    start: Ints
    end: Ints

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, chosen: Ints | Mask) -> "Spans":
        return Spans(self.start[chosen], self.end[chosen])

    def locate(self, times: Ints) -> Ints:
        """The span that holds each time, or -1."""
        if not len(self):
            return np.full(len(times), -1)
        index = np.searchsorted(self.start, times, side="right") - 1
        return np.where((index >= 0) & (times < self.end[index]), index, -1)

    def bounds(self, times: Ints) -> tuple[Ints, Ints]:
        """For each span, the slice of the sorted `times` that it holds."""
        return np.searchsorted(times, self.start), np.searchsorted(times, self.end)

    def count(self, times: Ints) -> Ints:
        """How many of the sorted `times` each span holds."""
        first, last = self.bounds(times)
        return last - first


def disjoint(start: Ints, end: Ints) -> Spans:
    """Spans from intervals in order. Each holds its own start, and yields to the next where they overlap."""
    end = np.maximum(end, start + 1)
    end[:-1] = np.minimum(end[:-1], start[1:])
    return Spans(start, end)


def running_total(values: Ints) -> Ints:
    """The sums of all prefixes, so that `total[j] - total[i]` is the sum of `values[i:j]`."""
    return np.concatenate((np.zeros(1, values.dtype), np.cumsum(values)))


def proper_divisors(number: int) -> list[int]:
    """The lengths that go into `number` exactly, and at least twice, from the shortest."""
    small = [length for length in range(1, math.isqrt(number) + 1) if number % length == 0]
    return sorted({*small, *(number // length for length in small)} - {number})


def most_common(values: Ints) -> int:
    """The most common value; of several, the one that comes first."""
    _, first, counts = np.unique(values, return_index=True, return_counts=True)
    return int(values[first[counts == counts.max()].min()])
