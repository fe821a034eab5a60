"""The search: rounds of trials that try candidates for many regions, joint tuning, and a last check."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

from doccc.schedule.recipe import Schedule
from doccc.tuner.joint import Configuration, JointTuner, Picks
from doccc.tuner.space import record_of
from doccc.tuner.store import Finding, Measurement, Standing
from doccc.tuner.task import TuningTask
from doccc.tuner.timing import Comparison
from doccc.tuner.trials import FINAL_TIMING_SECONDS, Candidate, Setting, Trial, Trials

_MOST_AT_ONCE = 8  # trials in a round; each build holds a copy of the weights
_JOINT_SHARE, _MOST_JOINT_TRIALS = 0.25, 256
_CLEAR_LOSS = 0.98


class Search:
    def __init__(self, setting: Setting, trials: Trials, tasks: Sequence[TuningTask]) -> None:
        self.measured = 0
        self._setting, self._trials, self._tasks = setting, trials, tasks
        self._span, self._width = trials.span, min(setting.executor.width, _MOST_AT_ONCE)
        self._offsets = cycle(range(self._span))
        self._retries: deque[Trial] = deque()
        self._failures: list[str] = []
        self._unconfirmed: str | None = None

    def run(self, seconds: float) -> None:
        """However few the `seconds`, it makes one round of trials, and confirms any gain that it finds."""
        end, regions_interact = time.monotonic() + seconds, self._span > 1
        first_round = self._explore(end, _JOINT_SHARE * seconds if regions_interact else 0)
        joint_end = end - _confirming_seconds(first_round)
        if regions_interact and first_round and (picks := self._tune_jointly(joint_end, first_round)):
            # These won as a whole, so a pick that is slower alone stays. Only a wrong result drops it.
            self._confirm(picks, least_gain=0)
        else:
            hopeful = (task for task in self._tasks if task.is_open and task.finalist != task.default)
            self._confirm({task: task.finalist for task in hopeful}, least_gain=1)

    def troubles(self) -> Iterator[str]:
        if self._failures:
            yield f"{len(self._failures)} trials or candidates failed. The first: {self._failures[0]}"
        if self._unconfirmed:
            yield f"its winners are not used, since they could not be confirmed: {self._unconfirmed}"

    def _explore(self, end: float, joint_seconds: float) -> float:
        """Runs rounds of trials, and returns the seconds that the first round took.

        It stops early enough to leave time before the `end` for joint tuning, and for confirming the winners.
        """
        first_round = each_trial = 0.0
        # The first round has just enough trials to reach every region. Each later round has at most twice as
        # many as the one before, so that its time can be foreseen from that one's.
        count, before = self._span, time.monotonic()
        while trials := list(filter(None, (self._next_trial() for _ in range(count)))):
            is_whole, now = self._round(trials), time.monotonic()
            if is_whole:  # A round that waited for a hang to time out would spoil the estimate.
                first_round = first_round or now - before
                each_trial = max((now - before) / len(trials), each_trial * 0.8)
            before = now
            left = end - now - _confirming_seconds(first_round)
            if joint_seconds > first_round:  # A shorter time would not fit even one race.
                left -= joint_seconds
            affordable = math.floor(left / each_trial) if each_trial else int(left > 0)
            count = min(2 * count, self._width, affordable)
            self._setting.report()
        return first_round

    def _next_trial(self) -> Trial:
        if self._retries:
            return self._retries.popleft()
        return next(filter(None, map(self._proposals, islice(self._offsets, self._span))), [])

    def _proposals(self, offset: int) -> Trial:
        """Candidates for instances that lie a span apart, so that no span's time includes two of them."""
        places = ((task, n) for task in self._tasks for n in task.instances if n % self._span == offset)
        proposals = ((task, instance, task.propose()) for task, instance in places)
        return [Candidate(task, instance, schedule) for task, instance, schedule in proposals if schedule]

    def _round(self, trials: Sequence[Trial]) -> bool:
        """Whether all the trials ran."""
        is_whole = True
        for trial, outcome in self._trials.compared(trials, is_final=False):
            if isinstance(outcome, Comparison):
                judged = (each for each in trial if each.task.is_open)
                self._record([(each, *self._trials.verdict(each, outcome)) for each in judged])
                continue
            is_whole = False
            if len(trial) == 1:
                self._record([(trial[0], None, outcome)])
            else:  # Halving finds the one that is at fault, and loses none of the others.
                self._failures.append(outcome)
                self._retries += (trial[: len(trial) // 2], trial[len(trial) // 2 :])
        return is_whole

    def _tune_jointly(self, end: float, round_seconds: float) -> Picks:
        """The configuration that leads at the `end`, or nothing if none has raced."""
        joint = JointTuner(self._tasks, self._setting.store.races(self._trials.benchmark_digest))
        for _ in range(_MOST_JOINT_TRIALS // self._width):
            start = time.monotonic()
            if start + round_seconds > end or not (configurations := joint.propose(self._width)):
                break
            if self._race(joint, configurations):
                round_seconds = time.monotonic() - start
            self._setting.report()
        return joint.picks(leader) if (leader := joint.leader) else {}

    def _race(self, joint: JointTuner, configurations: Sequence[Configuration]) -> bool:
        """Whether all the configurations ran. Each race is stored as it ends."""
        store, is_whole = self._setting.store, True
        for positions, outcome in self._trials.raced(
            [_trial_of(joint.picks(each)) for each in configurations]
        ):
            if isinstance(outcome, str):
                self._failures.append(outcome)
                is_whole = False
                continue
            raced = [configurations[n] for n in positions]
            joint.learn(raced, outcome)
            store.record_race(self._trials.benchmark_digest, list(map(joint.timed, raced, outcome)))
        if leader := joint.leader:
            is_gaining, picks = joint.gain(leader) > 1, joint.picks(leader)
            findings = (_provisional(task, picks[task] if is_gaining else task.default) for task in picks)
            store.record(findings=findings)
        return is_whole

    def _confirm(self, picks: Picks, least_gain: float) -> None:
        """Drops the picks that gain too little together, and keeps the rest if the whole is faster."""
        winners = {task: schedule for task, schedule in picks.items() if schedule != task.default}
        final = self._together(winners)
        gains = {task: self._gain(task, winners[task], final) for task in winners} if final else {}
        kept = {task: winners[task] for task in gains if gains[task] > least_gain}
        if final and kept != winners:
            final = self._together(kept)
        is_faster = final is not None and final.whole_ratio < 1

        def finding(task: TuningTask) -> Finding:
            if is_faster and task in kept:
                return Finding(task.key, Standing.CONFIRMED, record_of(kept[task]), gains[task])
            if is_faster and task not in winners:
                return Finding(task.key, Standing.CONFIRMED)
            if task not in gains:
                return Finding(task.key, Standing.PROVISIONAL)
            return Finding(task.key, Standing.CONFIRMED if gains[task] < _CLEAR_LOSS else Standing.DECLINED)

        self._setting.store.record(findings=map(finding, picks))

    def _together(self, picks: Picks) -> Comparison | None:
        """Times the model that has these schedules, and defaults elsewhere, against the untuned one."""
        trials = [_trial_of(picks)] if picks else []
        outcomes = [outcome for _, outcome in self._trials.compared(trials, is_final=True)]
        if outcomes and isinstance(outcomes[0], str):
            self._unconfirmed = outcomes[0]
        return next((outcome for outcome in outcomes if isinstance(outcome, Comparison)), None)

    def _gain(self, task: TuningTask, schedule: Schedule[Any], final: Comparison) -> float:
        """The lower of its gains in the search and in the `final` comparison, since either may be luck.

        A wrong result makes it 0.
        """
        ratios = [self._trials.verdict(each, final)[0] for each in _trial_of({task: schedule})]
        final_gain = len(ratios) / sum(ratio or math.inf for ratio in ratios)
        return min(final_gain, task.gain(schedule))

    def _record(self, verdicts: Sequence[tuple[Candidate, float | None, str | None]]) -> None:
        """What one trial showed is stored at once, so that an interrupted search loses none of it."""
        measurements = []
        for (task, _, schedule), ratio, failure in verdicts:
            task.learn(schedule, ratio)
            self.measured += ratio is not None
            self._failures += [failure] if failure else []
            measurements.append(
                (task.key, Measurement(record_of(task.default), record_of(schedule), ratio, failure))
            )
        tasks = dict.fromkeys(candidate.task for candidate, _, _ in verdicts)
        self._setting.store.record(measurements, (_provisional(task, task.proven) for task in tasks))


def _confirming_seconds(first_round: float) -> float:
    """Confirming builds about as much as the first round does."""
    return first_round + 4 * FINAL_TIMING_SECONDS


def _trial_of(picks: Picks) -> Trial:
    return [
        Candidate(task, instance, schedule) for task, schedule in picks.items() for instance in task.instances
    ]


def _provisional(task: TuningTask, schedule: Schedule[Any]) -> Finding:
    record = None if schedule == task.default else record_of(schedule)
    return Finding(task.key, Standing.PROVISIONAL, record, task.gain(schedule))
