"""Stencils, sweeps and filters."""

import numpy as np

from models.harness.accuracy import Array
from models.zoo.kernels.registry import kernel


@kernel(lambda draw, n: (min(n, 500), *draw.several(2, n)), cpu=20_000, gpu=100_000)
def jacobi_1d(steps: int, a: Array, b: Array) -> None:
    for _ in range(steps):
        b[1:-1] = (1 / 3) * (a[:-2] + a[1:-1] + a[2:])
        a[1:-1] = (1 / 3) * (b[:-2] + b[1:-1] + b[2:])


@kernel(lambda draw, n: (30, *draw.several(2, n, n)), cpu=700, gpu=1200)
def jacobi_2d(steps: int, a: Array, b: Array) -> None:
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[:-2, 1:-1] + a[2:, 1:-1])
        a[1:-1, 1:-1] = 0.2 * (b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[:-2, 1:-1] + b[2:, 1:-1])


def _conduct(old: Array, new: Array) -> None:
    centre = old[1:-1, 1:-1, 1:-1]
    new[1:-1, 1:-1, 1:-1] = centre + 0.125 * (
        (old[2:, 1:-1, 1:-1] - 2 * centre + old[:-2, 1:-1, 1:-1])
        + (old[1:-1, 2:, 1:-1] - 2 * centre + old[1:-1, :-2, 1:-1])
        + (old[1:-1, 1:-1, 2:] - 2 * centre + old[1:-1, 1:-1, :-2])
    )


@kernel(lambda draw, n: (20, *draw.several(2, n, n, n)), cpu=70, gpu=100)
def heat_3d(steps: int, a: Array, b: Array) -> None:
    for _ in range(steps):
        _conduct(a, b)
        _conduct(b, a)


@kernel(lambda draw, n: (draw(40), *draw.several(3, n, n)), cpu=600, gpu=1000)
def fdtd_2d(source: Array, ex: Array, ey: Array, hz: Array) -> None:
    """Maxwell's equations on Yee's grid."""
    for t in range(len(source)):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


@kernel(lambda draw, n: (4, draw(n, n)), cpu=400)
def gauss_seidel(sweeps: int, grid: Array) -> None:
    for _ in range(sweeps):
        for i in range(1, grid.shape[0] - 1):
            for j in range(1, grid.shape[1] - 1):
                grid[i, j] = 0.25 * (grid[i - 1, j] + grid[i, j - 1] + grid[i + 1, j] + grid[i, j + 1])


def _half_step(old: Array, new: Array, ratio: float) -> None:
    """Implicit along the first axis, and explicit along the second. The borders stay at one."""
    n = len(old)
    slope, offset = np.zeros((n, n - 2)), np.ones((n, n - 2))
    for i in range(1, n - 1):
        known = ratio * old[i, :-2] + (1 - 2 * ratio) * old[i, 1:-1] + ratio * old[i, 2:]
        pivot = 1 + 2 * ratio - ratio * slope[i - 1]
        slope[i] = ratio / pivot
        offset[i] = (known + ratio * offset[i - 1]) / pivot
    new[0, 1:-1], new[-1, 1:-1] = 1, 1
    for i in range(n - 2, 0, -1):
        new[i, 1:-1] = slope[i] * new[i + 1, 1:-1] + offset[i]


@kernel(lambda draw, n: (10, draw(n, n)), cpu=400, gpu=100)
def adi(steps: int, u: Array) -> None:
    """The heat equation by the alternating-direction implicit method."""
    v = np.ones_like(u)
    for _ in range(steps):
        _half_step(u, v, 0.4)
        _half_step(v.T, u.T, 0.4)


@kernel(lambda draw, n: (draw(n + 4, n + 4, 60), draw(n, n, 60)), cpu=160, gpu=256)
def horizontal_diffusion(field: Array, coefficient: Array) -> Array:
    """Of fourth order, with fluxes that may not run uphill."""
    laplacian = (
        4 * field[1:-1, 1:-1] - field[2:, 1:-1] - field[:-2, 1:-1] - field[1:-1, 2:] - field[1:-1, :-2]
    )
    down = laplacian[1:, 1:-1] - laplacian[:-1, 1:-1]
    down = np.where(down * (field[2:-1, 2:-2] - field[1:-2, 2:-2]) > 0, 0.0, down)
    across = laplacian[1:-1, 1:] - laplacian[1:-1, :-1]
    across = np.where(across * (field[2:-2, 2:-1] - field[2:-2, 1:-2]) > 0, 0.0, across)
    return field[2:-2, 2:-2] - coefficient * (down[1:] - down[:-1] + across[:, 1:] - across[:, :-1])


@kernel(lambda draw, n: tuple(draw.several(2, n, n, 60)), cpu=160, gpu=256)
def vertical_advection(field: Array, wind: Array) -> None:
    """An implicit step in each column of air, which lies along the last axis."""
    levels = field.shape[2]
    slope, offset = np.zeros_like(field), np.zeros_like(field)
    offset[:, :, 0] = field[:, :, 0]
    for k in range(1, levels - 1):
        below, above = -0.25 * wind[:, :, k], 0.25 * wind[:, :, k + 1]
        pivot = 1 / (1 - below - above - below * slope[:, :, k - 1])
        slope[:, :, k] = above * pivot
        offset[:, :, k] = (field[:, :, k] - below * offset[:, :, k - 1]) * pivot
    for k in range(levels - 2, -1, -1):
        field[:, :, k] = offset[:, :, k] - slope[:, :, k] * field[:, :, k + 1]


@kernel(lambda draw, n: (draw(n, n), 0.7), cpu=1200, gpu=1000)
def recursive_blur(image: Array, decay: float) -> Array:
    """An exponential filter in all four directions, as in Deriche's edge detector."""
    result = image.copy()
    for j in range(1, image.shape[1]):
        result[:, j] = decay * result[:, j - 1] + (1 - decay) * result[:, j]
    for j in range(image.shape[1] - 2, -1, -1):
        result[:, j] = decay * result[:, j + 1] + (1 - decay) * result[:, j]
    for i in range(1, image.shape[0]):
        result[i] = decay * result[i - 1] + (1 - decay) * result[i]
    for i in range(image.shape[0] - 2, -1, -1):
        result[i] = decay * result[i + 1] + (1 - decay) * result[i]
    return result
