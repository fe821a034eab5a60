"""Moves a factor out of a contraction's operand, which leaves no map to compute before the contraction.

sum((x * s) * y)  ->  sum(x * y) * s

The factor may be what keeps the operand in range, so the rule keeps the answer only if both of these hold:

- The factor is a constant of moderate size. One from data may be tiny, or be a zero that hides a huge value.
- Where factors may be rounded to float16, `x` has that type or would get it anyway. 65535 / 256 fits in
  float16, and 65535 does not.

A factor also stays where it costs no kernel: in an epilogue, or where the program computes it, as it does a
row's norm.
"""

from doccc.analysis.softmax_chains import may_be_scores
from doccc.ir.expr import Apply, Const, Expr, Load, apply
from doccc.ir.index import axes_of
from doccc.ir.kinds import as_contraction, is_constant
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import guarded
from doccc.ir.traversal import accesses, axes_in, substitute_axes
from doccc.passes.algebra.affine import is_data, is_zero
from doccc.passes.algebra.graph import Graph

# The unscaled sum is at most this many times nearer to overflow, or to underflow, than the result is.
_LARGEST_SCALE = 256


def hoist_factors(graph: Graph, nest: Nest) -> bool:
    """Returns whether `nest` was replaced."""
    if not may_be_scores(nest):
        return False
    operands = list(nest.value.operands)
    is_of_activations = not any(map(is_constant, operands))
    hoisted: list[tuple[Nest, Op, Expr]] = []
    for side, operand in enumerate(operands):
        if is_of_activations and (parts := _as_inlined_scaling(operand)):
            if not _why_unsafe(graph, parts[0], parts[2]):
                operands[side] = parts[0]
                hoisted.append((nest, parts[1], parts[2]))
            continue
        scaling = graph.private_producer(operand)
        if not (scaling and isinstance(operand, Load) and is_zero(operand.fill)):
            continue
        if not (parts := _as_scaling(graph, scaling)):
            continue
        at = dict(zip(scaling.axes, operand.indices, strict=True))
        data, op, factor = substitute_axes(parts[0], at), parts[1], substitute_axes(parts[2], at)
        if axes_in(factor) & (set(nest.over) | axes_of(*operand.guard)):
            continue
        if reason := _why_unsafe(graph, parts[0], parts[2]):
            graph.refuse(nest, "factor not moved out of the contraction's operand", reason)
            continue
        operands[side] = guarded(data, operand.guard, 0)
        hoisted.append((scaling, op, factor))
    if not hoisted:
        return False
    origins = [*(scaling for scaling, _, _ in hoisted), nest]
    result = graph.add(nest.axes, operands[0] * operands[1], origins, over=nest.over)[nest.axes]
    for _, op, factor in hoisted:
        result = apply(op, result, factor)
    graph.redefine(nest, result)
    graph.remark(nest, "moved a factor out of the contraction's operand")
    return True


def _why_unsafe(graph: Graph, data: Load, factor: Expr) -> str | None:
    if not graph.constants.is_within(factor, 1 / _LARGEST_SCALE, _LARGEST_SCALE):
        return (
            f"it is not a constant between 1/{_LARGEST_SCALE} and {_LARGEST_SCALE}, so the sum may overflow"
        )
    if graph.may_narrow(data.buffer) and not _is_projection(graph, data):
        return "without it the operand might not fit in float16"
    return None


def _is_projection(graph: Graph, data: Load) -> bool:
    """Whether `data` is the result of a contraction or of its epilogue, which is stored narrow anyway."""
    if not (producer := graph.producer(data)):
        return False
    nests = [producer, *map(graph.producer, producer.reads)]
    return any(nest and as_contraction(nest) for nest in nests)


def _as_inlined_scaling(operand: Expr) -> tuple[Load, Op, Expr] | None:
    """The keys of a single query are read once, so their scaling lies inside the product."""
    match operand:
        case Apply(Op.MUL | Op.DIV as op, (Load() as data, Const() as factor)):
            return data, op, factor
    return None


def _as_scaling(graph: Graph, nest: Nest) -> tuple[Load, Op, Expr] | None:
    """A map's value as data that is multiplied or divided, if that takes a kernel of its own."""
    value = nest.value
    if nest.combiner or not (isinstance(value, Apply) and value.op in (Op.MUL, Op.DIV)):
        return None
    first, second = value.arguments
    for data, factor in [(first, second), (second, first)][: 2 if value.op is Op.MUL else 1]:
        if not (isinstance(data, Load) and is_data(data) and data.buffer.dtype is nest.buffer.dtype):
            continue
        is_kernel = axes_in(data) == set(nest.axes) and not graph.is_epilogue(nest, data)
        if is_kernel and not any(map(graph.producer, accesses(factor))):
            return data, value.op, factor
    return None
