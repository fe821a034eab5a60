"""Divides the time to tune among a library's functions."""

from collections.abc import Mapping

from doccc.ir.addressing import volume
from doccc.ir.index import upper
from doccc.ir.program import Program

_LEAST_SHARE = 0.02  # of the most work. Each search has a cost of its own, to build its first benchmark.


def shares_of(seconds: float, programs: Mapping[str, Program]) -> dict[str, float]:
    """By their work at the largest sizes. A function with little of it gets none."""
    work = {
        name: 1 + sum(upper(volume(nest.all_axes)) for nest in program.nests)
        for name, program in programs.items()
    }
    kept = {name: own for name, own in work.items() if own >= _LEAST_SHARE * max(work.values())}
    return {name: seconds * (own / sum(kept.values())) for name, own in kept.items()}
