"""Moves scales and zero points out of a sum of quantized factors' products, which leaves a sum of bytes.

sum((a - za) * sa * (w - zw) * sw)  ->  (sum(a * w) - za * sum(w) - zw * sum(a) + depth * za * zw) * sa * sw

Padding is filled with the zero point, so that it counts for nothing. The sums of constant weights are folded.

All that lies inside the bracket is exact, so the answer is no worse than the model's if these hold:

- The scales and the zero points are the same along the whole sum.
- The bracket's value fits in int32. Its terms need not, since they wrap around alike.
- The product of constant scales neither overflows nor underflows.
"""

from dataclasses import replace

import numpy as np

from doccc.ir.addressing import volume
from doccc.ir.codes import Rounding
from doccc.ir.expr import Apply, Const, Expr, Load, cast, const, holds, index_value, where
from doccc.ir.index import upper
from doccc.ir.kinds import is_constant
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.products import multiplied
from doccc.ir.transform import axes_for
from doccc.ir.traversal import axes_in, postorder
from doccc.ir.types import DType
from doccc.passes.algebra.affine import is_zero
from doccc.passes.algebra.constants import used_axes
from doccc.passes.algebra.graph import Graph
from doccc.passes.quantization.decoding import (
    Decoding,
    are_safe_scales,
    known_values,
    read_through,
)

_REFUSED = "this product of quantized tensors runs in floating point"


def multiply_codes(graph: Graph, nest: Nest) -> None:
    """Leaves a `missed` remark where both factors are quantized, and the sum stays as it is."""
    term = nest.value
    if nest.combiner is not Op.ADD or not (isinstance(term, Apply) and term.op is Op.MUL):
        return
    first, second = (read_through(graph, factor, padding=0, is_factor=True) for factor in term.arguments)
    if not (first and second) or term.dtype not in (DType.F32, DType.I32):
        return
    if not any(axes_in(factor.code) - set(nest.over) for factor in (first, second)):
        return
    a, w = sorted((first, second), key=lambda factor: is_constant(factor.code))
    if term.dtype.is_float and not is_constant(w.code) and _is_attention(graph, nest):
        return
    if reason := _why_unsafe(graph, nest, a, w):
        graph.refuse(nest, _REFUSED, reason)
        return
    if a.is_float8:
        _multiply_float8(graph, nest, a, w)
        return
    left, right = (_with_padding(_with_plain_zero(graph, nest, f)) for f in (a, w))
    if not (left and right):
        graph.refuse(nest, _REFUSED, "no byte stands for the zero that it is padded with")
        return
    if multiplied(left.code, right.code) is term and is_zero(left.zero) and is_zero(right.zero):
        return
    result = _centred_sums(graph, nest, left, right)
    if term.dtype.is_float:
        result = cast(result, DType.F32) * _folded(graph, nest, left.scale * right.scale)
    graph.redefine(nest, result)
    graph.remark(nest, "multiplies bytes, and applies their scales and zero points to the sums")


def _multiply_float8(graph: Graph, nest: Nest, a: Decoding, w: Decoding) -> None:
    term = a.padded(0) * w.padded(0)
    if set(term.operands) != set(nest.value.operands):
        sums = graph.add(nest.axes, term, _origins(graph, nest), over=nest.over)[nest.axes]
        graph.redefine(nest, sums * _folded(graph, nest, a.scale * w.scale))
        graph.remark(nest, "multiplies 8-bit floats, and applies their scales to the sums")


def add_codes(graph: Graph, nest: Nest) -> bool:
    """The same for a plain sum, such as an average pool's. Returns whether `nest` was replaced."""
    is_float_sum = nest.combiner is Op.ADD and nest.value.dtype is DType.F32
    found = read_through(graph, nest.value, padding=0) if is_float_sum else None
    if not found or found.is_float8 or axes_in(found.zero, found.scale) & set(nest.over):
        return False
    padded = _with_padding(replace(found, zero=_folded(graph, nest, found.zero)))
    if not padded or upper(volume(nest.over)) * _reach(graph, found) > DType.I32.highest:
        return False
    sums = graph.add(nest.axes, cast(padded.code, DType.I32), (nest,), over=nest.over)[nest.axes]
    graph.redefine(nest, cast(sums - _depth(nest) * padded.zero, DType.F32) * found.scale)
    return True


def _origins(graph: Graph, nest: Nest) -> list[Nest]:
    """The sum, after the maps that decode its factors for it alone."""
    private = [each for each in map(graph.producer, nest.reads) if each and len(graph.readers(each)) == 1]
    decoders = (each for each in private if not each.combiner and each.buffer.dtype.size > 1)
    return [*(each for each in decoders if each.buffer.dtype.is_float), nest]


def _depth(nest: Nest) -> Expr:
    return cast(index_value(volume(nest.over)), DType.I32)


def _centred_sums(graph: Graph, nest: Nest, a: Decoding, w: Decoding) -> Expr:
    """The sums of (a - za) * (w - zw), from those of the codes."""

    def total(factor: Decoding) -> Expr:
        term = cast(factor.code, DType.I32)
        if is_constant(term) and (folded := graph.constants.shift(nest.axes, term, nest.over)):
            return folded
        axes = used_axes(nest.axes, term)
        return graph.add(axes, term, (nest,), over=nest.over)[axes]

    term = multiplied(a.code, w.code)
    if not is_zero(w.zero) and (centred := _centred_filter(graph, nest, a, w)):
        w = Decoding(centred, const(0, DType.I32))
        term = cast(a.code, DType.I32) * cast(centred, DType.I32)
    sums = graph.add(nest.axes, term, _origins(graph, nest), over=nest.over)[nest.axes]
    if not is_zero(a.zero):
        centred_total = _folded(graph, nest, total(w) - _depth(nest) * w.zero)
        sums -= _folded(graph, nest, a.zero * centred_total)
    if not is_zero(w.zero):
        sums -= w.zero * total(a)
    return sums


