"""NPBench's adi: the heat equation on a square, by the alternating-direction implicit method.

Each half of a time step is explicit along one axis and implicit along the other, so it solves a tridiagonal
system for every line by Thomas's algorithm. Under `torch.export` its three loops stay loops.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

TIME_STEPS = 20
DIFFUSIVITIES = (2.0, 1.0)
BOUNDARY = 1.0


def adi(xp: Any, u: Any) -> tuple[Any]:
    """The first and last rows of `u` stay as they are."""
    down, across = (diffusivity * len(u) ** 2 / TIME_STEPS for diffusivity in DIFFUSIVITIES)

    def time_step(rows: Any) -> Any:
        return _half_step(xp, _half_step(xp, rows, down, across), across, down)

    return (xp.concatenate([u[:1], _repeat(xp, time_step, u[1:-1]), u[-1:]]),)


def _half_step(xp: Any, rows: Any, implicit: float, explicit: float) -> Any:
    """From the inner rows of a field to the inner columns of the next, as rows."""
    known = explicit / 2 * (rows[:, :-2] + rows[:, 2:]) + (1 - explicit) * rows[:, 1:-1]
    neighbour, edge = -implicit / 2, xp.full_like(known[0], BOUNDARY)

    def eliminate(before: list[Any], row: list[Any]) -> list[Any]:
        slope, offset = before
        pivot = neighbour * slope + (1 + implicit)
        return [-neighbour / pivot, (row[0] - neighbour * offset) / pivot]

    def substitute(after: list[Any], row: list[Any]) -> list[Any]:
        slope, offset = row
        return [slope * after[0] + offset]

    lines = _accumulate(xp, eliminate, [xp.zeros_like(edge), edge], [known])
    (solved,) = _accumulate(xp, substitute, [edge], [xp.flip(x, (0,)) for x in lines])
    return xp.concatenate([edge[None], xp.flip(solved, (0,)), edge[None]]).T


def _is_exporting(xp: Any) -> bool:
    return xp is not np and bool(xp.compiler.is_exporting())


def _accumulate(xp: Any, step: Callable[..., list[Any]], state: list[Any], sequences: list[Any]) -> list[Any]:
    """The state after each element of the sequences."""
    if _is_exporting(xp):
        from torch._higher_order_ops.scan import scan

        def body(old: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            new = step(old, row)
            return new, [x.clone() for x in new]

        return list(scan(body, [x.clone() for x in state], sequences)[1])
    states = [state := step(state, list(row)) for row in zip(*sequences, strict=True)]
    return [xp.stack(part) for part in zip(*states, strict=True)]


def _repeat(xp: Any, step: Callable[[Any], Any], state: Any) -> Any:
    if _is_exporting(xp):
        start = (xp.zeros((), dtype=xp.int64), state.clone())
        return xp.while_loop(lambda t, _: t < TIME_STEPS, lambda t, x: (t + 1, step(x).contiguous()), start)[
            1
        ]
    for _ in range(TIME_STEPS):
        state = step(state)
    return state
