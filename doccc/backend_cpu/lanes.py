"""How indices and guards behave along a loop, which both recipes and the emitter ask."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from doccc.ir.addressing import Guard, stride
from doccc.ir.index import Axis, Index, axes_of, ceil_div, minimum, substitute


@lru_cache(maxsize=4096)
def lane_stride(index: Index, axis: Axis, lanes: int) -> Index | None:
    """How `index` moves from lane to lane, in vectors that start at multiples of `lanes`."""
    if (step := stride(index, axis)) is not None:
        return step
    vector, lane = Axis("vector", ceil_div(axis.extent, lanes)), Axis("lane", lanes)
    return stride(substitute(index, {axis: vector * lanes + lane}), lane)


def limits_of(axis: Axis, conditions: Iterable[Index]) -> tuple[list[Index], Guard]:
    """The ends that the conditions set to a loop over `axis`, and the conditions that are no such end."""
    ends, others = [axis.extent], []
    for condition in conditions:
        step = stride(condition, axis)
        if isinstance(step, int) and step < 0:
            ends.append(ceil_div(substitute(condition, {axis: 0}) + 1, -step))
        else:
            others.append(condition)
    return ends, tuple(others)


def least(indices: Sequence[Index]) -> Index:
    return indices[0] if len(indices) == 1 else minimum(indices[0], least(indices[1:]))


def conditions_at(axis: Axis, inner: Iterable[Axis], guard: Guard) -> Guard:
    """The conditions that can first be tested in the loop over `axis`, which has the `inner` loops in it."""
    return tuple(c for c in guard if axis in axes_of(c) and axes_of(c).isdisjoint(inner))


def is_rectangle(guard: Guard, *axes: Axis) -> bool:
    """Whether the guard only ends each of the two axes early."""
    if any(set(axes) <= axes_of(condition) for condition in guard):
        return False
    return not any(limits_of(axis, conditions_at(axis, (), guard))[1] for axis in axes)
