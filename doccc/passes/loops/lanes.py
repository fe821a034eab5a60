"""Brings a parallel axis out of a serial loop, where the loop's nests all share one and never look across it.

A tridiagonal solve of many columns is a serial loop of small nests, or one parallel loop around many serial
ones. The second is one kernel with no barrier. Neighbouring statements join it if they keep to the same
columns, so that a backward sweep finds the forward sweep's results in the cache.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from doccc.analysis.dependence import accesses_of
from doccc.analysis.liveness import (
    Place,
    dims_used,
    is_allocation,
    live_before,
    names_read,
    names_used,
    names_written,
    nests_of,
    reads_of,
)
from doccc.ir.addressing import dims_in, volume
from doccc.ir.expr import Buffer, Gather
from doccc.ir.imperative import Body, For, Let, allocate, walk
from doccc.ir.index import Axis, Dim, Index, axes_of, upper
from doccc.ir.nests import Nest
from doccc.ir.transform import reindex
from doccc.passes.loops.costs import needs_own_kernel
from doccc.passes.loops.rewriting import Fresh, map_nests, redirected, with_bodies

_FEWEST_LANES = 16
_MOST_NEIGHBOURS = 16  # statements on each side
_LARGEST_REPEATED = 16  # points of a nest that every lane computes for itself

_Seat = tuple[int, Index]
"""The dimension of a buffer along which the lanes lie, and where the first of them is."""


def around(body: Body, position: int, place: Place, fresh: Fresh) -> tuple[range, For] | None:
    """The statements around the serial loop at `position` that can be one parallel loop, and that loop."""
    places = place.of_each(body)

    def attempt(span: range, seed: tuple[Nest, Axis]) -> For | None:
        return _as_lanes(body[span.start : span.stop], seed, places[span[-1]], fresh)

    def first_that_works(spans: Iterable[range], seed: tuple[Nest, Axis]) -> tuple[range, For] | None:
        return next(((span, loop) for span in spans if (loop := attempt(span, seed))), None)

    starts = range(max(position - _MOST_NEIGHBOURS, 0), position + 1)
    stops = range(min(position + _MOST_NEIGHBOURS, len(body)), position, -1)
    for seed in _seeds(body[position : position + 1]):
        longer = (range(position, stop) for stop in stops if _continues(body[position:stop]))
        if found := first_that_works(longer, seed):
            stop = found[0].stop
            earlier = (range(start, stop) for start in starts if _prepares(body[start:stop]))
            span, loop = first_that_works(earlier, seed) or found
            return span, _with_inner_lanes(loop, places[span[-1]], fresh)
    return None


def _continues(body: Body) -> bool:
    """Whether the last statement reads what the others have written."""
    return len(body) == 1 or not names_read(body[-1:]).isdisjoint(names_written(body[:-1]))


def _prepares(body: Body) -> bool:
    return not names_written(body[:1]).isdisjoint(names_used(body[1:]))


def _with_inner_lanes(loop: For, place: Place, fresh: Fresh) -> For:
    inside = place.inside(loop)
    for seed in _seeds(loop.body):
        if inner := _as_lanes(loop.body, seed, inside, fresh):
            return replace(loop, body=(_with_inner_lanes(inner, inside, fresh),))
    return loop


def _seeds(body: Body) -> Iterator[tuple[Nest, Axis]]:
    """The long axes of the largest nest in a loop."""
    looped = nests_of(statement for statement in body if isinstance(statement, For))
    nest = max((n for n in looped if not is_allocation(n)), key=lambda n: upper(volume(n.axes)), default=None)
    for axis in nest.axes if nest else ():
        if (
            nest
            and upper(axis.extent) >= _FEWEST_LANES
            and _set_within(body).isdisjoint(dims_in(axis.extent))
        ):
            yield nest, axis


def _set_within(body: Body) -> set[Dim]:
    inside = list(walk(body))
    counters = {statement.counter for statement in inside if isinstance(statement, For)}
    return counters | {statement.dim for statement in inside if isinstance(statement, Let)}


def _as_lanes(body: Body, seed: tuple[Nest, Axis], place: Place, fresh: Fresh) -> For | None:
    nests = [nest for nest in nests_of(body) if not is_allocation(nest)]
    if any(isinstance(statement, Let) for statement in body) or any(
        n.scatter or needs_own_kernel(n) for n in nests
    ):
        return None
    local = names_written(body) - place.live - live_before(body)
    if not (found := _lanes_of(nests, seed, names_written(body), local)):
        return None
    axes, seats = found
    counter = fresh.counter(seed[1].extent)

    def one_lane(nest: Nest) -> Nest:
        if nest not in axes:
            return nest
        return reindex(nest, {axes[nest]: counter}, (a for a in nest.axes if a is not axes[nest]), nest.over)

    allocated = {nest.buffer.name: nest.buffer for nest in nests_of(body) if is_allocation(nest)}
    lane = map_nests(_without_allocations(body), one_lane)
    if not _keeps_to_its_lane(lane, counter, seats, local):
        return None

    def narrowed(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        if buffer.name not in local or buffer.name not in seats:
            return buffer, indices
        d, _ = seats[buffer.name]
        return replace(buffer, shape=buffer.shape[:d] + buffer.shape[d + 1 :]), indices[:d] + indices[d + 1 :]

    lane = redirected(lane, narrowed)
    own = {nest.buffer.name: nest.buffer for nest in nests_of(lane) if nest.buffer.name in local}
    starts = tuple(allocate(buffer) for name, buffer in own.items() if name in allocated)
    if not _set_within(body).isdisjoint(dims_used(starts)):
        return None
    return For(counter, seed[1].extent, (*starts, *lane))


def _without_allocations(body: Body) -> Body:
    return tuple(with_bodies(each, _without_allocations) for each in body if not is_allocation(each))


def _lanes_of(
    nests: list[Nest], seed: tuple[Nest, Axis], written: set[str], local: set[str]
) -> tuple[dict[Nest, Axis], dict[str, _Seat]] | None:
    """Each nest's axis spreads to the written buffers that it touches, and on to their other nests."""
    axes: dict[Nest, Axis] = {}
    seats: dict[str, _Seat] = {}
    extent = seed[1].extent
    pending: tuple[Nest, Axis] | None = seed
    while pending:
        nest, axis = pending
        axes[nest] = axis
        for access in (access for access in (nest, *nest.reads) if access.buffer.name in written):
            for dimension, index in enumerate(access.indices):
                if axes_of(index) == {axis}:
                    seats.setdefault(access.buffer.name, (dimension, index - axis))
        others = [nest for nest in nests if nest not in axes]
        led = ((n, a) for n in others for a in n.axes if a.extent == extent and _is_seated(n, a, seats))
        large = (
            n for n in others if n.buffer.name not in local or upper(volume(n.all_axes)) > _LARGEST_REPEATED
        )
        guessed = ((n, a) for n in large for a in n.axes if a.extent == extent)
        pending = next(led, None) or next(guessed, None)
    is_repeatable = (upper(volume(nest.all_axes)) <= _LARGEST_REPEATED for nest in nests if nest not in axes)
    return (axes, seats) if all(is_repeatable) else None


def _is_seated(nest: Nest, axis: Axis, seats: dict[str, _Seat]) -> bool:
    seated = (
        (access, seats[access.buffer.name]) for access in (nest, *nest.reads) if access.buffer.name in seats
    )
    return any(access.indices[d : d + 1] == (axis + start,) for access, (d, start) in seated)


def _keeps_to_its_lane(lane: Body, counter: Dim, seats: dict[str, _Seat], local: set[str]) -> bool:
    written, inner = names_written(lane), _set_within(lane)
    tables = {read.buffer.name for each in walk(lane) for read in reads_of(each) if isinstance(read, Gather)}
    shapes: dict[str, Buffer] = {}
    for access in (access for access in accesses_of(lane) if access.buffer.name in written):
        name = access.buffer.name
        if name not in seats:
            if name not in local or counter in dims_in(*access.indices):
                return False
            continue
        dimension, start = seats[name]
        if name in tables or shapes.setdefault(name, access.buffer) != access.buffer:
            return False
        if (
            axes_of(start)
            or not inner.isdisjoint(dims_in(start))
            or access.indices[dimension] != counter + start
        ):
            return False
    return True
