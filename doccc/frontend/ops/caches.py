"""State that grows by concatenation, as a decoder's keys and values do.

Such a tensor is the filled part of a state tensor of fixed capacity. To append to it is an update of that
one, which costs only the new elements.
"""

from collections.abc import Sequence

from doccc.frontend.graph import Tensor
from doccc.frontend.ops import updates, views
from doccc.frontend.sizes import axis_of, same_shape
from doccc.ir.index import Index, is_nonnegative, total


def filled_part(table: Tensor, axis: int, length: Index) -> Tensor:
    part = views.strided(table, axis, 0, length)
    table.graph.caches[part.buffer.name] = table, axis
    return part


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    """As `views.concat`, but it appends to a cache where the first part is one, and the rest fit."""
    first, *rest = parts
    table, along = first.graph.caches.get(first.buffer.name, (first, None))
    if along != axis_of(axis, first.rank) or not rest:
        return views.concat(parts, axis)
    assert along is not None
    whole = views.concat(parts, along)  # which checks the shapes
    length = total(part.shape[along] for part in parts)
    if not is_nonnegative(table.shape[along] - length):
        return whole
    added = views.concat(rest, along) if len(rest) > 1 else rest[0]
    return filled_part(updates.place(table, added, along, first.shape[along]), along, length)


def stored_in(table: Tensor, contents: Tensor, axis: int) -> Tensor:
    """The state tensor with `contents` as its filled part."""
    own, along = contents.graph.caches.get(contents.buffer.name, (contents, None))
    is_appended = along == axis and same_shape(own.shape, table.shape)
    return own if is_appended else updates.place(table, contents, axis, 0)
