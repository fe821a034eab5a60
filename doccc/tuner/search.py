"""The search: rounds of trials that try candidates for many regions, a playoff, and a last check."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

from doccc.schedule.recipe import Schedule
from doccc.tuner.playoff import Lineup, Picks, Playoff
from doccc.tuner.slot import Slot
from doccc.tuner.space import record_of
from doccc.tuner.store import Finding, Measurement, Standing
from doccc.tuner.timing import Comparison
from doccc.tuner.trials import FINAL_TIMING_SECONDS, Candidate, Setting, Trial, Trials

_MOST_AT_ONCE = 8  # trials in a round; each build holds a copy of the weights
_PLAYOFF_SHARE, _MOST_PLAYOFF_TRIALS = 0.25, 256
_CLEAR_LOSS = 0.98


class Search:
    def __init__(self, setting: Setting, trials: Trials, slots: Sequence[Slot]) -> None:
        self.measured = 0
        self._setting, self._trials, self._slots = setting, trials, slots
        self._span, self._width = trials.span, min(setting.executor.width, _MOST_AT_ONCE)
        self._offsets = cycle(range(self._span))
        self._retries: deque[Trial] = deque()
        self._failures: list[str] = []
        self._unconfirmed: str | None = None

    def run(self, seconds: float) -> None:
        """It always makes one round, and confirms any gain that it finds."""
        end, regions_interact = time.monotonic() + seconds, self._span > 1
        first_round = self._explore(end, _PLAYOFF_SHARE * seconds if regions_interact else 0)
        playoff_end = end - _confirming_seconds(first_round)
        if regions_interact and first_round and (picks := self._play_off(playoff_end, first_round)):
            self._confirm(picks, least_gain=0)  # the whole has spoken for each, so only a wrong result counts
        else:
            hopeful = (slot for slot in self._slots if slot.is_open and slot.finalist != slot.default)
            self._confirm({slot: slot.finalist for slot in hopeful}, least_gain=1)

    def troubles(self) -> Iterator[str]:
        if self._failures:
            yield f"{len(self._failures)} trials or candidates failed. The first: {self._failures[0]}"
        if self._unconfirmed:
            yield f"its winners are not used, since they could not be confirmed: {self._unconfirmed}"

    def _explore(self, end: float, playoff_seconds: float) -> float:
        """Leaves time for what follows, and returns the seconds that the first round took."""
        first_round = each_trial = 0.0
        # The first round reaches every region. Rounds double, so each shows how long the next will take.
        count, before = self._span, time.monotonic()
        while trials := list(filter(None, (self._next_trial() for _ in range(count)))):
            is_whole, now = self._round(trials), time.monotonic()
            if is_whole:  # one that waited out a hang says nothing of the next
                first_round = first_round or now - before
                each_trial = max((now - before) / len(trials), each_trial * 0.8)
            before = now
            has_playoff = playoff_seconds > first_round
            left = end - now - _confirming_seconds(first_round) - (playoff_seconds if has_playoff else 0)
            affordable = math.floor(left / each_trial) if each_trial else int(left > 0)
            count = min(2 * count, self._width, affordable)
            self._setting.report()
        return first_round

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
        for trial, outcome in self._trials.compared(trials, is_final=False):
            if isinstance(outcome, Comparison):
                judged = (each for each in trial if each.slot.is_open)
                self._record([(each, *self._trials.verdict(each, outcome)) for each in judged])
                continue
            is_whole = False
            if len(trial) == 1:
                self._record([(trial[0], None, outcome)])
            else:  # Halving finds the one that is at fault, and loses none of the others.
                self._failures.append(outcome)
                self._retries += (trial[: len(trial) // 2], trial[len(trial) // 2 :])
        return is_whole

    def _play_off(self, end: float, round_seconds: float) -> Picks:
        """The lineup that leads at the `end`, or nothing if none has raced."""
        playoff = Playoff(self._slots, self._setting.store.races(self._trials.rehearsal))
        for _ in range(_MOST_PLAYOFF_TRIALS // self._width):
            start = time.monotonic()
            if start + round_seconds > end or not (lineups := playoff.propose(self._width)):
                break
            if self._race(playoff, lineups):
                round_seconds = time.monotonic() - start
            self._setting.report()
        return playoff.picks(leader) if (leader := playoff.leader) else {}

    def _race(self, playoff: Playoff, lineups: Sequence[Lineup]) -> bool:
        """Whether all the lineups ran. Each race is stored as it ends."""
        store, is_whole = self._setting.store, True
        for positions, outcome in self._trials.raced([_trial_of(playoff.picks(each)) for each in lineups]):
            if isinstance(outcome, str):
                self._failures.append(outcome)
                is_whole = False
                continue
            raced = [lineups[n] for n in positions]
            playoff.learn(raced, outcome)
            store.record_race(self._trials.rehearsal, list(map(playoff.entrant, raced, outcome)))
        if leader := playoff.leader:
            is_gaining, picks = playoff.gain(leader) > 1, playoff.picks(leader)
            findings = (_provisional(slot, picks[slot] if is_gaining else slot.default) for slot in picks)
            store.record(findings=findings)
        return is_whole

    def _confirm(self, picks: Picks, least_gain: float) -> None:
        """Drops the picks that gain too little together, and keeps the rest if the whole is faster."""
        winners = {slot: schedule for slot, schedule in picks.items() if schedule != slot.default}
        final = self._together(winners)
        gains = {slot: self._gain(slot, winners[slot], final) for slot in winners} if final else {}
        kept = {slot: winners[slot] for slot in gains if gains[slot] > least_gain}
        if final and kept != winners:
            final = self._together(kept)
        is_faster = final is not None and final.whole_ratio < 1

        def finding(slot: Slot) -> Finding:
            if is_faster and slot in kept:
                return Finding(slot.topic, Standing.CONFIRMED, record_of(kept[slot]), gains[slot])
            if is_faster and slot not in winners:
                return Finding(slot.topic, Standing.CONFIRMED)
            if slot not in gains:
                return Finding(slot.topic, Standing.PROVISIONAL)
            return Finding(slot.topic, Standing.CONFIRMED if gains[slot] < _CLEAR_LOSS else Standing.DECLINED)

        self._setting.store.record(findings=map(finding, picks))

    def _together(self, picks: Picks) -> Comparison | None:
        """Times the model that has these schedules, and defaults elsewhere, against the untuned one."""
        trials = [_trial_of(picks)] if picks else []
        outcomes = [outcome for _, outcome in self._trials.compared(trials, is_final=True)]
        if outcomes and isinstance(outcomes[0], str):
            self._unconfirmed = outcomes[0]
        return next((outcome for outcome in outcomes if isinstance(outcome, Comparison)), None)

    def _gain(self, slot: Slot, schedule: Schedule[Any], final: Comparison) -> float:
        """The lower of two figures, since either may have been lucky; or 0 for a wrong result."""
        ratios = [self._trials.verdict(each, final)[0] for each in _trial_of({slot: schedule})]
        return min(len(ratios) / sum(ratio or math.inf for ratio in ratios), slot.gain(schedule))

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
        self._setting.store.record(measurements, (_provisional(slot, slot.proven) for slot in slots))


def _confirming_seconds(first_round: float) -> float:
    """Confirming builds about as much as the first round does."""
    return first_round + 4 * FINAL_TIMING_SECONDS


def _trial_of(picks: Picks) -> Trial:
    return [Candidate(slot, scene, schedule) for slot, schedule in picks.items() for scene in slot.scenes]


def _provisional(slot: Slot, schedule: Schedule[Any]) -> Finding:
    record = None if schedule == slot.default else record_of(schedule)
    return Finding(slot.topic, Standing.PROVISIONAL, record, slot.gain(schedule))
