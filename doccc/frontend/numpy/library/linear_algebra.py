"""`numpy.linalg`, as loops that work in place. They are traced, and never run as Python."""

from typing import Any

import numpy as np

from doccc.frontend.numpy.library.algorithms import inexact, known, needs
from doccc.frontend.numpy.library.registry import helper, stands_for

_PANEL = 32  # columns that are factored one by one, before a matrix product applies them to the rest
_SMALL = 64  # the most rows of a system that is solved as one panel, and so inside one kernel


@stands_for(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x, order = inexact(x), known(ord)
    axes = tuple(range(x.ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    if order is None or order == "fro" or (order == 2 and len(axes) == 1):
        squares = x.real**2 + x.imag**2 if x.dtype.kind == "c" else x * x
        return np.sqrt(np.sum(squares, axes, keepdims=keepdims))
    sizes = np.abs(x)
    if len(axes) == 2:
        needs(order in (1, -1, np.inf, -np.inf), "a norm that needs singular values is not supported")
        sizes = np.sum(sizes, axes[0] if abs(order) == 1 else axes[1], keepdims=True)
        order = order * np.inf
    if abs(order) == np.inf:
        return np.max(sizes, axes, keepdims=keepdims) if order > 0 else np.min(sizes, axes, keepdims=keepdims)
    if order == 0:
        return np.sum(sizes != 0, axes, sizes.dtype, keepdims=keepdims)
    return np.sum(sizes**order, axes, keepdims=keepdims) ** (1 / order)


@helper
def _in_one_stack(matrices: Any) -> Any:
    """A copy in double precision, as NumPy makes, with one axis for all the matrices."""
    count = int(np.prod(matrices.shape[:-2]))
    return matrices.astype(np.result_type(matrices, np.float64)).reshape(count, *matrices.shape[-2:])


@helper
def _square(a: Any) -> Any:
    a = inexact(a)
    needs(a.ndim >= 2 and a.shape[-1] == a.shape[-2], "it needs square matrices")
    return a


@helper
def _panel_width(matrix: Any) -> Any:
    return _SMALL if len(matrix) <= _SMALL else _PANEL


@helper
def _eliminate(system: Any) -> Any:
    """LU with partial pivoting, of a square matrix with its right sides after it. Gives the swaps' sign.

    In Crout's order, each panel takes all earlier ones in deep products, and is not touched before its turn.
    """
    sign, width = 1.0, _panel_width(system)
    for first in range(0, len(system), width):
        stop = first + min(width, len(system) - first)
        system[first:, first:stop] -= system[first:, :first] @ system[:first, first:stop]
        for k in range(first, stop):
            pivot = k + np.argmax(np.abs(system[k:, k].real) + np.abs(system[k:, k].imag))
            if pivot != k:
                system[k], system[pivot] = system[pivot].copy(), system[k].copy()
                sign = -sign
            system[k + 1 :, k] /= system[k, k] if system[k, k] != 0 else 1
            system[k + 1 :, k + 1 : stop] -= system[k + 1 :, k, None] * system[k, k + 1 : stop]
        system[first:stop, stop:] -= system[first:stop, :first] @ system[:first, stop:]
        # A copy, so that the columns beyond it are plainly independent.
        corner = system[first:stop, first:stop].copy()
        for k in range(first, stop):
            system[k + 1 : stop, stop:] -= corner[k + 1 - first :, k - first, None] * system[k, stop:]
    return sign


@helper
def _substitute_backwards(upper: Any, right: Any) -> None:
    width = _panel_width(upper)
    for stop in range(len(upper), 0, -width):
        first = stop - min(width, stop)
        right[first:stop] -= upper[first:stop, stop:] @ right[stop:]
        corner = upper[first:stop, first:stop].copy()
        for k in range(stop - 1, first - 1, -1):
            right[k] /= corner[k - first, k - first]
            right[first:k] -= corner[: k - first, k - first, None] * right[k]


@stands_for(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    a, b = _square(a), inexact(b)
    columns, order = b[:, None] if b.ndim == 1 else b, a.shape[-1]
    needs(order == columns.shape[-2], "the matrix and the right side have different heights")
    batch = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    parts = [np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, columns)]
    systems = _in_one_stack(np.concatenate(parts, -1))
    for system in systems:
        _eliminate(system)
        needs(np.all(np.diagonal(system) != 0), "the matrix is singular")
        _substitute_backwards(system[:, :order], system[:, order:])
    result = systems[:, :, order:].astype(np.result_type(a, b)).reshape(parts[1].shape)
    return result[..., 0] if b.ndim == 1 else result


@stands_for(np.linalg.inv)
def inv(a: Any) -> Any:
    a = _square(a)
    return np.linalg.solve(a, np.eye(a.shape[-1], dtype=a.dtype))


@stands_for(np.linalg.det)
def det(a: Any) -> Any:
    a = _square(a)
    matrices = _in_one_stack(a)
    result = np.empty(len(matrices), matrices.dtype)
    for number, matrix in enumerate(matrices):
        product = _eliminate(matrix)
        for pivot in np.diagonal(matrix):
            product = product * pivot
        result[number] = product
    return result.astype(a.dtype).reshape(a.shape[:-2])[()]


@stands_for(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: Any = False) -> Any:
    a = _square(a)
    factors = _in_one_stack(a.mT.conj() if known(upper) else a)
    for factor in factors:
        for first in range(0, len(factor), _PANEL):
            stop = first + min(_PANEL, len(factor) - first)
            factor[first:, first:stop] -= factor[first:, :first] @ factor[first:stop, :first].T.conj()
            for k in range(first, stop):
                factor[k:, k] -= factor[k:, first:k] @ factor[k, first:k].conj()
                factor[k:, k] /= np.sqrt(factor[k, k].real)
        needs(np.all(np.diagonal(factor).real > 0), "the matrix is not positive definite")
    result = np.tril(factors).reshape(a.shape).astype(a.dtype, copy=False)
    return result.mT.conj() if upper else result


@stands_for(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Any:
    square = np.linalg.inv(a) if n < 0 else np.array(a)
    result = np.broadcast_to(np.eye(square.shape[-1], dtype=square.dtype), square.shape).copy()
    left = abs(n)
    while left > 0:
        if left % 2:
            result[...] = result @ square
        left //= 2
        if left > 0:
            square[...] = square @ square
    return result
