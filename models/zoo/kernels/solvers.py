"""Factorizations, and direct and iterative solvers."""

import numpy as np

from models.harness.accuracy import Array
from models.zoo.kernels.registry import Draw, kernel


@kernel(lambda draw, n: (draw.dominant(n),), cpu=400, gpu=100)
def cholesky(a: Array) -> None:
    """The lower triangle becomes L, with L L' = A."""
    for i in range(a.shape[0]):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))


@kernel(lambda draw, n: (draw.dominant(n),), cpu=300, gpu=70)
def lu(a: Array) -> None:
    """Doolittle's method, row by row."""
    n = a.shape[0]
    for i in range(n):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[:j, j])) / a[j, j]
        for j in range(i, n):
            a[i, j] -= np.dot(a[i, :i], a[:i, j])


@kernel(lambda draw, n: (draw.dominant(n),), cpu=600, gpu=800)
def elimination(a: Array) -> None:
    for k in range(a.shape[0] - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


@kernel(lambda draw, n: (draw.dominant(n), draw(n)), cpu=3000, gpu=2000)
def forward_substitution(lower: Array, b: Array) -> Array:
    x = np.zeros_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


@kernel(lambda draw, n: (draw(2 * n, n),), cpu=200, gpu=60)
def gram_schmidt(a: Array) -> tuple[Array, Array]:
    q, r = np.zeros_like(a), np.zeros((a.shape[1], a.shape[1]))
    for k in range(a.shape[1]):
        r[k, k] = np.sqrt(np.dot(a[:, k], a[:, k]))
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = np.dot(q[:, k], a[:, j])
            a[:, j] -= q[:, k] * r[k, j]
    return q, r


@kernel(lambda draw, n: (draw(n) / n,), cpu=4000, gpu=1000)
def durbin(r: Array) -> Array:
    """Solves the Yule-Walker equations of the autocorrelations r."""
    y = np.empty_like(r)
    reflection, error = -r[0], 1.0
    y[0] = reflection
    for k in range(1, len(r)):
        error *= 1 - reflection * reflection
        reflection = -(r[k] + np.dot(r[:k][::-1], y[:k])) / error
        y[:k] += reflection * y[:k][::-1]
        y[k] = reflection
    return y


def _bands(draw: Draw, n: int) -> tuple[Array, ...]:
    lower, diagonal, upper, x = draw.several(4, n, 4 * n)
    return lower, diagonal + 3, upper, x


@kernel(_bands, cpu=600, gpu=1000)
def tridiagonal(lower: Array, diagonal: Array, upper: Array, x: Array) -> None:
    """Thomas's algorithm, for a system in each column."""
    pivots = diagonal.copy()
    for i in range(1, len(x)):
        ratio = lower[i] / pivots[i - 1]
        pivots[i] -= ratio * upper[i - 1]
        x[i] -= ratio * x[i - 1]
    x[-1] /= pivots[-1]
    for i in range(len(x) - 2, -1, -1):
        x[i] = (x[i] - upper[i] * x[i + 1]) / pivots[i]


def _laplacian(p: Array) -> Array:
    result = np.zeros_like(p)
    result[1:-1, 1:-1] = 4 * p[1:-1, 1:-1] - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]
    return result


@kernel(lambda draw, n: (np.pad(draw(n, n), 1), 30), cpu=400, gpu=1000)
def conjugate_gradients(b: Array, steps: int) -> Array:
    """Poisson's equation on a square, with no matrix."""
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    norm = np.sum(residual * residual)
    for _ in range(steps):
        image = _laplacian(direction)
        length = norm / np.sum(direction * image)
        x += length * direction
        residual -= length * image
        previous, norm = norm, np.sum(residual * residual)
        direction = residual + norm / previous * direction
    return x
