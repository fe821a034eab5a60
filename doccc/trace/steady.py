"""Finds the steady state: the longest stretch of iterations that do the usual work."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median_low

from doccc.trace.annotations import Phase

_SIZE_TOLERANCE = 0.1
_WARM_UP_FACTOR = 1.5


@dataclass(frozen=True)
class Iteration:
    kernels: int
    device_us: float
    batch: int | None
    phase: Phase | None


def steady_window(iterations: Sequence[Iteration]) -> range:
    """The steady iterations; there is always at least one.

    Where there is decode, it alone decides, and the window keeps the prefill that it holds or borders.
    """
    decodes = any(iteration.phase == "decode" for iteration in iterations)
    judged = [i for i, iteration in enumerate(iterations) if not (decodes and iteration.phase == "prefill")]
    # Ties go to later iterations, which are the warmer.
    sizes = Counter((iterations[i].kernels, iterations[i].batch or 0) for i in reversed(judged))
    kernels, batch = sizes.most_common(1)[0][0]

    def is_usual(i: int) -> bool:
        return _close(iterations[i].kernels, kernels) and _close(iterations[i].batch or 0, batch)

    stretches = [list(stretch) for usual, stretch in groupby(judged, is_usual) if usual]
    stretch = max(reversed(stretches), key=len)
    # Slow iterations at the start are warm-up. Later ones are part of the steady state.
    limit = _WARM_UP_FACTOR * median_low(iterations[i].device_us for i in stretch)
    first = next(i for i in stretch if iterations[i].device_us <= limit)
    before = max((i for i in judged if i < stretch[0]), default=-1) + 1
    if before < stretch[0]:  # A slow first decode must not part the window from its prefill.
        first = before
    elif first > stretch[0]:
        first = max(i for i in stretch if i < first) + 1
    return range(first, min((i for i in judged if i > stretch[-1]), default=len(iterations)))


def _close(value: int, usual: int) -> bool:
    return abs(value - usual) <= _SIZE_TOLERANCE * usual
