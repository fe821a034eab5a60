"""Compile plain NumPy kernels with doccc.jit, check them, and time them beside their peers.

On the CPU the peers are NumPy, and the same source in Numba's serial and parallel modes. On the GPU the peer
is the same source in CuPy.
"""

import argparse
import copy
import multiprocessing
import signal
import sys
import time
import timeit
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import numpy as np

import doccc
from doccc.cores import usable_cores
from models.harness import tables
from models.harness.accuracy import relative_error
from models.zoo.kernels import KERNELS, Kernel

TOLERANCES = {"float32": 1e-4, "other": 1e-9}
PAUSE_SECONDS = {"cpu": 0.15, "cuda": 0}  # An engine's threads spin after a call, and would slow the next.
NUMBA_SECONDS = 60  # of processor time, for one compilation
MOST_SECONDS = 0.3  # after which an engine gets no more rounds
ENGINES = {"cpu": ("doccc", "NumPy", "Numba", "Numba parallel"), "cuda": ("doccc", "CuPy")}
PEERS = {"cpu": ("NumPy", "Numba"), "cuda": ("CuPy",)}

Function = Callable[..., Any]


def outcome(function: Function, arguments: Sequence[Any]) -> list[Any]:
    """Its results, and its arguments as it leaves them."""
    arguments = copy.deepcopy(arguments)
    results = function(*arguments)
    results = results if isinstance(results, tuple) else () if results is None else (results,)
    return [value.get() if hasattr(value, "get") else np.asarray(value) for value in (*results, *arguments)]


def excess_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest error, as a part of its tolerance. Integers and complex numbers must be equal."""

    def excess(value: Any, reference: Any) -> float:
        if reference.dtype.kind != "f":
            return 0 if np.array_equal(value, reference) else float("inf")
        return relative_error(value, reference) / TOLERANCES.get(reference.dtype.name, TOLERANCES["other"])

    return max(excess(*pair) for pair in zip(actual, expected, strict=True))


def rebound(function: Function, names: Mapping[str, Any], wrap: Callable[[Function], Function]) -> Function:
    """The same source, and that of the helpers that it calls, with other values for some global `names`."""
    scope = {**function.__globals__, **names}
    for name in function.__code__.co_names:
        if isinstance(scope.get(name), types.FunctionType):
            scope[name] = rebound(scope[name], names, wrap)
    return wrap(types.FunctionType(function.__code__, scope))


class TooSlow(BaseException):
    """Numba's passes catch any other exception, and go on."""


def give_up(*_: object) -> None:
    raise TooSlow


def in_numba(kernel: Kernel, arguments: Sequence[Any], parallel: bool) -> Function | None:
    """None if Numba cannot compile the source, or does not finish."""
    import numba

    def compiled(function: Function) -> Function:
        function.__qualname__ += "_parallel" * parallel  # Numba's cache tells the two apart only by name.
        return numba.njit(function, parallel=parallel, cache=True)

    function = rebound(kernel.function, {}, compiled)
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, NUMBA_SECONDS)
    try:
        with warnings.catch_warnings(action="ignore"):
            function.compile(tuple(map(numba.typeof, arguments)))
    except (numba.core.errors.NumbaError, TooSlow):
        return None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return function


def engine_for(title: str, kernel: Kernel, arguments: Sequence[Any], target: str) -> Function | None:
    """None for a peer that cannot take the source, or CuPy where that would go element by element."""
    if title == "doccc":
        return doccc.jit(kernel.function, target=target)
    if title == "NumPy":
        return kernel.function
    if title == "CuPy":
        import cupy

        return rebound(kernel.function, {"np": cupy}, lambda own: own) if kernel.gpu_size else None
    return in_numba(kernel, arguments, parallel=title == "Numba parallel")


def arguments_for(kernel: Kernel, target: str) -> tuple[Any, ...]:
    return kernel.arguments(kernel.cpu_size if target == "cpu" else kernel.gpu_size or kernel.cpu_size)


def on_target(arguments: Sequence[Any], target: str) -> list[Any]:
    if target == "cpu":
        return list(arguments)
    import cupy

    return [cupy.asarray(value) if isinstance(value, np.ndarray) else value for value in arguments]


def wait_for(target: str) -> None:
    if target == "cuda":
        import cupy

        cupy.cuda.Device().synchronize()


