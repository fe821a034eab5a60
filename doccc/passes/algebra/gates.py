"""Splits a contraction whose columns are cut into chunks that one map combines, as in GEGLU and SwiGLU.

a, b = chunk(x @ w);  a * f(b)  ->  (x @ w[:, :n]) * f(x @ w[:, n:])

The map then runs in the parts' epilogues. It has no kernel of its own, and the last part is never stored.
Each column keeps its weights and its sum, so this keeps the answer.
"""

from doccc.ir.addressing import volume
from doccc.ir.expr import Expr, Load
from doccc.ir.index import upper
from doccc.ir.kinds import is_constant
from doccc.ir.nests import Nest
from doccc.ir.transform import inlined, may_fault
from doccc.ir.traversal import accesses, replace_nodes
from doccc.passes.algebra.constants import with_weights
from doccc.passes.algebra.graph import Graph

_FEWEST_SUMS = 1 << 20  # Fewer stay in the cache, and their parts would fill less of the chip.


def split_gated(graph: Graph, nest: Nest) -> None:
    chunks = [read for read in nest.reads if not is_constant(read)]
    if nest.combiner or may_fault(nest) or len(chunks) != 2:
        return
    first, second = chunks
    if not (isinstance(first, Load) and isinstance(second, Load)) or first.guard or second.guard:
        return
    is_halved = first.buffer == second.buffer and first.buffer.size == 2 * volume(nest.axes)
    whole = graph.private_producer(first)
    if not (whole and is_halved) or upper(first.buffer.size) < _FEWEST_SUMS:
        return
    # A bias or a rounding may lie between.
    elements = [chunk if whole.combiner else inlined(whole, chunk) for chunk in (first, second)]
    sums = [read for element in elements for read in accesses(element) if not is_constant(read)]
    if len(sums) != 2 or not (isinstance(one := sums[0], Load) and isinstance(other := sums[1], Load)):
        return
    product = graph.private_producer(one)
    if not (product and (found := with_weights(product))) or product.buffer.size != first.buffer.size:
        return
    moved = {axis for axis, a, b in zip(product.axes, one.indices, other.indices, strict=True) if a != b}
    if one.guard or other.guard or not moved <= set(found[0].columns):
        return

    parts: dict[Expr, Expr] = {}
    for chunk, element, read in zip(chunks, elements, (one, other), strict=True):
        part = graph.add(nest.axes, inlined(product, read), [product], read.buffer.dtype, product.over)
        value = replace_nodes(element, {read: part[nest.axes]})
        parts[chunk] = graph.add(nest.axes, value, [whole], chunk.buffer.dtype)[nest.axes]
    graph.redefine(nest, replace_nodes(nest.value, parts))
    graph.remark(product, "split a contraction into the two chunks that gate each other")
