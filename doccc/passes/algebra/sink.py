"""Moves a number that scales a product of two activations to one of them, whose weights then take it.

sum(q * k) * s  ->  sum((q * s) * k)

Attention is written either way, and this is the one that leaves nothing to multiply for each score.

It keeps the answer if both of these hold:

- The scale shrinks the operand, and not by much. In float16 a small operand loses a bit with each halving.
- The operand is rounded already (`Exactness`), or the scale is a power of two.
"""

from collections.abc import Sequence
from dataclasses import replace

from doccc.ir.expr import Const, Load, load
from doccc.ir.kinds import as_contraction
from doccc.ir.nests import Nest
from doccc.ir.transform import result_of
from doccc.ir.traversal import replace_nodes
from doccc.passes.algebra.affine import as_affine, is_zero
from doccc.passes.algebra.constants import with_weights
from doccc.passes.algebra.float_range import FLOAT16
from doccc.passes.algebra.graph import Graph
from doccc.passes.algebra.scales import Use, affine_uses, remove_scales, scales_exactly

_SMALLEST_SCALE = 1 / 256
_SMALLEST_FLOAT16_SCALE = 1 / 16


def sink_scale(graph: Graph, nest: Nest) -> None:
    if not (products := as_contraction(nest)) or with_weights(nest) or graph.is_pinned(nest):
        return
    if nest.multiplies_bytes:
        return
    uses = affine_uses(graph, nest, ()) or []
    match list({use.scale for use in uses}):
        case [Const(value=value) as scale] if abs(value) < 1:
            pass
        case _:
            return
    for operand in (products.left, products.right):
        producer = graph.private_producer(operand)
        is_alone = producer and sum(read.buffer.name == producer.buffer.name for read in nest.reads) == 1
        if not (producer and is_alone and isinstance(operand, Load) and is_zero(operand.fill)):
            continue
        if not (with_weights(producer) or _is_shifted_projection(graph, producer)):
            continue
        if reason := _why_unsafe(graph, operand, scale, uses):
            graph.refuse(nest, "scale not moved from the product to its operand", reason)
            continue
        if producer.combiner:
            scaled = graph.add(producer.axes, result_of(producer) * scale, (producer,), producer.buffer.dtype)
            moved = load(scaled, operand.indices, operand.guard)
            graph.update(replace(nest, value=replace_nodes(nest.value, {operand: moved})))
        else:
            graph.update(replace(producer, value=producer.value * scale))
        remove_scales(graph, nest, {use: use.shift for use in uses})
        graph.remark(nest, "moved a scale from a product to its operand")
        return


def _why_unsafe(graph: Graph, operand: Load, scale: Const, uses: Sequence[Use]) -> str | None:
    limits = graph.range_of(operand.buffer)
    if abs(scale.value) < (_SMALLEST_FLOAT16_SCALE if limits is FLOAT16 else _SMALLEST_SCALE):
        return f"the operand might become too small for {limits.name}"
    if not (scales_exactly(graph, scale.value, uses) or graph.exactness.is_rounded(operand)):
        return "the operand may be exact, and would then be rounded"
    return None


def _is_shifted_projection(graph: Graph, nest: Nest) -> bool:
    parts = None if nest.combiner else as_affine(nest.value, frozenset())
    if parts is None or not isinstance(parts.linear, Load) or not graph.is_epilogue(nest, parts.linear):
        return False
    projection = graph.private_producer(parts.linear)
    return bool(projection and with_weights(projection))
