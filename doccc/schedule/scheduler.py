"""Schedules all regions of a program in one step, and packs the constants as the recipes declare."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

from doccc.directives.entries import Entry
from doccc.directives.steering import UNSTEERED, Steering
from doccc.ir.expr import Buffer, Space
from doccc.ir.index import Dim
from doccc.ir.interpreter import fold
from doccc.ir.program import Loop, Nest, Program, Region, Stmt
from doccc.ir.transform import Names, anonymous, replace_buffers_in
from doccc.ir.types import Array
from doccc.schedule.choice import Wish, choose
from doccc.schedule.legality import Illegal
from doccc.schedule.recipe import Chip, Schedule
from doccc.schedule.sizes import Sizes, cut, defaults_by_size

Body = tuple[Stmt, ...]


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
    dims = program.signature.dims

    @cache
    def wished(body: Body, wish: Wish) -> Schedule[Chip]:
        return choose(Region(body), recipes, chip, wish)

    @cache
    def defaults(body: Body) -> list[tuple[Sizes, Schedule[Chip]]]:
        return defaults_by_size(Region(body), dims if by_size else (), recipes, chip)

    def directed(
        body: Body, entries: Sequence[Entry], place: str
    ) -> Iterator[tuple[Sizes, Schedule[Chip], str]]:
        for sizes, applying in _by_sizes(entries, dims):
            wishes = list(accumulate(applying, partial(Wish.amended, api=steering.target), initial=Wish()))
            try:
                chosen = wished(body, wishes[-1])
            except Illegal as fault:
                entry = _culprit(applying, wishes, partial(wished, body), fault)
                raise entry.error(f"illegal schedule for {place}: {fault}") from None
            is_steered = wishes[-1] != Wish() or any(entry.shapes_regions for entry in applying)
            yield sizes, chosen, "directive" if is_steered else "default"

    @cache
    def applied(body: Body, chosen: Schedule[Chip]) -> Region:
        return Region(chosen.apply(Region(body), chip))

    names = Names(program)
    regions, variants = [], []
    selections = steering.selections(program.node_names, arch)
    for position, (region, entries) in enumerate(zip(program.regions, selections, strict=True)):
        body, originals = anonymous(region.body)
        place = f"{region.title(position)} on {arch}"
        statements: list[Stmt] = []
        own: list[Variant] = []
        numbers: dict[Schedule[Chip], int] = {}
        if any(Wish().amended(entry, steering.target) != Wish() for entry in entries):
            choices = list(directed(body, entries, place))
        else:
            source = "directive" if any(entry.shapes_regions for entry in entries) else "default"
            choices = [(sizes, chosen, source) for sizes, chosen in defaults(body)]
        for sizes, chosen, source in choices:
            result = applied(body, chosen)
            added = (b for b in result.buffers if b.name not in originals and not b.is_private)
            buffers = {**originals, **{b.name: replace(b, name=names.fresh(f"{b.name}_")) for b in added}}
            # Each schedule has locals of its own. Their names must not differ between equal kernels.
            if number := numbers.setdefault(chosen, len(numbers)):
                buffers |= {
                    b.name: replace(b, name=f"{b.name}_v{number}") for b in result.buffers if b.is_private
                }
            statements += replace_buffers_in(result.body, buffers)
            own.append(Variant(chosen, source, sizes, sum(isinstance(s, Loop) for s in result.body)))
        regions.append(Region(tuple(statements)))
        variants.append(tuple(own))
    return Plan(arch, program.with_regions(regions), tuple(variants))


def _by_sizes(entries: Sequence[Entry], dims: Sequence[Dim]) -> Iterator[tuple[Sizes, list[Entry]]]:
    """Cuts the dimensions' ranges wherever an entry's range ends, and gives each part's entries."""
    starts = {}
    for dim in dims:
        ranges = [entry.dims[dim.name] for entry in entries if dim.name in entry.dims]
        starts[dim] = {n for low, high in ranges for n in (low, high + 1) if dim.low < n <= dim.high}
    for sizes in cut(starts):
        yield sizes, [entry for entry in entries if all(entry.covers(d.name, n) for d, n, _ in sizes)]


def _culprit(
    entries: Sequence[Entry], wishes: Sequence[Wish], attempt: Callable[[Wish], object], fault: Illegal
) -> Entry:
    """The entry from which on the wish has had this fault. `wishes` has the one before each entry."""
    for entry, before in reversed(list(zip(entries, wishes, strict=False))):
        try:
            attempt(before)
        except Illegal as earlier:
            if earlier.args == fault.args:
                continue
        return entry
    raise AssertionError("a default is always legal")


def pack_constants(plan: Plan) -> Plan:
    """Runs the nests that write constants. Each constant is then named by its bytes, so equal ones merge."""
    packed: dict[str, Array] = {}
    regions = [_with_packed(region, plan.program.constants, packed) for region in plan.program.regions]
    return replace(plan, program=replace(plan.program, regions=tuple(regions), constants=packed))


def _with_packed(region: Region, given: Mapping[str, Array], packed: dict[str, Array]) -> Region:
    constants = {buffer.name: given[buffer.name] for buffer in region.buffers if buffer.name in given}
    distinct: dict[Nest, Buffer] = {}  # a region's variants mostly pack alike
    twins: dict[str, Buffer] = {}
    body: list[Stmt] = []
    for statement in region.body:
        (statement,) = replace_buffers_in([statement], twins)
        if not (isinstance(statement, Nest) and statement.buffer.space is Space.CONSTANT):
            body.append(statement)
            continue
        buffer = statement.buffer
        first = distinct.setdefault(replace(statement, buffer=replace(buffer, name="")), buffer)
        if first == buffer:
            constants[buffer.name] = fold(statement, constants)
        else:
            twins[buffer.name] = first
    used = (buffer for buffer in Region(tuple(body)).buffers if buffer.space is Space.CONSTANT)
    return Region(replace_buffers_in(body, {b.name: _stored(b, constants, packed) for b in used}))


def _stored(buffer: Buffer, constants: Mapping[str, Array], packed: dict[str, Array]) -> Buffer:
    data = np.ascontiguousarray(constants[buffer.name]).reshape(-1)
    name = f"{buffer.dtype}_{hashlib.sha256(data.view(np.uint8).data).hexdigest()[:20]}"
    packed.setdefault(name, data)
    return replace(buffer, name=name)
