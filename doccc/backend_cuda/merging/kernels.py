"""The kernels that a plan launches for one row, and the plan in which merged ones stand for them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.instructions import LOAD_ONCE
from doccc.backend_cuda.recipes.elements import Elements
from doccc.backend_cuda.recipes.gemv import Gemv
from doccc.backend_cuda.recipes.packed import PackedTiles
from doccc.backend_cuda.recipes.rows import Rows
from doccc.backend_cuda.schedule import CudaRecipe
from doccc.ir.buckets import ShapeBucket, index_of, lies_within
from doccc.ir.expr import Buffer, Space, apply
from doccc.ir.index import Dim, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import ROUNDINGS
from doccc.ir.program import Loop, Program, Region, Stmt, Tile, nests_in
from doccc.ir.transform import Names, anonymous, at_sizes, define, replace_buffers_in
from doccc.schedule.plan import Plan, Variant
from doccc.schedule.recipe import Schedule, matches
from doccc.schedule.scheduler import with_own_buffers

Temporaries = Mapping[str, frozenset[int]]
"""The buffers that need not exist in memory, each with the positions of the regions that read it."""


@dataclass(frozen=True)
class Kernel:
    """The work of the region at `position`, and of the `guests` that were merged into it.

    Work that cannot be merged has no `loop`. Otherwise `region` is the first one's, with one row, and
    `packing` gives the loop its constants.
    """

    position: int
    reads: frozenset[str]
    writes: frozenset[str]
    region: Region
    loop: Loop | None = None
    packing: tuple[Stmt, ...] = ()
    guests: tuple[int, ...] = ()

    @property
    def positions(self) -> frozenset[int]:
        return frozenset((self.position, *self.guests))

    def conflicts_with(self, other: "Kernel") -> bool:
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)

    def has_threads_of(self, other: "Kernel") -> bool:
        return bool(self.loop and other.loop and self.loop.layout == other.loop.layout)

    def with_guest(self, guest: "Kernel", loop: Loop, inner: frozenset[str] = frozenset()) -> "Kernel":
        """`loop` does the work of both, and keeps the buffers in `inner` to itself."""
        return replace(
            self,
            reads=(self.reads | guest.reads) - inner,
            writes=(self.writes | guest.writes) - inner,
            loop=loop,
            packing=self.packing + guest.packing,
            guests=(*self.guests, guest.position, *guest.guests),
        )


def with_suffix(body: Sequence[Stmt], suffix: str) -> tuple[Stmt, ...]:
    """The body with other names for its private buffers."""
    private = (buffer for buffer in Region(tuple(body)).buffers if buffer.is_private)
    return replace_buffers_in(body, {each.name: replace(each, name=each.name + suffix) for each in private})


def last_store(first: Kernel, second: Kernel, temporaries: Temporaries) -> Nest | None:
    """The first kernel's only store, if it ends with that, and need not make it once it holds the second."""
    store = first.loop.body[-1] if first.loop else None
    if not isinstance(store, Nest) or store.buffer.is_private or store.combiner or store.scatter:
        return None
    is_passed = first.writes == {store.buffer.name} and temporaries.get(store.buffer.name) == second.positions
    return store if is_passed and not first.reads & second.writes else None


def in_registers(store: Nest) -> Nest:
    """Keeps in a local what the nest would store, rounded as its buffer would."""
    rounding = ROUNDINGS.get(store.buffer.dtype)
    value = apply(rounding, store.value) if rounding else store.value
    return replace(define("passed", store.axes, value), guard=store.guard, sources=store.sources)


def split_preloads(body: Sequence[Stmt]) -> tuple[Sequence[Stmt], Sequence[Stmt]]:
    """The first statements, which read only constants and so run before the kernel waits, and the others."""
    count = next((n for n, statement in enumerate(body) if not _is_preload(statement)), len(body))
    return body[:count], body[count:]


def _is_preload(statement: Stmt) -> bool:
    if isinstance(statement, Tile):
        return statement.instruction == LOAD_ONCE
    if not (isinstance(statement, Nest) and statement.buffer.space is Space.LOCAL):
        return False
    return all(read.buffer.space is Space.CONSTANT for read in statement.reads)


