"""Views of an array, which share its storage, and the arrays that numbers and lists stand for."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from doccc.errors import InputError
from doccc.frontend.graph import Point
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.overflow import check_fit
from doccc.frontend.numpy.values import (
    Array,
    NumpyType,
    Selection,
    Value,
    converted,
    described,
    dtype_of,
    element_of,
    is_constant,
    is_number,
    leaves,
)
from doccc.frontend.ops.views import reshaped_point
from doccc.frontend.sizes import Shape, axis_of, is_empty, replaced, require, text
from doccc.ir.addressing import ravel, stride
from doccc.ir.index import Index, bounds, maximum, minimum, product


def as_array(b: Builder, value: Value, dtype: NumpyType | None = None) -> Array:
    """NumPy's `asarray`."""
    if isinstance(value, Selection):
        raise value.on_compaction()
    if isinstance(value, Array):
        return value if dtype is None or dtype == value.dtype else laid_out(b.copy(value, dtype), "K", value)
    if is_number(value):
        own = dtype or dtype_of(value)
        check_fit(b, value, own)
        return b.array((), own, lambda _: element_of(value, own))
    require(isinstance(value, tuple | list | range), f"it needs an array, not {described(value)}")
    if is_constant(value):
        return b.constant(np.array(value, dtype))
    dtype = dtype or np.result_type(*map(dtype_of, leaves(value)))
    rows = [as_array(b, item, dtype) for item in value]
    result = b.empty((len(rows), *common_shape(b, rows)), dtype)
    for position, row in enumerate(rows):
        b.fill(selected(result, 0, position), row.at)
    return result


def common_shape(b: Builder, arrays: Sequence[Array]) -> Shape:
    """Of arrays that must have the same one."""
    shape = arrays[0].shape
    for x in arrays[1:]:
        complaint = f"the shapes {text(shape)} and {text(x.shape)} differ"
        require(x.rank == len(shape), complaint)
        shape = tuple(b.same_size(own, other, complaint) for own, other in zip(shape, x.shape, strict=True))
    return shape


def broadcast_shape(b: Builder, *shapes: Shape) -> Shape:
    """A size that is found at run time never stretches, even where it turns out to be 1."""
    result: list[Index] = []
    for back in range(max(map(len, shapes), default=0), 0, -1):
        size, *others = [s[-back] for s in shapes if len(s) >= back and s[-back] != 1] or [1]
        for other in (other for other in others if other != size):
            size = b.same_size(size, other, f"the shapes {' and '.join(map(text, shapes))} do not broadcast")
        result.append(size)
    return tuple(result)


def broadcast_to(b: Builder, x: Array, shape: Shape) -> Array:
    """Sizes that cannot be proved equal are checked at run time, and the result has the lesser."""
    complaint = f"the shape {text(x.shape)} does not broadcast to {text(shape)}"
    require(x.rank <= len(shape), complaint)
    padded = (1,) * (len(shape) - x.rank) + x.shape
    sizes = [n if own == 1 else b.same_size(n, own, complaint) for n, own in zip(shape, padded, strict=True)]

    def source(i: Point) -> list[Index]:
        return [0 if size == 1 else j for j, size in zip(i[len(i) - x.rank :], x.shape, strict=True)]

    return x.view(sizes, source)


def assign(b: Builder, target: Array, value: Value) -> None:
    """`target[...] = value`."""
    if is_number(value):
        check_fit(b, value, target.dtype)
        element = element_of(b.computed(value) if target.rank else value, target.dtype)
        b.write(target, lambda _: element)
        return
    x = as_array(b, value)
    if x == target:
        return
    while x.rank > target.rank and x.shape[0] == 1:
        x = selected(x, 0, 0)
    x = broadcast_to(b, x, target.shape)
    b.write(corner(target, x.shape), lambda i: converted(x.at(i), target.dtype))


def corner(x: Array, shape: Sequence[Index]) -> Array:
    """The first elements along each axis."""
    return x if tuple(shape) == x.shape else x.view(shape, lambda i: i)


def selected(x: Array, axis: int, position: Index) -> Array:
    return x.view(replaced(x.shape, axis), lambda i: (*i[:axis], position, *i[axis:]))


def strided(x: Array, axis: int, start: Index, count: Index, step: Index = 1) -> Array:
    return x.view(replaced(x.shape, axis, count), lambda i: replaced(i, axis, start + i[axis] * step))


