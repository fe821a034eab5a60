"""One architecture of a library, with all that scheduling needs to know of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from doccc.schedule.recipe import Chip, Schedule


@dataclass(frozen=True)
class Architecture(Generic[Chip]):
    """A region takes the first of the `recipes` that suits it.

    With `packs_alike`, all of a recipe's schedules read the same packed weights. Each part of a range of
    sizes can then have a default that is chosen freely.
    """

    name: str
    chip: Chip
    recipes: Sequence[type[Schedule[Chip]]]
    packs_alike: bool = False
