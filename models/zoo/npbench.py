"""Twelve of NPBench's kernels in float64.

Each is written once from its mathematical definition, over NumPy or PyTorch. Every array is a run-time
operand.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from models.harness.accuracy import Array
from models.zoo.adi import adi

ALPHA, BETA = 1.5, 1.2

Arrays = tuple[Any, ...]


def atax(xp: Any, a: Any, x: Any) -> Arrays:
    return ((a @ x) @ a,)


def gemm(xp: Any, a: Any, b: Any, c: Any) -> Arrays:
    return (ALPHA * a @ b + BETA * c,)


def gemver(xp: Any, a: Any, u1: Any, v1: Any, u2: Any, v2: Any, w: Any, x: Any, y: Any, z: Any) -> Arrays:
    a = a + xp.outer(u1, v1) + xp.outer(u2, v2)
    x = x + BETA * y @ a + z
    return a, x, w + ALPHA * a @ x


def gesummv(xp: Any, a: Any, b: Any, x: Any) -> Arrays:
    return (ALPHA * a @ x + BETA * b @ x,)


def k2mm(xp: Any, a: Any, b: Any, c: Any, d: Any) -> Arrays:
    return (ALPHA * a @ b @ c + BETA * d,)


def k3mm(xp: Any, a: Any, b: Any, c: Any, d: Any) -> Arrays:
    return (a @ b @ c @ d,)


def mvt(xp: Any, a: Any, x1: Any, x2: Any, y1: Any, y2: Any) -> Arrays:
    return x1 + a @ y1, x2 + y2 @ a


def symm(xp: Any, a: Any, b: Any, c: Any) -> Arrays:
    """`a` is symmetric, and only its lower triangle is given."""
    return (ALPHA * (xp.tril(a) + xp.tril(a, -1).T) @ b + BETA * c,)


def syr2k(xp: Any, a: Any, b: Any, c: Any) -> Arrays:
    """Updates the lower triangle of `c`, as does syrk."""
    return (xp.tril(ALPHA * a @ b.T + ALPHA * b @ a.T + BETA * c) + xp.triu(c, 1),)


def syrk(xp: Any, a: Any, c: Any) -> Arrays:
    return (xp.tril(ALPHA * a @ a.T + BETA * c) + xp.triu(c, 1),)


def trmm(xp: Any, a: Any, b: Any) -> Arrays:
    """`a` is lower triangular with ones on its diagonal, and is applied transposed."""
    return (ALPHA * (b + xp.tril(a, -1).T @ b),)


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Arrays]
    shapes: list[tuple[int, ...]]

    def draw_inputs(self, shrink: int = 1) -> list[Array]:
        random = np.random.default_rng(0)
        return [random.random([size // shrink for size in shape]) - 0.5 for shape in self.shapes]

    def compile(self, inputs: list[Array], target: str) -> Any:
        import torch

        import doccc

        function = self.function

        class Module(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *arrays: Any) -> Arrays:
                return function(torch, *arrays)

        options: dict[str, Any] = {"target": target}
        return doccc.compile(Module(), tuple(map(torch.from_numpy, inputs)), **options)


KERNELS = {
    kernel.function.__name__: kernel
    for kernel in (
        Kernel(adi, [(200, 200)]),
        Kernel(atax, [(10000, 12500), (12500,)]),
        Kernel(gemm, [(2500, 3000), (3000, 2750), (2500, 2750)]),
        Kernel(gemver, [(3000, 3000), *[(3000,)] * 8]),
        Kernel(gesummv, [(4000, 4000), (4000, 4000), (4000,)]),
        Kernel(k2mm, [(2000, 2500), (2500, 2250), (2250, 2750), (2000, 2750)]),
        Kernel(k3mm, [(2000, 2400), (2400, 2200), (2200, 2800), (2800, 2600)]),
        Kernel(mvt, [(11000, 11000), *[(11000,)] * 4]),
        Kernel(symm, [(1000, 1000), (1000, 1200), (1000, 1200)]),
        Kernel(syr2k, [(1200, 1000), (1200, 1000), (1200, 1200)]),
        Kernel(syrk, [(1200, 1000), (1200, 1200)]),
        Kernel(trmm, [(1000, 1000), (1000, 1200)]),
    )
}
