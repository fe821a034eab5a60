"""One architecture of a library, with all that scheduling needs to know of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from doccc.ir.kinds import Attention, Contraction
from doccc.ir.program import Program, Region
from doccc.schedule.packed_weights import PANEL
from doccc.schedule.plan import Plan
from doccc.schedule.problems import Chip
from doccc.schedule.recipe import Schedule, matches


@dataclass(frozen=True)
class Architecture(Generic[Chip]):
    """A region takes the first of the `recipes` that suits it. Together they set the limits of fusion.

    With `packs_alike`, all of a recipe's schedules read the same packed weights. Each part of a range of
    sizes can then have a default that is chosen freely. With `prefers_unsigned`, the chip multiplies unsigned
    bytes by signed weights faster than it does signed ones. With `rounds_rows`, it multiplies quantized
    weights faster by rows of int8 than by floats. With `fuses_crops`, an epilogue loses little by a guard on
    each element. With `keeps_sums`, its cores are few enough for each to have a copy of an array that a loop
    accumulates into. With `stacks_vectors`, it multiplies a matrix by a few vectors in about the time of one.
    With `replays_steps`, a call is a recorded graph, which would have to be built anew for other kernels, so
    one default serves all lengths of a cache. With `widens_in_steps`, a step has scratch in which to widen a
    panel of 4-bit weights to bytes.
    """

    name: str
    chip: Chip
    recipes: Sequence[type[Schedule[Any]]]
    packs_alike: bool = False
    prefers_unsigned: bool = True
    rounds_rows: bool = False
    fuses_crops: bool = False
    keeps_sums: bool = False
    stacks_vectors: bool = False
    replays_steps: bool = False
    widens_in_steps: bool = False
    packed_strip: int = PANEL  # the columns of quantized weights that lie together
    launch_cost: int = 1 << 13  # the elements at which a map makes one test while a launch starts
    other_chips: Sequence[Chip] = ()  # those of the library's other architectures, which get the same regions
    # The last step of scheduling. It is given the canonical program, its plan and the chip.
    merge_kernels: Callable[[Program, Plan, Chip], Plan] | None = None

    @property
    def skips_unread(self) -> bool:
        return any(recipe.skips_unread for recipe in self.recipes)

    @property
    def runs_recurrences(self) -> bool:
        return any(recipe.runs_recurrences for recipe in self.recipes)

    def gains_by_recurrence(self, region: Region) -> bool:
        def has_default(chip: Chip) -> bool:
            return any(recipe.default(problem) for recipe, problem in matches(self.recipes, region, chip))

        return all(map(has_default, (self.chip, *self.other_chips)))

    def holds_rows(self, anchor: Contraction | None, width: int) -> bool:
        return any(recipe.holds_rows(anchor, width, self.chip) for recipe in self.recipes)

    def fuses_attention(self, attention: Attention) -> bool:
        return any(recipe.fuses_attention(attention) for recipe in self.recipes)
