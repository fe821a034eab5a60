"""The search: rounds of trials, each of which tries a candidate for many regions at once.

A round builds its trials in parallel, and then, with the machine quiet, measures them one at a time.
"""

import math
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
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
from doccc.tuner.store import Finding, Measurement, Standing, Store
from doccc.tuner.timing import SPANS, Comparison, Libraries, Sketches, compare

_MOST_AT_ONCE = 8  # trials in a round; each build holds a copy of the weights
_TIMING_SECONDS, _FINAL_TIMING_SECONDS = 0.6, 3
# A task may take this many times as long as the baseline's did, and this many seconds more.
_SLOWDOWN, _GRACE_SECONDS = 5, 15
_BASELINE_SECONDS = 1800
_CLEAR_LOSS = 0.98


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
        self._span = SPANS[setting.device.target]
        self._offsets = cycle(range(self._span))
        self._retries: deque[Trial] = deque()
        self._baseline: Task[Libraries] | None = None
        self._reference: Sketches = {}
        self._build_limit = self._timing_limit = float(_BASELINE_SECONDS)
        self._folders: list[Path] = []
        self._failures: list[str] = []
        self._unconfirmed: str | None = None

    def run(self, seconds: float) -> None:
        """It always makes one round, and confirms any gain that it finds."""
        start = time.monotonic()
        spent = first_round = each_trial = 0.0
        # The first round reaches every region. Rounds double, so each shows how long the next will take.
        count = self._span
        while trials := list(filter(None, (self._next_trial() for _ in range(count)))):
            is_whole, now = self._round(trials), time.monotonic() - start
            if is_whole:  # one that waited out a hang says nothing of the next
                first_round = first_round or now - spent
                each_trial = max((now - spent) / len(trials), each_trial * 0.8)
            spent = now
            # Confirming builds about as much as the first round does.
            left = seconds - spent - first_round - 4 * _FINAL_TIMING_SECONDS
            affordable = math.floor(left / each_trial) if each_trial else int(left > 0)
            count = min(2 * count, self._setting.executor.width, _MOST_AT_ONCE, affordable)
            self._setting.report()
        self._confirm()

    def troubles(self) -> Iterator[str]:
        if self._failures:
            yield f"{len(self._failures)} trials or candidates failed. The first: {self._failures[0]}"
        if self._unconfirmed:
            yield f"its winners are not used, since they could not be confirmed: {self._unconfirmed}"

    def _next_trial(self) -> Trial:
        if self._retries:
            return self._retries.popleft()
        return next(filter(None, map(self._proposals, islice(self._offsets, self._span))), [])

    def _proposals(self, offset: int) -> Trial:
        """They lie a span apart, so that each is alone in the time by which it is judged."""
        places = ((slot, n) for slot in self._slots for n in slot.scenes if n % self._span == offset)
        proposals = ((slot, scene, slot.propose()) for slot, scene in places)
        return [Candidate(slot, scene, schedule) for slot, scene, schedule in proposals if schedule]

    def _round(self, trials: Sequence[Trial]) -> bool:
        """Whether all the trials ran."""
        is_whole = True
        for trial, outcome in self._outcomes(trials, is_final=False):
            if isinstance(outcome, Comparison):
                self._record([(each, *self._verdict(each, outcome)) for each in trial if each.slot.is_open])
                continue
            is_whole = False
            if len(trial) == 1:
                self._record([(trial[0], None, outcome)])
            else:  # Halving finds the one that is at fault, and loses none of the others.
                self._failures.append(outcome)
                self._retries += (trial[: len(trial) // 2], trial[len(trial) // 2 :])
        return is_whole

    def _confirm(self) -> None:
        """Drops the winners that do not win among the others, and keeps the rest if the whole is faster."""
        slots = [slot for slot in self._slots if slot.is_open and slot.finalist != slot.default]
        final = self._together(slots)
        gains = {slot: self._gain(slot, final) for slot in slots} if final else {}
        kept = [slot for slot in gains if gains[slot] > 1]
        if final and kept != slots:
            final = self._together(kept)

        def finding(slot: Slot) -> Finding:
            if final and final.whole_ratio < 1 and slot in kept:
                return Finding(slot.topic, Standing.CONFIRMED, record_of(slot.finalist), gains[slot])
            if slot not in gains:
                return Finding(slot.topic, Standing.PROVISIONAL)
            return Finding(slot.topic, Standing.CONFIRMED if gains[slot] < _CLEAR_LOSS else Standing.DECLINED)

        self._setting.store.record(findings=map(finding, slots))

    def _together(self, slots: Sequence[Slot]) -> Comparison | None:
        """Times the model that has these slots' winners, and defaults elsewhere, against the untuned one."""
        trial = [Candidate(slot, scene, slot.finalist) for slot in slots for scene in slot.scenes]
        outcomes = [outcome for _, outcome in self._outcomes([trial] if trial else [], is_final=True)]
        if outcomes and isinstance(outcomes[0], str):
            self._unconfirmed = outcomes[0]
        return next((outcome for outcome in outcomes if isinstance(outcome, Comparison)), None)

    def _gain(self, slot: Slot, final: Comparison) -> float:
        """The lower of the search's figure and the last, since either alone may have been lucky."""
        ratios = [self._verdict(Candidate(slot, scene, slot.finalist), final)[0] for scene in slot.scenes]
        return min(len(ratios) / sum(ratio or np.inf for ratio in ratios), slot.gain(slot.finalist))

    def _outcomes(self, trials: Sequence[Trial], is_final: bool) -> Iterator[tuple[Trial, Comparison | str]]:
        """Each trial's comparison with the baseline, or why there is none."""
        if not trials:
            return
        builds = self._builds(trials, is_final) if self._baseline else self._first_builds(trials, is_final)
        pairs = [(task, _failure(task)) for task in builds]
        outcomes = (failure or self._compare(task, is_final) for task, failure in pairs)
        # One machine takes its trials in order, so that each is stored as it ends. A cluster takes them all.
        is_local = self._setting.executor.folder is not None
        for trial, outcome in zip(trials, outcomes if is_local else list(outcomes), strict=True):
            yield trial, outcome if isinstance(outcome, str) else _failure(outcome) or outcome.result()
        while self._folders:
            shutil.rmtree(self._folders.pop())

    def _first_builds(self, trials: Sequence[Trial], is_final: bool) -> list[Task[Libraries]]:
        """The baseline is built beside them, and measured once they have left the machine quiet."""
        start, jobs = time.monotonic(), self._jobs(len(trials) + 1)
        self._baseline = self._build(None, jobs, is_final)
        self._folders.clear()  # the baseline's stays to the end
        builds = [self._build(trial, jobs, is_final) for trial in trials]
        self._baseline.wait()
        # Later builds have fewer cores each.
        self._build_limit = _GRACE_SECONDS + _SLOWDOWN * jobs * (time.monotonic() - start)
        for task in builds:
            _failure(task)
        self._calibrate(self._baseline)
        return builds

    def _builds(self, trials: Sequence[Trial], is_final: bool) -> list[Task[Libraries]]:
        return [self._build(trial, self._jobs(len(trials)), is_final) for trial in trials]

    def _jobs(self, builds: int) -> int:
        """The cores for each of so many builds. A cluster's task has one."""
        executor = self._setting.executor
        return max(executor.width // builds, 1) if executor.folder else 1

    def _compare(self, built: Task[Libraries], is_final: bool) -> Task[Comparison]:
        seconds = _FINAL_TIMING_SECONDS if is_final else _TIMING_SECONDS
        limit, setting = self._timing_limit + _SLOWDOWN * seconds, self._setting
        return setting.executor.start(
            compare, self._baseline, built, seconds, is_final, seconds=limit, device=setting.device
        )

    def _build(self, trial: Trial | None, jobs: int, is_final: bool) -> Task[Libraries]:
        """No trial is the baseline.

        During the search, regions that a trial leaves alone have their best, unless spans include them.
        """
        setting, tried = self._setting, {(each.slot, each.scene): each.schedule for each in trial or ()}
        schedules: list[list[tuple[Part, Record]]] = [[] for _ in self._scenes]
        for slot in self._slots:
            usual = slot.default if trial is None or is_final or self._span > 1 else slot.proven
            for scene in slot.scenes:
                schedules[scene].append((slot.topic.sizes, record_of(tried.get((slot, scene), usual))))
        shown: Collection[int] = range(len(self._scenes)) if trial is None else {each.scene for each in trial}
        casting = Casting(setting.device.target, setting.device.arch, self._scenes, schedules, shown)
        folder = None
        if setting.executor.folder:
            self._folders.append(folder := Path(tempfile.mkdtemp(dir=setting.executor.folder)))
        return setting.executor.start(
            build, casting, folder, jobs, setting.uses_cache, seconds=self._build_limit
        )

    def _calibrate(self, baseline: Task[Libraries]) -> None:
        """Compares the baseline with itself, for its results and each region's share of the time.

        A region whose results on made-up data are all NaN or all zero cannot be checked, or tuned.
        """
        start = time.monotonic()
        own = self._compare(baseline, is_final=False).result()
        self._timing_limit = _GRACE_SECONDS + _SLOWDOWN * (time.monotonic() - start)
        self._reference = own.sketches
        telling = {scene_of_output(name) for (_, name), sketch in own.sketches.items() if sketch[0].any()}
        seconds = own.seconds * self._weights
        shares = seconds / seconds.sum(axis=1, keepdims=True) / len(seconds)
        for slot in self._slots:
            slot.is_open &= telling.issuperset(slot.scenes)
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
            self._failures += [failure] if failure else []
            measurements.append(
                (slot.topic, Measurement(record_of(slot.default), record_of(schedule), ratio, failure))
            )
        slots = dict.fromkeys(candidate.slot for candidate, _, _ in verdicts)
        self._setting.store.record(measurements, map(_provisional, slots))


def _provisional(slot: Slot) -> Finding:
    record = None if slot.proven == slot.default else record_of(slot.proven)
    return Finding(slot.topic, Standing.PROVISIONAL, record, slot.gain(slot.proven))


def _failure(task: Task[Any]) -> str | None:
    try:
        task.wait()
    except WorkersLost:
        raise
    except Error as error:
        return str(error).splitlines()[0]
    return None
