"""Keeps the small terms in the logarithm of a sum of exponentials, as in a written-out log-softmax.

log(sum(exp(x)))  ->  log1p(the sum of the terms that are not 1, + how many are 1, - 1)

Beside the maximum's term of 1 the others would be rounded away, and a confident class would get exactly 0.

It always keeps the answer: the terms are only shared out between two sums, a NaN or an infinity among them.
"""

from dataclasses import replace

from doccc.ir.expr import Apply, Expr, Load, apply, load, where
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.traversal import postorder, replace_nodes
from doccc.passes.algebra.graph import Graph


def keep_small_terms(graph: Graph, nest: Nest) -> None:
    logarithms = [node for node in postorder(nest.value) if isinstance(node, Apply) and node.op is Op.LOG]
    exact: dict[Expr, Expr] = {
        node: found for node in logarithms if (found := _exact(graph, node.arguments[0]))
    }
    if exact:
        graph.update(replace(nest, value=replace_nodes(nest.value, exact)))
        graph.remark(
            nest, "summed the exponentials that are 1 apart, so that the others count in the logarithm"
        )


def _exact(graph: Graph, read: Expr) -> Expr | None:
    total = graph.private_producer(read)
    if not isinstance(read, Load) or read.guard or not total or total.combiner is not Op.ADD:
        return None
    if not _is_exponential(graph, total.value):
        return None
    is_one = apply(Op.EQ, total.value, 1)
    parts = (where(is_one, total.value, 0), where(is_one, 0, total.value))
    ones, others = (
        load(
            replace(graph.add(total.axes, part, (total,), over=total.over), shape=read.buffer.shape),
            read.indices,
        )
        for part in parts
    )
    return where(apply(Op.EQ, ones, 0), apply(Op.LOG, others), apply(Op.LOG1P, others + (ones - 1)))


def _is_exponential(graph: Graph, value: Expr) -> bool:
    if (producer := graph.producer(value)) and not producer.combiner:
        value = producer.value
    while isinstance(value, Apply) and value.op in (Op.ROUND_F16, Op.ROUND_BF16):
        (value,) = value.arguments
    return isinstance(value, Apply) and value.op is Op.EXP