def _centred_filter(graph: Graph, nest: Nest, a: Decoding, w: Decoding) -> Expr | None:
    """A depthwise filter's `w - zw` in 16 bits, since summing its windows would double the work."""
    centred = w.value(DType.I16)
    if not is_constant(centred) or axes_in(centred) - axes_in(a.code):
        return None
    return graph.constants.shift(nest.all_axes, centred)


def _with_plain_zero(graph: Graph, nest: Nest, factor: Decoding) -> Decoding:
    """The factor with a zero point that is one number if possible, and with signed codes if it is constant.

    Weights whose zero point becomes 0 need no sums of the other factor.
    """
    factor = replace(factor, zero=_folded(graph, nest, factor.zero))
    code = factor.code
    if not (isinstance(code, Load) and is_constant(code) and is_constant(factor.zero)) or code.guard:
        return factor
    stored = graph.constants.arrays[code.buffer.name]
    zeros = known_values(graph, factor.zero)
    if zeros is None:
        return factor
    offset = 1 << code.buffer.dtype.bits - 1 if code.dtype is DType.U8 else 0
    if isinstance(factor.zero, Const):
        zero = int(factor.zero.value)
        is_within_a_byte = int(stored.min()) - zero >= DType.I8.lowest and int(stored.max()) - zero <= 127
        offset = zero if is_within_a_byte else offset
    if offset == 0:
        return factor
    axes = axes_for(code.buffer.shape)
    signed = graph.constants.table(axes, cast(cast(code.buffer[axes], DType.I32) - offset, DType.I8))
    if signed is None:
        return factor
    return replace(factor, code=signed[code.indices], zero=_folded(graph, nest, factor.zero - offset))


def _with_padding(factor: Decoding) -> Decoding | None:
    """The factor with its zero point wherever the model pads it. None if that is no code."""
    dtype = factor.code.dtype
    match factor.zero:
        case _ if not factor.guard:
            return factor
        case Const(value=zero) if dtype.lowest <= zero <= dtype.highest:
            return replace(factor, code=factor.padded(zero), guard=())
        case Apply(op=Op.CAST, arguments=(byte,)) if byte.dtype is dtype:
            return replace(factor, code=where(holds(factor.guard), factor.padded(0), byte), guard=())
    return None


def _folded(graph: Graph, nest: Nest, value: Expr) -> Expr:
    """`value` as one number or one load, if it is constant."""
    values = known_values(graph, value)
    if values is None:
        return value
    if (values == values.flat[0]).all():
        return const(values.flat[0], value.dtype)
    return value if isinstance(value, Load) else graph.constants.shift(nest.axes, value) or value


def _why_unsafe(graph: Graph, nest: Nest, a: Decoding, w: Decoding) -> str | None:
    if axes_in(a.zero, a.scale, w.zero, w.scale) & set(nest.over):
        return "a scale or a zero point changes along the sum"
    if a.is_float8 != w.is_float8:
        return "one factor is an integer and the other an 8-bit float"
    if a.is_float8 and not all(is_zero(_folded(graph, nest, factor.zero)) for factor in (a, w)):
        return "an 8-bit float has a zero point"
    if not nest.value.dtype.is_float:
        return None  # The model's own sum wraps around in the same way.
    if not are_safe_scales(graph, a.scale, w.scale):
        return "the product of its scales does not fit in float32"
    depth = upper(volume(nest.over))
    if not a.is_float8 and depth * _reach(graph, a) * _reach(graph, w) > DType.I32.highest:
        centred = _largest_column(graph, nest, w)
        if centred is None or _reach(graph, a) * centred > DType.I32.highest:
            return f"a sum of {depth:,} products might not fit in int32"
    return None


def _reach(graph: Graph, factor: Decoding) -> float:
    """The largest magnitude that `code - zero` can have."""
    dtype, zeros = factor.code.dtype, known_values(graph, factor.zero)
    low, high = (DType.I8.lowest, DType.U8.highest) if zeros is None else (zeros.min(), zeros.max())
    return float(max(dtype.highest - low, high - dtype.lowest))


def _largest_column(graph: Graph, nest: Nest, w: Decoding) -> float | None:
    """The largest sum of the magnitudes of `code - zero` in a column of constant weights."""
    centred = cast(w.value(DType.I32), DType.F64)
    if not is_constant(centred) or not axes_in(w.code) >= set(nest.over):
        return None
    matrix = graph.constants.matrix(nest.axes, nest.over, centred)
    return None if matrix is None else float(np.abs(matrix).sum(axis=1).max())


def _rounds_to_float8(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op in (Op.ROUND_E4M3, Op.ROUND_E5M2)


def _is_attention(graph: Graph, nest: Nest) -> bool:
    """Whether the sums reach a softmax unquantized. Flash attention then gains more than bytes do."""
    waiting = graph.readers(nest)
    while waiting:
        reader = waiting.pop()
        if any(Rounding.of(node) or _rounds_to_float8(node) for node in postorder(reader.value)):
            continue
        if reader.combiner is Op.MAX:
            return True
        if not reader.combiner and reader.buffer.size == nest.buffer.size:
            waiting += graph.readers(reader)
    return False
