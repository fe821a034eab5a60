"""Schedules all regions of a program in one step, and packs the constants as the recipes declare."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from doccc.errors import CompileError
from doccc.ir.expr import Buffer, Space
from doccc.ir.interpreter import fold
from doccc.ir.program import Nest, Program, Region, Stmt
from doccc.ir.transform import Names, anonymous, replace_buffers_in
from doccc.ir.types import Array
from doccc.schedule.recipe import Chip, Schedule


@dataclass(frozen=True)
class Plan:
    """A program scheduled for one architecture, with each region's schedule."""

    arch: str
    program: Program
    schedules: tuple[Schedule[Any], ...]


def schedule(program: Program, recipes: Sequence[type[Schedule[Chip]]], chip: Chip, arch: str) -> Plan:
    """Gives each region the default of the first recipe that suits it. Equal regions are scheduled once."""
    done: dict[tuple[Stmt, ...], tuple[Schedule[Chip], Region]] = {}
    names = Names(program)
    regions, schedules = [], []
    for region in program.regions:
        body, originals = anonymous(region.body)
        if body not in done:
            chosen = _default(Region(body), recipes, chip)
            done[body] = chosen, Region(chosen.apply(Region(body), chip))
        chosen, scheduled = done[body]
        added = (b for b in scheduled.buffers if not b.is_private and b.name not in originals)
        buffers = {**originals, **{b.name: replace(b, name=names.fresh(f"{b.name}_")) for b in added}}
        regions.append(Region(replace_buffers_in(scheduled.body, buffers)))
        schedules.append(chosen)
    return Plan(arch, program.with_regions(regions), tuple(schedules))


def _default(region: Region, recipes: Iterable[type[Schedule[Chip]]], chip: Chip) -> Schedule[Chip]:
    for recipe in recipes:
        if chosen := recipe.default(region, chip):
            return chosen
    raise CompileError(f"no recipe suits the region of {', '.join(repr(s.name) for s in region.sources)}")


def pack_constants(plan: Plan) -> Plan:
    """Runs the nests that write constants. Each constant is then named by its bytes, so equal ones merge."""
    packed: dict[str, Array] = {}
    regions = []
    for region in plan.program.regions:
        constants = dict(plan.program.constants)
        body = []
        for statement in region.body:
            if isinstance(statement, Nest) and statement.buffer.space is Space.CONSTANT:
                constants[statement.buffer.name] = fold(statement, constants)
            else:
                body.append(statement)
        used = (buffer for buffer in Region(tuple(body)).buffers if buffer.space is Space.CONSTANT)
        regions.append(
            Region(replace_buffers_in(body, {b.name: _stored(b, constants, packed) for b in used}))
        )
    return replace(plan, program=replace(plan.program, regions=tuple(regions), constants=packed))


def _stored(buffer: Buffer, constants: Mapping[str, Array], packed: dict[str, Array]) -> Buffer:
    data = np.ascontiguousarray(constants[buffer.name]).reshape(-1)
    name = f"{buffer.dtype}_{hashlib.sha256(data.view(np.uint8).data).hexdigest()[:20]}"
    packed.setdefault(name, data)
    return replace(buffer, name=name)
