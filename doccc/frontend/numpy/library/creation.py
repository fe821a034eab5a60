"""Functions that make new arrays."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from doccc.frontend.graph import Point
from doccc.frontend.numpy import views
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.elementwise import apply_ufunc, chosen, operand_of, single
from doccc.frontend.numpy.integers import fixed, index_of, shape_of, size_of, step_of
from doccc.frontend.numpy.library.registry import translates
from doccc.frontend.numpy.library.ufuncs import cast, type_named, where
from doccc.frontend.numpy.values import (
    FLOAT,
    INT,
    Array,
    Element,
    NumpyType,
    Selection,
    Value,
    converted,
    dtype_of,
    element_of,
    promoted,
)
from doccc.frontend.sizes import require
from doccc.ir.expr import holds, index_value
from doccc.ir.index import Index, ceil_div, maximum


def _filled(b: Builder, shape: Sequence[Index], dtype: NumpyType, value: Value) -> Array:
    if value is None:
        return b.empty(shape, dtype)
    result = b.uninitialized(shape, dtype)
    views.assign(b, result, value)
    return result


def _new(value: Value, b: Builder, shape: Value, dtype: Value = None, order: Value = "C") -> Array:
    return views.laid_out(_filled(b, shape_of(b, shape), type_named(dtype) or FLOAT, value), order)


def _like(
    value: Value, b: Builder, a: Value, dtype: Value = None, order: Value = "K", *, shape: Value = None
) -> Array:
    x = views.as_array(b, a)
    sizes = x.shape if shape is None else shape_of(b, shape)
    return views.laid_out(_filled(b, sizes, type_named(dtype) or x.dtype, value), order, x)


translates(np.empty, np.ndarray)(partial(_new, None))
translates(np.zeros)(partial(_new, 0))
translates(np.ones)(partial(_new, 1))
translates(np.empty_like)(partial(_like, None))
translates(np.zeros_like)(partial(_like, 0))
translates(np.ones_like)(partial(_like, 1))


@translates(np.full)
def _full(b: Builder, shape: Value, fill_value: Value, dtype: Value = None, order: Value = "C") -> Array:
    value = operand_of(b, fill_value)
    return _new(value, b, shape, type_named(dtype) or dtype_of(value), order)


@translates(np.full_like)
def _full_like(b: Builder, a: Value, fill_value: Value, dtype: Value = None, *, shape: Value = None) -> Array:
    return _like(fill_value, b, a, dtype, shape=shape)


@translates(np.array)
def _array(
    b: Builder,
    object: Value,
    dtype: Value = None,
    *,
    copy: Value = True,
    order: Value = "K",
    ndmin: Value = 0,
) -> Array:
    x = views.as_array(b, object, type_named(dtype))
    if x is not object:
        x = views.laid_out(x, order, x)
    elif fixed(b, copy, "copy"):
        x = copied(b, x, order)
    return views.at_least(x, fixed(b, ndmin, "ndmin"))


@translates(np.asarray, np.asanyarray)
def _asarray(b: Builder, a: Value, dtype: Value = None) -> Value:
    return a if isinstance(a, Selection) and dtype is None else views.as_array(b, a, type_named(dtype))


@translates(np.ascontiguousarray)
def _ascontiguousarray(b: Builder, a: Value, dtype: Value = None) -> Array:
    x = views.at_least(views.as_array(b, a, type_named(dtype)), 1)
    return x if views.is_dense(x) else b.copy(x)


@translates(np.copy)
def copied(b: Builder, a: Value, order: Value = "K") -> Array:
    x = views.as_array(b, a)
    return views.laid_out(b.copy(x), order, x)


@translates(np.astype)
def _astype(b: Builder, x: Value, dtype: Value, /, *, copy: Value = True) -> Value:
    return x if dtype_of(x) == np.dtype(dtype) and not fixed(b, copy, "copy") else cast(b, x, np.dtype(dtype))


@translates(np.arange)
def arange(b: Builder, start: Value, stop: Value = None, step: Value = 1, dtype: Value = None) -> Array:
    start, stop, step = (single(b, x) for x in ((0, start, step) if stop is None else (start, stop, step)))
    if all(dtype_of(x).kind in "iu" for x in (start, stop, step)):
        first, (sign, stride) = index_of(b, start), step_of(b, step)
        count = size_of(b, b.integer(maximum(ceil_div(sign * (index_of(b, stop) - first), stride), 0)))
        own = type_named(dtype) or INT
        return b.array([count], own, lambda i: converted(index_value(first + sign * stride * i[0]), own))
    start, stop, step = fixed(b, (start, stop, step), "the length of a range")
    count = size_of(b, max(math.ceil((stop - start) / step), 0))
    own = type_named(dtype) or np.arange(start, start, step).dtype
    origin = own.type(start)
    steps = apply_ufunc(b, np.multiply, arange(b, count, dtype=own), own.type(start + step) - origin)
    return _rounded_sum(b, origin, steps)


def _rounded_sum(b: Builder, origin: Value, products: Array) -> Array:
    """The choice keeps a compiler from fusing the multiplication in, so each point has NumPy's very bits."""
    if products.dtype.kind == "f":
        products = where(b, apply_ufunc(b, np.isnan, products), np.nan, products)
    values: Array = apply_ufunc(b, np.add, origin, products)
    return values


