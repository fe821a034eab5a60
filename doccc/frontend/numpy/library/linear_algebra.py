"""`numpy.linalg`, as loops that work in place. They are traced, and never run as Python."""

from typing import Any

import numpy as np

from doccc.frontend.numpy.library.algorithms import inexact, known, needs
from doccc.frontend.numpy.library.registry import helper, stands_for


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
def _square_matrices(a: Any) -> Any:
    """A copy in double precision, as NumPy makes, with one axis for all the matrices."""
    a = np.asarray(a)
    needs(a.ndim >= 2 and a.shape[-1] == a.shape[-2], "it needs square matrices")
    return a.astype(np.result_type(a, np.float64)).reshape(int(np.prod(a.shape[:-2])), *a.shape[-2:])


@helper
def _eliminate(a: Any, right: Any) -> Any:
    """Makes `a` upper triangular with partial pivoting, and changes `right` alike. Gives the swaps' sign."""
    sign = 1.0
    for k in range(len(a) - 1):
        pivot = k + np.argmax(np.abs(a[k:, k].real) + np.abs(a[k:, k].imag))
        if pivot != k:
            a[k], a[pivot] = a[pivot].copy(), a[k].copy()
            right[k], right[pivot] = right[pivot].copy(), right[k].copy()
            sign = -sign
        factors = np.where(a[k, k] == 0, 0, a[k + 1 :, k] / a[k, k])
        a[k + 1 :, k + 1 :] -= factors[:, None] * a[k, k + 1 :]
        right[k + 1 :] -= factors[:, None] * right[k]
    return sign


@helper
def _solve_in_place(a: Any, right: Any) -> None:
    _eliminate(a, right)
    needs(np.all(np.diagonal(a) != 0), "the matrix is singular")
    for k in range(len(a) - 1, -1, -1):
        right[k] /= a[k, k]
        right[:k] -= a[:k, k, None] * right[k]


@stands_for(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    a, b = inexact(a), inexact(b)
    columns = b[:, None] if b.ndim == 1 else b
    needs(
        a.ndim >= 2 and a.shape[-1] == columns.shape[-2],
        "the matrix and the right side have different heights",
    )
    batch, dtype = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2]), np.result_type(a, b)
    matrices = _square_matrices(np.broadcast_to(a, batch + a.shape[-2:]))
    result = np.broadcast_to(columns, batch + columns.shape[-2:]).astype(np.result_type(dtype, np.float64))
    for matrix, right in zip(matrices, result.reshape(len(matrices), *columns.shape[-2:]), strict=True):
        _solve_in_place(matrix, right)
    return (result[..., 0] if b.ndim == 1 else result).astype(dtype, copy=False)


@stands_for(np.linalg.inv)
def inv(a: Any) -> Any:
    a = inexact(a)
    return np.linalg.solve(a, np.eye(a.shape[-1], dtype=a.dtype))


@stands_for(np.linalg.det)
def det(a: Any) -> Any:
    a = inexact(a)
    matrices = _square_matrices(a)
    result = np.empty(len(matrices), matrices.dtype)
    for number, matrix in enumerate(matrices):
        product = _eliminate(matrix, np.empty((len(matrix), 0), matrix.dtype))
        for pivot in np.diagonal(matrix):
            product = product * pivot
        result[number] = product
    return result.astype(a.dtype).reshape(a.shape[:-2])[()]


@stands_for(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: Any = False) -> Any:
    a = inexact(a)
    factors = _square_matrices(np.tril(a.mT.conj() if known(upper) else a))
    for factor in factors:
        for k in range(len(factor)):
            factor[k:, k] -= factor[k:, :k] @ factor[k, :k].conj()
            factor[k:, k] /= np.sqrt(factor[k, k].real)
        needs(np.all(np.diagonal(factor).real > 0), "the matrix is not positive definite")
    result = factors.reshape(a.shape).astype(a.dtype, copy=False)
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
