"""Schedules all regions of a program in one step."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from types import MappingProxyType
from typing import Any

from doccc.directives.matching import NO_DIRECTIVES, Directives
from doccc.ir.expr import Buffer
from doccc.ir.program import Loop, Program, Region, Stmt
from doccc.ir.transform import Names, anonymous, replace_buffers_in
from doccc.schedule.architecture import Architecture
from doccc.schedule.plan import Plan, Variant
from doccc.schedule.recipe import Schedule
from doccc.schedule.selection import Choice, Selector, TunedSchedule

TunedSchedules = Mapping[tuple[str, int], Sequence[TunedSchedule]]
"""Legal schedules to take in place of defaults, by architecture and by the region's position."""

NOT_TUNED: TunedSchedules = MappingProxyType({})


def schedule(
    program: Program,
    arch: Architecture[Any],
    directives: Directives = NO_DIRECTIVES,
    tuned: TunedSchedules = NOT_TUNED,
) -> Plan:
    """Gives each region what directives ask for, or else its tuned schedule, or else a default."""
    selector = Selector(arch, program.signature, directives)
    selections = directives.selections(program.node_names, arch.name)

    def choose(position: int, region: Region) -> Iterable[Choice]:
        place = f"{program.regions[position].title(position)} on {arch.name}"
        choices = selector.choices(region, selections[position], place, tuned.get((arch.name, position), ()))
        return _with_one_packing(list(choices), favours_steps=bool(program.signature.state))

    plan = apply_choices(program, arch, choose)
    return arch.merge_kernels(program, plan, arch.chip) if arch.merge_kernels else plan


def _with_one_packing(choices: Sequence[Choice], favours_steps: bool) -> Iterator[Choice]:
    """Where the variants for one row and for many would pack their weights differently, one side gives way.

    A model with state mostly takes single steps, so its longer calls do. In any other, one row is the rare
    case, and takes the schedule for the fewest rows after it.
    """
    schedules = [choice.schedule for choice in choices]
    for choice in choices:
        own = choice.schedule
        if favours_steps:
            shared = own.sharing_weights_with(schedules)
        else:
            shared = next((other for other in schedules if other.sharing_weights_with([own]) != other), own)
        yield choice._replace(schedule=shared) if choice.source == "default" else choice


def apply_choices(
    program: Program, arch: Architecture[Any], choose: Callable[[int, Region], Iterable[Choice]]
) -> Plan:
    """`choose` is shown each region's position, and the region with anonymous buffers.

    Equal regions with equal choices are scheduled once.
    """

    @cache
    def applied(region: Region, chosen: Schedule[Any]) -> Region:
        return Region(chosen.apply(chosen.match(region, arch.chip)))

    names = Names(program)
    regions, variants = [], []
    for position, region in enumerate(program.regions):
        body, originals = anonymous(region.body)
        statements: list[Stmt] = []
        own: list[Variant] = []
        choices = list(choose(position, Region(body)))
        distinct = sorted({choice.schedule for choice in choices}, key=lambda s: (repr(s), s.max_registers))
        for sizes, chosen, source, evidence in choices:
            result = applied(Region(body), chosen)
            statements += with_own_buffers(result, originals, names, distinct.index(chosen))
            loops = sum(isinstance(statement, Loop) for statement in result.body)
            own.append(Variant(chosen, source, sizes, loops, evidence))
        regions.append(Region(tuple(statements)))
        variants.append(tuple(own))
    return Plan(arch.name, program.with_regions(regions), tuple(variants))


def with_own_buffers(
    scheduled: Region, originals: Mapping[str, Buffer], names: Names, number: int = 0
) -> tuple[Stmt, ...]:
    """The body over the program's buffers. Locals are told apart by `number`, so equal kernels stay equal."""
    buffers = dict(originals)
    for buffer in scheduled.buffers:
        if buffer.is_private and number:
            buffers[buffer.name] = replace(buffer, name=f"{buffer.name}_v{number}")
        elif not buffer.is_private and buffer.name not in originals:
            buffers[buffer.name] = replace(buffer, name=names.fresh(f"{buffer.name}_"))
    return replace_buffers_in(scheduled.body, buffers)
