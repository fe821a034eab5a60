"""Makes the arithmetic from one layer's sums to the next layer's codes a few instructions.

code(relu(sum * s + bias + (q - z) * t) / u)  ->  clamp(rint(sum * S + q * T + B) + zero)

The division goes into the constants, an activation that only clips goes into the bounds, and a value that is
quantized and at once dequantized never becomes a byte. A code that would come out as it went in is copied.

The rule takes only sums of integers times finite constants. Those are never NaN, and the model rounds each of
their products, so a code changes only where the model's own rounding errors would decide it, and by one step.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from doccc.ir.addressing import volume
from doccc.ir.codes import Rounding
from doccc.ir.expr import Apply, Const, Expr, Holds, apply, cast, const, where
from doccc.ir.index import upper
from doccc.ir.kinds import is_constant
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.traversal import accesses, axes_in, rewrite
from doccc.ir.types import DType
from doccc.passes.algebra.graph import Graph
from doccc.passes.quantization.decoding import as_decoding, known_values

_ZERO, _ONE = const(0, DType.F64), const(1, DType.F64)
_LARGEST_COEFFICIENT = 2.0**64  # A few int32 values times this cannot overflow float32.
_LARGEST_CORRECTION = 2**21
_LARGEST_CANCELLED = 2**9  # A code's zero point may join the offset. That of a 16-bit code would cost bits.


@dataclass(frozen=True)
class _Linear:
    """The sum of `offset` and of each whole number in `terms` times its coefficient.

    The terms are float32. The coefficients and the offset are float64 expressions of constants.
    """

    terms: dict[Expr, Expr]
    offset: Expr = _ZERO

    def scaled(self, op: Op, factor: Expr) -> _Linear:
        wide = cast(factor, DType.F64)
        terms = {term: apply(op, coefficient, wide) for term, coefficient in self.terms.items()}
        return _Linear(terms, _ZERO if self.offset is _ZERO else apply(op, self.offset, wide))

    def plus(self, other: _Linear) -> _Linear:
        terms = {t: self.terms.get(t, _ZERO) + other.terms.get(t, _ZERO) for t in self.terms | other.terms}
        return _Linear(terms, self.offset + other.offset)


def simplify_roundings(graph: Graph, nest: Nest) -> None:
    value = _Simplifier(graph, nest).simplified()
    if value is not nest.value:
        graph.update(replace(nest, value=value))


class _Simplifier:
    def __init__(self, graph: Graph, nest: Nest) -> None:
        self._graph = graph
        self._nest = nest
        self._finite: dict[Expr, Rounding] = {}  # the codes that have been rewritten, with their parts

    def simplified(self) -> Expr:
        value = self._nest.value
        for rule in (self._with_new_code, self._without_round_trip, self._with_one_shift, self._uncentred):
            value = rewrite(value, rule)
        return value

    def _with_new_code(self, node: Expr) -> Expr:
        rounding = Rounding.of(node)
        is_plain = rounding and isinstance(rounding.zero, Const) and rounding.steps.dtype is DType.F32
        return (self._code(rounding) or node) if rounding and is_plain else node

    def _without_round_trip(self, node: Expr) -> Expr:
        """A float that was clamped to an integer's range is the same after a cast there and back."""
        match node:
            case Apply(op=Op.CAST, arguments=(code,), dtype=DType.F32) if code in self._finite:
                found = self._finite[code]
                return _clamped(apply(Op.RINT, found.steps) + found.zero, found.low, found.high)
        return node

    def _with_one_shift(self, node: Expr) -> Expr:
        """Joins two constants that are added to scaled sums of codes, such as a bias and its correction."""
        match node:
            case Apply(op=Op.ADD, arguments=(Apply(op=Op.ADD, arguments=(scaled, first)), second)):
                pass
            case _:
                return node
        sums = filter(None, map(self._graph.producer, accesses(scaled)))
        is_scaled = isinstance(scaled, Apply) and scaled.op is Op.MUL and any(map(_multiplies_codes, sums))
        if not (is_scaled and all(map(self._graph.constants.may_move, (first, second)))):
            return node
        shift = self._folded(cast(first, DType.F64) + cast(second, DType.F64))
        return scaled + shift if shift and node.dtype is DType.F32 else node

    def _uncentred(self, node: Expr) -> Expr:
        """Moves a small correction for a zero point into the shift: f32(sum - c) * s + b -> f32(sum) * s + B.

        The roundings of s and B then weigh at most as much as a quarter of the least product of two codes.
        """
        match node:
            case Apply(op=Op.ADD, arguments=(Apply(op=Op.MUL, arguments=(centred, scale)), shift)):
                pass
            case _:
                return node
        match centred:
            case Apply(op=Op.CAST, dtype=DType.F32, arguments=(Apply(op=Op.SUB, arguments=(sums, excess)),)):
                pass
            case _:
                return node
        producer = self._graph.producer(sums)
        if not (producer and producer.multiplies_bytes and all(map(is_constant, (scale, shift)))):
            return node
        if not (is_constant(excess) and self._graph.constants.is_within(excess, 0, _LARGEST_CORRECTION)):
            return node
        joined = self._folded(cast(shift, DType.F64) - cast(excess, DType.F64) * cast(scale, DType.F64))
        return cast(sums, DType.F32) * scale + joined if joined else node

    def _code(self, rounding: Rounding) -> Expr | None:
        match rounding.steps:
            case Apply(op=Op.DIV | Op.MUL as op, arguments=(value, scale)) if self._is_positive(scale):
                return self._code_of(value, lambda x: apply(op, x, scale), rounding)
        return self._code_of(rounding.steps, lambda x: x, rounding)

    def _is_positive(self, scale: Expr) -> bool:
        values = known_values(self._graph, scale)
        return values is not None and bool(((values > 0) & np.isfinite(values)).all())

    def _code_of(self, value: Expr, in_steps: Callable[[Expr], Expr], rounding: Rounding) -> Expr | None:
        """The code of `in_steps(value)`, where that function rises."""
        match value:
            case Apply(op=Op.MAX | Op.MIN as op, arguments=(inner, Const() as bound)) if not np.isnan(
                bound.value
            ):
                limit = replace(rounding, steps=in_steps(bound) if bound.value else bound).code
                if not isinstance(limit, Const):
                    return None
                if op is Op.MAX:
                    return self._code_of(inner, in_steps, replace(rounding, low=limit.value))
                return self._code_of(inner, in_steps, replace(rounding, high=limit.value))
            case Apply(op=Op.WHERE, arguments=(Holds() as test, *parts)):  # a concatenation, or padding
                codes = [self._code_of(part, in_steps, rounding) for part in parts]
                return where(test, codes[0], codes[1]) if codes[0] and codes[1] else None
        linear = self._linear(in_steps(value))
        return self._rounded(linear, rounding) if linear else None

    def _linear(self, value: Expr) -> _Linear | None:
        if is_constant(value):
            return _Linear({}, cast(value, DType.F64))
        match value:
            case Apply(op=Op.CAST, arguments=(whole,)) if whole.dtype.is_integer and whole.dtype.size <= 4:
                return self._whole_number(whole)
            case Apply(op=Op.MUL | Op.DIV, arguments=(term, factor)) if is_constant(factor):
                return (inner := self._linear(term)) and inner.scaled(value.op, factor)
            case Apply(op=Op.MUL, arguments=(factor, term)) if is_constant(factor):
                return (inner := self._linear(term)) and inner.scaled(Op.MUL, factor)
            case Apply(op=Op.SUB, arguments=(_, Const(value=zero))) if abs(zero) > _LARGEST_CANCELLED:
                return None
            case Apply(op=Op.ADD | Op.SUB, arguments=operands):
                first, second = map(self._linear, operands)
                if first and second:
                    return first.plus(second if value.op is Op.ADD else second.scaled(Op.MUL, -_ONE))
        return None

    def _whole_number(self, whole: Expr) -> _Linear:
        if rounding := self._finite.get(whole):
            assert isinstance(rounding.zero, Const)
            zero = rounding.zero.value
            centred = _clamped(apply(Op.RINT, rounding.steps), rounding.low - zero, rounding.high - zero)
            return _Linear({centred: _ONE}, const(zero, DType.F64))
        found = as_decoding(self._graph, whole)
        if found and isinstance(found.zero, Const):
            return _Linear({cast(found.code, DType.F32): _ONE}, const(-found.zero.value, DType.F64))
        return _Linear({cast(whole, DType.F32): _ONE})

    def _rounded(self, linear: _Linear, rounding: Rounding) -> Expr | None:
        steps = self._folded(linear.offset)
        for term, coefficient in reversed(linear.terms.items()):
            factor = self._folded(coefficient)
            if not (steps and factor):
                return None
            steps = term * factor + steps
        if steps is None:
            return None
        if copied := _as_copy(steps, rounding):
            return copied
        simplified = replace(rounding, steps=steps)
        self._finite[simplified.code] = simplified
        return simplified.code

    def _folded(self, value: Expr) -> Expr | None:
        """`value` as one float32 number or load. None if it is huge, or needs more room than its parts do."""
        room = sum(upper(read.buffer.size) for read in accesses(value))
        values = known_values(self._graph, value) if upper(volume(axes_in(value))) <= max(room, 1) else None
        if values is None or not (np.abs(values) <= _LARGEST_COEFFICIENT).all():
            return None
        if (values == values.flat[0]).all():
            return const(values.flat[0], DType.F32)
        return self._graph.constants.shift(self._nest.all_axes, cast(value, DType.F32))


def _multiplies_codes(nest: Nest) -> bool:
    return nest.sums_products and all(read.buffer.dtype.size == 1 for read in nest.reads)


def _as_copy(steps: Expr, rounding: Rounding) -> Expr | None:
    """The code that `steps` is made from, if rounding gives it back."""
    offset: Expr = const(0, DType.F32)
    if isinstance(steps, Apply) and steps.op is Op.ADD and isinstance(steps.arguments[1], Const):
        steps, offset = steps.arguments
    dtype = rounding.dtype
    is_whole_range = (rounding.low, rounding.high) == (dtype.lowest, dtype.highest)
    match steps, offset + rounding.zero:
        case Apply(op=Op.CAST, arguments=(code,)), Const(value=0) if code.dtype is dtype and is_whole_range:
            return code
    return None


def _clamped(value: Expr, low: float, high: float) -> Expr:
    return apply(Op.MIN, apply(Op.MAX, value, low), high)
