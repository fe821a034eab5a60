"""Times a library through its C ABI, with no framework, and with no copy in the timed calls."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from doccc.runtime import gpu
from doccc.runtime.arrays import HOST
from doccc.runtime.library import Function, Library
from doccc.runtime.metadata import Metadata
from doccc.runtime.session import Contexts, Session
from doccc.runtime.shapes import resolve

T = TypeVar("T")

_FEWEST_CALLS = 10


@dataclass(frozen=True)
class Timing:
    dims: dict[str, int]
    latencies: list[float]  # seconds, of calls that each wait for their result
    calls_per_second: float  # of calls made back to back


def time_library(metadata: Metadata, inputs: Sequence[NDArray[Any]], seconds: float) -> Timing:
    """Warm up, measure latency for about `seconds`, and then throughput over as many calls."""
    with prepared_calls(metadata, inputs) as (dims, time_calls):
        repeat(time_calls, seconds / 4, fewest=2)
        latencies = repeat(time_calls, seconds, _FEWEST_CALLS)
        return Timing(dims, latencies, len(latencies) / time_calls(len(latencies)))


@contextmanager
def prepared_calls(
    metadata: Metadata, inputs: Sequence[NDArray[Any]]
) -> Iterator[tuple[dict[str, int], Callable[..., float]]]:
    """Gives the inputs' dimensions, and a function that times `count` calls and the wait for the last."""
    library = Library(metadata)
    device = HOST if library.signature.target == "cpu" else gpu.current_device()
    contexts = Contexts(library, 0, device)
    results = Session(contexts, library.signature).call(
        inputs, None, None
    )  # an ordinary call checks the inputs
    dims, rooms = resolve(Function(library, library.signature), *(array.shape for array in inputs))
    outputs = [np.empty(room, result.dtype) for room, result in zip(rooms, results, strict=True)]
    arrays = [np.ascontiguousarray(array) for array in (*inputs, *outputs)]
    context = contexts.take()
    state = contexts.new_state() if library.signature.uses_state else None
    if state:
        context.use_state(state._handle)
    has_caches = bool(library.signature.lengths)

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
                if state and has_caches:  # so that all calls have the same sizes
                    state.reset()
                context.run(sources, targets, dims, 0, device == HOST)
            context.synchronize()
            return time.perf_counter() - start

        yield {dim.name: dims[i] for i, dim in enumerate(library.signature.dims)}, time_calls


def repeat(measure: Callable[[], T], seconds: float, fewest: int) -> list[T]:
    samples: list[T] = []
    end = time.perf_counter() + seconds
    while len(samples) < fewest or time.perf_counter() < end:
        samples.append(measure())
    return samples
