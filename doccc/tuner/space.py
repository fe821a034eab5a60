"""The schedules that are worth trying on a region, and how to get from one to another."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from doccc.ir.program import Region
from doccc.schedule.architecture import Architecture
from doccc.schedule.constraints import Constraints, choose
from doccc.schedule.legality import Illegal
from doccc.schedule.recipe import Schedule, matches
from doccc.tuner.messages import Record

_FIXED = "quick"  # this parameter trades accuracy for speed, which tuning must not
_STEPS = (1 / 2, 2 / 3, 3 / 2, 2)
_RIVALS_SHARE = 0.2
_CLEARLY_SLOWER = 1.1


def record_of(schedule: Schedule[Any]) -> Record:
    return Record(schedule.recipe, schedule.parameters)


def schedule_of(record: Record, region: Region, arch: Architecture[Any]) -> Schedule[Any]:
    """Raises Illegal unless the record suits the region. A parameter that it lacks takes its default."""
    return choose(
        region, arch.recipes, arch.chip, Constraints(record.recipe, tuple(record.parameters.items()))
    )


class Space:
    def __init__(self, region: Region, arch: Architecture[Any], default: Schedule[Any]) -> None:
        self._region, self._arch = region, arch
        self._problems = dict(matches(arch.recipes, region, arch.chip))
        self.default = default.plainest(self._problems[type(default)])

    @cached_property
    def _ranked(self) -> dict[str, Sequence[Schedule[Any]]]:
        """Each suitable recipe's candidates, as its model of the chip ranks them."""
        ranked = {}
        for recipe, problem in self._problems.items():
            if self._may_win(recipe) and (candidates := recipe.candidates(problem)):
                ranked[recipe.recipe] = candidates
        return ranked

    def read(self, record: Record) -> Schedule[Any]:
        """Raises Illegal."""
        return schedule_of(record, self._region, self._arch)

    def legal(self, schedule: Schedule[Any]) -> Schedule[Any] | None:
        """The schedule in its one spelling, if it is legal."""
        problem = self._problems[type(schedule)]
        return None if schedule.why_illegal(problem) else schedule.plainest(problem)

    def favoured(self, chance: random.Random) -> Schedule[Any] | None:
        """One that a recipe's model thinks well of. Mostly, the recipe is the default's."""
        rivals = [name for name in self._ranked if name != self.default.recipe]
        name = chance.choice(rivals) if rivals and chance.random() < _RIVALS_SHARE else self.default.recipe
        ranked = self._ranked.get(name, [self.default])
        rank = int(chance.expovariate(1 / max(len(ranked) / 16, 4)))
        return self.legal(ranked[rank % len(ranked)])

    def varied(self, schedule: Schedule[Any], chance: random.Random) -> Schedule[Any] | None:
        """The schedule with one parameter moved a step, and any others that must follow it."""
        name = chance.choice([name for name in schedule.parameters if name != _FIXED])
        ranked = self._ranked.get(schedule.recipe, ())
        value = _moved(getattr(schedule, name), {getattr(other, name) for other in ranked}, chance)
        moved = replace(schedule, **{name: value})
        alike = [other for other in ranked if getattr(other, name) == value]
        return self.legal(moved) or self._nearest(record_of(moved), alike)

    def adapted(self, record: Record) -> Schedule[Any] | None:
        """The legal schedule that is most like a record which was made for another region.

        A recipe's own candidates come first, because their tiles divide this region evenly.
        """
        ranked = self._ranked.get(record.recipe, ())
        if len(ranked) > 1:
            return self._nearest(record, ranked)
        try:
            return self.read(record)
        except Illegal:
            return None

    def seems_slower(self, schedule: Schedule[Any]) -> bool:
        """Whether the recipe's model puts it clearly behind the default, as one more wave of tiles does."""
        if schedule.recipe != self.default.recipe or not schedule.runs_in_waves:
            return False
        own, usual = (each.expected_time(self._problems[type(each)]) for each in (schedule, self.default))
        return bool(own and usual and own > _CLEARLY_SLOWER * usual)

    def _may_win(self, recipe: type[Schedule[Any]]) -> bool:
        """A recipe with no tiles, on a region that it declines, can be hundreds of times slower."""
        if recipe.has_tiles or isinstance(self.default, recipe):
            return True
        return not self.default.has_tiles and recipe.default(self._problems[recipe]) is not None

    def _nearest(self, record: Record, candidates: Sequence[Schedule[Any]]) -> Schedule[Any] | None:
        ordered = sorted(candidates, key=lambda other: sum(_differences(record, other)))
        return next(filter(None, map(self.legal, ordered[:8])), None)


def _moved(value: Any, known: set[Any], chance: random.Random) -> Any:
    """A value near this one: a multiple, or the next among the `known` ones."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, tuple):
        position = chance.randrange(len(value)) if value else None
        return tuple(_moved(n, set(), chance) if i == position else n for i, n in enumerate(value))
    below, above = sorted(n for n in known if n < value)[-2:], sorted(n for n in known if n > value)[:2]
    nearby = (value - 1, value + 1) if value <= 8 else ()
    return chance.choice(
        sorted({*below, *above, *nearby, *(round(value * step) for step in _STEPS)} - {value})
    )


def _differences(record: Record, schedule: Schedule[Any]) -> Iterator[float]:
    """For each number, by how many doublings the two differ."""
    for name, own in schedule.parameters.items():
        other = record.parameters.get(name, own)
        pairs = zip(
            *(value if isinstance(value, tuple) else (value,) for value in (own, other)), strict=False
        )
        yield from (abs(math.log2(max(a, 0.5) / max(b, 0.5))) for a, b in pairs)
