"""Runs a search's trials: builds them in parallel, and then, with the machine quiet, measures them."""

import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import msgspec
import numpy as np

from doccc.codegen.cache import digest
from doccc.errors import Error
from doccc.executors.interface import Device, Executor, Task, WorkersLost
from doccc.ir.accuracy import error_of
from doccc.schedule.recipe import Schedule
from doccc.tuner.building import BuildSpec, build
from doccc.tuner.messages import Part, Record
from doccc.tuner.proxy_benchmark import Instance, instance_of_output
from doccc.tuner.space import record_of
from doccc.tuner.store import Store
from doccc.tuner.task import TuningTask
from doccc.tuner.timing import SPANS, Comparison, Libraries, Sketches, compare, race

FINAL_TIMING_SECONDS = 3
_TIMING_SECONDS, _RACE_SECONDS = 0.6, 0.6
# A build or a measurement may take this many times as long as the baseline's, and this many seconds more.
_SLOWDOWN, _GRACE_SECONDS = 5, 15
_BASELINE_SECONDS = 1800


class Candidate(NamedTuple):
    task: TuningTask
    instance: int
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


class Trials:
    """`weights` says how many of the model's runs each instance stands for."""

    def __init__(
        self,
        setting: Setting,
        instances: Sequence[Instance],
        weights: Sequence[float],
        tasks: Sequence[TuningTask],
    ) -> None:
        self.span = SPANS[setting.device.target]
        self._setting, self._instances, self._weights, self._tasks = setting, instances, weights, tasks
        self._baseline: Task[Libraries] | None = None
        self._reference: Sketches = {}
        self._build_limit = self._timing_limit = float(_BASELINE_SECONDS)
        self._folders: list[Path] = []

    @property
    def benchmark_digest(self) -> str:
        """A digest of all that the benchmark's whole time depends on, besides its configuration."""
        defaults = [(task.key.sizes, record_of(task.default)) for task in self._tasks]
        return digest(msgspec.json.encode([self._setting.device, self._instances, defaults]))

    def compared(self, trials: Sequence[Trial], is_final: bool) -> Iterator[tuple[Trial, Comparison | str]]:
        """Each trial's comparison with the baseline, or why there is none."""
        if not trials:
            return
        builds = self._builds(trials, is_final) if self._baseline else self._first_builds(trials, is_final)
        pairs = [(built, _failure(built)) for built in builds]
        outcomes = (failure or self._compare(built, is_final) for built, failure in pairs)
        # One machine takes its trials in order, so that each is stored as it ends. A cluster takes them all.
        is_local = self._setting.executor.folder is not None
        for trial, outcome in zip(trials, outcomes if is_local else list(outcomes), strict=True):
            yield trial, outcome if isinstance(outcome, str) else _failure(outcome) or outcome.result()
        self._clear()

    def raced(self, trials: Sequence[Trial]) -> Iterator[tuple[list[int], list[float] | str]]:
        """The positions of the trials in each race, and their times over the baseline's, or why one has none.

        It follows a comparison. A race that fails is halved, until the trial at fault is alone.
        """
        builds = self._builds(trials, is_final=True)
        failures = {n: failure for n, built in enumerate(builds) if (failure := _failure(built))}
        yield from (([n], failure) for n, failure in failures.items())
        sound = [n for n in range(len(builds)) if n not in failures]
        groups = [sound] if sound else []
        while groups:
            group = groups.pop()
            racing = self._race([builds[n] for n in group])
            if (failure := _failure(racing)) and len(group) > 1:
                groups += (group[len(group) // 2 :], group[: len(group) // 2])
            else:
                yield group, failure or racing.result()
        self._clear()

    def verdict(self, candidate: Candidate, comparison: Comparison) -> tuple[float | None, str | None]:
        """The candidate's time over the default's, or what is wrong with its result."""
        task, instance, _ = candidate
        for (point, name), sketch in comparison.sketches.items():
            if instance_of_output(name) == instance and point in task.points:
                reference = self._reference[point, name]
                error = error_of(sketch[0], reference[0]) if (sketch[1] == reference[1]).all() else np.inf
                if error > task.tolerance:
                    return None, f"its result differs from the default's by {error:.1e}"
        return geometric_mean(comparison.ratios[task.points, instance]), None

    def _clear(self) -> None:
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
        for built in builds:
            _failure(built)  # waits for it
        self._calibrate(self._baseline)
        return builds

    def _builds(self, trials: Sequence[Trial], is_final: bool) -> list[Task[Libraries]]:
        return [self._build(trial, self._jobs(len(trials)), is_final) for trial in trials]

    def _jobs(self, builds: int) -> int:
        """The cores for each of so many builds. On a cluster, each has one."""
        executor = self._setting.executor
        return max(executor.width // builds, 1) if executor.folder else 1

    def _compare(self, built: Task[Libraries], is_final: bool) -> Task[Comparison]:
        seconds = FINAL_TIMING_SECONDS if is_final else _TIMING_SECONDS
        limit, setting = self._timing_limit + _SLOWDOWN * seconds, self._setting
        return setting.executor.start(
            compare, self._baseline, built, seconds, is_final, seconds=limit, device=setting.device
        )

    def _race(self, builds: Sequence[Task[Libraries]]) -> Task[list[float]]:
        limit, setting = self._timing_limit * len(builds), self._setting
        return setting.executor.start(
            race, _RACE_SECONDS, self._baseline, *builds, seconds=limit, device=setting.device
        )

    def _build(self, trial: Trial | None, jobs: int, is_final: bool) -> Task[Libraries]:
        """Starts the build of a trial, or of the baseline if `trial` is None.

        Regions that a trial leaves alone have their proven schedules. They have their defaults in a final
        trial, and also on a GPU, where their time counts towards a neighbour's candidate.
        """
        setting, tried = self._setting, {(each.task, each.instance): each.schedule for each in trial or ()}
        schedules: list[list[tuple[Part, Record]]] = [[] for _ in self._instances]
        for task in self._tasks:
            usual = task.default if trial is None or is_final or self.span > 1 else task.proven
            for instance in task.instances:
                schedules[instance].append((task.key.sizes, record_of(tried.get((task, instance), usual))))
        checked: Collection[int] = (
            range(len(self._instances)) if trial is None else {each.instance for each in trial}
        )
        spec = BuildSpec(setting.device.target, setting.device.arch, self._instances, schedules, checked)
        folder = None
        if setting.executor.folder:
            self._folders.append(folder := Path(tempfile.mkdtemp(dir=setting.executor.folder)))
        return setting.executor.start(
            build, spec, folder, jobs, setting.uses_cache, seconds=self._build_limit
        )

    def _calibrate(self, baseline: Task[Libraries]) -> None:
        """Compares the baseline with itself, for its results and each region's share of the time.

        A region whose results on made-up data are all NaN or all zero cannot be checked, or tuned.
        """
        start = time.monotonic()
        own = self._compare(baseline, is_final=False).result()
        self._timing_limit = _GRACE_SECONDS + _SLOWDOWN * (time.monotonic() - start)
        self._reference = own.sketches
        telling = {instance_of_output(name) for (_, name), sketch in own.sketches.items() if sketch[0].any()}
        seconds = own.seconds * self._weights
        shares = seconds / seconds.sum(axis=1, keepdims=True) / len(seconds)
        for task in self._tasks:
            task.is_open &= telling.issuperset(task.instances)
            task.share = float(shares[np.ix_(task.points, task.instances)].sum()) if task.points else 0


def _failure(started: Task[Any]) -> str | None:
    """Waits for a build or a measurement, and returns why it failed, if it did."""
    try:
        started.wait()
    except WorkersLost:
        raise
    except Error as error:
        return str(error).splitlines()[0]
    return None