def without_axes(x: Array, axes: Iterable[int]) -> Array:
    """Each of them has the size 1."""
    for axis in sorted(axes, reverse=True):
        x = selected(x, axis, 0)
    return x


def windows(x: Array, axis: int, size: Index) -> Array:
    """The elements of each window along `axis` are in a new last axis."""
    shape = (*replaced(x.shape, axis, x.shape[axis] - size + 1), size)
    return x.view(shape, lambda i: replaced(i[:-1], axis, i[axis] + i[-1]))


def with_axis(x: Array, axis: int) -> Array:
    return x.view((*x.shape[:axis], 1, *x.shape[axis:]), lambda i: replaced(i, axis))


def at_least(x: Array, rank: int) -> Array:
    return x if x.rank >= rank else at_least(with_axis(x, 0), rank)


def permuted(x: Array, order: Sequence[int]) -> Array:
    order = [axis_of(axis, x.rank) for axis in order]
    require(sorted(order) == list(range(x.rank)), f"{order} is no permutation of {x.rank} axes")
    return x.view([x.shape[axis] for axis in order], lambda i: [i[order.index(n)] for n in range(x.rank)])


def diagonal(x: Array, offset: int) -> Array:
    """Of the last two axes."""
    *others, height, width = x.shape
    top, left = max(-offset, 0), max(offset, 0)
    length = maximum(minimum(height - top, width - left), 0)
    return x.view([*others, length], lambda i: (*i[:-1], i[-1] + top, i[-1] + left))


def plane(x: Array, which: int) -> Array:
    """The real or the imaginary parts of a complex array."""
    return replace(x, dtype=np.finfo(x.dtype).dtype, planes=(x.planes[which],))


def reshaped(b: Builder, x: Array, shape: Sequence[Index]) -> Array:
    """As in NumPy, it is a view if strides can describe it, and otherwise a copy."""
    shape = tuple(shape)
    if shape == x.shape:
        return x
    complaint = f"cannot reshape {text(x.shape)} to {text(shape)}"
    if not b.assume(x.size - product(shape), product(shape) - x.size):
        raise InputError(complaint)

    def source(i: Point) -> Point:
        return reshaped_point(i, shape, x.shape)

    view = x.view(shape, source)
    return view if is_empty(shape) or _is_strided(view) else b.copy(x).view(shape, source)


def flattened(b: Builder, x: Array) -> Array:
    """NumPy's `ravel`, which copies an array that is not dense."""
    return reshaped(b, x if is_dense(x) else b.copy(x), [x.size])


def laid_out(new: Array, order: Value, *operands: Array) -> Array:
    """The new array, with the layout that NumPy's `order` gives to one that is made from the operands."""
    order = str(order or "K").upper()
    require(order in ("C", "F", "A", "K"), "the order must be 'C', 'F', 'A' or 'K'")
    if order == "F":
        new.storage.order = range(new.rank)[::-1]
    elif order != "C" and new.rank > 1:
        orders = {_outermost_first(x) for x in operands if x.shape == new.shape}
        new.storage.order = orders.pop() if len(orders) == 1 else None
    return new


def _outermost_first(x: Array) -> tuple[int, ...]:
    lengths = [max(map(abs, bounds(step or 0))) for step in strides_of(x)]
    is_broadcast = any(size != 1 and not length for size, length in zip(x.shape, lengths, strict=True))
    return tuple(sorted(range(x.rank), key=lambda axis: 0 if is_broadcast else -lengths[axis]))


def strides_of(x: Array) -> list[Index | None]:
    """In elements of the first plane's buffer, as NumPy would lay it out."""
    buffer, indices = x.planes[0]
    order = x.storage.order or range(len(indices))
    address = ravel([indices[n] for n in order], [buffer.shape[n] for n in order])
    return [0 if axis.extent == 1 else stride(address, axis) for axis in x.axes]


def is_dense(x: Array) -> bool:
    """Whether its elements follow each other in row-major order."""
    unit = len(x.planes) // len({buffer.name for buffer, _ in x.planes})
    wanted = [0 if size == 1 else unit * product(x.shape[n + 1 :]) for n, size in enumerate(x.shape)]
    return strides_of(x) == wanted


def _is_strided(x: Array) -> bool:
    return None not in strides_of(x)
