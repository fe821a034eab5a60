"""Operators that read at positions from data."""

from collections.abc import Sequence

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.ops import scalar, views
from doccc.frontend.sizes import axis_of, replaced, require, text
from doccc.ir.expr import Expr, cast, const, index_value, where
from doccc.ir.index import Index, is_nonnegative, product
from doccc.ir.types import DType


def from_end(index: Expr, size: Index) -> Expr:
    """Counts a negative index from the end."""
    index = cast(index, DType.I64)
    return where(scalar.less(index, 0), index + index_value(size), index)


def wrapped(indices: Tensor, size: Index) -> Tensor:
    return pointwise(lambda index: from_end(index, size), indices, dtype=DType.I64)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Replaces `axis` by the axes of `indices`, none of which may be negative."""
    axis = axis_of(axis, x.rank)
    stop = axis + indices.rank
    return x.graph.map(
        replaced(x.shape, axis, *indices.shape),
        lambda i: x.gather((*i[:axis], 0, *i[stop:]), axis, indices[i[axis:stop]]),
        x.dtype,
    )


def check_covers(x: Tensor, indices: Tensor, axis: int) -> None:
    sizes = zip(replaced(x.shape, axis), replaced(indices.shape, axis), strict=True)
    fits = all(is_nonnegative(size - wanted) for size, wanted in sizes)
    require(fits, f"indices of shape {text(indices.shape)} reach outside {text(x.shape)}")


def take_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.rank)
    check_covers(x, indices, axis)
    return x.graph.map(indices.shape, lambda i: x.gather(i, axis, indices[i]), x.dtype)


def flat_position(coordinates: Sequence[Expr], sizes: Sequence[Index], strides: Sequence[Index]) -> Expr:
    """The position of coordinates that may be negative. One outside its axis gives -1, a fault."""
    result: Expr = const(0, DType.I64)
    valid: Expr = const(True, DType.BOOL)
    for coordinate, size, step in zip(coordinates, sizes, strides, strict=True):
        value = from_end(coordinate, size)
        result = result + value * index_value(step)
        valid = scalar.both(
            valid, scalar.both(scalar.less_equal(0, value), scalar.less(value, index_value(size)))
        )
    return where(valid, result, -1) if len(coordinates) > 1 else result


def take_points(x: Tensor, coordinates: Sequence[Tensor], first: int = 0) -> Tensor:
    """NumPy's `x[:, a, b]`: the coordinates broadcast, and index the axes from `first` on."""
    stop = first + len(coordinates)
    sizes = x.shape[first:stop]
    strides = [product(sizes[axis + 1 :]) for axis in range(len(sizes))]
    positions = pointwise(lambda *at: flat_position(at, sizes, strides), *coordinates, dtype=DType.I64)
    return take(views.flatten(x, first, stop - 1), positions, first)


def iota(like: Tensor, size: Index) -> Tensor:
    return like.graph.map([size], lambda i: index_value(i[0]), DType.I64)


def one_hot(indices: Tensor, depth: Index, axis: int) -> Tensor:
    """A new axis of bools, true at each index."""
    axis = axis_of(axis, indices.rank + 1)
    shape = (*indices.shape[:axis], depth, *indices.shape[axis:])
    return indices.graph.map(
        shape, lambda i: scalar.equal(indices[replaced(i, axis)], index_value(i[axis])), DType.BOOL
    )
