"""Replaces the parts of an expression whose values are known at build time.

Exported models build their attention masks in full generality. Most of that is decided here.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from doccc.ir.addressing import stride, within
from doccc.ir.expr import Apply, Const, Expr, Gather, IndexValue, Load, Space, apply, const, load, update
from doccc.ir.index import Index, is_nonnegative
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import guarded
from doccc.ir.traversal import rewrite
from doccc.ir.types import Array, DType
from doccc.ir.updates import colliding_axes


def with_known_values(nest: Nest, constants: Mapping[str, Array]) -> Nest:
    def rule(node: Expr) -> Expr:
        if nest.destination and isinstance(node, Load | Gather) and node.buffer == nest.destination:
            return node
        match node:
            case Load() if node.buffer.space is Space.CONSTANT:
                return _uniform(node, constants[node.buffer.name], in_map=not nest.combiner)
            case Apply(op=Op.LT | Op.LE):
                return _compared(node)
            case Gather():
                return _direct(node, constants)
        return node

    value = rewrite(nest.value, rule)
    return _without_positions(nest if value is nest.value else replace(nest, value=value), constants)


def _without_positions(nest: Nest, constants: Mapping[str, Array]) -> Nest:
    """A scatter as the update of a slice, if its positions count up along one axis."""
    if (
        not (stores := nest.scatter)
        or not isinstance(stores.old, Gather)
        or stores.mask is not const(True, DType.BOOL)
    ):
        return nest
    old = _direct(stores.old, constants)
    colliding = [axis for axis in colliding_axes(nest) if axis.extent != 1]
    if not isinstance(old, Load) or len(colliding) > 1:
        return nest
    moved = old.indices[stores.old.dimension] - stores.old.indices[stores.old.dimension]
    if any(stride(moved, axis) != stores.old.step for axis in colliding):
        return nest
    new = apply(stores.combiner, old, stores.new) if stores.combiner else stores.new
    return replace(nest, indices=old.indices, value=update(old, new))


def _uniform(access: Load, array: Array, in_map: bool) -> Expr:
    """A number in place of a scalar, or of a mask that is the same everywhere.

    Weights and biases stay whatever they hold, so that layers of one shape share a kernel.
    """
    is_mask = access.dtype is DType.BOOL or (in_map and sum(size != 1 for size in access.buffer.shape) > 1)
    if array.size != 1 and not (array.size and is_mask and _is_uniform(array)):
        return access
    value = np.asarray(array.flat[0]).astype(access.dtype.numpy).item()
    return guarded(const(value, access.dtype), access.guard, access.fill.value)


def _is_uniform(array: Array) -> bool:
    bits = array.view(f"u{array.itemsize}")  # which tell -0.0 from 0.0
    return bool(bits.flat[0] == bits.flat[-1] and (bits == bits.flat[0]).all())


def _as_index(value: Expr) -> Index | None:
    if isinstance(value, Const) and value.dtype is DType.I64:
        return int(value.value)
    return value.index if isinstance(value, IndexValue) else None


def _compared(comparison: Apply) -> Expr:
    """A comparison of two indices, if their bounds decide it."""
    left, right = map(_as_index, comparison.arguments)
    if left is None or right is None:
        return comparison
    margin = right - left - int(comparison.op is Op.LT)
    if is_nonnegative(margin) or is_nonnegative(-1 - margin):
        return const(is_nonnegative(margin), DType.BOOL)
    return comparison


def _direct(gather: Gather, constants: Mapping[str, Array]) -> Expr:
    """A plain load, if the gather's position is an index that stays in its table."""
    position = _as_index(gather.position)
    if (
        isinstance(table := gather.position, Load)
        and table.buffer.space is Space.CONSTANT
        and not table.guard
    ):
        positions = constants[table.buffer.name].ravel()
        if positions.size and (np.diff(positions) == 1).all():
            position = table.address + int(positions[0])
    if position is None or within([position], [gather.limit]):
        return gather
    indices = list(gather.indices)
    indices[gather.dimension] += position * gather.step
    return load(gather.buffer, indices)