@translates(np.linspace)
def linspace(
    b: Builder,
    start: Value,
    stop: Value,
    num: Value = 50,
    endpoint: Value = True,
    retstep: Value = False,
    dtype: Value = None,
) -> Value:
    start, stop, count = single(b, start), single(b, stop), size_of(b, num)
    wide, has_end = promoted(start, stop, 0.0), bool(fixed(b, endpoint, "endpoint"))
    start, stop = cast(b, start, wide), cast(b, stop, wide)
    gaps = b.integer(maximum(count - has_end, 1))
    step = apply_ufunc(b, np.divide, apply_ufunc(b, np.subtract, stop, start), gaps)
    offsets = apply_ufunc(b, np.multiply, arange(b, b.integer(count), dtype=np.finfo(wide).dtype), step)
    inner = _rounded_sum(b, start, offsets)

    def value(i: Point) -> Element:
        return chosen(holds([i[0] - maximum(count - has_end, 1)]), element_of(stop, wide), inner.at(i))

    values = b.array([count], wide, value)
    if (own := type_named(dtype)) is not None:
        values = cast(b, apply_ufunc(b, np.floor, values) if own.kind in "iu" else values, own)
    return (values, step) if fixed(b, retstep, "retstep") else values


@translates(np.eye)
def _eye(b: Builder, N: Value, M: Value = None, k: Value = 0, dtype: Value = None) -> Array:
    own, offset = type_named(dtype) or FLOAT, index_of(b, k)
    shape = shape_of(b, (N, N if M is None else M))
    return b.array(shape, own, lambda i: converted(holds([i[1] - i[0] - offset, i[0] + offset - i[1]]), own))


translates(np.identity)(lambda b, n, dtype=None: _eye(b, n, dtype=dtype))


@translates(np.meshgrid)
def meshgrid(b: Builder, *xi: Value, sparse: Value = False, indexing: Value = "xy") -> tuple[Array, ...]:
    require(indexing in ("xy", "ij"), "indexing must be 'xy' or 'ij'")
    vectors = [views.flattened(b, views.as_array(b, x)) for x in xi]
    order = list(range(len(vectors)))
    if indexing == "xy":
        order[:2] = reversed(order[:2])

    def spread(x: Array, axis: int) -> Array:
        is_whole = not fixed(b, sparse, "sparse")
        sizes = [vectors[n].size if is_whole or place == axis else 1 for place, n in enumerate(order)]
        return b.array(sizes, x.dtype, lambda i: x.at([i[axis]]))

    return tuple(map(spread, vectors, order))


@translates(np.indices)
def _indices(b: Builder, dimensions: Value, dtype: Value = int) -> Array:
    ranges = (arange(b, size, dtype=dtype) for size in dimensions)
    return views.as_array(b, meshgrid(b, *ranges, indexing="ij"))


def grid(b: Builder, key: Value, is_sparse: bool) -> Value:
    """`np.mgrid[key]`, or `np.ogrid[key]`."""

    def points(part: slice) -> Array:
        start, step = 0 if part.start is None else part.start, 1 if part.step is None else part.step
        if isinstance(step, complex):
            spaced: Array = linspace(b, start, part.stop, int(abs(step)))
            return spaced
        return arange(b, start, part.stop, step)

    if isinstance(key, slice):
        return points(key)
    vectors = [points(part) for part in key]
    alike = (views.as_array(b, x, promoted(*vectors)) for x in vectors)
    planes = meshgrid(b, *alike, sparse=is_sparse, indexing="ij")
    return planes if is_sparse else views.as_array(b, planes)
