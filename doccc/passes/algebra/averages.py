"""Tells whether a linear map is a weighted average, by working out its coefficients."""

from collections.abc import Iterator, Sequence

import numpy as np

from doccc.ir.addressing import dims_in, extents
from doccc.ir.expr import Expr, const
from doccc.ir.folding import is_affordable
from doccc.ir.index import Atom, Axis, maximum, minimum
from doccc.ir.interpreter import Machine
from doccc.ir.transform import define, indices_of
from doccc.ir.traversal import axes_in, replace_nodes, substitute_axes
from doccc.ir.types import Array
from doccc.passes.algebra.constants import Constants

# The sum of the coefficients' magnitudes, over the sum of the coefficients. Bicubic ones reach 1.4.
_MOST_CANCELLATION = 2
_LARGEST_GAIN = 4
# Along an open axis, coefficients are a formula of the position. This many positions show what it does.
_MOST_OPEN_POINTS = 256


def is_average(constants: Constants, blend: Expr, taps: Sequence[Expr], window: Sequence[Axis]) -> bool:
    """Whether `blend`, summed along `window`, neither takes differences of its `taps` nor scales them much.

    Coefficients that depend on named dimensions are judged at the smallest and the largest sizes.
    """
    one, zero = const(1, blend.dtype), const(0, blend.dtype)
    coefficients = [replace_nodes(blend, {t: one if t is tap else zero for t in taps}) for tap in taps]
    axes = sorted(axes_in(*coefficients) - set(window), key=str)
    sampled = {axis: _sampled(axis) for axis in axes}
    nests = [
        define("coefficient", (*sampled.values(), *window), substitute_axes(coefficient, sampled))
        for coefficient in coefficients
    ]
    if not all(map(is_affordable, nests)):
        return False
    dims = dims_in(*(index for nest in nests for index in (*indices_of(nest), *extents(nest.axes))))

    def values_at(sizes: dict[Atom, int]) -> Iterator[Array]:
        for nest in nests:
            machine = Machine(
                {read.buffer.name: constants.arrays[read.buffer.name] for read in nest.reads}, sizes
            )
            machine.execute([nest])
            yield machine.view(nest.buffer)

    ends: list[dict[Atom, int]] = [{dim: dim.high for dim in dims}, {dim: dim.low for dim in dims}]
    summed = (0, *range(-len(window), 0))
    return all(_are_average(np.stack(list(values_at(sizes))), summed) for sizes in ends[: 2 if dims else 1])


def _sampled(axis: Axis) -> Axis:
    if isinstance(axis.extent, int):
        return axis
    return Axis(axis.name, maximum(minimum(axis.extent, _MOST_OPEN_POINTS), 0))


def _are_average(coefficients: Array, summed: tuple[int, ...]) -> bool:
    if not coefficients.size:
        return True
    gains, totals = np.abs(coefficients).sum(summed), np.abs(coefficients.sum(summed))
    is_in_range = 1 / _LARGEST_GAIN <= gains.max() <= _LARGEST_GAIN
    return bool(is_in_range and (gains <= _MOST_CANCELLATION * totals).all())
