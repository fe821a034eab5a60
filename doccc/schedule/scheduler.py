"""Schedules all regions of a program in one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from doccc.directives.steering import UNSTEERED, Steering
from doccc.ir.expr import Buffer
from doccc.ir.program import Loop, Program, Region, Stmt
from doccc.ir.transform import Names, anonymous, replace_buffers_in
from doccc.schedule.chooser import Chooser
from doccc.schedule.recipe import Chip, Schedule
from doccc.schedule.sizes import Sizes


@dataclass(frozen=True)
class Variant:
    """A region's schedule at some sizes, and how many of the region's parallel loops are its own."""

    schedule: Schedule[Any]
    source: str
    sizes: Sizes
    loops: int


@dataclass(frozen=True)
class Plan:
    """A program scheduled for one architecture. At any sizes, exactly one of a region's variants runs."""

    arch: str
    program: Program
    variants: tuple[tuple[Variant, ...], ...]


def schedule(
    program: Program,
    recipes: Sequence[type[Schedule[Chip]]],
    chip: Chip,
    arch: str,
    steering: Steering = UNSTEERED,
    by_size: bool = False,
) -> Plan:
    """Gives each region what directives ask for, or else a default. Equal regions are scheduled once.

    `by_size` lets the default vary over the ranges of named dimensions. It suits a target whose schedules
    share their packed weights.
    """
    chooser = Chooser(recipes, chip, program.signature.dims, steering.target, by_size)

    @cache
    def applied(region: Region, chosen: Schedule[Chip]) -> Region:
        return Region(chosen.apply(region, chip))

    names = Names(program)
    regions, variants = [], []
    selections = steering.selections(program.node_names, arch)
    for position, (region, entries) in enumerate(zip(program.regions, selections, strict=True)):
        body, originals = anonymous(region.body)
        statements: list[Stmt] = []
        own: list[Variant] = []
        numbers: dict[Schedule[Chip], int] = {}
        place = f"{region.title(position)} on {arch}"
        for sizes, chosen, source in chooser.choices(Region(body), entries, place):
            result = applied(Region(body), chosen)
            statements += _named(result, originals, names, numbers.setdefault(chosen, len(numbers)))
            own.append(Variant(chosen, source, sizes, sum(isinstance(s, Loop) for s in result.body)))
        regions.append(Region(tuple(statements)))
        variants.append(tuple(own))
    return Plan(arch, program.with_regions(regions), tuple(variants))


def _named(scheduled: Region, originals: Mapping[str, Buffer], names: Names, number: int) -> tuple[Stmt, ...]:
    """The body over the program's buffers. Locals are told apart by `number`, so equal kernels stay equal."""
    buffers = dict(originals)
    for buffer in scheduled.buffers:
        if buffer.is_private and number:
            buffers[buffer.name] = replace(buffer, name=f"{buffer.name}_v{number}")
        elif not buffer.is_private and buffer.name not in originals:
            buffers[buffer.name] = replace(buffer, name=names.fresh(f"{buffer.name}_"))
    return replace_buffers_in(scheduled.body, buffers)
