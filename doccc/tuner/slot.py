"""The search for one topic's schedule: what has been tried, which is best, and what to try next."""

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
from doccc.tuner.store import Measurement, Topic

LEAST_GAIN = 1.015
"""A smaller one cannot be told from noise."""

_TRUSTED_COUNT = 3  # of measurements
_LEAST_PATIENCE, _PATIENCE_FOR_ALL = 6, 1500  # candidates with no progress, for none and for all of the time
_ATTEMPTS = 40  # to draw a candidate that is legal and new
_VARYING_SHARE = 0.6
_SHORTLISTED_LEADERS, _SHORTLISTED_GAIN = 2, 0.99


class Slot:
    """`scenes` are the places in the rehearsal where the region runs, and `points` those within its sizes."""

    def __init__(self, topic: Topic, space: Space, scenes: Sequence[int], points: Sequence[int]) -> None:
        self.topic, self.space, self.scenes, self.points = topic, space, scenes, points
        self.default = space.default
        self.tolerance = tolerance_of(Program(topic.subject.signature, (topic.subject.region,))) / 4
        self.share = 1.0  # of the model's time, once that is known
        self.is_open = bool(points)
        self._ratios: dict[Schedule[Any], list[float]] = {}
        self._failed: set[Schedule[Any]] = set()
        self._pending: Counter[Schedule[Any]] = Counter()
        self._hints: list[Schedule[Any]] = []
        self._untried_hints: list[Schedule[Any]] = []
        self._fruitless = 0
        self._chance = random.Random(topic.subject.hash)

    def recall(self, measurements: Sequence[Measurement], hints: Iterable[Record]) -> None:
        """Goes on from earlier searches. The `hints` are tried first.

        A failure may have been the machine's, so it counts only against a schedule that could otherwise win.
        """
        baseline = record_of(self.default)
        for each in (each for each in measurements if each.baseline == baseline):
            with suppress(Illegal):
                schedule = self.space.read(each.schedule)
                if each.ratio or schedule in self._ratios:
                    self.learn(schedule, each.ratio)
        self._chance.seed(f"{self.topic.subject.hash} {len(measurements)}")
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
        """The fastest so far. One that was measured less often must have done better."""
        return self._fastest(least_count=1)

    @property
    def proven(self) -> Schedule[Any]:
        """The fastest of those that have won more than once."""
        return self._fastest(least_count=2)

    @property
    def finalist(self) -> Schedule[Any]:
        """Of many that were measured once, the fastest is the luckiest. So a proven one comes first."""
        return self.best if self.proven == self.default else self.proven

    @property
    def incumbent(self) -> Schedule[Any]:
        """What a build took before this search, if that has been measured."""
        return next((hint for hint in self._hints if hint in self.sound), self.default)

    @property
    def shortlist(self) -> list[Schedule[Any]]:
        """The default, and then the few that may beat it beside the right neighbours."""
        leaders = sorted(self.sound, key=self.expected_ratio)[:_SHORTLISTED_LEADERS]
        close = (schedule for schedule in leaders if self.gain(schedule) > _SHORTLISTED_GAIN)
        return list(dict.fromkeys([self.default, self.finalist, self.incumbent, *close]))

    def expected_ratio(self, schedule: Schedule[Any]) -> float:
        """Its time over the default's, allowing for luck: most schedules are a little slower."""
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
