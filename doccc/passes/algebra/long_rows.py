"""Cuts the long rows of a softmax or an argmax into parts that each go by their own extreme.

sum(exp(x - c))  ->  sum(exp(m - c) * sum(exp(x - m))), where m is the maximum of a part
argmax(x)        ->  the argmax of the first part whose maximum is that of the row

A row that no kernel can hold is otherwise read once for each reduction, by only as many workers as there are
rows. A part stays in the cache for both, and a small kernel then combines the parts.

It always keeps the answer. A part's maximum is made finite before it is subtracted, so infinities and NaNs
reach the same results as before.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from doccc.ir.expr import Apply, Expr, apply
from doccc.ir.extremes import if_extreme, picked_position
from doccc.ir.index import Axis, ceil_div, upper
from doccc.ir.operations import Op
from doccc.ir.program import Nest
from doccc.ir.transform import may_fault, padded_terms, result_of
from doccc.ir.traversal import accesses, axes_in, substitute_axes
from doccc.passes.algebra.graph import Graph
from doccc.passes.algebra.partial_sums import is_in_attention

_LONGEST_ROW = 1 << 14  # that a kernel may still hold
_SHORTEST_PART, _BEST_PART, _LONGEST_PART = 1 << 9, 1 << 11, 1 << 13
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

    def reduced(self, nest: Nest) -> Expr:
        """The reduction of one part of the nest's terms."""
        assert nest.combiner
        (axis,), index = nest.over, self.part * self.step.extent + self.step
        terms = padded_terms(nest, {axis: index}, [axis.extent - 1 - index])
        axes = (*nest.axes, self.part)
        return self.graph.add(axes, terms, (nest,), over=[self.step], combiner=nest.combiner)[axes]

    def combine(self, nest: Nest, term: Expr) -> None:
        """Has the nest reduce one term for each part."""
        over = Axis(nest.over[0].name, self.part.extent)
        self.graph.update(replace(nest, value=substitute_axes(term, {self.part: over}), over=(over,)))


def split_long_rows(graph: Graph, nest: Nest) -> None:
    length = nest.over[0].extent if len(nest.over) == 1 else None
    if not isinstance(length, int) or length <= _LONGEST_ROW or may_fault(nest):
        return
    if parts := _split_exponentials(graph, nest) or _split_positions(graph, nest):
        graph.remark(nest, f"split long rows into {parts.part.extent} parts, each with its own extreme")


def _split_positions(graph: Graph, nest: Nest) -> _Parts | None:
    for extreme in _producers(graph, nest.value):
        if (position := picked_position(extreme, nest)) and nest.combiner:
            parts = _Parts.of(graph, extreme)
            own = parts.reduced(extreme)
            picked = parts.reduced(
                replace(nest, value=if_extreme(extreme.value, own, position, nest.combiner))
            )
            parts.combine(nest, if_extreme(own, result_of(extreme), picked, nest.combiner))
            parts.combine(extreme, own)
            return parts
    return None


def _split_exponentials(graph: Graph, nest: Nest) -> _Parts | None:
    term, weights = nest.value, graph.producer(nest.value)
    if weights and not weights.combiner and term is weights.buffer[nest.all_axes]:
        term = substitute_axes(weights.value, dict(zip(weights.axes, nest.all_axes, strict=True)))
    match term:
        case Apply(Op.EXP, (Apply(Op.SUB, (logit, shift)),)) if nest.combiner is Op.ADD:
            maximum = _maximum_behind(graph, shift, replace(nest, value=logit))
        case _:
            return None
    if not maximum or is_in_attention(graph, maximum):
        return None
    parts, limits = _Parts.of(graph, maximum), np.finfo(logit.dtype.numpy)
    own = parts.reduced(maximum)
    finite = apply(Op.MIN, apply(Op.MAX, own, float(limits.min)), float(limits.max))
    total = parts.reduced(replace(nest, value=apply(Op.EXP, logit - finite)))
    parts.combine(nest, total * apply(Op.EXP, finite - shift))
    parts.combine(maximum, own)
    return parts


def _maximum_behind(graph: Graph, shift: Expr, logits: Nest) -> Nest | None:
    """The maximum of the same terms, if the shift is that or a map of it."""
    if axes_in(shift) & set(logits.over):
        return None
    wanted = (Op.MAX, logits.axes, logits.over, logits.value)
    nests = (nest for near in _producers(graph, shift) for nest in (near, *_producers(graph, near.value)))
    return next((nest for nest in nests if (nest.combiner, nest.axes, nest.over, nest.value) == wanted), None)


def _producers(graph: Graph, value: Expr) -> Iterator[Nest]:
    return filter(None, map(graph.producer, accesses(value)))
