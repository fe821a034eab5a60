"""Products of matrices and vectors, and statistics."""

import numpy as np

from models.harness.accuracy import Array
from models.zoo.kernels.registry import kernel


@kernel(lambda draw, n: (1.5, 1.2, *draw.several(3, n, n)), cpu=800, gpu=2000)
def gemm(alpha: float, beta: float, a: Array, b: Array, c: Array) -> None:
    c[:] = alpha * a @ b + beta * c


@kernel(lambda draw, n: tuple(draw.several(4, n, n)), cpu=600, gpu=1500)
def three_products(a: Array, b: Array, c: Array, d: Array) -> Array:
    return (a @ b) @ (c @ d)


@kernel(lambda draw, n: tuple(draw.several(2, n, n)), cpu=110)
def product_by_elements(a: Array, b: Array) -> Array:
    c = np.zeros((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                c[i, j] += a[i, k] * b[k, j]
    return c


@kernel(lambda draw, n: (draw(n, n), draw(n)), cpu=3000, gpu=5000)
def atax(a: Array, x: Array) -> Array:
    return (a @ x) @ a


@kernel(lambda draw, n: (draw(n, n), *draw.several(2, n)), cpu=3000, gpu=5000)
def bicg(a: Array, p: Array, r: Array) -> tuple[Array, Array]:
    return r @ a, a @ p


@kernel(lambda draw, n: (1.5, 1.2, draw(n, n), *draw.several(8, n)), cpu=2000, gpu=4000)
def gemver(
    alpha: float,
    beta: float,
    a: Array,
    u1: Array,
    v1: Array,
    u2: Array,
    v2: Array,
    w: Array,
    x: Array,
    y: Array,
    z: Array,
) -> None:
    a += np.outer(u1, v1) + np.outer(u2, v2)
    x += beta * y @ a + z
    w += alpha * a @ x


@kernel(lambda draw, n: (1.5, 1.2, *draw.several(2, n, n), draw(n)), cpu=2000, gpu=4000)
def gesummv(alpha: float, beta: float, a: Array, b: Array, x: Array) -> Array:
    return alpha * a @ x + beta * b @ x


@kernel(lambda draw, n: (1.5, 1.2, *draw.several(2, n, n)), cpu=300, gpu=80)
def syrk(alpha: float, beta: float, a: Array, c: Array) -> None:
    """The lower triangle of alpha A A' + beta C."""
    for i in range(a.shape[0]):
        c[i, : i + 1] *= beta
        for k in range(a.shape[1]):
            c[i, : i + 1] += alpha * a[i, k] * a[: i + 1, k]


@kernel(lambda draw, n: (1.5, 1.2, *draw.several(3, n, n)), cpu=250, gpu=60)
def syr2k(alpha: float, beta: float, a: Array, b: Array, c: Array) -> None:
    """The lower triangle of alpha (A B' + B A') + beta C."""
    for i in range(a.shape[0]):
        c[i, : i + 1] *= beta
        for k in range(a.shape[1]):
            c[i, : i + 1] += alpha * b[i, k] * a[: i + 1, k] + alpha * a[i, k] * b[: i + 1, k]


@kernel(lambda draw, n: (1.5, *draw.several(2, n, n)), cpu=300, gpu=80)
def trmm(alpha: float, a: Array, b: Array) -> None:
    """B becomes alpha A' B, for a lower triangular A with ones on its diagonal."""
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            b[i, j] += np.dot(a[i + 1 :, i], b[i + 1 :, j])
    b *= alpha


@kernel(lambda draw, n: (1.5, 1.2, *draw.several(3, n, n)), cpu=250, gpu=60)
def symm(alpha: float, beta: float, a: Array, b: Array, c: Array) -> None:
    """C becomes alpha A B + beta C, for a symmetric A of which the lower triangle is stored."""
    c *= beta
    for i in range(c.shape[0]):
        for j in range(c.shape[1]):
            c[:i, j] += alpha * b[i, j] * a[i, :i]
            c[i, j] += alpha * (b[i, j] * a[i, i] + np.dot(b[:i, j], a[i, :i]))


@kernel(lambda draw, n: (draw(n, n, n), draw(n, n)), cpu=130, gpu=80)
def doitgen(a: Array, basis: Array) -> None:
    for r in range(a.shape[0]):
        for q in range(a.shape[1]):
            a[r, q] = a[r, q] @ basis


@kernel(lambda draw, n: (draw(n + n // 5, n),), cpu=600, gpu=1000)
def covariance(samples: Array) -> Array:
    count, width = samples.shape
    centred = samples - samples.sum(axis=0) / count
    result = np.zeros((width, width))
    for i in range(width):
        row = centred[:, i] @ centred[:, i:] / (count - 1)
        result[i, i:] = row
        result[i:, i] = row
    return result


@kernel(lambda draw, n: (draw(16, n, n).astype(np.float32),), cpu=512, gpu=1024)
def softmax(x: Array) -> Array:
    weights = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return weights / np.sum(weights, axis=-1, keepdims=True)


@kernel(
    lambda draw, n: (draw(8, n, n, 8).astype(np.float32), draw(3, 3, 8, 16).astype(np.float32)),
    cpu=64,
    gpu=48,
)
def convolution(images: Array, filters: Array) -> Array:
    taps = filters.shape[0]
    height, width = images.shape[1] - taps + 1, images.shape[2] - taps + 1
    result = np.empty((images.shape[0], height, width, filters.shape[3]), np.float32)
    for i in range(height):
        for j in range(width):
            window = images[:, i : i + taps, j : j + taps, :, np.newaxis]
            result[:, i, j] = np.sum(window * filters, axis=(1, 2, 3))
    return result
