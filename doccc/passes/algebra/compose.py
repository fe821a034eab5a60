"""Composes two contractions with constant weights, where one product of the weights is less work.

sum((sum(x * v) + bias) * w)  ->  sum(x * sum(v * w)) + sum(bias * w)
"""

from doccc.ir.addressing import volume
from doccc.ir.expr import Load
from doccc.ir.index import Axis, axes_of, upper
from doccc.ir.program import Nest
from doccc.ir.transform import inlined
from doccc.ir.traversal import accesses, axes_in, substitute_axes
from doccc.passes.algebra.affine import as_affine, indices_along, is_zero
from doccc.passes.algebra.constants import with_weights
from doccc.passes.algebra.graph import Graph
from doccc.passes.classify import Contraction, rereads


def compose(graph: Graph, nest: Nest) -> None:
    if not (second := _plain(nest)) or not isinstance(second.left, Load):
        return
    depth = frozenset(second.depth)
    between = graph.private_producer(second.left)
    if between is None:
        return
    operand = as_affine(second.left if between.combiner else inlined(between, second.left), depth)
    if operand is None or axes_in(operand.offset) - depth:
        return
    access, producer = operand.linear, graph.private_producer(operand.linear)
    if not (producer and isinstance(access, Load) and not access.guard and (first := _plain(producer))):
        return
    rows, columns = (indices_along(producer.axes, axes, access) for axes in (first.rows, first.columns))
    if axes_of(*rows.values()) & depth or axes_of(*columns.values()) - depth:
        return
    if upper(volume(nest.axes + first.depth)) >= upper(volume(producer.all_axes) + volume(nest.all_axes)):
        graph.remark(nest, "not composed with the contraction before it: that would be more work", "analysis")
        return

    inner = {axis: Axis(f"inner_{axis.name}", axis.extent) for axis in first.depth}
    left, right = (substitute_axes(factor, rows | columns | inner) for factor in (first.left, first.right))
    dtype, offset = accesses(second.right)[0].buffer.dtype, operand.offset
    weights = graph.constants.weights((*nest.axes, *inner.values()), right * second.right, dtype, nest.over)
    shift = offset if is_zero(offset) else graph.constants.shift(nest.axes, offset * second.right, nest.over)
    if weights is None or shift is None:
        graph.remark(
            nest, "not composed with the contraction before it: weights out of a safe range", "analysis"
        )
        return
    composed = graph.add(
        nest.axes, left * weights, (producer, between, nest), nest.buffer.dtype, tuple(inner.values())
    )
    graph.redefine(nest, composed[nest.axes] + shift)
    graph.remark(nest, "composed two contractions")


def _plain(nest: Nest) -> Contraction | None:
    """A contraction in which all rows share their weights."""
    found = with_weights(nest)
    if not found:
        return None
    products, weights = found
    return products if products.columns and not (products.batch or rereads(weights)) else None
