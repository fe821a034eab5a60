"""Attention's mask as a recipe sees it: which keys a tile of queries needs, and where they must be tested.

`passes/masks/` has put the conditions on positions outermost in the logits. A recipe visits only the keys
that some query of its tile may see, and tests a condition only at the keys where some query may fail it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from doccc.ir.addressing import Guard, extents, guard_of, unravel, volume
from doccc.ir.expr import Apply, Const, Expr, Holds, Load
from doccc.ir.index import (
    Axis,
    Index,
    Quotient,
    axes_of,
    ceil_div,
    extreme,
    maximum,
    minimum,
    substitute,
    terms_of,
)
from doccc.ir.kinds import Attention
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import define, guarded, result_of
from doccc.ir.traversal import axes_in, postorder, rewrite
from doccc.schedule.tiling import Span, mapping_of


@dataclass(frozen=True)
class Logits:
    """Attention's logits are `scale` times what `nest` stores where `visible` holds, and else minus infinity.

    The scale is positive, so it can wait until the row's maximum has been subtracted.
    """

    nest: Nest
    scale: float
    visible: Guard

    @staticmethod
    def of(attention: Attention) -> "Logits":
        definitions = {nest.buffer.name: nest.value for nest in attention.logits}
        value, scale = attention.row_max.value, 1.0
        visible: list[Index] = []
        while True:
            match value:
                case Load(buffer, indices, guard, Const(fill)) if buffer.is_private and fill == -math.inf:
                    value, visible = buffer[indices], [*visible, *guard]
                case Load(buffer, guard=()) if buffer.name in definitions:
                    value = definitions[buffer.name]
                case Apply(Op.WHERE, (Holds(guard), inner, Const(fill))) if fill == -math.inf:
                    value, visible = inner, [*visible, *guard]
                case Apply(Op.MUL | Op.DIV as op, (inner, Const(factor))) if 0 < factor < math.inf:
                    value, scale = inner, scale * factor if op is Op.MUL else scale / factor
                case _:
                    break
        nest = define("logits", attention.scores.nest.axes, _expanded(value, definitions))
        return Logits(nest, scale, guard_of(visible))

    @property
    def may_hide(self) -> bool:
        """Whether positions or data can hide a key."""
        nodes = postorder(self.nest.value)
        has_mask = any(isinstance(node, Holds) or (isinstance(node, Load) and node.guard) for node in nodes)
        return bool(self.visible) or has_mask or any(not read.buffer.is_private for read in self.nest.reads)

    def are_scores(self, attention: Attention) -> bool:
        """Whether nothing but the mask and the scale lies between the first product and the softmax."""
        return self.nest.value is result_of(attention.scores.nest)


def _expanded(value: Expr, definitions: dict[str, Expr]) -> Expr:
    """`value` with each of the defined locals written out."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer.name in definitions:
            return guarded(_expanded(definitions[node.buffer.name], definitions), node.guard, node.fill.value)
        return node

    return rewrite(value, rule)


def heads_and_queries(attention: Attention) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """Queries are the rows that share their keys and values, so they include a group of heads.

    The axes of the mask come first. A tile then has all of a group's heads at a few neighbouring positions.
    """
    shared = axes_in(attention.scores.right, attention.values.right)
    masked = axes_of(*Logits.of(attention).visible)
    rows = attention.row_max.axes
    queries = sorted((axis for axis in rows if axis not in shared), key=lambda axis: axis not in masked)
    return tuple(axis for axis in rows if axis in shared), tuple(queries)


@dataclass(frozen=True)
class KeyRange:
    """The keys from `first` to `last`, inclusive, by their position in all of a row's keys."""

    first: Index
    last: Index

    @staticmethod
    def where(guard: Guard, rows: Sequence[Span], keys: Sequence[Axis]) -> "KeyRange":
        """A range outside which the guard fails for all of the `rows`. It may be empty."""
        key = Axis("position", volume(keys))
        mapping = mapping_of(rows) | dict(zip(keys, unravel(key, extents(keys)), strict=True))
        first: Index = 0
        last = key.extent - 1
        for condition in guard:
            condition = substitute(condition, mapping)
            for row in (span.inner for span in rows if span.inner):
                condition = extreme(condition, highest=True, along=row)
            rest = substitute(condition, {key: 0})
            match list(terms_of(condition - rest).items()):
                case [((Axis(),), slope)]:
                    block = 1
                case [((Quotient(left=Axis(), right=int(block)),), slope)]:
                    pass
                case _:
                    continue
            if slope > 0:
                first = maximum(first, ceil_div(-rest, slope) * block)
            else:
                last = minimum(last, rest // -slope * block + block - 1)
        return KeyRange(first, last)

    def tiles(self, size: int) -> Index:
        """How many aligned tiles of `size` keys it touches, from the one that holds `first`."""
        return maximum(self.last // size - self.first // size + 1, 0)

    def part(self, number: Index, count: Index, size: int) -> Self:
        """One of `count` parts that are whole tiles, and as even as those allow."""
        if count == 1:
            return self
        length = ceil_div(self.tiles(size), count) * size
        first = self.first // size * size + number * length
        return replace(self, first=first, last=minimum(self.last, first + length - 1))
