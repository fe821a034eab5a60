"""Functions that are made of others. They are traced like the user's own, and never run as Python."""

import math
from typing import Any

import numpy as np

from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.elementwise import truth_of
from doccc.frontend.numpy.integers import fixed, shape_of
from doccc.frontend.numpy.library.registry import helper, intrinsic, stands_for
from doccc.frontend.numpy.values import Value
from doccc.frontend.sizes import require
from doccc.ir.expr import Const


@intrinsic
def needs(b: Builder, condition: Value, complaint: str) -> None:
    """An error at build time if the condition is known to be false, and otherwise a check at run time."""
    truth = truth_of(b, condition)
    require(not isinstance(truth, Const) or truth.value, complaint)
    b.check(truth, complaint)


@intrinsic
def known(b: Builder, value: Value) -> Value:
    return fixed(b, value, "this argument")


@intrinsic
def with_room(b: Builder, size: Value, least: int) -> Value:
    """A size from the data, whose bound is no less than this unless the user gives one."""
    return b.integer(*shape_of(b, size, least))


@helper
def inexact(x: Any) -> Any:
    x = np.asarray(x)
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


@stands_for(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1) -> Any:
    x = np.moveaxis(a, axis, 0)
    for _ in tuple(range(n)):
        x = x[1:] != x[:-1] if x.dtype == np.bool_ else x[1:] - x[:-1]
    return np.moveaxis(x, 0, axis)


@helper
def _derivative(f: Any, spacing: Any, axis: int) -> Any:
    needs(np.ndim(spacing) == 0, "numpy.gradient is supported with even spacing")
    x = np.moveaxis(f, axis, 0)
    result = np.empty_like(x)
    result[1:-1] = (x[2:] - x[:-2]) / (2.0 * spacing)
    result[0], result[-1] = (x[1] - x[0]) / spacing, (x[-1] - x[-2]) / spacing
    return np.moveaxis(result, 0, axis)


