"""Finds an argmax in one pass over its terms, where the two reductions as written would take two."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from doccc.ir.expr import Expr, apply, const
from doccc.ir.extremes import if_extreme, picked_position
from doccc.ir.index import Axis, ceil_div, minimum, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import identity
from doccc.ir.program import Loop, LoopKind, Stmt
from doccc.ir.transform import result_of
from doccc.ir.traversal import substitute_axes


def in_one_pass(nests: Sequence[Nest], most_terms: int) -> tuple[list[Stmt], list[Nest]]:
    """What replaces the argmax in a tile's nests, if there is one, and the other nests, which follow it.

    Each step of a loop takes up to `most_terms` terms. It moves the running extreme on, and keeps the old
    position only if that still holds the extreme.
    """
    extreme, *rest = nests
    found = next(((nest, position) for nest in rest if (position := picked_position(extreme, nest))), None)
    if not found or upper(extreme.over[0].extent) <= most_terms:
        return [], list(nests)
    (picker, position), (axis,) = found, extreme.over
    best, pick = extreme.combiner, picker.combiner
    assert best
    assert pick

    size = ceil_div(upper(axis.extent), ceil_div(upper(axis.extent), most_terms))
    strip = Axis("strip", ceil_div(axis.extent, size))
    # The last strip repeats the last term, which changes no extreme, so that no load needs a guard.
    points = [{axis: minimum(strip * size + n, axis.extent - 1)} for n in range(size)]
    values = [result_of(extreme), *(substitute_axes(extreme.value, point) for point in points)]
    positions = [result_of(picker), *(substitute_axes(position, point) for point in points)]
    leader = reduce(partial(apply, best), values)
    choices = (if_extreme(value, leader, at, pick) for value, at in zip(values, positions, strict=True))
    step = (_as_map(picker, reduce(partial(apply, pick), choices)), _as_map(extreme, leader))
    start = (
        _as_map(extreme, const(identity(best, leader.dtype), leader.dtype)),
        _as_map(picker, const(identity(pick, position.dtype), position.dtype)),
    )
    return [*start, Loop(strip, LoopKind.SERIAL, step)], [nest for nest in rest if nest is not picker]


def _as_map(reduction: Nest, value: Expr) -> Nest:
    return replace(reduction, value=value, over=(), combiner=None)
