"""Rough measures of work, from which placement decides what is worth a launch of its own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from doccc.analysis.liveness import is_allocation
from doccc.ir.addressing import dims_in, evaluate, extents, volume
from doccc.ir.fourier import as_fourier
from doccc.ir.imperative import Body, For, Statement, bodies_of
from doccc.ir.index import Atom, Dim, Index, upper
from doccc.ir.kinds import as_contraction
from doccc.ir.nests import Nest
from doccc.ir.traversal import postorder

WORTH_A_LAUNCH = 1 << 15
"""The points of a simple map that one core, or one block of a GPU, does in the time of a few launches."""

_USUAL_COUNT = 1 << 12  # of a loop that nothing bounds
_LONGEST_COUNT = 1 << 30
_NODES_IN_A_SIMPLE_MAP = 6
_SHORTEST_TILE_SIDE = 8


def needs_own_kernel(nest: Nest) -> bool:
    """Whether only a recipe can carry it out, or a microkernel would be many times faster than loops."""
    is_large_product = is_matrix_product(nest) and upper(volume(nest.all_axes)) >= WORTH_A_LAUNCH
    return bool(nest.primitive or as_fourier(nest) or is_large_product)


def is_matrix_product(nest: Nest) -> bool:
    product = as_contraction(nest)
    sides = (product.rows, product.columns, product.depth) if product else ((),)
    return min(upper(volume(axes)) for axes in sides) >= _SHORTEST_TILE_SIDE


@dataclass(frozen=True)
class Sizes:
    """Usual values of the dimensions at a place: a counter is halfway, and the `known` are largest."""

    known: frozenset[Dim]
    counters: Mapping[Atom, int] = field(default_factory=dict)

    def of(self, size: Index) -> int:
        """A size that the data decide in a loop is taken to be far below its bound, as a sparse row is."""
        dims = dims_in(size)
        if upper(size) > _LONGEST_COUNT:
            return _USUAL_COUNT
        if not all(dim in self.known or dim in self.counters for dim in dims):
            return math.isqrt(max(upper(size), 0))
        values: dict[Atom, int] = {dim: dim.high for dim in dims}
        return max(int(evaluate(size, {**values, **self.counters})), 1)

    def inside(self, statement: Statement) -> Sizes:
        if not isinstance(statement, For):
            return self
        return replace(self, counters={**self.counters, statement.counter: self.of(statement.count) // 2})

    def work(self, body: Body) -> int:
        total = 0
        for statement in body:
            if isinstance(statement, Nest) and not is_allocation(statement):
                weight = 1 + len(postorder(statement.value)) // _NODES_IN_A_SIMPLE_MAP
                total += weight * math.prod(map(self.of, extents(statement.all_axes)))
            trips = self.of(statement.count) if isinstance(statement, For) else 1
            total += trips * sum(map(self.inside(statement).work, bodies_of(statement)))
        return total
