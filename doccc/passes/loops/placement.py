"""Decides where each statement runs, and gives the regions and the host steps around them.

| Statement | Runs as |
|---|---|
| A run of nests | Regions that the passes for pure programs fuse |
| A parallel loop | One kernel, whose iterations the cores or the GPU's threads share |
| A serial loop or a branch around work that is worth a launch | A step of the host's |
| Any other, with the small nests beside it | One kernel on one core, or on one block of a GPU |
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto

from doccc.analysis.liveness import Place, dims_used, guard_implied, is_allocation, live_before, nests_of
from doccc.ir.addressing import dims_in
from doccc.ir.control import Block, Branch, Define, Repeat, Step, Subview, dims_set_by, joined_blocks
from doccc.ir.expr import Holds, Load, cast
from doccc.ir.imperative import Body, For, If, Let, Statement, assign
from doccc.ir.index import Dim, minimum
from doccc.ir.nests import Nest
from doccc.ir.program import Program, Region
from doccc.ir.types import DType
from doccc.passes.loops.costs import Sizes, is_shared_out, is_worth_a_launch
from doccc.passes.loops.double_buffering import Turns, in_turns
from doccc.passes.loops.kernels import as_loops, parallel_kernel, serial_kernel
from doccc.passes.loops.rewriting import Fresh
from doccc.passes.loops.segments import Optimizer, Segments

_FEWEST_TURNS = 4  # of a loop, to pay for copying an array into two slots and back
_FEW_NESTS = 3  # small ones in a row, which a loop should not launch one by one


class _Home(Enum):
    SMALL_NEST = auto()
    LARGE_NEST = auto()
    SERIAL_KERNEL = auto()
    PARALLEL_KERNEL = auto()
    HOST = auto()


def place_statements(
    program: Program, body: Body, place: Place, fresh: Fresh, optimize: Optimizer, observed: Optimizer
) -> Program:
    """`observed` optimizes the runs that are valid with no loop around them, and shows their stages."""
    placer = _Placer(program, fresh, optimize, observed)
    steps = placer.steps(body, place, Sizes(frozenset(program.signature.dims)), program.signature.dims)
    written = (buffer.name for region in placer.regions for buffer in region.outputs)
    used = {buffer.name for region in placer.regions for buffer in region.parameters}
    subviews = tuple(subview for subview in placer.subviews if subview.buffer.name in used)
    mutable = program.mutable.union(written, (subview.buffer.name for subview in subviews))
    placed = replace(
        program,
        signature=replace(program.signature, inner_dims=dims_set_by(steps)),
        control=() if all(isinstance(step, Block) for step in steps) else steps,
        subviews=subviews,
        mutable=mutable - placer.segments.temporaries,
    )
    return placed.with_regions(placer.regions, placer.segments.constants, placer.segments.remarks)


class _Placer:
    def __init__(self, program: Program, fresh: Fresh, optimize: Optimizer, observed: Optimizer) -> None:
        self.regions: list[Region] = []
        self.subviews: list[Subview] = []
        self.segments = Segments(program, fresh)
        self._fresh, self._optimize, self._observed = fresh, optimize, observed
        self._results = set(dims_in(*(size for port in program.signature.outputs for size in port.shape)))

    def steps(self, body: Body, place: Place, sizes: Sizes, dims: tuple[Dim, ...]) -> tuple[Step, ...]:
        """The host has set the `dims`."""
        sizes = sizes.on_host(body)
        body, homes = self._with_host_scalars(body, self._homes(body, place, sizes))
        places = place.of_each(body)
        steps: list[Step] = []
        for home, span in _spans(body, homes, is_repeated=bool(sizes.counters)):
            first, at = body[span.start], places[span[-1]]
            if home is _Home.HOST:
                steps += self._host_steps(first, at, sizes, dims)
                dims += (first.dim,) if isinstance(first, Let) else ()
                continue
            start = len(self.regions)
            self.regions += self._regions(home, body[span.start : span.stop], at, dims)
            steps.append(Block(range(start, len(self.regions))))
        return joined_blocks(steps)

    def _regions(self, home: _Home, body: Body, place: Place, dims: tuple[Dim, ...]) -> list[Region]:
        nests = [nest for nest in nests_of(body) if not is_allocation(nest)]
        if not nests:
            return []
        if home is _Home.SERIAL_KERNEL:
            return [serial_kernel(body, place, self._fresh)]
        if isinstance(loop := body[0], For):
            return [parallel_kernel(loop, place, self._fresh)]
        optimize = self._optimize if place.facts.conditions else self._observed
        return self.segments.regions(nests, place.live, dims, optimize)

    def _host_steps(
        self, statement: Statement, place: Place, sizes: Sizes, dims: tuple[Dim, ...]
    ) -> Iterator[Step]:
        if isinstance(statement, For):
            yield from self._host_loop(statement, place, sizes, dims)
        elif isinstance(statement, If) and isinstance(statement.condition, Load):
            arms = ((statement.then, True), (statement.otherwise, False))
            then, otherwise = (
                self.steps(arm, place.in_arm(statement, side), sizes, dims) for arm, side in arms
            )
            yield Branch(statement.condition.buffer, then, otherwise)
        elif isinstance(statement, If):
            for arm in as_loops(statement, self._fresh):
                yield from self._host_steps(arm, place, sizes, dims)
        elif isinstance(statement, Let) and isinstance(statement.value, Load):
            yield Define(statement.dim, statement.value.buffer)

    def _host_loop(self, loop: For, place: Place, sizes: Sizes, dims: tuple[Dim, ...]) -> Iterator[Step]:
        counter = loop.counter
        trips = self._fresh.dim("trips", 0, counter.high + 1)
        is_long = sizes.of(loop.count) >= _FEWEST_TURNS
        turns = in_turns(loop, place, trips, self._fresh) if is_long else Turns((), loop, (), ())
        self.subviews += turns.subviews
        slots = replace(place, live=place.live | {subview.buffer.name for subview in turns.subviews})
        yield from self.steps(
            turns.before, replace(slots, live=live_before([turns.loop], slots.live)), sizes, dims
        )
        body = self.steps(turns.loop.body, slots.inside(turns.loop), sizes.inside(loop), (*dims, counter))
        count = minimum(loop.count, counter.high + 1)
        yield Repeat(counter, count, body, loop.condition, trips if turns.after else None)
        yield from self.steps(turns.after, place, sizes, (*dims, trips))

    def _homes(self, body: Body, place: Place, sizes: Sizes) -> list[_Home]:
        """A dimension is set inside a kernel if all that lies between there and its last use can be too."""
        homes = [_home_of(each, at, sizes) for each, at in zip(body, place.of_each(body), strict=True)]
        for position, let in reversed(list(enumerate(body))):
            if isinstance(let, Let):
                last = max(
                    (n for n, each in enumerate(body) if let.dim in dims_used([each])), default=position
                )
                is_small = set(homes[position : last + 1]) <= {_Home.SMALL_NEST, _Home.SERIAL_KERNEL}
                homes[position] = (
                    _Home.SERIAL_KERNEL if is_small and let.dim not in self._results else _Home.HOST
                )
        return homes

    def _with_host_scalars(self, body: Body, homes: list[_Home]) -> tuple[Body, list[_Home]]:
        """The host reads only scalars of its own. It decides a branch on indices with no read at all."""
        placed: list[tuple[Statement, _Home]] = []
        for statement, home in zip(body, homes, strict=True):
            scalar = self._fresh.buffer("host", (), DType.I64)
            if home is _Home.HOST and isinstance(statement, Let):
                placed.append((assign(scalar, statement.value, statement.source), _Home.SMALL_NEST))
                statement = replace(statement, value=scalar[()])
            elif (
                home is _Home.HOST
                and isinstance(statement, If)
                and not isinstance(statement.condition, Holds)
            ):
                test = cast(statement.condition, DType.I64)
                placed.append((assign(scalar, test, statement.source), _Home.SMALL_NEST))
                then, otherwise = _under_their_guards(statement)
                statement = If(scalar[()], then, otherwise, statement.source)
            placed.append((statement, home))
        return tuple(statement for statement, _ in placed), [home for _, home in placed]


def _under_their_guards(branch: If) -> Iterator[Body]:
    """The arms, each with what the condition says of the indices in it."""
    for arm, outcome in ((branch.then, True), (branch.otherwise, False)):
        guard = guard_implied(branch.condition, outcome)
        yield (If(Holds(guard), arm),) if guard and arm else arm


def _home_of(statement: Statement, place: Place, sizes: Sizes) -> _Home:
    if isinstance(statement, Nest):
        return _Home.LARGE_NEST if is_worth_a_launch(statement, place, sizes) else _Home.SMALL_NEST
    if isinstance(statement, For) and is_shared_out(statement, place, sizes):
        return _Home.PARALLEL_KERNEL
    return _Home.HOST if is_worth_a_launch(statement, place, sizes) else _Home.SERIAL_KERNEL


def _spans(body: Body, homes: Sequence[_Home], is_repeated: bool) -> Iterator[tuple[_Home, range]]:
    """The statements that go together: a serial kernel with the small nests beside it, or a run of nests."""
    settled: list[_Home] = []
    small = (_Home.SMALL_NEST, _Home.SERIAL_KERNEL)
    for is_small, run in itertools.groupby(zip(body, homes, strict=True), lambda pair: pair[1] in small):
        statements, own = zip(*run, strict=True)
        nests = sum(not is_allocation(statement) for statement in statements)
        is_kernel = _Home.SERIAL_KERNEL in own or (is_repeated and nests >= _FEW_NESTS)
        settled += [_Home.SERIAL_KERNEL if is_kernel else _Home.LARGE_NEST] * len(own) if is_small else own
    for home, numbered in itertools.groupby(enumerate(settled), lambda pair: pair[1]):
        positions = [position for position, _ in numbered]
        if home in (_Home.HOST, _Home.PARALLEL_KERNEL):
            yield from ((home, range(position, position + 1)) for position in positions)
        else:
            yield home, range(positions[0], positions[-1] + 1)