@stands_for(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    f = inexact(f)
    axes = tuple(range(f.ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    steps = spacings if len(spacings) > 1 else (spacings or (1.0,)) * len(axes)
    parts = tuple([_derivative(f, step, own) for step, own in zip(steps, axes, strict=True)])
    return parts if len(parts) > 1 else parts[0]


@stands_for(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    if x is not None:
        dx = np.diff(x if np.ndim(x) == 1 else np.moveaxis(x, axis, -1))
    y = np.moveaxis(y, axis, -1)
    return np.sum(dx * (y[..., 1:] + y[..., :-1]) / 2.0, axis=-1)


@stands_for(np.trace)
def trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(axis=-1, dtype=dtype)


@stands_for(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@stands_for(np.average)
def average(a: Any, axis: Any = None, weights: Any = None) -> Any:
    if weights is None:
        return np.mean(a, axis)
    a, weights = inexact(a), np.asarray(weights)
    if weights.ndim != a.ndim:
        a, axis = np.moveaxis(a, axis, -1), -1
    return np.sum(a * weights, axis) / np.sum(weights, axis)


@stands_for(np.nansum)
def nansum(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(np.where(np.isnan(a), 0, a), axis, keepdims=keepdims)


@stands_for(np.nanmean)
def nanmean(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    total = np.nansum(inexact(a), axis, keepdims=keepdims)
    return total / np.sum(~np.isnan(a), axis, keepdims=keepdims).astype(total.dtype)


@stands_for(np.nan_to_num)
def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = np.array(x)
    needs(x.dtype.kind != "c", "numpy.nan_to_num is not supported on complex numbers")
    if x.dtype.kind != "f":
        return x
    most = np.finfo(x.dtype).max
    high = np.where(x == np.inf, most if posinf is None else posinf, x)
    return np.where(np.isnan(x), nan, np.where(x == -np.inf, -most if neginf is None else neginf, high))


@stands_for(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    return ((np.abs(a - b * 1.0) <= atol + rtol * np.abs(b)) & np.isfinite(b)) | (a == b)


@stands_for(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Any:
    return bool(np.all(np.isclose(a, b, rtol, atol)))


@stands_for(np.array_equal)
def array_equal(a1: Any, a2: Any) -> Any:
    return np.shape(a1) == np.shape(a2) and bool(np.all(np.equal(a1, a2)))


@stands_for(math.gcd)
def gcd(a: Any, b: Any, /) -> Any:
    a, b = abs(int(a)), abs(int(b))
    while b:
        a, b = b, a % b
    return a


@stands_for(math.isqrt)
def isqrt(n: Any, /) -> Any:
    """The root of a float may be off by one."""
    needs(n >= 0, "math.isqrt needs a number that is not negative")
    root = max(int(math.sqrt(max(n, 0))), 1)
    return root - (root > int(n) // root) + (root + 1 <= int(n) // (root + 1))


@stands_for(math.isclose)
def is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Any:
    return bool(
        a == b or (math.isfinite(a - b) and abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol))
    )


@stands_for(map)
def mapped(function: Any, *iterables: Any) -> Any:
    return [function(*items) for items in zip(*iterables, strict=False)]


@stands_for(np.sinc)
def sinc(x: Any) -> Any:
    angle = np.pi * x
    return np.where(angle == 0, 1.0, np.sin(angle) / angle)


@stands_for(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    p = np.asarray(p)
    y = np.zeros_like(x, np.result_type(p, x))
    for coefficient in p:
        y = y * x + coefficient
    return y if y.ndim else y[()]


@stands_for(np.cross)
def cross(a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    needs(a.shape[-1] == 3 and b.shape[-1] == 3, "numpy.cross is supported on vectors of three")
    return np.stack([a[..., n - 2] * b[..., n - 1] - a[..., n - 1] * b[..., n - 2] for n in (0, 1, 2)], -1)


@stands_for(np.kron)
def kron(a: Any, b: Any) -> Any:
    rank = max(np.ndim(a), np.ndim(b))
    a, b = np.array(a, ndmin=rank), np.array(b, ndmin=rank)
    order = [axis + part * rank for axis in range(rank) for part in (0, 1)]
    shape = [m * n for m, n in zip(a.shape, b.shape, strict=True)]
    return np.multiply.outer(a, b).transpose(order).reshape(shape)


@stands_for(np.convolve)
def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    a, v = np.asarray(a), np.asarray(v)
    needs(mode in ("full", "same", "valid"), "the mode must be 'full', 'same' or 'valid'")
    if known(len(v) > len(a)):
        a, v = v, a
    reach = len(v) - 1
    margins = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}[mode]
    return np.lib.stride_tricks.sliding_window_view(np.pad(a, margins), len(v)) @ v[::-1]


@stands_for(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = np.asarray(x, np.float64), np.asarray(xp, np.float64), np.asarray(fp) * np.float64(1)
    below = np.clip(np.searchsorted(xp, x, "right") - 1, 0, len(xp) - 1)
    above = np.minimum(below + 1, len(xp) - 1)
    slope = (fp[above] - fp[below]) / (xp[above] - xp[below])
    inside = np.where(x == xp[below], fp[below], slope * (x - xp[below]) + fp[below])
    beyond = np.where(x > xp[-1], fp[-1] if right is None else right, inside)
    return np.where(x < xp[0], fp[0] if left is None else left, beyond)


@stands_for(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> Any:
    needs(np.all((indices >= 0) & (indices < np.prod(shape))), "an index is out of range")
    return tuple([indices // int(np.prod(shape[n + 1 :])) % size for n, size in enumerate(shape)])


@stands_for(np.quantile)
def quantile(a: Any, q: Any, axis: Any = None) -> Any:
    ordered = np.sort(inexact(np.ravel(a) if axis is None else np.moveaxis(a, axis, 0)), axis=0)
    needs(np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)), "a quantile lies outside 0..1")
    place = np.asarray(q, np.float64) * (len(ordered) - 1)
    below = np.clip(place.astype(np.int64), 0, len(ordered) - 1)
    low, high = ordered[below], ordered[np.minimum(below + 1, len(ordered) - 1)]
    dtype = np.result_type(ordered, place if np.ndim(q) else q)
    share = np.reshape(place - below, np.shape(q) + (1,) * (ordered.ndim - 1)).astype(dtype)
    between = np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    return np.where(np.isnan(ordered[-1]), ordered[-1], between)


@stands_for(np.percentile)
def percentile(a: Any, q: Any, axis: Any = None) -> Any:
    return np.quantile(a, (np.asarray(q) if np.ndim(q) else q) / 100, axis)


@stands_for(np.median)
def median(a: Any, axis: Any = None) -> Any:
    ordered = np.sort(inexact(np.ravel(a) if axis is None else np.moveaxis(a, axis, 0)), axis=0)
    low, high = ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2]
    middle = np.where(len(ordered) % 2, low, (low + high) / 2)
    return np.where(np.isnan(ordered[-1]), ordered[-1], middle)


@stands_for(np.digitize)
def digitize(x: Any, bins: Any, right: Any = False) -> Any:
    side: Any = "left" if right else "right"
    rising, falling = np.searchsorted(bins, x, side), len(bins) - np.searchsorted(bins[::-1], x, side)
    return np.where(bins[0] <= bins[-1], rising, falling)


@stands_for(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    needs(np.all(x >= 0), "numpy.bincount needs numbers that are not negative")
    length = np.maximum(np.max(x.astype(np.int64), initial=-1) + 1, minlength)
    counts = np.zeros(with_room(length, known(minlength)), np.int64 if weights is None else np.float64)
    np.add.at(counts, x, 1 if weights is None else weights)
    return counts


@stands_for(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    x = np.ravel(a)
    needs(
        not isinstance(bins, str), "numpy.histogram is supported with a number of bins, or with their edges"
    )
    if np.ndim(bins) == 0:
        edges = _even_edges(x, bins, range)
        x = x.astype(edges.dtype)
        last = len(edges) - 2
        share = (x - edges[0]) / (edges[-1] - edges[0]) * (last + 1)
        guess = np.where(share >= 0, np.minimum(share, last), 0).astype(np.int64)
        place = guess - (x < edges[guess]) + (x >= edges[guess + 1])  # since the guess was rounded
    else:
        edges = np.asarray(bins)
        needs(np.all(edges[:-1] <= edges[1:]), "the edges of the bins must rise")
        place = np.searchsorted(edges, x, "right") - 1
    is_inside = (x >= edges[0]) & (x <= edges[-1])
    amounts = is_inside.astype(np.int64) if weights is None else np.where(is_inside, np.ravel(weights), 0)
    counts = np.zeros(len(edges) - 1, np.float64 if amounts.dtype.kind == "f" else amounts.dtype)
    np.add.at(counts, np.clip(place, 0, len(counts) - 1), amounts)
    counts = counts.astype(amounts.dtype, copy=False)
    return counts / np.diff(edges).astype(np.float64) / counts.sum() if density else counts, edges


@helper
def _even_edges(x: Any, count: Any, ends: Any) -> Any:
    needs(count > 0, "the number of bins must be positive")
    low, high = ends if ends is not None else (x.min(), x.max()) if known(x.size) else (0, 1)
    needs(
        np.isfinite(low) and np.isfinite(high) and low <= high,
        "the range of a histogram must be finite, and rise",
    )
    dtype = np.result_type(low, high, x)
    margin = 0.5 if low == high else 0.0
    return np.linspace(
        low - margin, high + margin, count + 1, dtype=dtype if dtype.kind == "f" else np.float64
    )


@stands_for(np.cov)
def cov(
    m: Any, y: Any = None, rowvar: Any = True, bias: Any = False, ddof: Any = None, *, dtype: Any = None
) -> Any:
    rows = [np.atleast_2d(x if known(rowvar) else np.transpose(x)) for x in ((m,) if y is None else (m, y))]
    x = np.concatenate(rows, dtype=np.result_type(*rows, np.float64) if dtype is None else dtype)
    x = x - x.mean(axis=1, keepdims=True)
    freedom = x.shape[1] - ((0 if bias else 1) if ddof is None else ddof)
    return np.squeeze(x @ x.T.conj() / max(freedom, 0))


@stands_for(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: Any = True) -> Any:
    c = np.cov(x, y, rowvar)
    needs(c.dtype.kind != "c", "numpy.corrcoef is not supported on complex numbers")
    if c.ndim == 0:
        return c / c
    deviations = np.sqrt(np.diag(c))
    return np.clip(c / deviations[:, None] / deviations[None, :], -1, 1)


@stands_for(np.fft.fftfreq)
def fftfreq(n: Any, d: Any = 1.0) -> Any:
    k = np.arange(n)
    return np.where(k < (n + 1) // 2, k, k - n) * (1.0 / (n * d))


@stands_for(np.fft.rfftfreq)
def rfftfreq(n: Any, d: Any = 1.0) -> Any:
    return np.arange(n // 2 + 1) * (1.0 / (n * d))


@helper
def _shifted_by_half(x: Any, axes: Any, sign: int) -> Any:
    axes = tuple(range(np.ndim(x))) if axes is None else (axes,) if np.isscalar(axes) else axes
    return np.roll(x, [sign * (np.shape(x)[axis] // 2) for axis in axes], axes)


@stands_for(np.fft.fftshift)
def fftshift(x: Any, axes: Any = None) -> Any:
    return _shifted_by_half(x, axes, 1)


@stands_for(np.fft.ifftshift)
def ifftshift(x: Any, axes: Any = None) -> Any:
    return _shifted_by_half(x, axes, -1)
