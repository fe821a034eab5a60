"""Takes the largest of each window first, and applies a rising function to the fewer values that remain.

largest(tanh(x + bias))  ->  tanh(largest(x) + bias)

A cheap map that is its producer's epilogue costs nothing, so it stays.

It keeps the answer, to the bit, if each step of the map is defined on all numbers and never falls, its
constants are finite and the same in all of a window, and no window holds only padding. So a factor must be
positive. A NaN wins the window either way. Where the map was an epilogue, its argument is now stored. If that
may be as float16, the map must not be what brings it into range.
"""

from dataclasses import replace

from doccc.ir.addressing import volume
from doccc.ir.expr import Apply, Const, Expr, Load, holds, load, where
from doccc.ir.index import axes_of, upper
from doccc.ir.kinds import is_constant
from doccc.ir.nests import Nest, merged_sources
from doccc.ir.operations import Op
from doccc.ir.traversal import accesses, axes_in, postorder, replace_nodes, substitute_axes
from doccc.passes.algebra.affine import is_data
from doccc.passes.algebra.float_range import FLOAT16
from doccc.passes.algebra.graph import Graph
from doccc.passes.algebra.scales import leaves_room

# Each is defined on all numbers. A logarithm is not, and its NaN would be lost with the smaller values.
_COSTLY = frozenset({Op.EXP, Op.EXPM1, Op.TANH, Op.ERF, Op.ATAN, Op.SINH, Op.ASINH})


def pool_first(graph: Graph, nest: Nest) -> None:
    window = nest.value
    if nest.combiner is not Op.MAX or not isinstance(window, Load) or not window.dtype.is_float:
        return
    mapped = graph.private_producer(window)
    if not mapped or mapped.combiner or 2 * upper(nest.buffer.size) > upper(mapped.buffer.size):
        return
    value = substitute_axes(mapped.value, dict(zip(mapped.axes, window.indices, strict=True)))
    match list(filter(is_data, accesses(value))):
        case [Load(guard=()) as data]:
            pass
        case _:
            return
    is_costly = any(isinstance(node, Apply) and node.op in _COSTLY for node in postorder(value))
    if graph.is_epilogue(mapped, data) and not is_costly:
        return
    if not _is_rising(graph, nest, value):
        graph.refuse(nest, "not pooled before the map", "that may fall, or differ within a window")
        return
    if not has_no_empty_window(graph, nest, window):
        graph.refuse(nest, "not pooled before the map", "padding may win a window")
        return
    if graph.is_epilogue(mapped, data) and graph.may_narrow(data.buffer) and _may_shrink(graph, value):
        graph.refuse(nest, "not pooled before the map", "its argument might not fit in float16")
        return
    raw = load(data.buffer, data.indices, window.guard, window.fill.value)
    pooled = graph.add(nest.axes, raw, (nest,), data.buffer.dtype, nest.over, Op.MAX)
    sources = merged_sources((mapped, nest))
    graph.redefine(replace(nest, sources=sources), replace_nodes(value, {data: pooled[nest.axes]}))
    graph.remark(nest, "took the largest of each window before a rising map")


def _is_rising(graph: Graph, nest: Nest, value: Expr) -> bool:
    """Whether `value` never falls as the data that it loads rises, by the same function in all the window."""

    def is_fixed(operand: Expr) -> bool:
        is_plain = isinstance(operand, Const) or (isinstance(operand, Load) and not operand.guard)
        if not (is_plain and is_constant(operand)) or axes_in(operand) & set(nest.over):
            return False
        return graph.constants.shift(nest.axes, operand) is not None

    while True:
        match value:
            case Load(guard=()) if is_data(value):
                return True
            case Apply(op=op, arguments=(inner,)) if op in _COSTLY:
                value = inner
            case Apply(op=Op.ADD | Op.SUB | Op.MAX | Op.MIN, arguments=(inner, other)) if is_fixed(other):
                value = inner
            case Apply(op=Op.MUL | Op.DIV, arguments=(inner, Const(value=s) as other)) if s > 0 and is_fixed(
                other
            ):
                value = inner
            case _:
                return False


def _may_shrink(graph: Graph, value: Expr) -> bool:
    """Whether a rising map may tell apart arguments that all overflow float16."""
    for node in postorder(value):
        if isinstance(node, Apply) and node.op in (Op.MUL, Op.DIV, Op.ASINH):
            return True
        if is_constant(node) and not leaves_room(graph, node, FLOAT16):
            return True
    return False


def has_no_empty_window(graph: Graph, nest: Nest, window: Load) -> bool:
    """Whether padding never wins, since the map must not be applied to it."""
    if not window.guard:
        return upper(volume(nest.over)) > 0 and isinstance(volume(nest.over), int)
    used = axes_of(*window.guard)
    inside = where(holds(window.guard), Const(1.0, window.dtype), 0)
    counts = graph.constants.table([axis for axis in nest.axes if axis in used], inside, over=nest.over)
    is_lowest = window.fill.value == window.dtype.lowest
    return is_lowest and counts is not None and bool(graph.constants.arrays[counts.name].all())
