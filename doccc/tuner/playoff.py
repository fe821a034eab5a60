"""Picks among each region's best schedules by the time of the whole, where regions' times do not add up.

The logarithm of a lineup's time over the default's is modelled as a sum of one effect for each of its
schedules. A Bayesian linear regression estimates the effects, and Thompson sampling draws what to time next.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from doccc.ir.types import Array
from doccc.schedule.recipe import Schedule
from doccc.tuner.slot import Slot

Lineup = tuple[Schedule[Any], ...]
"""A schedule for each of a playoff's slots."""

_NOISE = 0.003  # of one library's time, from where its pages lie and from effects that do not add up
_SPREAD = 0.16  # of an effect before any race, as a part of the time that the schedule can touch
_DARING = 0.7  # the part of the doubt about the effects that a draw explores
_TOLL = 0.002  # of its region's time, which a schedule must save to displace the default
_ATTEMPTS = 40  # to draw a lineup that is new


class Playoff:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self._shortlists = {slot: own for slot in slots if slot.is_open and len(own := slot.shortlist) > 1}
        self.slots = list(self._shortlists)
        entries = [(slot, schedule) for slot, (_, *others) in self._shortlists.items() for schedule in others]
        self._columns = {entry: column for column, entry in enumerate(entries)}
        self._raced: dict[Lineup, float] = {}
        self._chance = np.random.default_rng(0)

        # The belief starts from what each schedule did alone. It touches its own region, and a typical other.
        shares = np.array([slot.share for slot, _ in entries])
        effects = shares * [math.log(slot.expected_ratio(schedule)) for slot, schedule in entries]
        spreads = _SPREAD * (shares + 1 / max(len(slots), 1)) / 2
        self._precision = np.diag(spreads**-2)
        self._evidence = self._precision @ effects
        self._tolls = _TOLL * shares

    @property
    def leader(self) -> Lineup:
        """Of those that have raced, the best by its own time and by the estimate, in equal parts."""
        effects = self._effects()
        return min(self._raced, key=lambda lineup: self._raced[lineup] + self._row(lineup) @ effects)

    def gain(self, lineup: Lineup) -> float:
        return math.exp(-self._raced[lineup])

    def propose(self, count: int) -> list[Lineup]:
        """Lineups that have not raced, for as long as any might be the best."""
        if not self.slots:
            return []
        effects = self._effects()
        doubts = self._chance.multivariate_normal(
            np.zeros_like(effects), np.linalg.inv(self._precision), count * _ATTEMPTS, method="cholesky"
        )
        lineups = [
            tuple(slot.finalist for slot in self.slots),
            tuple(slot.incumbent for slot in self.slots),
            *map(self._best_under, [effects, *(effects + _DARING * doubts)]),
        ]
        new = [each for each in dict.fromkeys(lineups) if each not in self._raced and self._row(each).any()]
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
        entries = zip(self.slots, lineup, strict=True)
        row[[self._columns[entry] for entry in entries if entry in self._columns]] = 1
        return row
