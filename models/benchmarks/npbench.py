"""Compile NPBench's kernels from PyTorch, and check and time them beside NumPy."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import numpy as np

from models.harness import tables
from models.harness.accuracy import Array, relative_error
from models.zoo.npbench import KERNELS, Arrays, Kernel

TOLERANCE = 1e-12
PAUSE_SECONDS = {"cpu": 0.4, "cuda": 0}  # A CPU engine's threads spin after a call, and would slow the next.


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
