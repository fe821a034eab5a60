"""The search: rounds of trials, each of which tries a candidate for many regions at once.

A round builds its trials in parallel, and then, with the machine quiet, measures them one at a time.
"""

import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from doccc.errors import Error
from doccc.executors.interface import Device, Executor, Task, WorkersLost
from doccc.ir.accuracy import error_of
from doccc.schedule.recipe import Schedule
from doccc.tuner.building import Casting, build
from doccc.tuner.messages import Part, Record
from doccc.tuner.rehearsal import Scene, scene_of_output
from doccc.tuner.slot import Slot
from doccc.tuner.space import record_of
from doccc.tuner.store import Measurement, Store
from doccc.tuner.timing import Comparison, Libraries, Sketches, compare, results_of

_MOST_AT_ONCE = 8  # trials in a round; each build holds a copy of the weights
_TIMING_SECONDS, _FINAL_TIMING_SECONDS = 0.6, 3
# A task may take this many times as long as the baseline's did, and this many seconds more.
_SLOWDOWN, _GRACE_SECONDS = 10, 20
_FIRST_LIMIT_SECONDS = 600


class Candidate(NamedTuple):
    slot: Slot
    scene: int
    schedule: Schedule[Any]


Trial = Sequence[Candidate]


@dataclass(frozen=True)
class Setting:
    """Where a search works. `report` is called after each round, and may raise to end it."""

    device: Device
    executor: Executor
    store: Store
    uses_cache: bool
    report: Callable[[], None]


