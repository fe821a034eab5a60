"""Moves a number that scales a product of two activations to one of them, whose weights then take it.

sum(q * k) * s  ->  sum((q * s) * k)

Attention is written either way, and this is the one that leaves nothing to multiply for each score.
"""

from dataclasses import replace

from doccc.ir.expr import Const, Load, load
from doccc.ir.program import Nest
from doccc.ir.transform import result_of
from doccc.ir.traversal import replace_nodes
from doccc.passes.algebra.affine import as_affine, is_zero
from doccc.passes.algebra.constants import with_weights
from doccc.passes.algebra.graph import Graph
from doccc.passes.algebra.scales import affine_uses, remove_scales
from doccc.passes.classify import as_contraction

# The operand may be stored in a narrow float, so it must neither grow nor shrink by much.
_SMALLEST_SCALE = 1 / 256


def sink_scale(graph: Graph, nest: Nest) -> None:
    if not (products := as_contraction(nest)) or with_weights(nest) or graph.is_output(nest):
        return
    uses = affine_uses(graph, nest, ()) or []
    match list({use.scale for use in uses}):
        case [Const(value=value) as scale] if _SMALLEST_SCALE <= abs(value) < 1:
            pass
        case _:
            return
    for operand in (products.left, products.right):
        producer = graph.private_producer(operand)
        is_alone = producer and sum(read.buffer.name == producer.buffer.name for read in nest.reads) == 1
        if not (producer and is_alone and isinstance(operand, Load) and is_zero(operand.fill)):
            continue
        if producer.combiner and with_weights(producer):
            scaled = graph.add(producer.axes, result_of(producer) * scale, (producer,), producer.buffer.dtype)
            moved = load(scaled, operand.indices, operand.guard)
            graph.update(replace(nest, value=replace_nodes(nest.value, {operand: moved})))
        elif _is_shifted_projection(graph, producer):
            graph.update(replace(producer, value=producer.value * scale))
        else:
            continue
        remove_scales(graph, nest, {use: use.shift for use in uses})
        graph.remark(nest, "moved a scale from a product to its operand")
        return


def _is_shifted_projection(graph: Graph, nest: Nest) -> bool:
    parts = None if nest.combiner else as_affine(nest.value, frozenset())
    if parts is None or not isinstance(parts.linear, Load) or not graph.is_epilogue(nest, parts.linear):
        return False
    projection = graph.private_producer(parts.linear)
    return bool(projection and with_weights(projection))
