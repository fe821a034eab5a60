"""New constants. They are folded at once, because a rule must see their values before it commits itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from doccc.ir.expr import Buffer, Expr, Load, Space, const
from doccc.ir.folding import is_affordable, is_static
from doccc.ir.index import Axis
from doccc.ir.interpreter import fold
from doccc.ir.operations import Op
from doccc.ir.program import Nest
from doccc.ir.transform import Names, define
from doccc.ir.traversal import axes_in
from doccc.ir.types import Array, DType
from doccc.passes.classify import Contraction, as_sum_of_products

# Weights of any type may be rounded to float16 later. While their largest magnitude lies in this range,
# none overflows, and those that become subnormal lose less than the largest does in rounding.
_WEIGHT_RANGE = (2.0**-10, 65504.0)


def with_weights(nest: Nest) -> tuple[Contraction, Load] | None:
    """A sum of products of data and constant weights, and the load of those weights."""
    found = as_sum_of_products(nest)
    if found and isinstance(found.right, Load) and found.right.buffer.space is Space.CONSTANT:
        return found, found.right
    return None


def used_axes(axes: Sequence[Axis], *values: Expr) -> tuple[Axis, ...]:
    used = axes_in(*values)
    return tuple(axis for axis in axes if axis in used)


class Constants:
    def __init__(self, arrays: Mapping[str, Array], names: Names) -> None:
        self.arrays = dict(arrays)
        self._names = names
        self._folded: dict[Nest, Buffer] = {}  # Layers that share weights go on sharing them.
        self._joined: dict[tuple[tuple[Buffer, ...], int], Buffer] = {}

    def table(
        self, axes: Sequence[Axis], value: Expr, dtype: DType | None = None, over: Sequence[Axis] = ()
    ) -> Buffer | None:
        """`value` at each point of `axes`, summed along `over`. None if it cannot be folded."""
        nest = define("", axes, value, Space.CONSTANT, dtype, over, Op.ADD if over else None)
        if not (is_static(nest) and is_affordable(nest)):
            return None
        if nest not in self._folded:
            self._folded[nest] = self._add(nest.buffer, fold(nest, self.arrays))
        return self._folded[nest]

    def shift(self, axes: Sequence[Axis], value: Expr, over: Sequence[Axis] = ()) -> Expr | None:
        """`value` as one load or one number, in the wide type. None unless all of it is finite."""
        axes = used_axes(axes, value)
        table = self.table(axes, value, over=over)
        if table is None or not np.isfinite(array := self.arrays[table.name]).all():
            return None
        return table[axes] if axes else const(array.item(), value.dtype)

    def weights(
        self, axes: Sequence[Axis], value: Expr, dtype: DType, over: Sequence[Axis] = ()
    ) -> Expr | None:
        """`value` as one load. None unless it is safe to store and multiply in the narrowest float."""
        axes = used_axes(axes, value)
        table = self.table(axes, value, dtype, over)
        if table is None or not (array := self.arrays[table.name]).size:
            return None
        with np.errstate(invalid="ignore"):
            largest = np.maximum(float(array.max()), -float(array.min()))
        return table[axes] if _WEIGHT_RANGE[0] <= largest <= _WEIGHT_RANGE[1] else None

    def concatenated(self, parts: Sequence[Buffer], dimension: int) -> Buffer:
        key = (tuple(parts), dimension)
        if key not in self._joined:
            array = np.concatenate([self.arrays[part.name] for part in parts], dimension)
            self._joined[key] = self._add(replace(parts[0], shape=array.shape), array)
        return self._joined[key]

    def _add(self, like: Buffer, array: Array) -> Buffer:
        buffer = replace(like, name=self._names.fresh("c"))
        self.arrays[buffer.name] = array
        return buffer
