"""Resizing. Wherever it is exact, positions are index arithmetic; otherwise they come from small tables."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from doccc.frontend import limits
from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import reductions, scalar
from doccc.frontend.sizes import equal, replaced, require
from doccc.ir.addressing import dims_in, evaluate, within
from doccc.ir.expr import Expr, cast, holds, where
from doccc.ir.index import Atom, Index, bounds, is_nonnegative, maximum, minimum, terms_of, upper
from doccc.ir.operations import Op
from doccc.ir.transform import axes_for
from doccc.ir.types import DType

Kernel: TypeAlias = Callable[[Expr], Expr]
"""The weight of an element, from its distance to the sampled position."""

_LARGEST_TERM = 1 << 12


class Line(NamedTuple):
    """Element i of the result lies at `(slope * i + offset) / divisor` in the source."""

    slope: Index
    offset: Index
    divisor: Index


@dataclass(frozen=True)
class Resampling:
    """One axis of a resize.

    `position` maps an element's number to its place in the source with the framework's own rounding,
    and `line` says the same exactly, where small integers can.
    """

    axis: int
    size: Index
    position: Callable[[Expr], Expr]
    line: Line | None
    is_resampled: Index = 1  # 0 at the sizes where the framework copies the axis

    def copied_unless(self, differs: Index) -> "Resampling":
        """Copies the axis where `differs` is 0 rather than 1, which it may be only where its size stays."""
        if differs == 1:
            return self
        if differs == 0:
            return Resampling(self.axis, self.size, lambda i: i, Line(1, 0, 1))
        line = self.line
        # A line through open sizes is already the diagonal where they are equal.
        if line is not None and all(isinstance(term, int) for term in line):
            slope = line.divisor + differs * (line.slope - line.divisor)
            line = Line(slope, differs * line.offset, line.divisor)

        def position(i: Expr) -> Expr:
            return where(holds([differs - 1]), self.position(i), i)

        return replace(self, position=position, line=line, is_resampled=differs)


def scaled(size: Index, scale: float, precision: type[np.floating[Any]]) -> Index:
    """`floor(size * scale)`, where the framework multiplies in `precision`."""
    limits.check_folded(upper(size) - bounds(size)[0])
    sizes = np.arange(bounds(size)[0], upper(size) + 1)
    results = np.floor(sizes.astype(precision) * precision(scale))
    if isinstance(size, int):
        return int(results[0])
    up, down = Fraction(scale).limit_denominator(_LARGEST_TERM).as_integer_ratio()
    require(np.all(results == sizes * up // down), f"scaling an open size by {scale} rounds irregularly")
    return size * up // down


def line_of(alignment: str, old: Index, new: Index, scale: float | None) -> Line | None:
    """The line that aligns the `centres`, `corners` or `origins`. No `scale` means `new / old`."""
    up, down = (new, old) if scale is None else scale.as_integer_ratio()
    if alignment == "corners":
        up, down = maximum(new - 1, 1), old - 1
    elif scale is not None and max(map(upper, (up, down))) > _LARGEST_TERM:
        return None
    leading = [next(iter(terms_of(size).values()), 0) for size in (up, down)]
    if all(leading) and equal(up * leading[1], down * leading[0]):
        up, down = (abs(term) // math.gcd(*leading) for term in leading)
    return Line(2 * down, down - up, 2 * up) if alignment == "centres" else Line(down, 0, up)


def _is_identity(x: Tensor, resampling: Resampling) -> bool:
    line = resampling.line
    is_diagonal = line is not None and line.offset == 0 and line.slope == line.divisor
    return is_diagonal and equal(resampling.size, x.shape[resampling.axis])


def _safe_line(x: Tensor, resampling: Resampling) -> Line | None:
    """None if the axis can be empty while its result is not. A gather then reports that at run time."""
    old, new = x.shape[resampling.axis], resampling.size
    return resampling.line if is_nonnegative(old - 1) or is_nonnegative(old * upper(new) - new) else None


def _lists(table: Tensor, formula: Callable[[Point], Index]) -> bool:
    """Whether the table is known, and has at each point what the formula gives."""
    axes = axes_for(table.shape)
    index = formula(axes)
    known = None if dims_in(index, *table.shape) else table.graph.known(table)
    if known is None:
        return False
    points: dict[Atom, Any] = dict(zip(axes, np.indices(known.shape, sparse=True), strict=True))
    return bool(np.all(known == evaluate(index, points)))


def nearest(x: Tensor, resamplings: Sequence[Resampling], rounding: str) -> Tensor:
    """`rounding` is floor, ceil, round_prefer_floor or round_prefer_ceil."""
    for resampling in resamplings:
        if not _is_identity(x, resampling):
            x = _nearest_along(x, resampling, rounding)
    return x


def _nearest_along(x: Tensor, resampling: Resampling, rounding: str) -> Tensor:
    axis, size, line = resampling.axis, resampling.size, _safe_line(x, resampling)
    last, shape = x.shape[axis] - 1, replaced(x.shape, axis, size)
    shift = {"floor": 0, "ceil": 0, "round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}[rounding]
    rounds_up = rounding in ("ceil", "round_prefer_floor")

    def rounded(i: Point) -> Expr:
        place = resampling.position(scalar.number(i[0], DType.F32)) + shift
        return cast(scalar.ceil(place) if rounds_up else scalar.floor(place), DType.I64)

    def exact(line: Line, j: Index) -> Index:
        twice = 2 * (line.slope * j + line.offset) + int(2 * shift) * line.divisor
        return (twice + rounds_up * (2 * line.divisor - 1)) // (2 * line.divisor)

    def clamped(line: Line, i: Point) -> Expr:
        return x[replaced(i, axis, minimum(maximum(exact(line, i[axis]), 0), last))]

    if line and _lists(x.graph.map([upper(size)], rounded, DType.I64), lambda i: exact(line, i[0])):
        return x.graph.map(shape, lambda i: clamped(line, i), x.dtype)
    sources = x.graph.map(
        [size], lambda i: scalar.clamp(rounded(i), 0, scalar.number(last, DType.I64)), DType.I64
    )
    return x.graph.map(shape, lambda i: x.gather(i, axis, sources[i[axis]]), x.dtype)


def linear(x: Tensor, resamplings: Sequence[Resampling]) -> Tensor:
    resamplings = [resampling for resampling in resamplings if not _is_identity(x, resampling)]
    lines = {resampling.axis: line for resampling in resamplings if (line := _safe_line(x, resampling))}
    if len(lines) < len(resamplings) or not lines:
        return filtered(x, resamplings, triangle, 1)
    # A copied element must not read its neighbour, since a weight of zero would not keep out a NaN.
    gaps = {resampling.axis: resampling.is_resampled for resampling in resamplings}

    def blended(point: Point, axes: Sequence[int]) -> Expr:
        """Along one axis after another, which keeps a flat image flat. Products of weights would not."""
        if not axes:
            return x[point]
        axis, *others = axes
        line, last = lines[axis], x.shape[axis] - 1
        place = maximum(line.slope * point[axis] + line.offset, 0)
        low = place // line.divisor
        below, above = (
            blended(replaced(point, axis, minimum(j, last)), others) for j in (low, low + gaps[axis])
        )
        fraction = scalar.number(place % line.divisor, x.dtype) / scalar.number(line.divisor, x.dtype)
        rest, fraction = scalar.complements(fraction)
        return rest * below + fraction * above

    sizes = {resampling.axis: resampling.size for resampling in resamplings}
    shape = [sizes.get(axis, size) for axis, size in enumerate(x.shape)]
    return x.graph.map(shape, lambda i: blended(i, sorted(lines)), x.dtype)


def triangle(distance: Expr) -> Expr:
    return scalar.relu(1 - distance)


def cubic(a: float) -> Kernel:
    """Keys' kernel, of radius 2."""

    def weight(d: Expr) -> Expr:
        # Multiplied out, the far part would leave a rounding error as the weight of a tap on its edge.
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (d - 1) * (d - 2) * (d - 2) * a
        return where(scalar.less_equal(d, 1), near, where(scalar.less(d, 2), far, 0))

    return weight


