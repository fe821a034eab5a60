"""Folds a scale that follows a contraction or a filter into its weights.

(sum(x * w) - mean) * scale + bias  ->  sum(x * (w * scale)) + shift

It keeps the answer if all of these hold:

- The new weights' rounding is hidden by an error that the contraction makes anyway (`Exactness`), or the
  scale is a power of two. A difference of raw measurements is exact, and would not be with scaled weights.
- The new weights fit the narrowest type that they may be rounded to, column by column (`FloatRange`).
- So does the sum before its shift, in case it is stored.

The scale may be negative or zero. A zero weight turns an infinity into a NaN, as a zero scale does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from doccc.ir.expr import Apply, Expr, Load, apply, const
from doccc.ir.index import Axis, Index
from doccc.ir.kinds import is_constant, rereads
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.traversal import replace_nodes, substitute_axes
from doccc.ir.types import Array, DType
from doccc.passes.algebra.affine import indices_along, is_zero, pulled_back, users_in
from doccc.passes.algebra.constants import used_axes, with_weights
from doccc.passes.algebra.float_range import FloatRange
from doccc.passes.algebra.graph import Graph


@dataclass(frozen=True, eq=False)
class Use:
    """In `reader`, `node` is `access * scale + shift`, and nothing else uses the access.

    The scale and the shift are functions of the producer's channels, which the access reads at `indices`.
    """

    reader: Nest
    access: Load
    indices: Mapping[Axis, Index]
    node: Expr
    scale: Expr
    shift: Expr


def fold_scale(graph: Graph, nest: Nest) -> None:
    if not (found := with_weights(nest)) or graph.is_pinned(nest):
        return
    products, weights = found
    uses = affine_uses(graph, nest, used_axes(nest.axes, weights))
    if not uses or all(use.scale is const(1, weights.dtype) for use in uses):
        return
    if len({use.scale for use in uses}) > 1:
        graph.remark(nest, "scale not folded into the weights: the readers scale differently", "analysis")
        return
    if rereads(weights):
        graph.remark(nest, "scale not folded into the weights: they would grow", "analysis")
        return
    shifts = {use: shift for use in uses if (shift := graph.constants.shift(nest.axes, use.shift))}
    if reason := _why_unsafe(graph, nest, weights, uses, shifts):
        graph.refuse(nest, "scale not folded into the weights", reason)
        return

    scaled = graph.constants.weights(nest.all_axes, weights * uses[0].scale, weights.buffer.dtype)
    graph.update(replace(nest, value=products.left * scaled))
    remove_scales(graph, nest, shifts)
    graph.remark(nest, "folded a constant scale into the weights")


def _why_unsafe(
    graph: Graph, nest: Nest, weights: Load, uses: Sequence[Use], shifts: Mapping[Use, Expr]
) -> str | None:
    scale, limits = uses[0].scale, graph.range_of(weights.buffer, nest.buffer)
    scales = graph.constants.magnitudes(scale)
    old, new = (graph.constants.matrix(nest.axes, nest.over, value) for value in (weights, weights * scale))
    if scales is None or old is None or new is None:
        return "their values are not known when the model is built"
    if not limits.holds(new, old, old, were_exact=weights.buffer.dtype is DType.F16):
        return f"they would leave the safe range of {limits.name}"
    if len(shifts) < len(uses) or not all(leaves_room(graph, shift, limits) for shift in shifts.values()):
        return f"the sum before its shift might leave the safe range of {limits.name}"
    if nest.buffer.dtype is DType.F16 and any(use.reader.buffer.dtype is not DType.F16 for use in uses):
        return "the sum is stored as float16, and the model scales it in a wider type"
    if not (scales_exactly(graph, scales, uses) or graph.exactness.hides_rounded_weights(nest)):
        return "the sum may be exact, as a difference of raw values is, and would then be rounded"
    return None


def scales_exactly(graph: Graph, scales: Array | float, uses: Sequence[Use]) -> bool:
    """Whether moving the scales adds no error. Merging the shifts around them may, if the sum is exact."""
    are_powers_of_two = np.isin(np.abs(np.frexp(scales)[0]), (0, 0.5)).all()
    hides_shifts = all(is_zero(use.shift) or graph.exactness.is_rounded(use.access) for use in uses)
    return bool(are_powers_of_two and hides_shifts)


def leaves_room(graph: Graph, shift: Expr, limits: FloatRange) -> bool:
    """Whether a result that is well within `limits` also fits before `shift` is added to it."""
    return graph.constants.is_within(shift, 0, limits.largest / 4)


def remove_scales(graph: Graph, nest: Nest, shifts: Mapping[Use, Expr]) -> None:
    """Leaves only a shift at each use, now that `nest` computes the scaled result."""
    for use, shift in shifts.items():
        reader, shifted = graph[use.reader.buffer.name], use.access + substitute_axes(shift, use.indices)
        graph.update(replace(reader, value=replace_nodes(reader.value, {use.node: shifted})))
    for reader in graph.readers(nest):
        if isinstance(reader.value, Load) and not reader.combiner:
            graph.redefine(reader, reader.value)


def affine_uses(graph: Graph, nest: Nest, channels: tuple[Axis, ...]) -> list[Use] | None:
    """Every use of the nest's result; None if one reads it through padding or a gather."""
    uses = []
    for reader in graph.readers(nest):
        users = users_in(reader.value)
        for access in (read for read in reader.reads if read.buffer.name == nest.buffer.name):
            if not isinstance(access, Load) or access.guard:
                return None
            indices = indices_along(nest.axes, channels, access)
            use = Use(reader, access, indices, access, const(1, access.dtype), const(0, access.dtype))
            while len(users[use.node]) == 1 and (wider := _widened(graph, use, users[use.node][0])):
                use = wider
            uses.append(use)
    return uses


def _widened(graph: Graph, use: Use, user: Expr) -> Use | None:
    if not isinstance(user, Apply):
        return None
    if user.op is Op.NEG:
        return replace(use, node=user, scale=-use.scale, shift=-use.shift)
    is_first = user.arguments[0] is use.node
    if user.op not in (Op.ADD, Op.SUB, Op.MUL) and not (user.op is Op.DIV and is_first):
        return None
    other = user.arguments[is_first]
    operand = pulled_back(other, use.indices) if is_constant(other) else None
    if operand is None:
        return None
    if user.op in (Op.MUL, Op.DIV):
        shift = use.shift if is_zero(use.shift) else apply(user.op, use.shift, operand)
        return replace(use, node=user, scale=apply(user.op, use.scale, operand), shift=shift)
    if not graph.constants.may_move(operand):
        return None
    if user.op is Op.SUB and not is_first:
        return replace(use, node=user, scale=-use.scale, shift=operand - use.shift)
    return replace(use, node=user, shift=apply(user.op, use.shift, operand))
