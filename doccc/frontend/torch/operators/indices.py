"""Operators that read or write at positions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.ops import indexing, prefix, selection, updates, views
from doccc.frontend.sizes import axis_of
from doccc.frontend.torch.call import Call, Scalar, translates
from doccc.ir.addressing import atoms_of
from doccc.ir.expr import Collisions, where
from doccc.ir.index import Index
from doccc.ir.operations import Op, identity
from doccc.ir.types import DType

translates("embedding")(lambda call, table, indices, *_: indexing.take(table, indices, 0))


@translates("gather")
def _gather(call: Call, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool = False) -> Tensor:
    table, positions = (t if t.rank else views.flatten(t) for t in (x, indices))
    return views.reshape(indexing.take_along(table, positions, dim), indices.shape)


@translates("select.int")
def _select(call: Call, x: Tensor, dim: int, index: Index | Tensor) -> Tensor:
    """An index that the data decide, or that picks from as many as they do, is checked as the model runs."""
    if not isinstance(index, Tensor):
        is_found = any(atom in x.graph.inner_dims for atom in atoms_of(index, x.shape[dim]))
        if not is_found or views.position_of(x, dim, index) is not None:
            return views.select(x, dim, index)
    return indexing.take(x, indexing.wrapped(call.tensor(index, DType.I64), x.shape[dim]), dim)


@translates("index_select")
def _index_select(call: Call, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    return indexing.take(x, views.flatten(indices), dim) if x.rank else x


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (DType.BOOL, DType.U8)


def _without_masks(indices: Sequence[Tensor | None]) -> Iterator[Tensor | None]:
    """A mask stands for the coordinates of its true elements."""
    for index in indices:
        if index is None or not _is_mask(index):
            yield index
        else:
            yield from selection.nonzero(index)


def _coordinates(indices: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {axis: index for axis, index in enumerate(_without_masks(indices)) if index is not None}


def _adjacent(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[list[int], list[Tensor], int]:
    """An order of the axes in which the indexed ones are neighbours, their indices, and the first of them.

    As in NumPy, indexed axes that lie apart move to the front.
    """
    coordinates = _coordinates(indices)
    axes = list(coordinates)
    if axes[-1] - axes[0] == len(axes) - 1:
        return list(range(x.rank)), list(coordinates.values()), axes[0]
    return axes + [axis for axis in range(x.rank) if axis not in axes], list(coordinates.values()), 0


@translates("index.Tensor _unsafe_index.Tensor")
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    order, coordinates, first = _adjacent(x, indices)
    return indexing.take_points(views.permute(x, order), coordinates, first)


@translates("index_put")
def _index_put(
    call: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    values, mask = call.tensor(values), indices[-1]
    if mask and _is_mask(mask) and not any(indices[:-1]):
        trailing = x.rank - mask.rank - len(indices) + 1
        if all(size == 1 for size in values.shape[: max(values.rank - trailing, 0)]):
            # Every chosen place gets the same values, so their number does not matter.
            value = views.reshape(values, values.shape[max(values.rank - trailing, 0) :])
            chosen = views.reshape(mask.to(DType.BOOL), (*mask.shape, *[1] * trailing))
            return pointwise(where, chosen, x + value if accumulate else value, x)
    collisions = Collisions.NONE if _picks_once(indices) else Collisions.ANY
    return updates.put_points(x, _coordinates(indices), values, Op.ADD if accumulate else None, collisions)


def _picks_once(indices: Sequence[Tensor | None]) -> bool:
    """The positions that one mask picks are all different."""
    given = [index for index in indices if index is not None]
    return len(given) == 1 and _is_mask(given[0])


@translates("scatter.src scatter.value scatter_add")
def _scatter(call: Call, x: Tensor, dim: int, indices: Tensor, source: Tensor | Scalar) -> Tensor:
    op = Op.ADD if call.operator == "scatter_add" else None
    return updates.scatter(x, indices, _values(call, source, indices), axis_of(dim, x.rank), op)


def _values(call: Call, source: Tensor | Scalar, indices: Tensor) -> Tensor:
    """One value for each index: a number repeated, or the corner of a tensor that may be larger."""
    values = call.tensor(source)
    return call.graph.map(indices.shape, lambda i: values[i[: values.rank]], values.dtype)


@translates("scatter_reduce.two")
def _scatter_reduce(
    call: Call, x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    op = {"sum": Op.ADD, "mean": Op.ADD, "prod": Op.MUL, "amax": Op.MAX, "amin": Op.MIN}[reduce]

    def put(old: Tensor, new: Tensor) -> Tensor:
        return updates.scatter(old, indices, new, axis_of(dim, x.rank), op)

    start = x if include_self else _scatter(call, x, dim, indices, identity(op, x.dtype))
    values = _values(call, source, indices)
    return (
        updates.scattered_mean(start, values, put, include_self) if reduce == "mean" else put(start, values)
    )


@translates("masked_scatter")
def _masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    chosen = views.flatten(views.expand(mask, x.shape))
    ranks = prefix.cumulative(Op.ADD, chosen.to(DType.I64), 0, exclusive=True)
    values = indexing.take(views.flatten(source), pointwise(where, chosen, ranks, 0), 0)
    return pointwise(where, mask, views.reshape(values, x.shape), x)


@translates("diagonal_scatter")
def _diagonal_scatter(call: Call, x: Tensor, part: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    return updates.place_diagonal(x, call.tensor(part), offset, rows, columns)


@translates("slice_scatter")
def _slice_scatter(
    call: Call, x: Tensor, part: Tensor, dim: int, start: Index | None, stop: Index | None, step: int
) -> Tensor:
    first, _ = views.slice_bounds(x.shape[dim], start or 0, x.shape[dim], step)
    return updates.place(x, call.tensor(part), axis_of(dim, x.rank), first, step)


@translates("select_scatter")
def _select_scatter(call: Call, x: Tensor, part: Tensor, dim: int, index: Index | Tensor) -> Tensor:
    """As in `select`, an index that may lie outside the axis is checked as the model runs."""
    axis, part = axis_of(dim, x.rank), call.tensor(part)
    if not isinstance(index, Tensor) and (position := views.position_of(x, axis, index)) is not None:
        return updates.place_at(x, part, axis, position)
    return updates.put_points(x, {axis: call.tensor(index, DType.I64)}, part, None, Collisions.NONE)