def filtered(
    x: Tensor,
    resamplings: Sequence[Resampling],
    kernel: Kernel,
    radius: int,
    stretches: Sequence[float] | None = None,
    exclude_outside: bool = False,
) -> Tensor:
    """A weighted sum along each axis in turn. `stretches` widen the kernel, against aliasing.

    Elements past the edge repeat it, or with `exclude_outside` give their weight to the others.
    """
    steps = zip(resamplings, stretches or itertools.repeat(1.0), strict=False)
    changing = [(resampling, stretch) for resampling, stretch in steps if not _is_identity(x, resampling)]
    result = x.widened() if changing else x
    for resampling, stretch in changing:
        sums = _filtered_along(result, resampling, kernel, radius, stretch, exclude_outside)
        result = sums if resampling.is_resampled == 1 else _or_copied(sums, result, resampling)
    return result.to(x.dtype)


def _or_copied(resampled: Tensor, x: Tensor, resampling: Resampling) -> Tensor:
    """`x` itself at the sizes where the axis is copied, since a weight of zero would not keep out a NaN."""

    def value(i: Point) -> Expr:
        return where(holds([resampling.is_resampled - 1]), resampled[i], x.load(i, within(i, x.shape)))

    return x.graph.map(resampled.shape, value, x.dtype)


