"""Folds a scale that follows a contraction or a filter into its weights.

(sum(x * w) - mean) * scale + bias  ->  sum(x * (w * scale)) + shift
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from doccc.ir.expr import Apply, Expr, Load, apply, const
from doccc.ir.index import Axis, Index
from doccc.ir.operations import Op
from doccc.ir.program import Nest
from doccc.ir.traversal import replace_nodes, substitute_axes
from doccc.passes.algebra.affine import indices_along, is_zero, pulled_back, users_in
from doccc.passes.algebra.constants import used_axes, with_weights
from doccc.passes.algebra.graph import Graph
from doccc.passes.classify import is_constant, rereads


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
    if not (found := with_weights(nest)) or graph.is_output(nest):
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
    scaled = graph.constants.weights(nest.all_axes, weights * uses[0].scale, weights.buffer.dtype)
    shifts = {use: shift for use in uses if (shift := graph.constants.shift(nest.axes, use.shift))}
    if scaled is None or len(shifts) < len(uses):
        graph.remark(nest, "scale not folded into the weights: they would leave a safe range", "analysis")
        return

    graph.update(replace(nest, value=products.left * scaled))
    remove_scales(graph, nest, shifts)
    graph.remark(nest, "folded a constant scale into the weights")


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
            while len(users[use.node]) == 1 and (wider := _widened(use, users[use.node][0])):
                use = wider
            uses.append(use)
    return uses


def _widened(use: Use, user: Expr) -> Use | None:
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
    if user.op is Op.SUB and not is_first:
        return replace(use, node=user, scale=-use.scale, shift=operand - use.shift)
    return replace(use, node=user, shift=apply(user.op, use.shift, operand))
