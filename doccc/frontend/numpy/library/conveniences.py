"""NumPy's shorthands for making and rearranging arrays. They are traced, and never run as Python."""

from typing import Any

import numpy as np

from doccc.frontend.numpy.library.algorithms import inexact, known, needs
from doccc.frontend.numpy.library.registry import helper, stands_for


@stands_for(np.logspace)
def logspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, base: Any = 10.0) -> Any:
    return base ** np.linspace(start, stop, num, endpoint)


@stands_for(np.fromfunction)
def fromfunction(function: Any, shape: Any, *, dtype: Any = float) -> Any:
    return function(*np.indices(shape, dtype))


@stands_for(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    return np.tril(np.ones((N, N if M is None else M), dtype), k)


@stands_for(np.tril_indices)
def tril_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    return np.nonzero(np.tri(n, m, k, bool))


@stands_for(np.triu_indices)
def triu_indices(n: Any, k: Any = 0, m: Any = None) -> Any:
    return np.nonzero(~np.tri(n, m, k - 1, bool))


@stands_for(np.diag_indices)
def diag_indices(n: Any, ndim: Any = 2) -> Any:
    return (np.arange(n),) * ndim


@stands_for(np.ix_)
def ix_(*args: Any) -> Any:
    positions = [np.flatnonzero(x) if np.asarray(x).dtype == np.bool_ else x for x in args]
    return np.meshgrid(*positions, sparse=True, indexing="ij")


@helper
def _raised_cosine(length: Any, mean: float) -> Any:
    if known(length) <= 1:
        return np.ones(max(length, 0))
    return mean + (1 - mean) * np.cos(np.pi * np.arange(1 - length, length, 2) / (length - 1))


@stands_for(np.hanning)
def hanning(M: Any) -> Any:
    return _raised_cosine(M, 0.5)


@stands_for(np.hamming)
def hamming(M: Any) -> Any:
    return _raised_cosine(M, 0.54)


@stands_for(np.dstack)
def dstack(tup: Any) -> Any:
    return np.concatenate([x if np.ndim(x) > 2 else np.atleast_2d(x)[..., None] for x in tup], 2)


@stands_for(np.rot90)
def rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    for _ in tuple(range(k % 4)):
        m = np.swapaxes(np.flip(m, axes[1]), *axes)
    return m


@stands_for(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    if np.ndim(indices_or_sections):
        return np.split(ary, indices_or_sections, axis)
    least, longer = divmod(np.shape(ary)[axis], known(indices_or_sections))
    return np.split(ary, [n * least + min(n, longer) for n in range(1, indices_or_sections)], axis)


@stands_for(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    x, own = np.ravel(arr) if axis is None else np.asarray(arr), 0 if axis is None else axis
    is_kept = np.ones(x.shape[own], bool)
    is_kept[obj] = False
    places = np.flatnonzero(is_kept)
    return np.take(x, places[np.arange(len(is_kept) - 1)] if np.isscalar(obj) else places, own)


@stands_for(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = np.where(condition, choice, default)
    return default


@stands_for(np.isin)
def isin(element: Any, test_elements: Any, *, invert: Any = False) -> Any:
    return np.any(np.equal.outer(element, np.ravel(test_elements)), axis=-1) != invert


@stands_for(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1) -> Any:
    """A sorted array is partitioned at every place."""
    return np.sort(a, axis)


@stands_for(np.argpartition)
def argpartition(a: Any, kth: Any, axis: Any = -1) -> Any:
    return np.argsort(a, axis)


@stands_for(np.correlate)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    if known(len(v) > len(a)):
        return np.correlate(v, a, mode)[::-1].conj()
    return np.convolve(a, np.asarray(v)[::-1].conj(), mode)


@stands_for(np.nanmax)
def nanmax(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if np.asarray(a).dtype.kind != "f":
        return np.max(a, axis, keepdims=keepdims)
    largest = np.max(np.where(np.isnan(a), -np.inf, a), axis, keepdims=keepdims)
    return np.where(np.all(np.isnan(a), axis, keepdims=keepdims), np.nan, largest)


@stands_for(np.nanmin)
def nanmin(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    if np.asarray(a).dtype.kind != "f":
        return np.min(a, axis, keepdims=keepdims)
    return -np.nanmax(-a, axis, keepdims=keepdims)


@stands_for(np.nanstd)
def nanstd(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    distances = np.abs(inexact(a) - np.nanmean(a, axis, keepdims=True))
    return np.sqrt(np.nanmean(distances**2, axis, keepdims=keepdims))


@stands_for(np.histogram2d)
def histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, *, weights: Any = None) -> Any:
    needs(
        np.isscalar(bins) or len(bins) == 2, "numpy.histogram2d takes one number of bins, or bins for x and y"
    )
    counts, ends = (bins, bins) if np.isscalar(bins) else bins, (None, None) if range is None else range
    edges = [np.histogram(np.asarray(z), counts[n], ends[n])[1] for n, z in enumerate((x, y))]
    is_inside = (x >= edges[0][0]) & (x <= edges[0][-1]) & (y >= edges[1][0]) & (y <= edges[1][-1])
    places = [
        np.clip(np.searchsorted(e, z, "right") - 1, 0, len(e) - 2) for e, z in zip(edges, (x, y), strict=True)
    ]
    totals = np.zeros((len(edges[0]) - 1, len(edges[1]) - 1))
    np.add.at(totals, tuple(places), np.where(is_inside, 1.0 if weights is None else weights, 0))
    return totals, edges[0], edges[1]
