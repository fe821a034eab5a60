"""A tuning task: the search for one workload's schedule, over one part of its sizes.

It knows what has been tried and which schedule is best, and proposes what to try next.
"""

import random
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from doccc.ir.accuracy import tolerance_of
from doccc.ir.program import Program
from doccc.schedule.legality import Illegal
from doccc.schedule.recipe import Schedule
from doccc.tuner.messages import Record
from doccc.tuner.space import Space, record_of
from doccc.tuner.store import Measurement, TuningKey

LEAST_GAIN = 1.015
"""A smaller one cannot be told from noise."""

_TRUSTED_COUNT = 3  # A schedule that seems the fastest is measured this many times.
# A task stops after so many new candidates in a row have brought no progress: the first number, and the
# second in proportion to the task's share of the model's time.
_LEAST_PATIENCE, _PATIENCE_FOR_ALL = 6, 1500
_ATTEMPTS = 40  # to draw a candidate that is legal and new
_VARYING_SHARE = 0.6  # This fraction of the draws vary a leading schedule. The recipes suggest the rest.
_SHORTLISTED_LEADERS, _SHORTLISTED_GAIN = 2, 0.99


class TuningTask:
    """`instances` are the positions in the proxy benchmark where the workload runs.

    `points` are those of the benchmark's sizes that lie within the task's part of the sizes.
    """

    def __init__(self, key: TuningKey, space: Space, instances: Sequence[int], points: Sequence[int]) -> None:
        self.key, self.space, self.instances, self.points = key, space, instances, points
        self.default = space.default
        self.tolerance = tolerance_of(Program(key.workload.signature, (key.workload.region,))) / 4
        self.share = 1.0  # of the model's time, once that is known
        self.is_open = bool(points)
        self._ratios: dict[Schedule[Any], list[float]] = {}
        self._failed: set[Schedule[Any]] = set()
        self._pending: Counter[Schedule[Any]] = Counter()
        self._hints: list[Schedule[Any]] = []
        self._untried_hints: list[Schedule[Any]] = []
        self._fruitless = 0
        self._chance = random.Random(key.workload.hash)

    def recall(self, measurements: Sequence[Measurement], hints: Iterable[Record]) -> None:
        """Goes on from earlier searches. The `hints` are tried first.

        A failure may have been the machine's, so it counts only against a schedule that could otherwise win.
        """
        baseline = record_of(self.default)
        for each in measurements:
            if each.baseline != baseline:
                continue
            with suppress(Illegal):
                schedule = self.space.read(each.schedule)
                if each.ratio or schedule in self._ratios:
                    self.learn(schedule, each.ratio)
        self._chance.seed(f"{self.key.workload.hash} {len(measurements)}")
        for record in hints:
            with suppress(Illegal):
                self._hints.append(self.space.read(record))
        self._untried_hints = list(self._hints)
        self._fruitless = 0

    @property
    def sound(self) -> list[Schedule[Any]]:
        """Those that have been measured, and have never failed."""
        return [schedule for schedule in self._ratios if schedule not in self._failed]

    @property
    def best(self) -> Schedule[Any]:
        """The fastest so far. Times are averaged with a ratio of 1, so few measurements count for less."""
        return self._fastest(least_count=1)

    @property
    def proven(self) -> Schedule[Any]:
        """The fastest of those that have won more than once."""
        return self._fastest(least_count=2)

    @property
    def finalist(self) -> Schedule[Any]:
        """The schedule to confirm.

        The fastest of many single measurements is probably just lucky, so a proven schedule is preferred.
        """
        return self.best if self.proven == self.default else self.proven

    @property
    def incumbent(self) -> Schedule[Any]:
        """What a build took before this search, if that has been measured."""
        return next((hint for hint in self._hints if hint in self.sound), self.default)

    @property
    def shortlist(self) -> list[Schedule[Any]]:
        """What joint tuning chooses from: the default, and a few schedules that win or nearly win alone."""
        leaders = sorted(self.sound, key=self.expected_ratio)[:_SHORTLISTED_LEADERS]
        close = (schedule for schedule in leaders if self.gain(schedule) > _SHORTLISTED_GAIN)
        return list(dict.fromkeys([self.default, self.finalist, self.incumbent, *close]))

    def expected_ratio(self, schedule: Schedule[Any]) -> float:
        """Its time over the default's. Most schedules are a little slower, so one such value is mixed in."""
        return statistics.fmean([LEAST_GAIN, *self._ratios[schedule]])

    def gain(self, schedule: Schedule[Any]) -> float:
        return 1 / statistics.fmean(self._ratios.get(schedule) or [1])

    def propose(self) -> Schedule[Any] | None:
        """The next schedule to measure, or None once the region is not worth more of the budget."""
        if not self.is_open:
            return None
        schedule = self._contender()
        if schedule is None and self._fruitless < _LEAST_PATIENCE + _PATIENCE_FOR_ALL * self.share:
            schedule = next(filter(self._is_new, (self._draw() for _ in range(_ATTEMPTS))), None)
        if schedule:
            self._pending[schedule] += 1
        return schedule

    def learn(self, schedule: Schedule[Any], ratio: float | None) -> None:
        """`ratio` is its time over the default's, or None if it failed."""
        before = self.best
        self._pending -= Counter([schedule])
        self._fruitless += schedule not in self._ratios
        if ratio is None:
            self._failed.add(schedule)
        else:
            self._ratios.setdefault(schedule, []).append(ratio)
        if self.best != before and self.gain(self.best) > self.gain(before) * LEAST_GAIN:
            self._fruitless = 0

    def _fastest(self, least_count: int) -> Schedule[Any]:
        counted = (s for s in self.sound if len(self._ratios[s]) >= least_count)
        gaining = (schedule for schedule in counted if self.gain(schedule) >= LEAST_GAIN)
        return min(gaining, key=lambda s: statistics.fmean([1, *self._ratios[s]]), default=self.default)

    def _contender(self) -> Schedule[Any] | None:
        """A schedule that seems the fastest, but may only have been lucky."""
        counts = {s: len(self._ratios[s]) + self._pending[s] for s in self.sound}
        trusted = (self.gain(s) for s in counts if len(self._ratios[s]) >= _TRUSTED_COUNT)
        bar = max([LEAST_GAIN, *trusted])
        hopeful = [s for s, count in counts.items() if count < _TRUSTED_COUNT and self.gain(s) > bar]
        return max(hopeful, key=self.gain, default=None)

    def _draw(self) -> Schedule[Any] | None:
        if self._untried_hints:
            return self._untried_hints.pop()
        chance = self._chance
        if chance.random() >= _VARYING_SHARE:
            return self.space.favoured(chance)
        leaders = sorted({self.default: [], **self._ratios}, key=self.gain, reverse=True)[:3]
        schedule = self.space.varied(chance.choice([self.best, *leaders]), chance)
        return self.space.varied(schedule, chance) if schedule and chance.random() < 1 / 3 else schedule

    def _is_new(self, schedule: Schedule[Any] | None) -> bool:
        seen = schedule in self._ratios or schedule in self._failed or schedule in self._pending
        return not (schedule is None or seen or schedule == self.default)
