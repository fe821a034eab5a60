"""New constants. They are folded at once, because a rule must see their values before it commits itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, Expr, Load, Space, const
from doccc.ir.folding import is_affordable, is_static
from doccc.ir.index import Axis, upper
from doccc.ir.interpreter import fold
from doccc.ir.kinds import Contraction, as_sum_of_products, is_constant
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import Names, define
from doccc.ir.traversal import axes_in
from doccc.ir.types import Array, DType

# A larger addend is a mask, or is there to round a value to a whole number. No rule moves it.
_LARGEST_MOVED_ADDEND = 2.0**20


def with_weights(nest: Nest) -> tuple[Contraction, Load] | None:
    """A floating-point sum of products of data and constant weights, and the load of those weights.

    Quantized weights do not count, since no rule may round them again.
    """
    found = None if nest.multiplies_bytes else as_sum_of_products(nest)
    if found and isinstance(found.right, Load) and found.right.buffer.space is Space.CONSTANT:
        return None if found.right.buffer.dtype.is_float8 else (found, found.right)
    return None


def used_axes(axes: Sequence[Axis], *values: Expr) -> tuple[Axis, ...]:
    used = axes_in(*values)
    return tuple(axis for axis in axes if axis in used)


def _can_fold(nest: Nest) -> bool:
    return is_static(nest) and is_affordable(nest)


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
        if not _can_fold(nest):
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

    def weights(self, axes: Sequence[Axis], value: Expr, dtype: DType, over: Sequence[Axis] = ()) -> Expr:
        """`value` as one load. It must be one that `matrix` can work out."""
        axes = used_axes(axes, value)
        table = self.table(axes, value, dtype, over)
        assert table is not None
        return table[axes]

    def matrix(
        self, columns: Sequence[Axis], depth: Sequence[Axis], value: Expr, over: Sequence[Axis] = ()
    ) -> Array | None:
        """`value` in the wide type as [columns, depth], only to look at. None if it cannot be folded."""
        columns, depth = used_axes(columns, value), used_axes(depth, value)
        nest = define("", (*columns, *depth), value, Space.CONSTANT, None, over, Op.ADD if over else None)
        if not (_can_fold(nest) and upper(nest.buffer.size)):
            return None
        return fold(nest, self.arrays).reshape(-1, upper(volume(depth)))

    def values(self, value: Expr) -> Array | None:
        """All the values that `value` takes. None unless they are known."""
        return self.matrix(sorted(axes_in(value), key=str), (), value) if is_constant(value) else None

    def magnitudes(self, value: Expr) -> Array | None:
        values = self.values(value)
        return None if values is None else np.abs(values)

    def is_within(self, value: Expr, smallest: float, largest: float) -> bool:
        """Whether the magnitude of `value` is known to lie in this range. That of a NaN does not."""
        found = self.magnitudes(value)
        return found is not None and smallest <= float(found.min()) and float(found.max()) <= largest

    def may_move(self, addend: Expr) -> bool:
        return self.is_within(addend, 0, _LARGEST_MOVED_ADDEND)

    def given(self, array: Array) -> Buffer:
        dtype = DType.of(array.dtype)
        assert dtype
        return self._add(Buffer("", array.shape, dtype, Space.CONSTANT), array)

    def concatenated(self, parts: Sequence[Buffer], dimension: int) -> Buffer:
        key = (tuple(parts), dimension)
        if key not in self._joined:
            array = np.concatenate(
                [self.arrays[part.name].reshape(list(map(upper, part.shape))) for part in parts], dimension
            )
            self._joined[key] = self._add(replace(parts[0], shape=array.shape), array)
        return self._joined[key]

    def _add(self, like: Buffer, array: Array) -> Buffer:
        buffer = replace(like, name=self._names.fresh("c"))
        self.arrays[buffer.name] = array
        return buffer
