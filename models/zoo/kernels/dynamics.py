"""Fluids, particles and iterated maps."""

import numpy as np

from models.harness.accuracy import Array
from models.zoo.kernels.registry import kernel


def _relax_pressure(p: Array, source: Array, sweeps: int) -> None:
    for _ in range(sweeps):
        old = p.copy()
        p[1:-1, 1:-1] = 0.25 * (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - source)
        p[:, -1] = p[:, -2]
        p[:, 0] = p[:, 1]
        p[0, :] = p[1, :]
        p[-1, :] = 0


def _carried(f: Array, u: Array, v: Array, dt: float, viscosity: float) -> Array:
    """The interior of f after a step of upwind advection and of diffusion."""
    centre = f[1:-1, 1:-1]
    advection = u[1:-1, 1:-1] * (centre - f[1:-1, :-2]) + v[1:-1, 1:-1] * (centre - f[:-2, 1:-1])
    diffusion = f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1] - 4 * centre
    return centre + dt * (viscosity * diffusion - advection)


@kernel(
    lambda draw, n: (min(n, 20), min(n, 20), *(0.1 * x for x in draw.several(3, n, n)), 0.1, 0.2),
    cpu=200,
    gpu=400,
)
def cavity_flow(steps: int, sweeps: int, u: Array, v: Array, p: Array, dt: float, viscosity: float) -> None:
    """The Navier-Stokes equations in a box with a moving lid, on a grid of unit spacing."""
    for _ in range(steps):
        divergence = 0.5 * (u[1:-1, 2:] - u[1:-1, :-2] + v[2:, 1:-1] - v[:-2, 1:-1])
        _relax_pressure(p, divergence / dt, sweeps)
        old_u, old_v = u.copy(), v.copy()
        u[1:-1, 1:-1] = _carried(old_u, old_u, old_v, dt, viscosity) - 0.5 * dt * (p[1:-1, 2:] - p[1:-1, :-2])
        v[1:-1, 1:-1] = _carried(old_v, old_u, old_v, dt, viscosity) - 0.5 * dt * (p[2:, 1:-1] - p[:-2, 1:-1])
        u[-1, :] = 1


@kernel(lambda draw, n: (draw(n, n), 0.01), cpu=300, gpu=600)
def heat_until_steady(u: Array, tolerance: float) -> int:
    steps, change = 0, np.inf
    while change > tolerance * tolerance * 10:
        step = 0.2 * (u[1:-1, 2:] + u[1:-1, :-2] + u[2:, 1:-1] + u[:-2, 1:-1] - 4 * u[1:-1, 1:-1])
        u[1:-1, 1:-1] += step
        change = np.max(np.abs(step))
        steps += 1
    return steps


@kernel(lambda draw, n: (*draw.several(2, n, 3), draw(n), 1e-4, 10), cpu=400, gpu=800)
def n_body(places: Array, speeds: Array, masses: Array, dt: float, steps: int) -> None:
    for _ in range(steps):
        apart = places[np.newaxis, :, :] - places[:, np.newaxis, :]
        squares = (apart**2).sum(axis=2) + 0.01
        speeds += dt * (apart * (masses / (squares * np.sqrt(squares)))[:, :, np.newaxis]).sum(axis=1)
        places += dt * speeds


@kernel(lambda draw, n: (draw(n, 3) * 10,), cpu=600)
def lennard_jones(places: Array) -> Array:
    """The force on each particle, pair by pair, with a soft core and a cutoff."""
    forces = np.zeros_like(places)
    for i in range(len(places)):
        for j in range(len(places)):
            x, y, z = places[i, 0] - places[j, 0], places[i, 1] - places[j, 1], places[i, 2] - places[j, 2]
            square = x * x + y * y + z * z + 0.5
            if square < 25:
                sixth = 1 / (square * square * square)
                pull = 24 * sixth * (2 * sixth - 1) / square
                forces[i, 0] += pull * x
                forces[i, 1] += pull * y
                forces[i, 2] += pull * z
    return forces


@kernel(lambda _, n: (np.linspace(-2, 0.6, n)[:, None] + 1j * np.linspace(-1.2, 1.2, n), 30), cpu=250)
def mandelbrot(points: Array, most: int) -> Array:
    counts = np.zeros(points.shape, np.int64)
    for i in range(points.shape[0]):
        for j in range(points.shape[1]):
            z, count = 0j, 0
            while count < most and z.real * z.real + z.imag * z.imag <= 4:
                z = z * z + points[i, j]
                count += 1
            counts[i, j] = count
    return counts


@kernel(lambda draw, n: tuple(draw.several(4, n)), cpu=500_000, gpu=4_000_000)
def arc_distance(latitude_1: Array, longitude_1: Array, latitude_2: Array, longitude_2: Array) -> Array:
    """By the haversine formula."""
    across = np.cos(latitude_1) * np.cos(latitude_2) * np.sin((longitude_2 - longitude_1) / 2) ** 2
    haversine = np.sin((latitude_2 - latitude_1) / 2) ** 2 + across
    return 2 * np.arctan2(np.sqrt(haversine), np.sqrt(1 - haversine))
