"""Keeps a quantized tensor in bytes, and has each of its readers decode them.

t = (code(x) - zero) * scale;  y = f(t)   ->   q = code(x);  y = f((q - zero) * scale)

The readers compute what they did, so these rules keep the answer to the bit. A sum of products that stays in
floating point reads the decoded tensor, since it would decode each element many times.
"""

from dataclasses import replace

from doccc.ir.codes import Rounding, code_type
from doccc.ir.expr import Apply, Const, Expr, Load, const
from doccc.ir.kinds import is_constant
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.products import BYTES
from doccc.ir.traversal import axes_in, replace_nodes
from doccc.ir.types import DType
from doccc.passes.algebra.graph import Graph
from doccc.passes.algebra.pooling import has_no_empty_window
from doccc.passes.inline import with_inlined
from doccc.passes.quantization.decoding import (
    SIGN_OFFSET,
    Decoding,
    as_decoding,
    known_values,
    read_through,
    unrounded,
)


def store_codes(graph: Graph, nest: Nest, prefers_unsigned: bool) -> None:
    """Splits a map that both quantizes and dequantizes, and inlines the second half in the maps after it."""
    exact = unrounded(nest.value)
    found = as_decoding(graph, exact)
    if not found or graph.is_pinned(nest) or graph.is_table(nest):
        return
    if not isinstance(found.code, Load):
        stored = _in_best_sign(found, prefers_unsigned)
        if stored.code is nest.value:
            return
        codes = graph.add(nest.axes, stored.code, (nest,), code_type(stored.code))
        value = replace(stored, code=codes[nest.axes]).value(exact.dtype)
        value = replace_nodes(nest.value, {exact: value})
        graph.update(nest := replace(nest, value=value, sources=nest.sources[-1:]))
    for reader in graph.readers(nest):
        is_padded = any(read.guard for read in reader.reads if isinstance(read, Load))
        if not reader.combiner or (nest.value.dtype in BYTES and not is_padded):
            graph.update(with_inlined(reader, {nest.buffer.name: nest}))


def inline_scale(graph: Graph, nest: Nest) -> None:
    """Has maps multiply a run-time scale by their channels' scales, which would otherwise take a kernel."""
    match nest.value:
        case Apply(op=Op.MUL, arguments=(Load() as first, Load() as second)) if not nest.combiner:
            is_scale = any(is_constant(a) and not axes_in(b) for a, b in ((first, second), (second, first)))
        case _:
            return
    if is_scale and not (graph.is_pinned(nest) or graph.is_table(nest)):
        for reader in (reader for reader in graph.readers(nest) if not reader.combiner):
            graph.update(with_inlined(reader, {nest.buffer.name: nest}))


def decode_as_read(graph: Graph, nest: Nest) -> None:
    """Has a reduction read bytes in place of the tensors that they decode to."""
    if nest.combiner is Op.ADD and isinstance(nest.value, Apply) and nest.value.op is Op.MUL:
        return
    producers = (graph.producer(read) for read in nest.reads if isinstance(read, Load))
    decoders = {each.buffer.name: each for each in producers if each and _only_decodes(graph, each)}
    if decoders:
        graph.update(with_inlined(nest, decoders))


def pool_codes(graph: Graph, nest: Nest) -> Nest | None:
    """Takes the largest of each window in bytes. Gives the map that decodes the result.

    The scale must be a positive constant, and like the zero point the same in all of a window. No window may
    hold only padding, since no code stands for minus infinity.
    """
    window = nest.value
    found = read_through(graph, window, window.dtype.lowest) if nest.combiner is Op.MAX else None
    if not found or found.is_float8 or found.code is window:
        return None
    if axes_in(found.zero, found.scale) & set(nest.over):
        return None
    scales = known_values(graph, found.scale)
    if scales is None or not (scales > 0).all():
        return None
    if found.guard and not (isinstance(window, Load) and has_no_empty_window(graph, nest, window)):
        return None
    codes = found.padded(found.code.dtype.lowest)
    largest = graph.add(nest.axes, codes, (nest,), over=nest.over, combiner=Op.MAX)
    value = replace(found, code=largest[nest.axes]).value(window.dtype)
    graph.update(decoder := replace(nest, value=value, over=(), combiner=None))
    graph.remark(nest, "took the largest of each window in bytes")
    return decoder


def _in_best_sign(found: Decoding, prefers_unsigned: bool) -> Decoding:
    """The same values from codes of the other sign, if the target multiplies those faster.

    A target with no preference does best with a zero point of 0, which it can pad with for nothing.
    """
    rounding = Rounding.of(found.code)
    if not (rounding and isinstance(rounding.zero, Const)):
        return found
    is_signed = rounding.dtype is DType.I8
    other, offset = (DType.U8, SIGN_OFFSET) if is_signed else (DType.I8, -SIGN_OFFSET)
    if not (is_signed if prefers_unsigned else rounding.zero.value + offset == 0):
        return found
    moved = Rounding(
        rounding.steps, rounding.zero + offset, rounding.low + offset, rounding.high + offset, other
    )
    zero: Expr = found.zero + const(offset, DType.I32)
    return Decoding(moved.code, zero, found.scale)


def _only_decodes(graph: Graph, nest: Nest) -> bool:
    if nest.combiner or graph.is_pinned(nest) or graph.is_table(nest):
        return False
    found = as_decoding(graph, unrounded(nest.value))
    return found is not None and isinstance(found.code, Load)