class OneRow:
    """A plan at the `sizes` at which its products with weights have one row."""

    def __init__(self, program: Program, plan: Plan, chip: Chip, sizes: ShapeBucket) -> None:
        self._program, self._plan, self._chip, self._sizes = program, plan, chip, sizes
        self._ones: dict[Dim, int] = {dim: 1 for factors, _, _ in sizes for dim in factors}
        self._names = Names(plan.program)
        self._moving = {b.name for view in program.subviews for b in (view.buffer, view.base)}
        self._applied = cache(self._apply)
        readers = defaultdict(set)
        for position, region in enumerate(program.regions):
            for buffer in region.inputs:
                if buffer.space is Space.GLOBAL and buffer.dtype.is_float:
                    readers[buffer.name].add(position)
        kept = program.pinned | program.mutable | self._moving
        self.temporaries: Temporaries = {n: frozenset(own) for n, own in readers.items() if n not in kept}

    @classmethod
    def of(cls, program: Program, plan: Plan, chip: Chip) -> Self | None:
        for region, variants in zip(program.regions, plan.variants, strict=True):
            for variant in variants:
                is_gemv = isinstance(variant.schedule, Gemv | PackedTiles)
                if is_gemv and region.contraction and all(high == low == 1 for _, low, high in variant.sizes):
                    found = cls(program, plan, chip, variant.sizes)
                    if is_one_row_product(at_sizes(region, found._ones)):
                        return found
        return None

    def kernel(self, position: int) -> Kernel:
        region = self._program.regions[position]
        reads = frozenset(b.name for b in region.inputs if b.space is not Space.CONSTANT)
        writes = frozenset(buffer.name for buffer in region.outputs)
        if (reads | writes) & self._moving:  # A subview is also its base, and the other subviews of that.
            reads, writes = reads | self._moving, writes | self._moving
        plain = Kernel(position, reads, writes, region)
        variant = self._only_variant(position)
        if not (variant and isinstance(variant.schedule, Rows | Elements | PackedTiles)):
            return plain
        if variant.schedule.max_registers or writes & (self._moving | self._program.barriers):
            return plain
        body, originals = anonymous(region.body)
        narrow, scheduled = self._applied(Region(body), variant.schedule)
        if scheduled is None:
            return plain
        *packing, loop = with_own_buffers(scheduled, originals, self._names)
        assert isinstance(loop, Loop)
        region = Region(replace_buffers_in(narrow.body, originals))
        return Kernel(position, reads, writes, region, loop, tuple(packing))

    def plan_with(self, merged: Sequence[Kernel]) -> Plan:
        program = self._plan.program
        regions, variants = list(program.regions), list(self._plan.variants)
        for kernel in merged:
            for position in kernel.positions:
                own, bodies = zip(*self._variants_with(position, kernel), strict=True)
                regions[position], variants[position] = Region(sum(bodies, ())), own
        guests = (self._program.regions[guest] for kernel in merged for guest in kernel.guests)
        mutable = program.mutable | {buffer.name for guest in guests for buffer in guest.outputs}
        program = replace(program, mutable=mutable).with_regions(regions)
        return replace(self._plan, program=program, variants=tuple(variants))

    def _apply(self, region: Region, schedule: Schedule[Any]) -> tuple[Region, Region | None]:
        """The region with one row, and its schedule there if that is one kernel of a fixed size."""
        narrow = at_sizes(region, self._ones)
        for _, problem in matches([type(schedule)], narrow, self._chip):
            if not schedule.why_illegal(problem):
                body = schedule.apply(problem)
                loop, *others = (statement for statement in body if isinstance(statement, Loop))
                if isinstance(loop.axis.extent, int) and loop.axis.extent and not others:
                    return narrow, Region(body)
        return narrow, None

    def _only_variant(self, position: int) -> Variant | None:
        """The variant that runs for one row, unless other dimensions have a say in that."""
        variants = self._plan.variants[position]
        if any(dim not in self._ones for each in variants for factors, _, _ in each.sizes for dim in factors):
            return None
        return next(variant for variant in variants if lies_within(self._ones, variant.sizes))

    def _variants_with(self, position: int, kernel: Kernel) -> Iterator[tuple[Variant, tuple[Stmt, ...]]]:
        """Each variant with its statements, where `kernel` takes over the sizes for one row."""
        old, statements = self._only_variant(position), iter(self._plan.program.regions[position].body)
        for variant in self._plan.variants[position]:
            own = tuple(_take(statements, variant.loops))
            if variant is not old:
                yield variant, own
                continue
            is_stored = all(each.name in kernel.writes for each in self._program.regions[position].outputs)
            one_row = replace(variant, sizes=self._sizes, is_stored=is_stored)
            if position == kernel.position and kernel.loop:
                assert isinstance(variant.schedule, CudaRecipe)
                exact = replace(variant.schedule, quick=False)  # A guest's functions may need that.
                yield replace(one_row, schedule=exact), (*kernel.packing, kernel.loop)
            else:
                yield replace(one_row, loops=0, merged_into=kernel.position), ()
            yield from ((replace(variant, sizes=rest), own) for rest in self._beyond_one_row(variant.sizes))

    def _beyond_one_row(self, sizes: ShapeBucket) -> Iterator[ShapeBucket]:
        """What is left of a bucket that holds the sizes for one row, if anything."""
        for factors, _, _ in self._sizes:
            others = tuple(bound for bound in sizes if bound[0] != factors)
            high = next((high for own, _, high in sizes if own == factors), upper(index_of(factors)))
            if high > 1:
                yield (*others, (factors, 2, high))


def is_one_row_product(region: Region) -> bool:
    return bool(region.contraction and not region.contraction.rows)


def _take(statements: Iterator[Stmt], loops: int) -> Iterator[Stmt]:
    """The statements up to so many loops."""
    while loops:
        yield (statement := next(statements))
        loops -= isinstance(statement, Loop)


def readers_of(body: Sequence[Stmt], buffer: Buffer) -> list[Nest]:
    return [nest for nest in nests_in(body) if any(read.buffer.name == buffer.name for read in nest.reads)]
