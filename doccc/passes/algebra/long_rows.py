"""Cuts the long rows of a softmax or an argmax into parts that each go by their own extreme.

sum(exp(x - c))  ->  sum(exp(m - c) * sum(exp(x - m))), where m is the maximum of a part
argmax(x)        ->  the argmax of the first part whose maximum is that of the row

A row that no kernel can hold is otherwise read once for each reduction, by only as many workers as there are
rows. A part stays in the cache for both, and a small kernel then combines the parts.

It always keeps the answer. A part's maximum is made finite before it is subtracted, so infinities and NaNs
reach the same results as before.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from doccc.ir.addressing import extents
from doccc.ir.expr import Apply, Expr, apply, cast, where
from doccc.ir.extremes import if_extreme, picked_position
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import may_fault, padded_terms, result_of
from doccc.ir.traversal import axes_in, substitute_axes
from doccc.passes.algebra.graph import Graph
from doccc.passes.algebra.partial_sums import is_in_attention
from doccc.passes.inline import with_inlined

_LONGEST_ROW = 1 << 14  # that a kernel may still hold
_SHORTEST_PART, _BEST_PART, _LONGEST_PART = 1 << 9, 1 << 11, 1 << 13
_MOST_STEPS = 3  # from an extreme to a reduction that uses it
_VECTOR = 4  # A part of a multiple of this length can be loaded in vectors.


@dataclass(frozen=True)
class _Parts:
    """The reduced axis of `extreme`, as `part` and a `step` within it."""

    graph: Graph
    extreme: Nest
    part: Axis
    step: Axis

    @classmethod
    def of(cls, graph: Graph, extreme: Nest) -> "_Parts":
        """A length that divides the row is best, since it needs no guard."""
        length = upper(extreme.over[0].extent)
        divisors = (size for size in range(_SHORTEST_PART, _LONGEST_PART + 1) if length % size == 0)
        size = min(
            divisors, key=lambda size: (size % _VECTOR > 0, abs(size - _BEST_PART)), default=_BEST_PART
        )
        return cls(graph, extreme, Axis("part", ceil_div(length, size)), Axis("step", size))

    @cached_property
    def own(self) -> Expr:
        """A part's own extreme."""
        return self.reduced(self.extreme, self.extreme.value)

    @property
    def finite(self) -> Expr:
        limits = np.finfo(self.own.dtype.numpy)
        return apply(Op.MIN, apply(Op.MAX, self.own, float(limits.min)), float(limits.max))

    def reduced(self, nest: Nest, term: Expr) -> Expr:
        """What the nest's combiner makes of one part's terms."""
        assert nest.combiner
        (axis,), index = nest.over, self.part * self.step.extent + self.step
        terms = padded_terms(replace(nest, value=term), {axis: index}, [axis.extent - 1 - index])
        axes = (*nest.axes, self.part)
        return self.graph.add(axes, terms, (nest,), over=[self.step], combiner=nest.combiner)[axes]

    def combine(self, nest: Nest, term: Expr) -> None:
        """Has the nest reduce one term for each part."""
        over = Axis(nest.over[0].name, self.part.extent)
        self.graph.update(replace(nest, value=substitute_axes(term, {self.part: over}), over=(over,)))


def split_long_rows(graph: Graph, extreme: Nest) -> None:
    length = extreme.over[0].extent if len(extreme.over) == 1 else None
    if extreme.combiner not in (Op.MAX, Op.MIN) or not isinstance(length, int) or length <= _LONGEST_ROW:
        return
    if may_fault(extreme) or is_in_attention(graph, extreme):
        return
    parts = _Parts.of(graph, extreme)
    terms = [
        (nest, _positions(parts, nest) or _exponentials(parts, nest)) for nest in _followers(graph, extreme)
    ]
    if not any(term for _, term in terms):
        return
    for nest, term in terms:
        if term:
            parts.combine(nest, term)
    parts.combine(extreme, parts.own)
    graph.remark(extreme, f"split long rows into {parts.part.extent} parts, each with its own extreme")


def _followers(graph: Graph, extreme: Nest) -> list[Nest]:
    """The reductions of the same rows that use the extreme, with the maps on the way inlined."""
    maps: dict[str, Nest] = {}
    found: dict[str, Nest] = {}
    frontier = [extreme]
    for _ in range(_MOST_STEPS):
        readers = {reader.buffer.name: reader for nest in frontier for reader in graph.readers(nest)}
        frontier = [
            nest for nest in readers.values() if not (nest.combiner or nest.update or may_fault(nest))
        ]
        for nest in frontier:
            if extents(nest.axes) == extents(extreme.all_axes):
                maps[nest.buffer.name] = with_inlined(nest, maps)
        for name, nest in readers.items():
            if (nest.axes, nest.over) == (extreme.axes, extreme.over) and not may_fault(nest):
                found[name] = with_inlined(nest, maps)
    return list(found.values())


def _positions(parts: _Parts, nest: Nest) -> Expr | None:
    """A part's term of an argmax or an argmin."""
    extreme, pick = parts.extreme, nest.combiner
    if not (pick and (position := picked_position(extreme, nest))):
        return None
    picked = parts.reduced(nest, if_extreme(extreme.value, parts.own, position, pick))
    return if_extreme(parts.own, result_of(extreme), picked, pick)


def _exponentials(parts: _Parts, nest: Nest) -> Expr | None:
    """A part's term of a softmax's sum, or of either sum of a log-softmax, which counts its maxima apart."""
    logit, maximum = parts.extreme.value, result_of(parts.extreme)
    if (nest.combiner, parts.extreme.combiner) != (Op.ADD, Op.MAX) or not logit.dtype.is_float:
        return None

    def ties(shift: Expr) -> Expr:
        return cast(apply(Op.EQ, logit - shift, 0), logit.dtype)

    def others(shift: Expr) -> Expr:
        return where(apply(Op.EQ, logit - shift, 0), 0, apply(Op.EXP, logit - shift))

    match nest.value:
        case Apply(Op.EXP, (Apply(Op.SUB, (left, shift)),)) if left is logit:
            if axes_in(shift) & set(nest.over):
                return None
            return parts.reduced(nest, apply(Op.EXP, logit - parts.finite)) * apply(
                Op.EXP, parts.finite - shift
            )
    if nest.value not in (ties(maximum), others(maximum)):
        return None
    own_ties, leads = parts.reduced(nest, ties(parts.finite)), apply(Op.EQ, parts.own - maximum, 0)
    if nest.value is ties(maximum):
        return where(leads, own_ties, 0)
    own_others = parts.reduced(nest, others(parts.finite))
    return where(leads, own_others, (own_others + own_ties) * apply(Op.EXP, parts.finite - maximum))
