"""Sorting, searching, and picking elements by their positions."""

import itertools

import numpy as np

from doccc.frontend.numpy import indexing, views
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.integers import fixed
from doccc.frontend.numpy.library.creation import arange, meshgrid
from doccc.frontend.numpy.library.reductions import along
from doccc.frontend.numpy.library.registry import intrinsic, translates
from doccc.frontend.numpy.library.shapes import concatenate
from doccc.frontend.numpy.values import BOOL, Array, Value, promoted
from doccc.frontend.ops import selection, sorting
from doccc.frontend.sizes import replaced, require


def _sorted(b: Builder, a: Value, axis: Value, which: int) -> Array:
    """The elements in order, or their positions. Every sort is stable."""
    x, own = along(b, a, axis)
    require(x.dtype.kind != "c", "complex numbers cannot be sorted")
    (keys,) = b.tensors(x, np.dtype(np.uint8) if x.dtype == BOOL else None)
    result = b.result(sorting.sort(keys, own)[which])
    return result if which else views.as_array(b, result, x.dtype)


translates(np.sort)(lambda b, a, axis=-1, kind=None, *, stable=None: _sorted(b, a, axis, 0))
translates(np.argsort)(lambda b, a, axis=-1, kind=None, *, stable=None: _sorted(b, a, axis, 1))


@intrinsic
def sort_in_place(
    b: Builder, a: Value, axis: Value = -1, kind: Value = None, *, stable: Value = None
) -> None:
    views.assign(b, views.as_array(b, a), _sorted(b, a, axis, 0))


@translates(np.searchsorted)
def _searchsorted(b: Builder, a: Value, v: Value, side: Value = "left") -> Value:
    table, values = views.as_array(b, a), views.as_array(b, v)
    require(
        table.rank == 1 and side in ("left", "right"),
        "it needs one sorted axis, and the side 'left' or 'right'",
    )
    dtype = promoted(table, values)
    require(dtype.kind in "iuf", f"numpy.searchsorted is not supported on {dtype}")
    (keys,), (sought,) = b.tensors(table, dtype), b.tensors(values, dtype)
    return b.unwrapped(b.result(sorting.search(keys, sought, side == "right", nan_is_largest=True)))


@translates(np.nonzero)
def _nonzero(b: Builder, a: Value) -> tuple[Array, ...]:
    return tuple(map(b.copy, indexing.nonzero(b, views.as_array(b, a))))


translates(np.flatnonzero)(lambda b, a: _nonzero(b, views.flattened(b, views.as_array(b, a)))[0])
translates(np.argwhere)(lambda b, a: concatenate(b, [views.with_axis(x, 1) for x in _nonzero(b, a)], 1))


@translates(np.unique)
def _unique(
    b: Builder,
    ar: Value,
    return_index: Value = False,
    return_inverse: Value = False,
    return_counts: Value = False,
) -> Value:
    x = views.as_array(b, ar)
    require(x.dtype.kind in "iuf", f"numpy.unique is not supported on {x.dtype}")
    (elements,) = b.tensors(views.flattened(b, x))
    values, firsts, inverse, counts = map(b.result, selection.unique(elements, 0, joins_nans=True))
    wanted = fixed(b, (return_index, return_inverse, return_counts), "what numpy.unique returns")
    others = itertools.compress((firsts, views.reshaped(b, inverse, x.shape), counts), wanted)
    return (values, *others) if any(wanted) else values


@translates(np.take)
def _take(b: Builder, a: Value, indices: Value, axis: Value = None) -> Value:
    x, own = along(b, a, axis)
    taken = indexing.get_item(b, x, (*[slice(None)] * own, indices))
    return b.copy(taken) if isinstance(taken, Array) and taken.storage is x.storage else taken


@translates(np.take_along_axis)
def _take_along_axis(b: Builder, arr: Value, indices: Value, axis: Value = -1) -> Value:
    x, own = along(b, arr, axis)
    ranges = (arange(b, b.integer(size)) for size in replaced(x.shape, own, 1))
    key = list(meshgrid(b, *ranges, sparse=True, indexing="ij"))
    key[own] = indices
    return indexing.get_item(b, x, tuple(key))
