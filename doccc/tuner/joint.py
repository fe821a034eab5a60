"""Joint tuning: picks among each region's best schedules by the time of the whole benchmark.

On a GPU, neighbouring kernels overlap, so the gains that regions show alone do not add up. A configuration
has one schedule for each task, and a race times several configurations in turn with the baseline.

The logarithm of a configuration's time over the baseline's is modelled as a sum of one effect for each of its
schedules. A Bayesian linear regression estimates the effects, and Thompson sampling draws what to time next.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from doccc.ir.types import Array
from doccc.schedule.legality import Illegal
from doccc.schedule.recipe import Schedule
from doccc.tuner.space import record_of
from doccc.tuner.store import TimedConfiguration
from doccc.tuner.task import TuningTask

Picks = Mapping[TuningTask, Schedule[Any]]
Configuration = tuple[Schedule[Any], ...]
"""A schedule for each of the tasks that are tuned jointly."""

# The standard deviation of one library's relative time. It comes from where the library's pages lie, and
# from effects that do not add up.
_NOISE = 0.003
# The prior's standard deviation for an effect, as a fraction of the time that the schedule can influence.
_PRIOR_SPREAD = 0.16
# Draws from the posterior are scaled by these. Schedules that hinder each other make the regression too sure
# that each of them is bad, so the wider draws are used once the narrow ones find nothing new.
_EXPLORATION_SCALES = (0.7, 2.0)
_LEAST_SAVING = 0.002  # A schedule must save this fraction of its region's time to displace the default.
_DRAWS_PER_PROPOSAL = 40

_Race = list[tuple[Picks, float]]
"""The configurations that were timed together, each with its time over the baseline's."""


class JointTuner:
    """It continues from the `earlier` races of the same tasks."""

    def __init__(
        self, tasks: Sequence[TuningTask], earlier: Sequence[Sequence[TimedConfiguration]] = ()
    ) -> None:
        races = [list(_recalled(tasks, timings)) for timings in earlier]
        self._shortlists = _shortlists(tasks, races)
        self._positions = {task: position for position, task in enumerate(tasks)}
        self.tasks = list(self._shortlists)
        self._raced: dict[Configuration, float] = {}  # the logarithm of each one's time over the baseline's
        self._proposed: set[Configuration] = set()
        self._chance = np.random.default_rng(0)

        # The regression has a column for each schedule but the defaults, whose effects are zero.
        entries = [(task, schedule) for task in self.tasks for schedule in self._shortlists[task][1:]]
        self._columns = {entry: column for column, entry in enumerate(entries)}

        # The prior's mean is what each schedule did alone. Its spread assumes that a schedule influences the
        # time of its own region, and that of one other region of average size.
        shares = np.array([task.share for task, _ in entries])
        average_share = 1 / max(len(tasks), 1)
        effects = shares * [math.log(task.expected_ratio(schedule)) for task, schedule in entries]
        spreads = _PRIOR_SPREAD * (shares + average_share) / 2
        self._precision = np.diag(spreads**-2)
        self._evidence = self._precision @ effects
        self._penalties = _LEAST_SAVING * shares

        for race in filter(None, races):
            self.learn([self._configuration(picks) for picks, _ in race], [ratio for _, ratio in race])

    @property
    def leader(self) -> Configuration | None:
        """The best of those that have raced. Its measured time and its estimated time count equally."""
        effects = self._effects()
        scores = {raced: measured + self._row(raced) @ effects for raced, measured in self._raced.items()}
        return min(scores, key=scores.__getitem__, default=None)

    def gain(self, configuration: Configuration) -> float:
        return math.exp(-self._raced[configuration])

    def picks(self, configuration: Configuration) -> Picks:
        return dict(zip(self.tasks, configuration, strict=True))

    def timed(self, configuration: Configuration, ratio: float) -> TimedConfiguration:
        changes = {
            self._positions[task]: record_of(schedule)
            for task, schedule in self.picks(configuration).items()
            if schedule != task.default
        }
        return TimedConfiguration(changes, float(ratio))

    def propose(self, count: int) -> list[Configuration]:
        """Up to `count` configurations that have not been tried, and that might still be the best."""
        if not self.tasks:
            return []
        effects, covariance = self._effects(), np.linalg.inv(self._precision)
        deviations = self._chance.multivariate_normal(
            np.zeros_like(effects), covariance, count * _DRAWS_PER_PROPOSAL, method="cholesky"
        )
        draws = [effects + scale * deviation for scale in _EXPLORATION_SCALES for deviation in deviations]
        configurations = [
            tuple(task.finalist for task in self.tasks),
            tuple(task.incumbent for task in self.tasks),
            self._best_under(effects),
            *map(self._best_under, draws),
        ]
        tried = self._proposed.union(self._raced)
        new = [each for each in dict.fromkeys(configurations) if each not in tried and self._row(each).any()]
        self._proposed.update(new[:count])
        return new[:count]

    def learn(self, configurations: Sequence[Configuration], ratios: Sequence[float]) -> None:
        """The `ratios` of one race share a baseline. Its noise is in them all, so they are correlated."""
        rows = np.array([self._row(configuration) for configuration in configurations])
        logs = np.log(ratios)
        noise_covariance = _NOISE**2 * (np.eye(len(rows)) + 1)
        weighted = np.linalg.solve(noise_covariance, rows).T
        self._precision += weighted @ rows
        self._evidence += weighted @ logs
        self._raced.update(zip(configurations, logs, strict=True))

    def _configuration(self, picks: Picks) -> Configuration:
        return tuple(picks.get(task, task.default) for task in self.tasks)

    def _effects(self) -> Array:
        """The posterior's mean, with the penalty for leaving a default."""
        return np.asarray(np.linalg.solve(self._precision, self._evidence) + self._penalties)

    def _best_under(self, effects: Array) -> Configuration:
        def best(task: TuningTask) -> Schedule[Any]:
            default, *others = self._shortlists[task]
            own = {default: 0.0} | {each: effects[self._columns[task, each]] for each in others}
            return min(own, key=own.__getitem__)

        return tuple(map(best, self.tasks))

    def _row(self, configuration: Configuration) -> Array:
        row = np.zeros(len(self._columns))
        entries = self.picks(configuration).items()
        row[[self._columns[entry] for entry in entries if entry in self._columns]] = 1
        return row


def _shortlists(tasks: Sequence[TuningTask], races: Sequence[_Race]) -> dict[TuningTask, list[Schedule[Any]]]:
    """The schedules to choose from, with the default first, for each task that has a choice.

    A schedule that was in an earlier race stays on the list, so that the regression can use that race.
    """
    shortlists = {task: dict.fromkeys(task.shortlist) for task in tasks if task.is_open}
    for race in races:
        for picks, _ in race:
            for task, schedule in picks.items():
                shortlists[task].setdefault(schedule)
    return {task: list(schedules) for task, schedules in shortlists.items() if len(schedules) > 1}


def _recalled(
    tasks: Sequence[TuningTask], timings: Sequence[TimedConfiguration]
) -> Iterator[tuple[Picks, float]]:
    """The stored configurations whose schedules are all still legal, and have never failed."""
    for timing in timings:
        with suppress(Illegal):
            picks = {tasks[n]: tasks[n].space.read(record) for n, record in timing.changes.items()}
            if all(task.is_open and schedule in task.sound for task, schedule in picks.items()):
                yield picks, timing.ratio
