"""Evens out the input channels of weights before they are rounded to four bits.

A block of weights lies along the input channels. In trained models some channels have larger weights in every
column, and those would set each block's scale and leave the others few codes. So each channel's weights are
divided by their typical size, and the rows are multiplied by it instead. That needs no data.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from doccc.ir.expr import Apply, Expr, Load, Space
from doccc.ir.kinds import as_contraction
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Program
from doccc.ir.transform import Names, define, result_of
from doccc.ir.traversal import axes_in
from doccc.ir.types import Array
from doccc.passes.inline import inline

_WIDEST_RATIO = 4  # between a channel's size and the median, beyond which it is not evened out further
_DEVIATIONS_BY_CHANCE = 5
_COLUMNS_AT_ONCE = 1024


def channel_sizes(matrices: Iterable[Array]) -> Array | None:
    """For the weights that meet the same rows, with the channels last. None if they are even already.

    The largest is 1, so that no row grows past the range of its type.
    """
    squares, count = np.zeros(()), 0
    for matrix in matrices:
        columns = matrix.reshape(-1, matrix.shape[-1])
        for first in range(0, len(columns), _COLUMNS_AT_ONCE):
            squares = squares + _shares(columns[first : first + _COLUMNS_AT_ONCE])
        count += len(columns)
    if not np.median(squares) > 0:  # as with a NaN among them
        return None
    sizes = np.sqrt(squares / np.median(squares)).clip(1 / _WIDEST_RATIO, _WIDEST_RATIO)
    deviation = (2 * count) ** -0.5  # of a size, if all weights were drawn alike
    is_uneven = np.abs(np.log(sizes)).max() > _DEVIATIONS_BY_CHANCE * deviation
    return (sizes / sizes.max()).astype(np.float32) if is_uneven else None


def _shares(columns: Array) -> Array:
    """Each channel's share of a column's sum of squares, added up. So all columns count alike."""
    squares = np.square(columns, dtype=np.float64)
    totals = squares.sum(axis=1)
    with np.errstate(invalid="ignore"):
        return np.asarray(1 / np.where(totals == 0, 1, totals) @ squares)


def store_balanced_rows(program: Program) -> Program:
    """Moves the multiplication out of the products, to where the kernel that makes the rows can do it."""
    names, stored = Names(program), dict[Expr, Nest]()
    nests: list[Nest] = []
    for nest in program.nests:
        found = as_contraction(nest) if nest.allows_int8 else None
        match found and found.left:
            case Apply(Op.MUL, (Load() as rows, Load() as sizes)) if (
                found and sizes.buffer.space is Space.CONSTANT
            ):
                if found.left not in stored:
                    axes = [axis for axis in nest.all_axes if axis in axes_in(rows)]
                    name, dtype = names.fresh("t"), rows.buffer.dtype
                    stored[found.left] = define(name, axes, found.left, Space.GLOBAL, dtype)
                    nests.append(stored[found.left])
                nests.append(replace(nest, value=result_of(stored[found.left]) * found.right))
            case _:
                nests.append(nest)
    return inline(program.with_nests(nests)) if stored else program
