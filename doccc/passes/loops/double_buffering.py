"""Keeps an array in two slots that take turns, where a time loop would otherwise copy its new values back.

A stencil cannot store in place, so `u = step(u)` and `u[1:-1] = step(u)` both compute a temporary and then
copy that. Here the temporary is the other slot, and only the border outside the stored box is copied, if the
loop changes it at all. The array itself is copied once before the loop, and once after it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from doccc.analysis.liveness import Place, names_used, names_written, nests_of
from doccc.ir.addressing import extents, volume
from doccc.ir.control import SUBVIEW_ALIGNMENT, Subview
from doccc.ir.expr import Buffer, Load
from doccc.ir.imperative import Body, For
from doccc.ir.index import Dim, Index, ceil_div, upper
from doccc.ir.nests import Nest
from doccc.ir.transform import axes_for, replace_buffers
from doccc.ir.updates import copy_of
from doccc.passes.loops.rewriting import Fresh, map_nests, redirected

_SMALLEST_ARRAY = 1 << 12  # elements


@dataclass(frozen=True)
class Turns:
    """`after` needs the loop's number of trips. The values of the `subviews` outlive the loop's body."""

    before: Body
    loop: For
    after: Body
    subviews: tuple[Subview, ...]


def in_turns(loop: For, place: Place, trips: Dim, fresh: Fresh) -> Turns:
    turns = Turns((), loop, (), ())
    private = place.private_to(loop)
    for name in sorted(names_written(loop.body) - private):
        if (position := next(_copies_back(turns.loop.body, name, private), None)) is not None:
            turns = _with_slots(turns, position, trips, fresh, is_needed_after=name in place.live)
    return turns


def _corner(store: Nest) -> tuple[int, ...] | None:
    """Where the box begins that the nest stores, if it has an axis for each dimension and a fixed size."""
    if len(store.axes) != len(store.indices) or not isinstance(volume(store.axes) * store.buffer.size, int):
        return None
    starts = [index - axis for index, axis in zip(store.indices, store.axes, strict=True)]
    return tuple(map(upper, starts)) if all(isinstance(start, int) for start in starts) else None


def _copies_back(body: Body, name: str, private: set[str]) -> Iterator[int]:
    """The positions of the nests that copy a temporary over most of the array, which is its last use."""
    for position, store in enumerate(body):
        if not (isinstance(store, Nest) and store.buffer.name == name and isinstance(store.value, Load)):
            continue
        new, size = store.value.buffer, upper(store.buffer.size)
        is_copy = store.value is new[store.axes] and not store.combiner and new.shape == extents(store.axes)
        is_large = size >= _SMALLEST_ARRAY and 2 * upper(new.size) > size and new.dtype is store.buffer.dtype
        if not (is_copy and is_large and new.name in private and _corner(store) is not None):
            continue
        users = [nest for nest in nests_of(body[:position]) if new.name in names_used((nest,))]
        if new.name not in names_used(body[position + 1 :]) and (new.size == size or _fits_a_box(new, users)):
            yield position


def _fits_a_box(new: Buffer, users: list[Nest]) -> bool:
    """Whether the temporary can be a part of a larger buffer."""
    accesses = (access for nest in users for access in (nest, *nest.reads) if access.buffer.name == new.name)
    return all(
        access.buffer == new
        and (isinstance(access, Load) or (isinstance(access, Nest) and _is_plain_map(access)))
        for access in accesses
    )


def _is_plain_map(nest: Nest) -> bool:
    return not (nest.combiner or nest.update or nest.primitive or nest.guard)


def _with_slots(turns: Turns, position: int, trips: Dim, fresh: Fresh, is_needed_after: bool) -> Turns:
    body, counter = turns.loop.body, turns.loop.counter
    store = body[position]
    assert isinstance(store, Nest)
    array, new, corner = store.buffer, store.reads[0].buffer, _corner(store) or ()
    unit = max(SUBVIEW_ALIGNMENT // array.dtype.size, 1)
    stride = ceil_div(array.size, unit) * unit
    base = fresh.buffer("slots", (2, stride), array.dtype)
    places = (0, 1, counter % 2, (counter + 1) % 2, trips % 2)
    subviews = [Subview(fresh.buffer("slot", array.shape, array.dtype), base, n * stride) for n in places]
    first, second, current, following, last = (subview.buffer for subview in subviews)

    def moved(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        if buffer.name != new.name or new.size == array.size:
            return buffer, indices
        return following, tuple(index + start for index, start in zip(indices, corner, strict=True))

    earlier = redirected(body[:position], moved)
    earlier = map_nests(earlier, partial(replace_buffers, buffers={array.name: current, new.name: following}))
    later = map_nests(body[position + 1 :], partial(replace_buffers, buffers={array.name: following}))
    changes_border = array.name in names_written(body[:position] + body[position + 1 :])
    before = (
        copy_of(array, first.name, store.sources),
        *(() if changes_border else _border(store, array, second)),
    )
    border = _border(store, current, following) if changes_border else ()
    after = (copy_of(last, array.name, store.sources),) if is_needed_after else ()
    loop = replace(turns.loop, body=(*earlier, *border, *later))
    return Turns(turns.before + before, loop, turns.after + after, (*turns.subviews, *subviews))


def _border(store: Nest, source: Buffer, target: Buffer) -> Iterator[Nest]:
    """Copies of the slabs on each side of the stored box."""
    corner, box = _corner(store) or (), extents(store.axes)
    for d, size in enumerate(source.shape):
        for start, length in ((0, corner[d]), (corner[d] + box[d], size - corner[d] - box[d])):
            if length:
                axes = axes_for((*box[:d], length, *source.shape[d + 1 :]))
                starts = (*corner[:d], start, *[0] * len(source.shape[d + 1 :]))
                point = tuple(axis + own for axis, own in zip(axes, starts, strict=True))
                yield Nest(axes, target, point, source[point], sources=store.sources)
