"""Picks among each region's best schedules by the time of the whole, where regions' times do not add up.

The logarithm of a lineup's time over the default's is modelled as a sum of one effect for each of its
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
from doccc.tuner.slot import Slot
from doccc.tuner.space import record_of
from doccc.tuner.store import Entrant

Picks = Mapping[Slot, Schedule[Any]]
Lineup = tuple[Schedule[Any], ...]
"""A schedule for each of a playoff's slots."""

_NOISE = 0.003  # of one library's time, from where its pages lie and from effects that do not add up
_SPREAD = 0.16  # of an effect before any race, as a part of the time that the schedule can touch
# How much of the doubt about the effects a draw explores. The second serves once the first finds nothing new:
# schedules that hinder each other make the estimate too sure that each of them is bad.
_DARINGS = (0.7, 2.0)
_TOLL = 0.002  # of its region's time, which a schedule must save to displace the default
_ATTEMPTS = 40  # to draw a lineup that is new


class Playoff:
    """It goes on from the `earlier` races of the same slots."""

    def __init__(self, slots: Sequence[Slot], earlier: Sequence[Sequence[Entrant]] = ()) -> None:
        races = [race for entrants in earlier if (race := list(_recalled(slots, entrants)))]
        shortlists = {slot: dict.fromkeys(slot.shortlist) for slot in slots if slot.is_open}
        for slot, schedule in (entry for race in races for picks, _ in race for entry in picks.items()):
            shortlists[slot].setdefault(schedule)
        self._shortlists = {slot: list(own) for slot, own in shortlists.items() if len(own) > 1}
        self._positions = {slot: position for position, slot in enumerate(slots)}
        self.slots = list(self._shortlists)
        entries = [(slot, schedule) for slot, (_, *others) in self._shortlists.items() for schedule in others]
        self._columns = {entry: column for column, entry in enumerate(entries)}
        self._raced: dict[Lineup, float] = {}
        self._proposed: set[Lineup] = set()
        self._chance = np.random.default_rng(0)

        # The belief starts from what each schedule did alone. It touches its own region, and a typical other.
        shares = np.array([slot.share for slot, _ in entries])
        effects = shares * [math.log(slot.expected_ratio(schedule)) for slot, schedule in entries]
        spreads = _SPREAD * (shares + 1 / max(len(slots), 1)) / 2
        self._precision = np.diag(spreads**-2)
        self._evidence = self._precision @ effects
        self._tolls = _TOLL * shares
        for race in races:
            lineups = [tuple(picks.get(slot, slot.default) for slot in self.slots) for picks, _ in race]
            self.learn(lineups, [ratio for _, ratio in race])

    @property
    def leader(self) -> Lineup | None:
        """Of those that have raced, the best by its own time and by the estimate, in equal parts."""
        effects = self._effects()
        scores = {lineup: own + self._row(lineup) @ effects for lineup, own in self._raced.items()}
        return min(scores, key=scores.__getitem__, default=None)

    def gain(self, lineup: Lineup) -> float:
        return math.exp(-self._raced[lineup])

    def picks(self, lineup: Lineup) -> Picks:
        return dict(zip(self.slots, lineup, strict=True))

    def entrant(self, lineup: Lineup, ratio: float) -> Entrant:
        changes = ((slot, own) for slot, own in self.picks(lineup).items() if own != slot.default)
        return Entrant({self._positions[slot]: record_of(own) for slot, own in changes}, float(ratio))

    def propose(self, count: int) -> list[Lineup]:
        """Lineups that have not been tried, for as long as any might be the best."""
        if not self.slots:
            return []
        effects = self._effects()
        doubts = self._chance.multivariate_normal(
            np.zeros_like(effects), np.linalg.inv(self._precision), count * _ATTEMPTS, method="cholesky"
        )
        guesses = [effects, *(effects + daring * doubt for daring in _DARINGS for doubt in doubts)]
        lineups = [
            tuple(slot.finalist for slot in self.slots),
            tuple(slot.incumbent for slot in self.slots),
            *map(self._best_under, guesses),
        ]
        tried = self._proposed.union(self._raced)
        new = [each for each in dict.fromkeys(lineups) if each not in tried and self._row(each).any()]
        self._proposed.update(new[:count])
        return new[:count]

    def learn(self, lineups: Sequence[Lineup], ratios: Sequence[float]) -> None:
        """`ratios` are from one race, so the noise of its baseline is in them all."""
        rows, logs = np.array([self._row(lineup) for lineup in lineups]), np.log(ratios)
        weighted = np.linalg.solve(_NOISE**2 * (np.eye(len(rows)) + 1), rows).T
        self._precision += weighted @ rows
        self._evidence += weighted @ logs
        self._raced.update(zip(lineups, logs, strict=True))

    def _effects(self) -> Array:
        return np.asarray(np.linalg.solve(self._precision, self._evidence) + self._tolls)

    def _best_under(self, effects: Array) -> Lineup:
        def best(slot: Slot) -> Schedule[Any]:
            default, *others = self._shortlists[slot]
            own = {default: 0.0} | {each: effects[self._columns[slot, each]] for each in others}
            return min(own, key=own.__getitem__)

        return tuple(map(best, self.slots))

    def _row(self, lineup: Lineup) -> Array:
        row = np.zeros(len(self._columns))
        entries = self.picks(lineup).items()
        row[[self._columns[entry] for entry in entries if entry in self._columns]] = 1
        return row


def _recalled(slots: Sequence[Slot], entrants: Sequence[Entrant]) -> Iterator[tuple[Picks, float]]:
    """Those whose schedules may all still be used."""
    for entrant in entrants:
        with suppress(Illegal):
            picks = {slots[n]: slots[n].space.read(record) for n, record in entrant.changes.items()}
            if all(slot.is_open and schedule in slot.sound for slot, schedule in picks.items()):
                yield picks, entrant.ratio
