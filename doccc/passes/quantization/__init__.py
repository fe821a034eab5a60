"""The algebra of scales and zero points, which turns a quantized model into arithmetic on bytes.

Every spelling of quantization reaches this pass as ordinary IR, so one set of rules serves them all. The pass
takes and gives normalized programs. Each rule's module states the condition under which it keeps the answer.
"""

from doccc.ir.codes import code_type
from doccc.ir.program import Program
from doccc.ir.traversal import postorder
from doccc.passes.algebra.graph import Graph
from doccc.passes.inline import inline
from doccc.passes.quantization.contractions import add_codes, multiply_codes
from doccc.passes.quantization.requantization import simplify_roundings
from doccc.passes.quantization.storage import decode_as_read, inline_scale, pool_codes, store_codes
from doccc.passes.simplify import simplify


def rewrite_quantized(program: Program, prefers_unsigned: bool) -> Program:
    """`prefers_unsigned` says that the target multiplies unsigned activations faster than signed ones."""
    if not any(code_type(node) for node in postorder(*(nest.value for nest in program.nests))):
        return program
    graph = Graph(program, allows_fp16=False)
    for nest in graph.sweep():
        if not nest.combiner:
            store_codes(graph, nest, prefers_unsigned)
        elif decoder := pool_codes(graph, nest):
            store_codes(graph, decoder, prefers_unsigned)
        elif not add_codes(graph, nest):
            decode_as_read(graph, nest)
            multiply_codes(graph, nest)
    for nest in graph.sweep():
        simplify_roundings(graph, nest)
    for nest in graph.sweep():
        inline_scale(graph, nest)
    result = graph.program()
    return result if result.nests == program.nests else inline(simplify(result))