def check(name: str, target: str) -> dict[str, float]:
    """The error of each engine that takes the kernel. This also fills their caches for the timing."""
    kernel = KERNELS[name]
    arguments = arguments_for(kernel, target)
    expected, placed = outcome(kernel.function, arguments), on_target(arguments, target)
    errors = {}
    for title in ENGINES[target]:
        try:
            if engine := engine_for(title, kernel, placed, target):
                errors[title] = 0 if title == "NumPy" else excess_error(outcome(engine, placed), expected)
        except ImportError:
            raise
        except Exception as error:  # One kernel's failure must not cost the table the others.
            print(f"{title} fails on {name}: {error!r}", file=sys.stderr)
            errors[title] = float("inf")
    return errors


def median_seconds(engine: Function, arguments: Sequence[Any], target: str, rounds: int) -> float:
    """Every call has fresh arguments. The first only loads code and wakes threads, and does not count."""
    time.sleep(PAUSE_SECONDS[target])
    seconds: list[float] = []
    while len(seconds) <= rounds and sum(seconds[1:]) < MOST_SECONDS:
        own = copy.deepcopy(arguments)
        wait_for(target)
        start = time.perf_counter()
        engine(*own)
        wait_for(target)
        seconds.append(time.perf_counter() - start)
    return median(seconds[1:])


def measure(name: str, titles: Sequence[str], target: str, rounds: int) -> dict[str, float]:
    kernel = KERNELS[name]
    arguments = on_target(arguments_for(kernel, target), target)
    engines = {title: engine_for(title, kernel, arguments, target) for title in titles}
    return {title: median_seconds(own, arguments, target, rounds) for title, own in engines.items() if own}


def ratios_of(seconds: Mapping[str, float], target: str) -> dict[str, float]:
    """How many times as long each peer takes, in the better of its modes."""
    modes = {
        peer: [own for title, own in seconds.items() if title.startswith(peer)] for peer in PEERS[target]
    }
    return {peer: min(own) / seconds["doccc"] for peer, own in modes.items() if own}


def report(errors: Mapping[str, Mapping[str, float]], target: str, rounds: int) -> None:
    """Only right answers are timed."""
    peers = PEERS[target]
    titles = [*(f"{title}, ms" for title in ENGINES[target]), *(f"Against {peer}" for peer in peers)]
    print(tables.header(["Kernel", *titles]), flush=True)
    ratios: dict[str, dict[str, float]] = {}
    for name, own in ((name, own) for name, own in errors.items() if own["doccc"] < 1):
        seconds = measure(name, [title for title in own if own[title] < 1], target, rounds)
        ratios[name] = ratios_of(seconds, target)
        times = (f"{1e3 * seconds[title]:.4g}" if title in seconds else "" for title in ENGINES[target])
        gains = (f"{ratios[name][peer]:.2f}x" if peer in ratios[name] else "" for peer in peers)
        print(tables.row([name, *times, *gains]), flush=True)
    print()
    for peer in peers:
        if own := {name: each[peer] for name, each in ratios.items() if peer in each}:
            least = min(own, key=own.__getitem__)
            mean = f"a geometric mean of {geometric_mean(own.values()):.2f}x over {len(own)} kernels"
            print(f"Against {peer}: {mean}. The least is {least}, at {own[least]:.2f}x.")


def call_seconds() -> float:
    """Of a whole call with twelve arguments and almost no work."""

    @doccc.jit
    def blend(steps: int, rate: float, scale: float, shift: float, u: Any, v: Any, *terms: Any) -> Any:
        for _ in range(steps):
            u += rate * sum(terms)
        v[:] = scale * u + shift
        return u + v

    call = partial(blend, 1, 0.1, 0.2, 0.3, *np.zeros((8, 4)))
    call()
    return median(timeit.repeat(call, number=1000, repeat=21)) / 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", metavar="KERNEL", help=f"default: {' '.join(KERNELS)}")
    parser.add_argument("--target", choices=tuple(ENGINES), default="cpu")
    parser.add_argument("--rounds", type=int, default=7, help="0 checks the answers, and times nothing")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="processes that build and check")
    arguments = parser.parse_args()
    if unknown := set(arguments.kernels) - set(KERNELS):
        parser.error(f"there is no kernel {min(unknown)}")
    if arguments.rounds < 0 or arguments.jobs < 1:
        parser.error("--rounds must be at least 0, and --jobs at least 1")

    names = arguments.kernels or list(KERNELS)
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        errors = dict(zip(names, pool.map(partial(check, target=arguments.target), names), strict=True))
    if arguments.rounds:
        report(errors, arguments.target, arguments.rounds)
    if arguments.rounds and arguments.target == "cpu":
        print(f"A call with twelve small arguments takes {1e6 * call_seconds():.1f} µs.")
    wrong = [name for name in names if not errors[name]["doccc"] < 1]
    print(f"OVER THE TOLERANCE: {', '.join(wrong)}" if wrong else f"All {len(names)} answers equal NumPy's.")
    return 1 if wrong else 0
