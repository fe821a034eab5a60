"""Times several calls in turn, so that whatever else the machine does falls on all of them."""

import time
from collections.abc import Callable, Sequence
from statistics import median

import torch


def seconds_of(
    calls: Sequence[Callable[[], object]], repeats: int, target: str, rounds: int = 7
) -> list[float]:
    """The median time of each call."""
    wait = torch.cuda.synchronize if target == "cuda" else lambda: None
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, own in zip(calls, times, strict=True):
            call()
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            wait()
            own.append((time.perf_counter() - start) / repeats)
    return [median(own) for own in times]