class Search:
    """`weights` says how many of the model's runs each scene stands for."""

    def __init__(
        self, setting: Setting, scenes: Sequence[Scene], weights: Sequence[float], slots: Sequence[Slot]
    ) -> None:
        self.measured = 0
        self._setting, self._scenes, self._weights, self._slots = setting, scenes, weights, slots
        self._retries: deque[Trial] = deque()
        self._baseline: Task[Libraries] | None = None
        self._reference: Sketches = {}
        self._limit: float = _FIRST_LIMIT_SECONDS
        self._folders: list[Path] = []

    def run(self, seconds: float) -> None:
        """It always makes one round, and one more if that finds a gain to confirm."""
        start = time.monotonic()
        spent = longest = 0.0
        width = min(self._setting.executor.width, _MOST_AT_ONCE)
        while not spent or spent + 2 * longest + 2 * _FINAL_TIMING_SECONDS < seconds:
            count = width if self._baseline else max(width - 1, 1)
            if not (trials := list(filter(None, (self._next_trial() for _ in range(count))))):
                break
            self._round(trials)
            now = time.monotonic() - start
            spent, longest = now, max(now - spent, longest * 0.8)
            self._setting.report()
        self._confirm()

    def _next_trial(self) -> Trial:
        if self._retries:
            return self._retries.popleft()
        proposals = ((slot, scene, slot.propose()) for slot in self._slots for scene in slot.scenes)
        return [Candidate(slot, scene, schedule) for slot, scene, schedule in proposals if schedule]

    def _round(self, trials: Sequence[Trial]) -> None:
        for trial, outcome in self._outcomes(trials, is_final=False):
            if isinstance(outcome, Comparison):
                self._weigh(outcome)
                self._record([(each, *self._verdict(each, outcome)) for each in trial if each.slot.is_open])
            elif len(trial) == 1:
                self._record([(trial[0], None, outcome)])
            else:  # Halving finds the one that is at fault, and loses none of the others.
                self._retries += (trial[: len(trial) // 2], trial[len(trial) // 2 :])

    def _confirm(self) -> None:
        """Measures the tuned model against the untuned one, and keeps only what makes it faster."""
        slots = [slot for slot in self._slots if slot.is_open and slot.best != slot.default]
        trial = [Candidate(slot, scene, slot.best) for slot in slots for scene in slot.scenes]
        results = {slot: (slot.default, 1.0) for slot in slots}
        for _, outcome in self._outcomes([trial] if trial else [], is_final=True):
            if isinstance(outcome, str) or outcome.whole_ratio >= 1:
                continue
            for slot in slots:
                ratios = [self._verdict(each, outcome)[0] for each in trial if each.slot is slot]
                # Either figure alone may have been lucky.
                gain = min(len(ratios) / sum(ratio or np.inf for ratio in ratios), slot.gain(slot.best))
                results[slot] = (slot.best, gain) if gain > 1 else results[slot]
        rows = [(slot.topic, record_of(schedule), gain) for slot, (schedule, gain) in results.items()]
        self._setting.store.record(results=rows)

    def _outcomes(self, trials: Sequence[Trial], is_final: bool) -> Iterator[tuple[Trial, Comparison | str]]:
        """Each trial's comparison with the baseline, or why there is none."""
        if not trials:
            return
        executor, device, start = self._setting.executor, self._setting.device, time.monotonic()
        is_first = self._baseline is None
        jobs = max(executor.width // (len(trials) + is_first), 1) if executor.folder else 1
        if self._baseline is None:
            self._baseline = self._build(None, jobs)
            self._folders.clear()  # the baseline's stays to the end
        builds = [self._build(trial, jobs) for trial in trials]
        failures = [_failure(task) for task in builds]
        if is_first:
            self._baseline.wait()
            self._take_reference(
                executor.start(results_of, self._baseline, seconds=self._limit, device=device)
            )
            self._limit = _GRACE_SECONDS + _SLOWDOWN * (time.monotonic() - start)
        timing = (_FINAL_TIMING_SECONDS if is_final else _TIMING_SECONDS, is_final)
        outcomes = [
            failure
            or executor.start(compare, self._baseline, task, *timing, seconds=self._limit, device=device)
            for task, failure in zip(builds, failures, strict=True)
        ]
        for trial, outcome in zip(trials, outcomes, strict=True):
            yield trial, outcome if isinstance(outcome, str) else _failure(outcome) or outcome.result()
        while self._folders:
            shutil.rmtree(self._folders.pop())

    def _build(self, trial: Trial | None, jobs: int) -> Task[Libraries]:
        """Regions that the trial leaves alone have their best so far; with no trial, their defaults."""
        setting, tried = self._setting, {(each.slot, each.scene): each.schedule for each in trial or ()}
        schedules: list[list[tuple[Part, Record]]] = [[] for _ in self._scenes]
        for slot in self._slots:
            usual = slot.default if trial is None else slot.proven
            for scene in slot.scenes:
                schedules[scene].append((slot.topic.sizes, record_of(tried.get((slot, scene), usual))))
        shown: Collection[int] = range(len(self._scenes)) if trial is None else {each.scene for each in trial}
        casting = Casting(setting.device.target, setting.device.arch, self._scenes, schedules, shown)
        folder = None
        if setting.executor.folder:
            self._folders.append(folder := Path(tempfile.mkdtemp(dir=setting.executor.folder)))
        return setting.executor.start(build, casting, folder, jobs, setting.uses_cache, seconds=self._limit)

    def _take_reference(self, task: Task[Sketches]) -> None:
        """A region whose results on made-up data are all NaN or all zero cannot be checked, or tuned."""
        self._reference = task.result()
        telling = {scene_of_output(name) for (_, name), sketch in self._reference.items() if sketch[0].any()}
        for slot in self._slots:
            slot.is_open &= telling.issuperset(slot.scenes)

    def _weigh(self, comparison: Comparison) -> None:
        seconds = comparison.seconds * self._weights
        shares = seconds / seconds.sum(axis=1, keepdims=True) / len(seconds)
        for slot in self._slots:
            slot.share = float(shares[np.ix_(slot.points, slot.scenes)].sum()) if slot.points else 0

    def _verdict(self, candidate: Candidate, comparison: Comparison) -> tuple[float | None, str | None]:
        """The candidate's time over the default's, or what is wrong with its result."""
        slot, scene, _ = candidate
        for (point, name), sketch in comparison.sketches.items():
            if scene_of_output(name) == scene and point in slot.points:
                reference = self._reference[point, name]
                error = error_of(sketch[0], reference[0]) if (sketch[1] == reference[1]).all() else np.inf
                if error > slot.tolerance:
                    return None, f"its result differs from the default's by {error:.1e}"
        return float(np.exp(np.log(comparison.ratios[slot.points, scene]).mean())), None

    def _record(self, verdicts: Sequence[tuple[Candidate, float | None, str | None]]) -> None:
        """What one trial showed is stored at once, so that an interrupted search loses none of it."""
        measurements = []
        for (slot, _, schedule), ratio, failure in verdicts:
            slot.learn(schedule, ratio)
            self.measured += ratio is not None
            measurements.append(
                (slot.topic, Measurement(record_of(slot.default), record_of(schedule), ratio, failure))
            )
        slots = dict.fromkeys(candidate.slot for candidate, _, _ in verdicts)
        results = [(slot.topic, record_of(slot.proven), slot.gain(slot.proven)) for slot in slots]
        self._setting.store.record(measurements, results)


def _failure(task: Task[Any]) -> str | None:
    try:
        task.wait()
    except WorkersLost:
        raise
    except Error as error:
        return str(error).splitlines()[0]
    return None
