"""Times a library through its C ABI, with no framework, and with no copy in the timed calls."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doccc.runtime import gpu
from doccc.runtime.arrays import HOST
from doccc.runtime.library import Context, Library
from doccc.runtime.metadata import Metadata
from doccc.runtime.session import Session
from doccc.runtime.shapes import resolve

_FEWEST_CALLS = 10


@dataclass(frozen=True)
class Timing:
    dims: dict[str, int]
    latencies: list[float]  # seconds, of calls that each wait for their result
    calls_per_second: float  # of calls made back to back


def time_library(metadata: Metadata, inputs: Sequence[NDArray[Any]], seconds: float) -> Timing:
    """Warm up, measure latency for about `seconds`, and then throughput over as many calls."""
    library = Library(metadata)
    device = HOST if library.signature.target == "cpu" else gpu.current_device()
    # An ordinary call checks the inputs, and leaves outputs of the right sizes.
    outputs = Session(library, 0, device).call(inputs, None, None)
    dims, _ = resolve(library, *(array.shape for array in inputs))
    arrays = [np.ascontiguousarray(array) for array in (*inputs, *outputs)]
    context = Context(library, 0, device)

    with ExitStack() as stack:
        if device == HOST:
            addresses = [array.ctypes.data for array in arrays]
        else:
            addresses = stack.enter_context(
                gpu.copies_on(device, [(a.ctypes.data, a.nbytes) for a in arrays])
            )
        sources, targets = addresses[: len(inputs)], addresses[len(inputs) :]

        def time_calls(count: int = 1) -> float:
            start = time.perf_counter()
            for _ in range(count):
                context.run(sources, targets, dims, 0, device == HOST)
            context.synchronize()
            return time.perf_counter() - start

        _repeat(time_calls, seconds / 4, fewest=2)
        latencies = _repeat(time_calls, seconds, _FEWEST_CALLS)
        rate = len(latencies) / time_calls(len(latencies))
    return Timing({dim.name: dims[i] for i, dim in enumerate(library.signature.dims)}, latencies, rate)


def _repeat(measure: Callable[[], float], seconds: float, fewest: int) -> list[float]:
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while len(samples) < fewest or time.perf_counter() < end:
        samples.append(measure())
    return samples