def _filtered_along(
    x: Tensor, resampling: Resampling, kernel: Kernel, radius: int, stretch: float, exclude_outside: bool
) -> Tensor:
    graph, axis, reach = x.graph, resampling.axis, math.ceil(radius * stretch)
    table, last = [resampling.size, 2 * reach], scalar.number(x.shape[axis] - 1, x.dtype)
    places = graph.map(table[:1], lambda i: resampling.position(scalar.number(i[0], x.dtype)), x.dtype)

    def tap(i: Point) -> Expr:
        return scalar.floor(places[i[0]]) + scalar.number(i[1] + 1 - reach, x.dtype)

    def weight(i: Point) -> Expr:
        value = kernel(scalar.absolute(tap(i) - places[i[0]]) / stretch)
        return (
            where(scalar.equal(tap(i), scalar.clamp(tap(i), 0, last)), value, 0) if exclude_outside else value
        )

    sources = graph.map(table, lambda i: cast(scalar.clamp(tap(i), 0, last), DType.I64), DType.I64)
    weights = graph.map(table, weight, x.dtype)
    if exclude_outside or stretch != 1:
        weights = weights / reductions.reduce(Op.ADD, weights, [1])
    weights = _summing_to_one(weights, reach - 1)

    # Along the last axis, each lane of a vector would work out its own index, which a table gives sooner.
    line = _safe_line(x, resampling) if axis < x.rank - 1 else None

    def exact(line: Line, j: Index, number: Index) -> Index:
        source = (line.slope * j + line.offset) // line.divisor + number + 1 - reach
        return minimum(maximum(source, 0), x.shape[axis] - 1)

    follows_line = line is not None and _lists(sources, lambda i: exact(line, *i))

    def value(i: Point, r: Point) -> Expr:
        share = weights[i[axis], r[0]]
        if line and follows_line:
            element = x[replaced(i, axis, exact(line, i[axis], r[0]))]
        else:
            element = x.gather(i, axis, sources[i[axis], r[0]])
        # The table's outer taps may lie past the kernel or the image, and must not let in a NaN.
        if exclude_outside or stretch != 1:
            element = where(scalar.equal(share, 0), 0, element)
        return share * element

    return graph.reduce(Op.ADD, replaced(x.shape, axis, resampling.size), table[1:], value, x.dtype)


def _summing_to_one(weights: Tensor, below: int) -> Tensor:
    """Each row rounded so that any sum of its weights is exact, with what it lacks of 1 given to one tap.

    Otherwise a mask of ones would come out a little under 1 in places, and a cast would make holes there.
    That tap is the heavier of `below` and the next, since the other may be one that must stay unused.
    """
    unit = float(np.finfo(weights.dtype.numpy).eps)
    rounded = pointwise(lambda weight: scalar.rint(weight / unit) * unit, weights)
    totals = reductions.reduce(Op.ADD, rounded, [1])

    def value(i: Point) -> Expr:
        lack = 1 - totals[i[0], 0]
        to_below, to_above = (where(holds([i[1] - tap, tap - i[1]]), lack, 0) for tap in (below, below + 1))
        is_above_heavier = scalar.less(rounded[i[0], below], rounded[i[0], below + 1])
        return rounded[i] + where(is_above_heavier, to_above, to_below)

    return weights.graph.map(weights.shape, value, weights.dtype)
