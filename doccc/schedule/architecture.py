"""One architecture of a library, with all that scheduling needs to know of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from doccc.schedule.recipe import Chip, Schedule


@dataclass(frozen=True)
class Architecture(Generic[Chip]):
    """A region takes the first of the `recipes` that suits it.

    `by_size` lets the default vary over the ranges of named dimensions. It suits a target whose schedules
    share their packed weights.
    """

    name: str
    chip: Chip
    recipes: Sequence[type[Schedule[Chip]]]
    by_size: bool = False
