"""Twelve of NPBench's kernels in float64: compiled from PyTorch, checked and timed beside NumPy.

Each is written once from its mathematical definition, over either library. Every array is a run-time operand.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import tables
from accuracy import Array, relative_error
from adi import adi

ALPHA, BETA = 1.5, 1.2
TOLERANCE = 1e-12
PAUSE_SECONDS = {"cpu": 0.4, "cuda": 0}  # A CPU engine's threads spin after a call, and would slow the next.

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


def worst_error(outputs: Any, references: Arrays) -> float:
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return max(relative_error(y, reference) for y, reference in zip(outputs, references, strict=True))


def engines_for(kernel: Kernel, model: Any, inputs: list[Array], target: str) -> list[Callable[[], Any]]:
    """doccc and its peer, which on a GPU is eager PyTorch. Each returns when its result is ready."""
    if target == "cpu":
        return [partial(model, *inputs), partial(kernel.function, np, *inputs)]
    import torch

    def finished(function: Callable[..., Any]) -> None:
        function(*tensors)
        torch.cuda.synchronize()

    tensors = [torch.from_numpy(x).cuda() for x in inputs]
    return [partial(finished, model), partial(finished, partial(kernel.function, torch))]


def time_in_turn(engines: list[Callable[[], Any]], rounds: int, pause: float) -> list[float]:
    seconds: list[list[float]] = [[] for _ in engines]
    for _ in range(rounds):
        for engine, times in zip(engines, seconds, strict=True):
            time.sleep(pause)
            engine()  # Wakes threads.
            start = time.perf_counter()
            engine()
            times.append(time.perf_counter() - start)
    return [median(times) for times in seconds]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help=f"default: {' '.join(KERNELS)}")
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if unknown := set(arguments.kernels) - set(KERNELS):
        parser.error(f"there is no kernel {min(unknown)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    peer = "NumPy" if arguments.target == "cpu" else "PyTorch"
    print(tables.header(["Kernel", "doccc, ms", f"{peer}, ms", "Ratio", "Error"]), flush=True)
    ratios, failures = {}, 0
    for name in arguments.kernels or KERNELS:
        kernel = KERNELS[name]
        inputs = kernel.draw_inputs()
        with kernel.compile(inputs, arguments.target) as model:
            error = worst_error(model(*inputs), kernel.function(np, *inputs))
            engines = engines_for(kernel, model, inputs, arguments.target)
            ours, theirs = time_in_turn(engines, arguments.rounds, PAUSE_SECONDS[arguments.target])
        ratios[name] = theirs / ours
        failures += error >= TOLERANCE
        verdict = f"{error:.1e}{', OVER THE TOLERANCE' * (error >= TOLERANCE)}"
        cells = [name, f"{ours * 1e3:#.4g}", f"{theirs * 1e3:#.4g}", f"{ratios[name]:.2f}x", verdict]
        print(tables.row(cells), flush=True)
    print(f"\nMedians of {arguments.rounds} rounds.")
    ratios.pop("adi", None)  # Its peer spends its time in Python's loops.
    if ratios:
        print(f"Geometric mean, without adi: {geometric_mean(ratios.values()):.2f}x.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
