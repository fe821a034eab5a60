"""Finds the ways in which a sequence of calls may be a run that repeats, with some variation.

Some short pattern of calls occurs exactly once in each iteration, if only at the seam between two. So
each frequent pattern proposes to cut the sequence where it occurs. A bounded number are tried, each in
a few passes over the sequence.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain

import numpy as np

from doccc.trace.spans import Ints, Mask, most_common, proper_divisors, running_total

_PATTERN_LENGTHS = (1, 2, 4, 8, 16)
_COUNTS_TRIED = 24
_LEAST_BODY = 0.75


class Calls:
    """A sequence of calls, as small integers that are equal for equal calls, with the device time of each."""

    def __init__(self, tokens: Ints, work: Ints) -> None:
        self._work = work
        self.tokens = _renumbered(tokens)
        # Sums of random numbers, which wrap around, tell two collections of calls apart.
        values = np.random.default_rng(0).integers(2**62, size=self.tokens.max(initial=0) + 1)
        self._total = running_total(values[self.tokens])

    def fingerprints(self, first: Ints, last: Ints) -> Ints:
        """A number for each slice, equal for slices that make the same calls."""
        return self._total[last] - self._total[first]

    def runs(self) -> Iterator[tuple[Ints, Ints]]:
        """Yields the proposed runs, each as the starts and the stops of its repeats."""
        seen = set()
        for occurrences in chain(self._anchors(), self._exact_period()):
            cuts = self._rewind(occurrences)
            key = (len(cuts), hash(cuts.tobytes()))
            if key not in seen:
                seen.add(key)
                first, last = self._slices(cuts)
                yield first, last
                if first[-1] == cuts[-1] and self._are_endings(cuts, last[-1] - first[-1]):
                    stops = cuts + last[-1] - first[-1]
                    yield np.append(0, stops[:-1]), stops

    def _are_endings(self, cuts: Ints, length: int) -> bool:
        """Whether the calls at the cuts end repeats that begin differently.

        An eager prefill and a replayed decode share only their sampling. Cutting there leaves a bare ending
        after the last cut, and before the first a body that does its work by other calls than the next.
        """
        if cuts[0] == 0 or not 0 < length < np.diff(cuts).min():
            return False
        prints = self.fingerprints(cuts, cuts + length)
        body = slice(cuts[0] + length, cuts[1])
        heaviest = self.tokens[body][self._work[body].argmax()]
        return bool(
            (prints == prints[0]).all()
            and heaviest not in self.tokens[: cuts[0]]
            and 2 * self._work[: cuts[0]].sum() >= self._work[body].sum() > self._work[cuts[-1] :].sum()
        )

    def _anchors(self) -> Iterator[Ints]:
        patterns = self.tokens
        for length in _PATTERN_LENGTHS:
            if length > 1:
                half = length // 2
                patterns = _renumbered(patterns[:-half] * np.int64(len(self.tokens)) + patterns[half:])
            counts = np.bincount(patterns)
            first = np.full(len(counts), len(patterns))
            np.minimum.at(first, patterns, np.arange(len(patterns)))
            # The true number of iterations is a count that many patterns share.
            distinct, support = np.unique(counts[counts > 1], return_counts=True)
            for count in distinct[np.argsort(-support * distinct, kind="stable")[:_COUNTS_TRIED]]:
                starts = np.sort(first[counts == count])
                for start in np.unique(starts[[0, len(starts) // 2]]):
                    yield np.flatnonzero(patterns == patterns[start])

    def _exact_period(self) -> Iterator[Ints]:
        """The cuts of a sequence that repeats exactly, between calls that it makes only once.

        A stack of identical layers that ends a little differently has no pattern of its own but the seam.
        """
        repeats = (np.bincount(self.tokens) > 1)[self.tokens]
        if not repeats.any():
            return
        start = repeats.argmax()
        body = self.tokens[start : len(repeats) - repeats[::-1].argmax()]
        for period in proper_divisors(len(body)):
            if np.array_equal(body[period:], body[:-period]):
                yield start + np.arange(0, len(body), period)
                return

    def _rewind(self, cuts: Ints) -> Ints:
        """Moves the cuts back over the calls that come before all of them."""
        room = min(cuts[0], np.diff(cuts).min())
        before = self.tokens[cuts[:, None] - np.arange(1, room + 1)]
        shared = np.logical_and.accumulate((before == before[0]).all(axis=0))
        return cuts - int(shared.sum())

    def _slices(self, first: Ints) -> tuple[Ints, Ints]:
        """Ends each repeat where the next begins, less what merely stands between them."""
        limit = np.append(first[1:], len(self.tokens))
        last = self._without_strays(first, limit)
        prints = self.fingerprints(first, limit)
        usual = prints == most_common(prints)
        if 2 * usual[:-1].sum() <= max(len(first) - 1, 1):
            return first, last
        start, length = first[usual][0], (last - first)[usual][0]

        def match_usual(at: Ints, offset: int, calls: int) -> Mask:
            """Whether each repeat makes, from `at` on, the calls that a usual one makes from `offset` on."""
            part = np.array([start + offset])
            found = self.fingerprints(np.maximum(at, first), np.minimum(at + calls, limit))
            return np.asarray(found == self.fingerprints(part, part + calls))

        last = np.where(match_usual(first, 0, length), first + length, last)
        # If the last repeat stops a little short, what it lacks prepares the next, as in a sampling loop.
        body = last[-1] - first[-1]
        if _LEAST_BODY * length <= body < length and (has_body := match_usual(first, 0, body))[-1]:
            seam = limit - (length - body)
            prepares = match_usual(seam, body, length - body)
            last = np.where(has_body, first + body, np.where(prepares, seam, last))
            first = np.append(first[0], np.where(prepares, seam, limit)[:-1])
        return first, last

    def _without_strays(self, first: Ints, last: Ints) -> Ints:
        """Ends each repeat at its last call of a kind that most repeats make."""
        repeat = np.searchsorted(first, self._by_token, side="right").astype(np.int32) - 1
        token = self.tokens[self._by_token]
        new = np.append(True, (np.diff(repeat) != 0) | (np.diff(token) != 0)) & (repeat >= 0)
        in_most = 2 * np.bincount(token[new], minlength=token[-1] + 1) > len(first)
        regular = np.flatnonzero(in_most[self.tokens])
        return regular[np.searchsorted(regular, last) - 1] + 1

    @cached_property
    def _by_token(self) -> Ints:
        return np.argsort(self.tokens, kind="stable").astype(np.int32)


def _renumbered(values: Ints) -> Ints:
    """The rank of each value among the distinct ones. `np.unique` would take four times the memory for it."""
    return np.searchsorted(np.unique(values), values).astype(np.int32)
