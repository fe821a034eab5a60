"""Splits a contraction whose depth runs along a concatenation, which is then never made.

sum(concatenate(a, b) * w)  ->  sum(a * w[:n]) + sum(b * w[n:])

The same products are summed, so it keeps the answer wherever the partial sums fit their type. Those of raw
values may not fit float16.
"""

import itertools
from dataclasses import replace

from doccc.ir.expr import Expr, Holds, Load, const
from doccc.ir.index import Axis, upper
from doccc.ir.nests import Nest
from doccc.ir.transform import inlined, reindex
from doccc.ir.traversal import postorder
from doccc.passes.algebra.affine import is_data
from doccc.passes.algebra.constants import with_weights
from doccc.passes.algebra.graph import Graph
from doccc.passes.algebra.resampling import can_move_before_resampling


def split_concatenation(graph: Graph, nest: Nest) -> None:
    if not (found := with_weights(nest)) or not found[0].columns:
        return
    products, weights = found
    joined = graph.private_producer(products.left)
    if not joined or joined.combiner or not isinstance(products.left, Load):
        return
    left = inlined(joined, products.left)
    seamed = [(axis, seams) for axis in nest.over if (seams := _seams(left, axis))]
    for axis, seams in seamed:
        whole = replace(nest, value=left * weights)
        edges = itertools.pairwise([0, *seams, upper(axis.extent)])
        parts = [_part(whole, axis, start, end) for start, end in edges]
        if not all(map(_multiplies_data, parts)):
            continue
        # Each further part stores and reloads a partial sum, in place of the concatenation.
        traffic = (len(parts) - 1) * upper(nest.buffer.size)
        is_larger = traffic > upper(joined.buffer.size)
        if is_larger and not any(can_move_before_resampling(graph, part) for part in parts):
            graph.remark(
                nest, "not split over the concatenation: the partial sums would be larger", "analysis"
            )
            return
        if any(graph.may_overflow_if_stored(nest.buffer, part.value) for part in parts):
            graph.refuse(nest, "not split over the concatenation", "a partial sum might not fit in float16")
            return
        result: Expr = const(0, left.dtype)
        for part in parts:
            result += graph.add(nest.axes, part.value, (joined, nest), over=part.over)[nest.axes]
        graph.redefine(nest, result)
        graph.remark(nest, f"split a contraction over a concatenation of {len(parts)} parts")
        return


def _seams(value: Expr, axis: Axis) -> list[int]:
    """The positions along `axis` at which a choice between values changes."""
    seams = set()
    for node in postorder(value):
        for condition in node.guard if isinstance(node, Holds) else ():
            if isinstance(rest := condition - axis, int):
                seams.add(-rest)
            elif isinstance(rest := condition + axis, int):
                seams.add(rest + 1)
    return sorted(seams) if isinstance(axis.extent, int) else []


def _multiplies_data(nest: Nest) -> bool:
    found = with_weights(nest)
    return bool(found and isinstance(found[0].left, Load) and is_data(found[0].left))


def _part(nest: Nest, axis: Axis, start: int, end: int) -> Nest:
    """The sum along one stretch of `axis`. The choices fold away, since the index's bounds decide them."""
    stretch = Axis(axis.name, end - start)
    return reindex(nest, {axis: stretch + start}, nest.axes, (stretch if a is axis else a for a in nest.over))
