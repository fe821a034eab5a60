"""Finds the byte, the zero point and the scale in an expression that dequantizes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from doccc.ir.addressing import Guard
from doccc.ir.codes import code_type, decoded
from doccc.ir.expr import Apply, Const, Expr, Gather, Load, apply, cast, const
from doccc.ir.index import axes_of
from doccc.ir.operations import Op
from doccc.ir.products import BYTES, unwidened
from doccc.ir.transform import guarded
from doccc.ir.traversal import accesses, axes_in, postorder, substitute_axes
from doccc.ir.types import Array, DType
from doccc.passes.algebra.graph import Graph

ONE = const(1, DType.F32)
SIGN_OFFSET = 128  # between a signed byte and the unsigned one with the same place in its range

_LARGEST_SCALE = 2.0**90  # Any int32 times this is still a float32, and any but 0 over it is a normal one.
_LARGEST_SCALE_EXPRESSION = 8  # Every reader of a code repeats it.


@dataclass(frozen=True)
class Decoding:
    """`(code - zero) * scale`, where the code is a byte, the zero point an int32 and the scale a float32.

    The code may also be an 8-bit float.

    Where the guard fails, the tensor is padded, and the code is a load that must not be made.
    """

    code: Expr
    zero: Expr
    scale: Expr = ONE
    guard: Guard = ()

    @property
    def is_float8(self) -> bool:
        return self.code.dtype.is_float

    def padded(self, fill: float) -> Expr:
        """The code, with `fill` where the guard fails."""
        return guarded(self.code, self.guard, fill)

    def value(self, dtype: DType) -> Expr:
        """As a float32, or as an integer if there is no scale."""
        if dtype.is_float:
            return decoded(self.code, self.zero, self.scale)
        return cast(cast(self.code, DType.I32) - self.zero, dtype)


def as_decoding(graph: Graph, value: Expr) -> Decoding | None:
    """A code by itself is one, with no zero point and no scale."""
    match value:
        case Apply(op=Op.MUL, arguments=(first, second), dtype=DType.F32):
            for term, factor in ((first, second), (second, first)):
                if (inner := as_decoding(graph, term)) and _is_parameter(factor, inner.code):
                    is_safe = inner.scale is ONE or are_safe_scales(graph, inner.scale, factor)
                    return replace(inner, scale=inner.scale * factor) if is_safe else None
        case Apply(op=Op.SUB, arguments=(term, other), dtype=DType.F32 | DType.I32):
            inner = as_decoding(graph, term)
            is_centring = inner and inner.scale is ONE and _is_parameter(other, inner.code)
            if inner and is_centring and (zero := _as_zero_point(graph, other)):
                return replace(inner, zero=inner.zero + zero)
        case Apply(op=Op.CAST, arguments=(term,)) if term.dtype.is_integer:
            if (inner := as_decoding(graph, term)) and _holds_all(value.dtype, inner):
                return inner
        case Apply(op=Op.MAX, arguments=(term, Const(value=0)), dtype=DType.F32):
            if inner := as_decoding(graph, term):
                return _rectified(graph, inner)
    return Decoding(value, const(0, DType.I32)) if code_type(value) else None


def unrounded(value: Expr) -> Expr:
    """A model in 16 bits rounds what it dequantizes. This is the value before that."""
    is_rounded = isinstance(value, Apply) and value.op in (Op.ROUND_F16, Op.ROUND_BF16)
    return value.operands[0] if is_rounded else value


def read_through(graph: Graph, value: Expr, padding: float, is_factor: bool = False) -> Decoding | None:
    """Like `as_decoding`, but also of a load from a map that decodes stored bytes, and is padded as given.

    A factor need not be rounded to 16 bits, since no two frameworks agree on the last bits of a product.
    """

    def decoding(given: Expr) -> Decoding | None:
        return as_decoding(graph, unrounded(given) if is_factor else given)

    producer = graph.producer(value)
    found = decoding(producer.value) if producer and not producer.combiner else None
    if not (producer and found and isinstance(value, Load) and isinstance(found.code, Load)):
        return decoding(value)
    at = dict(zip(producer.axes, value.indices, strict=True))
    code, zero, scale = (substitute_axes(part, at) for part in (found.code, found.zero, found.scale))
    is_alike_in_padding = axes_in(zero, scale).isdisjoint(axes_of(*value.guard))
    if value.guard and not (is_alike_in_padding and value.fill.value == padding):
        return None
    return Decoding(code, zero, scale, value.guard)


def known_values(graph: Graph, value: Expr) -> Array | None:
    """All the values that an expression of constants takes."""
    if isinstance(value, Const):
        return np.array([value.value])
    return graph.constants.values(value)


def are_safe_scales(graph: Graph, first: Expr, second: Expr) -> bool:
    """Whether the two may become one. Those that are found at run time are taken to be ordinary."""
    products = known_values(graph, cast(first, DType.F64) * cast(second, DType.F64))
    if products is None:
        return True
    magnitudes = np.abs(products[products != 0])
    return bool(((magnitudes >= 1 / _LARGEST_SCALE) & (magnitudes <= _LARGEST_SCALE)).all())


def _rectified(graph: Graph, found: Decoding) -> Decoding | None:
    """A ReLU raises the codes to the zero point, if that is one of them and the scale is positive."""
    dtype, scales = found.code.dtype, known_values(graph, found.scale)
    if found.is_float8 or not isinstance(found.zero, Const) or scales is None:
        return None
    if not (dtype.lowest <= found.zero.value <= dtype.highest and ((scales > 0) & np.isfinite(scales)).all()):
        return None
    return replace(found, code=apply(Op.MAX, found.code, const(found.zero.value, dtype)))


def _is_parameter(value: Expr, code: Expr) -> bool:
    """Whether `value` is cheap, and is the same for many elements of `code`."""
    is_cheap = len(postorder(value)) <= _LARGEST_SCALE_EXPRESSION
    is_shared = not axes_in(value) or axes_in(value) < axes_in(code)
    return is_cheap and is_shared and not any(isinstance(read, Gather) for read in accesses(value))


def _as_zero_point(graph: Graph, value: Expr) -> Expr | None:
    """`value` as an int32, if it is a whole number that a signed or an unsigned byte can hold."""
    match value:
        case Apply(op=Op.CAST, arguments=(whole,)) if unwidened(whole).dtype in BYTES:
            return cast(unwidened(whole), DType.I32)
    values = known_values(graph, value)
    if values is None or not np.isin(values, np.arange(DType.I8.lowest, DType.U8.highest + 1)).all():
        return None
    return cast(value, DType.I32)


def _holds_all(dtype: DType, centred: Decoding) -> bool:
    """Whether a cast to `dtype` keeps every value of `code - zero`."""
    if dtype in (DType.F32, DType.I32):
        return True
    if not (dtype.is_integer and isinstance(centred.zero, Const)):
        return False
    stored, zero = centred.code.dtype, centred.zero.value
    return dtype.lowest <= stored.lowest - zero and stored.highest - zero <= dtype.highest
