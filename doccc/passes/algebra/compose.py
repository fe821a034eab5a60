"""Composes two contractions with constant weights, where one product of the weights is less work.

sum((sum(x * v) + bias) * w)  ->  sum(x * sum(v * w)) + sum(bias * w)

The composed sum is long and dense, so it errs in proportion to the size of `x`, offset and all. It keeps the
answer if both of these hold:

- `x` is the result of a normalization, and so has no large offset. Or else the first contraction errs by as
  much already: it is not exact (`Exactness`), and each of its columns is a dense sum too. A layer that takes
  differences is neither.
- The new weights and the shift fit the narrowest type that they may be rounded to (`FloatRange`).

The result may use tf32 if both contractions may, or if the second may and `x` is normalized.
"""

from dataclasses import replace

import numpy as np

from doccc.ir.addressing import volume
from doccc.ir.expr import Expr, Load
from doccc.ir.index import Axis, axes_of, upper
from doccc.ir.kinds import Contraction, rereads
from doccc.ir.nests import Nest
from doccc.ir.transform import inlined
from doccc.ir.traversal import accesses, axes_in, substitute_axes
from doccc.ir.types import Array, DType
from doccc.passes.algebra.affine import as_affine, indices_along, is_zero
from doccc.passes.algebra.constants import with_weights
from doccc.passes.algebra.graph import Graph
from doccc.passes.algebra.normalized import is_normalized
from doccc.passes.algebra.scales import leaves_room

# A sum's error grows with the root of its length, so one this many times as long errs 4 times as much.
_SPARSEST = 16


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
    depth_axes, offset = tuple(inner.values()), operand.offset
    shift = offset if is_zero(offset) else graph.constants.shift(nest.axes, offset * second.right, nest.over)
    refusal = "not composed with the contraction before it"
    if shift is None or not _fits(graph, second, right, depth_axes, shift):
        graph.refuse(nest, refusal, "the weights or the shift would leave their type's safe range")
        return
    has_no_offset = is_normalized(graph, first.left)
    if not (has_no_offset or _errs_as_much(graph, first)):
        graph.refuse(nest, refusal, "that one may cancel a large offset exactly. Normalize its operand first")
        return

    product = right * second.right
    weights = graph.constants.weights((*nest.axes, *depth_axes), product, _storage_type(product), nest.over)
    origins = [replace(n, allows_tf32=True) if has_no_offset else n for n in (producer, between)] + [nest]
    sum_type = nest.buffer.dtype if is_zero(shift) else shift.dtype  # The shift may cancel most of the sum.
    composed = graph.add(nest.axes, left * weights, origins, sum_type, depth_axes)
    graph.redefine(nest, composed[nest.axes] + shift)
    graph.remark(nest, "composed two contractions")


def _storage_type(product: Expr) -> DType:
    """A 16-bit type only if both layers have it, since the operand must be rounded as coarsely."""
    types = {read.buffer.dtype for read in accesses(product)}
    return types.pop() if len(types) == 1 else product.dtype


def _fits(graph: Graph, second: Contraction, inner: Expr, depth: tuple[Axis, ...], shift: Expr) -> bool:
    """`inner` is the first layer's weights, over the second's depth and their own `depth`."""
    nest, matrix, product = second.nest, graph.constants.matrix, inner * second.right
    new = matrix(nest.axes, depth, product, nest.over)
    by_column, by_depth = matrix(nest.axes, nest.over, second.right), matrix(nest.over, depth, inner)
    if new is None or by_column is None or by_depth is None:
        return False
    limits = graph.range_of(*(read.buffer for read in accesses(product)))
    were_exact = _storage_type(product) is DType.F16
    return limits.holds(new, by_column, by_depth, were_exact) and leaves_room(graph, shift, limits)


def _errs_as_much(graph: Graph, first: Contraction) -> bool:
    weights = graph.constants.matrix(first.nest.axes, first.depth, first.right)
    return weights is not None and _is_dense(weights) and graph.exactness.hides_rounded_weights(first.nest)


def _is_dense(weights: Array) -> bool:
    """Whether each column has many weights that count. For n equal ones among zeros, this finds n."""
    magnitudes = np.abs(weights, dtype=np.float64)
    totals, squares = magnitudes.sum(axis=1), np.square(magnitudes).sum(axis=1)
    return bool((np.square(totals) >= squares * (weights.shape[1] / _SPARSEST)).all())


def _plain(nest: Nest) -> Contraction | None:
    """A contraction in which all rows share their weights."""
    found = with_weights(nest)
    if not found:
        return None
    products, weights = found
    return products if products.columns and not (products.batch or rereads(weights)) else None
