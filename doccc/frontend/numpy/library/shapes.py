"""Functions that only move elements. Those that give views in NumPy give views here."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from doccc.frontend.graph import Point, Tensor
from doccc.frontend.numpy import indexing, views
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.integers import (
    as_sequence,
    axes_in,
    axis_in,
    fixed,
    fixed_integer,
    fixed_size,
    index_of,
    shape_of,
    size_of,
)
from doccc.frontend.numpy.library.reductions import along
from doccc.frontend.numpy.library.registry import translates
from doccc.frontend.numpy.library.ufuncs import delivered, type_named
from doccc.frontend.numpy.series import items_of
from doccc.frontend.numpy.values import Array, Element, Value, is_number, known_index, promoted
from doccc.frontend.ops import views as tensor_views
from doccc.frontend.sizes import replaced, require, text
from doccc.ir.index import Index, maximum, product, total


def _by_planes(b: Builder, x: Array, operator: Callable[[Tensor], Tensor]) -> Array:
    return b.result(*map(operator, b.tensors(x)))


translates(np.shape)(lambda b, a: tuple(map(b.integer, views.as_array(b, a).shape)))
translates(np.ndim)(lambda b, a: views.as_array(b, a).rank)


@translates(np.size)
def _size(b: Builder, a: Value, axis: Value = None) -> Value:
    x = views.as_array(b, a)
    return b.integer(product(x.shape[n] for n in axes_in(b, axis, x.rank)))


@translates(np.reshape)
def reshape(b: Builder, a: Value, /, shape: Value, order: Value = "C") -> Array:
    x, given = views.as_array(b, a), as_sequence(shape)
    require(order in ("C", "F"), "the order must be 'C' or 'F'")
    if order == "F":
        return transpose(b, reshape(b, transpose(b, x), given[::-1]))
    is_open = [isinstance(index := known_index(size), int) and index < 0 for size in given]
    sizes = shape_of(b, [size for size, is_left in zip(given, is_open, strict=True) if not is_left])
    require(sum(is_open) <= 1, "only one size can be left open")
    if not any(is_open):
        return views.reshaped(b, x, sizes)
    require(product(sizes) != 0, f"cannot reshape {text(x.shape)} with a size of 0 and one that is open")
    axis = is_open.index(True)
    return views.reshaped(b, x, (*sizes[:axis], x.size // maximum(product(sizes), 1), *sizes[axis:]))


@translates(np.ravel)
def ravel(b: Builder, a: Value, order: Value = "C") -> Array:
    require(order in ("C", "F"), "the order must be 'C' or 'F'")
    return views.flattened(b, transpose(b, a) if order == "F" else views.as_array(b, a))


@translates(np.transpose)
def transpose(b: Builder, a: Value, axes: Value = None) -> Array:
    x = views.as_array(b, a)
    return views.permuted(x, range(x.rank)[::-1] if axes is None else axes_in(b, axes, x.rank))


@translates(np.swapaxes)
def swapaxes(b: Builder, a: Value, axis1: Value, axis2: Value) -> Array:
    x = views.as_array(b, a)
    first, second = axis_in(b, axis1, x.rank), axis_in(b, axis2, x.rank)
    return views.permuted(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.rank)])


@translates(np.moveaxis)
def _moveaxis(b: Builder, a: Value, source: Value, destination: Value) -> Array:
    x = views.as_array(b, a)
    sources = axes_in(b, source, x.rank)
    order = [axis for axis in range(x.rank) if axis not in sources]
    for place, axis in sorted(zip(axes_in(b, destination, x.rank), sources, strict=True)):
        order.insert(place, axis)
    return views.permuted(x, order)


@translates(np.expand_dims)
def _expand_dims(b: Builder, a: Value, axis: Value) -> Array:
    x = views.as_array(b, a)
    for place in sorted(axes_in(b, axis, x.rank + len(as_sequence(axis)))):
        x = views.with_axis(x, place)
    return x


@translates(np.squeeze)
def _squeeze(b: Builder, a: Value, axis: Value = None) -> Array:
    x = views.as_array(b, a)
    units = [n for n in axes_in(b, axis, x.rank) if fixed_size(b, x.shape[n]) == 1]
    require(axis is None or len(units) == len(as_sequence(axis)), "only an axis of size 1 can be squeezed")
    return views.without_axes(x, units)


translates(np.atleast_1d)(lambda b, x, /: views.at_least(views.as_array(b, x), 1))
translates(np.atleast_2d)(lambda b, x, /: views.at_least(views.as_array(b, x), 2))


@translates(np.broadcast_to)
def _broadcast_to(b: Builder, array: Value, shape: Value) -> Array:
    return replace(views.broadcast_to(b, views.as_array(b, array), shape_of(b, shape)), is_writable=False)


@translates(np.flip)
def _flip(b: Builder, m: Value, axis: Value = None) -> Array:
    x = views.as_array(b, m)
    for own in axes_in(b, axis, x.rank):
        x = views.strided(x, own, x.shape[own] - 1, x.shape[own], -1)
    return x


translates(np.flipud)(lambda b, m: _flip(b, m, 0))
translates(np.fliplr)(lambda b, m: _flip(b, m, 1))


@translates(np.diagonal)
def diagonal(b: Builder, a: Value, offset: Value = 0, axis1: Value = 0, axis2: Value = 1) -> Array:
    matrices = _moveaxis(b, a, (axis1, axis2), (-2, -1))
    return replace(views.diagonal(matrices, fixed_integer(b, offset, "the offset")), is_writable=False)


@translates(np.diag)
def _diag(b: Builder, v: Value, k: Value = 0) -> Array:
    x, offset = views.as_array(b, v), fixed_integer(b, k, "the offset")
    if x.rank != 1:
        return diagonal(b, x, offset)
    result = b.uninitialized([x.size + abs(offset)] * 2, x.dtype)
    views.assign(b, result, 0)
    views.assign(b, views.diagonal(result, offset), x)
    return result


@translates(np.fill_diagonal)
def _fill_diagonal(b: Builder, a: Value, val: Value) -> None:
    require(isinstance(a, Array) and a.rank == 2, "it needs a matrix")
    views.assign(b, views.diagonal(a, 0), val)


def _triangle(is_upper: bool, b: Builder, m: Value, k: Value = 0) -> Array:
    x = views.as_array(b, m)
    x = views.broadcast_to(b, x, x.shape * 2) if x.rank == 1 else x
    return _by_planes(b, x, partial(tensor_views.triangle, diagonal=index_of(b, k), upper=is_upper))


translates(np.triu)(partial(_triangle, True))
translates(np.tril)(partial(_triangle, False))


@translates(np.lib.stride_tricks.sliding_window_view)
def _sliding_window_view(b: Builder, x: Value, window_shape: Value, axis: Value = None) -> Array:
    windows: Array = views.as_array(b, x)
    axes = axes_in(b, axis, windows.rank)
    for own, size in zip(axes, shape_of(b, window_shape), strict=True):
        require(b.assume(windows.shape[own] - size), "a window is longer than its axis")
        windows = views.windows(windows, own, size)
    return replace(windows, is_writable=False)


@translates(np.concatenate)
def concatenate(
    b: Builder, arrays: Value, /, axis: Value = 0, out: Value = None, *, dtype: Value = None
) -> Value:
    parts, (own, *_) = zip(*(along(b, x, axis) for x in items_of(b, arrays)), strict=True)
    rest = views.common_shape(b, [x.view(replaced(x.shape, own, 1), lambda i: i) for x in parts])
    length = total(x.shape[own] for x in parts)
    result, start = b.empty(replaced(rest, own, length), type_named(dtype) or promoted(*parts)), 0
    for x in parts:
        place = views.strided(result, own, start, x.shape[own])
        views.assign(b, place, views.corner(x, place.shape))
        start += x.shape[own]
    return delivered(b, result, out)


@translates(np.stack)
def _stack(b: Builder, arrays: Value, axis: Value = 0, out: Value = None, *, dtype: Value = None) -> Value:
    return concatenate(b, [_expand_dims(b, x, axis) for x in items_of(b, arrays)], axis, out, dtype=dtype)


def _arrays(b: Builder, given: Value, least_rank: int) -> list[Array]:
    return [views.at_least(views.as_array(b, x), least_rank) for x in items_of(b, given)]


@translates(np.hstack)
def _hstack(b: Builder, tup: Value) -> Value:
    parts = _arrays(b, tup, 1)
    return concatenate(b, parts, int(parts[0].rank > 1))


translates(np.vstack)(lambda b, tup: concatenate(b, _arrays(b, tup, 2)))
translates(np.append)(lambda b, arr, values, axis=None: concatenate(b, [arr, values], axis))


@translates(np.column_stack)
def column_stack(b: Builder, tup: Value) -> Value:
    return concatenate(b, [views.with_axis(x, 1) if x.rank == 1 else x for x in _arrays(b, tup, 1)], 1)


@translates(np.split)
def _split(b: Builder, ary: Value, indices_or_sections: Value, axis: Value = 0) -> list[Array]:
    x, own = along(b, ary, axis)
    if is_number(indices_or_sections):
        count, size = (
            fixed_integer(b, indices_or_sections, "the number of parts"),
            fixed_size(b, x.shape[own]),
        )
        require(size % count == 0, f"{size} elements do not split into {count} equal parts")
        indices_or_sections = [n * size // count for n in range(1, count)]
    ends = pairwise([None, *items_of(b, indices_or_sections), None])
    return [indexing.get_item(b, x, (*[slice(None)] * own, slice(*pair))) for pair in ends]


@translates(np.roll)
def _roll(b: Builder, a: Value, shift: Value, axis: Value = None) -> Array:
    x = views.as_array(b, a)
    if axis is None:
        return views.reshaped(b, _roll(b, views.flattened(b, x), shift, 0), x.shape)
    shifts, axes = as_sequence(shift), as_sequence(axis)
    count = max(len(shifts), len(axes))
    moves: list[Index] = [0] * x.rank
    for amount, own in zip([*shifts] * (count // len(shifts)), [*axes] * (count // len(axes)), strict=True):
        moves[axis_in(b, own, x.rank)] += index_of(b, amount)

    def value(i: Point) -> Element:
        return x.at([(j - move) % maximum(size, 1) for j, move, size in zip(i, moves, x.shape, strict=True)])

    return b.array(x.shape, x.dtype, value)


@translates(np.tile)
def _tile(b: Builder, A: Value, reps: Value) -> Array:
    counts = shape_of(b, reps)
    x = views.at_least(views.as_array(b, A), len(counts))
    return _by_planes(b, x, partial(tensor_views.tile, repeats=(1,) * (x.rank - len(counts)) + counts))


@translates(np.repeat)
def _repeat(b: Builder, a: Value, repeats: Value, axis: Value = None) -> Array:
    require(is_number(repeats), "numpy.repeat is supported with one count for all the elements")
    (x, own), count = along(b, a, axis), size_of(b, repeats)
    shape = replaced(x.shape, own, x.shape[own] * count)
    return b.array(shape, x.dtype, lambda i: x.at(replaced(i, own, i[own] // maximum(count, 1))))


@translates(np.pad)
def _pad(
    b: Builder, array: Value, pad_width: Value, mode: Value = "constant", *, constant_values: Value = 0
) -> Array:
    x = views.as_array(b, array)
    before, after = np.broadcast_to(fixed(b, pad_width, "the padding"), (x.rank, 2)).T.tolist()
    require(min(before + after, default=0) >= 0, "the padding is negative")
    if mode != "constant":
        return _by_planes(b, x, partial(tensor_views.pad_from_edges, before=before, after=after, mode=mode))
    require(is_number(constant_values), "numpy.pad is supported with one constant for all the sides")
    fills = b.tensors(views.as_array(b, constant_values, x.dtype))
    return b.result(
        *(
            tensor_views.pad(plane, before, after, fill)
            for plane, fill in zip(b.tensors(x), fills, strict=True)
        )
    )
