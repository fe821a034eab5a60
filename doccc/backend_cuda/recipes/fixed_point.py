"""Adds a scatter's floats as 64-bit integers, whose atomic sums are the same in any order.

An atomic maximum first finds the largest magnitude among each element's terms. That sets the element's own
fixed point, which leaves just enough bits for the carries. A term then keeps at least 34 bits of the largest,
and the sum is rounded once.
"""

import math

from doccc.backend_cuda.chip import Chip
from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, Expr, Gather, apply, cast, const, update, where
from doccc.ir.index import Axis, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.traversal import axes_in
from doccc.ir.types import DType
from doccc.ir.updates import updating
from doccc.schedule.scatters import ScatterProblem

_MOST_TERMS = (1 << 28) - 1
_WIDEST_ROW = 8  # wider ones share the cost of a sort
_MOST_ELEMENTS_PER_POINT = 4  # since two kernels go through the whole destination
_NEGATIVE_INFINITIES = 1 << 31  # where an element has a term that is not finite, its sum counts those by sign


def suits_fixed_point(problem: ScatterProblem[Chip]) -> bool:
    nest, stores = problem.nest, problem.stores
    columns = [axis for axis in problem.independent if axis not in axes_in(problem.target.position)]
    return (
        (stores.combiner, stores.dtype) == (Op.ADD, DType.F32)
        and upper(volume(problem.colliding)) <= _MOST_TERMS
        and upper(volume(columns)) <= _WIDEST_ROW
        and upper(nest.buffer.size) <= _MOST_ELEMENTS_PER_POINT * upper(volume(nest.axes))
    )


def in_fixed_point(problem: ScatterProblem[Chip]) -> list[list[Nest]]:
    """The nests of each kernel."""
    nest, stores, target = problem.nest, problem.stores, problem.target
    magnitudes = Buffer("magnitudes", nest.buffer.shape, DType.F32)
    accumulator = Buffer("accumulator", nest.buffer.shape, DType.I64)
    one = 2.0 ** (62 - upper(volume(problem.colliding)).bit_length())

    magnitude, total = (
        Gather(b, target.indices, 0, target.step, target.limit, target.position)
        for b in (magnitudes, accumulator)
    )
    scaled = cast(apply(Op.RINT, cast(stores.new, DType.F64) * (one / _power_of_two(magnitude))), DType.I64)
    term = where(_is_finite(magnitude), scaled, _counted_infinities(stores.new))

    element = Axis("element", nest.buffer.size)
    old, largest, fixed = nest.buffer[element], magnitudes[element], accumulator[element]
    added = where(
        _is_finite(largest), cast(fixed, DType.F64) * (_power_of_two(largest) / one), _infinities(fixed)
    )
    new = where(apply(Op.EQ, largest, 0), old, cast(cast(old, DType.F64) + added, DType.F32))
    return [
        [
            Nest((element,), buffer, (element,), const(0, buffer.dtype))
            for buffer in (magnitudes, accumulator)
        ],
        [
            updating(
                magnitudes.name, nest.axes, update(magnitude, apply(Op.ABS, stores.new), stores.mask, Op.MAX)
            )
        ],
        [updating(accumulator.name, nest.axes, update(total, term, stores.mask, Op.ADD))],
        [Nest((element,), nest.buffer, (element,), new)],
    ]


def _power_of_two(magnitude: Expr) -> Expr:
    """The least one that is not below it. Added to 2 ** 53 times itself, a float64 rounds up to that."""
    value = apply(Op.MAX, cast(magnitude, DType.F64), 2.0**-149)
    large = value * 2.0**53
    return apply(Op.MAX, (large + value) - large, value)


def _is_finite(magnitude: Expr) -> Expr:
    return apply(Op.LT, magnitude, math.inf)


def _counted_infinities(term: Expr) -> Expr:
    """A NaN counts as one of each sign."""
    is_below, is_above = apply(Op.LT, term, math.inf), apply(Op.LT, -math.inf, term)
    positive, negative = (cast(apply(Op.NOT, test), DType.I64) for test in (is_below, is_above))
    return positive + negative * _NEGATIVE_INFINITIES


def _infinities(counts: Expr) -> Expr:
    zero = const(0, DType.F64)
    positive = where(apply(Op.LT, 0, apply(Op.AND, counts, _NEGATIVE_INFINITIES - 1)), math.inf, zero)
    return positive + where(apply(Op.LE, _NEGATIVE_INFINITIES, counts), -math.inf, zero)
