"""For recipes that cut a region into simpler ones, and leave their kernels to other recipes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from doccc.ir.addressing import extents, ravel, volume
from doccc.ir.expr import Buffer
from doccc.ir.nests import Nest
from doccc.ir.program import Region, Stmt
from doccc.ir.transform import anonymous, replace_buffers_in, result_of
from doccc.schedule.constraints import Constraints, choose
from doccc.schedule.recipe import Schedule


def delegated(
    regions: Iterable[Region], recipes: Sequence[type[Schedule[Any]]], chip: object, max_registers: int
) -> tuple[Stmt, ...]:
    """The regions one after the other, each with the default of the first of `recipes` that suits it."""
    body: list[Stmt] = []
    for number, named in enumerate(regions):
        nests, outside = anonymous(named.body)
        region = Region(nests)
        schedule = choose(region, recipes, chip, Constraints(max_registers=max_registers))
        scheduled = Region(schedule.apply(schedule.match(region, chip)))
        own = {buffer.name: replace(buffer, name=f"{buffer.name}_k{number}") for buffer in scheduled.buffers}
        body += replace_buffers_in(scheduled.body, own | outside)
    packs_constants = [statement for statement in body if isinstance(statement, Nest)]
    return *packs_constants, *(statement for statement in body if not isinstance(statement, Nest))


def into_memory(name: str, nest: Nest) -> Nest:
    """The nest that copies the local which `nest` fills to a new, flat buffer, for a later kernel."""
    buffer = Buffer(name, (volume(nest.axes),), nest.buffer.dtype)
    return Nest(nest.axes, buffer, (ravel(nest.axes, extents(nest.axes)),), result_of(nest))
