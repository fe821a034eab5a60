"""State that grows by concatenation, as a decoder's keys and values do.

Such a tensor is the filled part of a state tensor of fixed capacity. To append to it is an update of that
one, which costs only the new elements.
"""

from collections.abc import Callable, Mapping, Sequence

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.ops import checks, control, scalar, updates, views
from doccc.frontend.sizes import axis_of, require, same_shape
from doccc.ir.addressing import dims_in
from doccc.ir.conditions import largest_allowed
from doccc.ir.index import Atom, Index, substitute

View = Callable[[list[Tensor]], list[Tensor]]
"""Gives what an arm of a branch sees of the outer tensors that it reads."""


def filled_part(table: Tensor, axis: int, length: Index) -> Tensor:
    part = views.strided(table, axis, 0, length)
    table.graph.caches[part.buffer.name] = table, axis
    return part


def growing_axis(x: Tensor) -> int | None:
    """None unless it is the filled part of a cache."""
    return x.graph.caches.get(x.buffer.name, (x, None))[1]


def table_for(cache: Tensor, length: Index) -> Tensor | None:
    """The state tensor in which the cache can grow to `length`. No loop or branch may write to it."""
    table, axis = cache.graph.caches[cache.buffer.name]
    has_room = largest_allowed(length - table.shape[axis], cache.graph.conditions) <= 0
    return table if has_room and cache.graph.scopes.depth == 0 else None


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    """As `views.concat`, but it appends to a cache where the first part is one, and the rest fit."""
    first, *rest = parts
    whole, along = views.concat(parts, axis), growing_axis(first)
    if along != axis_of(axis, first.rank) or not rest:
        return whole
    assert along is not None
    added = views.concat(rest, along) if len(rest) > 1 else rest[0]
    if not (table := table_for(first, whole.shape[along])):
        first.graph.appended[whole.buffer.name] = first, added
        return whole
    return filled_part(updates.place(table, added, along, first.shape[along]), along, whole.shape[along])


def branch(
    condition: Tensor, then: Callable[[], Sequence[Tensor]], otherwise: Callable[[View], Sequence[Tensor]]
) -> list[Tensor]:
    """As `control.branch`, for a first arm that may append to caches, as in a merged decoder.

    The arms give only the new elements, which are appended afterwards. A second arm that reads none of those
    caches is the one for the prompt. They must then be empty, so it sees outer sizes as for a length of 0.
    """
    graph = condition.graph
    grown: dict[int, Tensor] = {}  # by the position of the result
    emptied: dict[Atom, Index] = {}

    def first_arm() -> list[Tensor]:
        results = list(then())
        for position, x in enumerate(results):
            if x.buffer.name in graph.appended:
                grown[position], results[position] = graph.appended[x.buffer.name]
        return results

    def view(outer: list[Tensor]) -> list[Tensor]:
        if any(x in outer for x in grown.values()):
            return outer
        emptied.update(dict.fromkeys(dims_in(*(x.shape[_axis_of(x)] for x in grown.values())), 0))
        return [_narrowed(x, emptied) for x in outer]

    def second_arm() -> list[Tensor]:
        results = list(otherwise(view))
        for length in emptied:
            is_empty = pointwise(scalar.equal, graph.size(length), 0)
            checks.check(is_empty, "a branch would replace a cache that is not empty")
        for position in () if emptied else grown.keys() & range(len(results)):
            cache, added = graph.appended.get(results[position].buffer.name, (None, results[position]))
            require(
                cache == grown[position], "one of its branches appends to a cache, and the other does not"
            )
            results[position] = added
        return results

    results = control.branch(condition, first_arm, second_arm)
    return [concat([grown[n], x], _axis_of(grown[n])) if n in grown else x for n, x in enumerate(results)]


def _axis_of(cache: Tensor) -> int:
    return cache.graph.caches[cache.buffer.name][1]


def _narrowed(x: Tensor, sizes: Mapping[Atom, Index]) -> Tensor:
    shape = tuple(substitute(size, sizes) for size in x.shape)
    return x if shape == x.shape else x.graph.map(shape, x.__getitem__, x.dtype)


def stored_in(table: Tensor, contents: Tensor, axis: int) -> Tensor:
    """The state tensor with `contents` as its filled part."""
    own, along = contents.graph.caches.get(contents.buffer.name, (contents, None))
    is_appended = along == axis and same_shape(own.shape, table.shape)
    return own if is_appended else updates.place(table, contents, axis, 0)
