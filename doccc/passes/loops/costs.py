"""Rough measures of work, from which placement decides what is worth a launch of its own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from doccc.analysis.dependence import is_parallel
from doccc.analysis.liveness import Place, is_allocation, nests_of
from doccc.ir.addressing import dims_in, evaluate, extents, volume
from doccc.ir.fourier import as_fourier
from doccc.ir.imperative import Body, For, If, Let, Statement, bodies_of
from doccc.ir.index import Atom, Dim, Index, upper
from doccc.ir.kinds import as_contraction
from doccc.ir.nests import Nest
from doccc.ir.traversal import postorder
from doccc.passes.loops.rewriting import follows

WORTH_A_LAUNCH = 1 << 15
"""The points of a simple map that one core, or one block of a GPU, does in the time of a few launches."""

_USUAL_COUNT = 1 << 12  # of a loop that nothing bounds
LONGEST_COUNT = 1 << 30  # of a loop that something bounds
_NODES_IN_A_SIMPLE_MAP = 6
_SHORTEST_TILE_SIDE = 8
_FEW_ITERATIONS = 32  # too few to share out, if each is worth several launches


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
        if upper(size) > LONGEST_COUNT:
            return _USUAL_COUNT
        if not all(dim in self.known or dim in self.counters for dim in dims):
            return math.isqrt(max(upper(size), 0))
        values: dict[Atom, int] = {dim: dim.high for dim in dims}
        return max(int(evaluate(size, {**values, **self.counters})), 1)

    def within(self, body: Body) -> Sizes:
        """What the data decide outside any loop counts as known."""
        return self if self.counters else self.on_host(body)

    def on_host(self, body: Body) -> Sizes:
        """So does what they decide in a loop that launches kernels anyway, where a few more cost little."""
        return replace(self, known=self.known | {each.dim for each in body if isinstance(each, Let)})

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


def is_shared_out(loop: For, place: Place, sizes: Sizes) -> bool:
    if any(map(needs_own_kernel, nests_of(loop.body))) or has_few_large_steps(loop, place, sizes):
        return False
    return sizes.of(loop.count) > 1 and is_parallel(loop, place)


def has_few_large_steps(loop: For, place: Place, sizes: Sizes) -> bool:
    match loop.body:
        case (For() as inner,) if not follows([inner.count], loop.counter):
            if is_shared_out(inner, place.inside(loop), sizes.inside(loop)):
                return False
    is_few = sizes.of(loop.count) < _FEW_ITERATIONS
    return is_few and holds_launches(loop.body, place.inside(loop), sizes.inside(loop))


def is_worth_a_launch(statement: Statement, place: Place, sizes: Sizes) -> bool:
    """Whether it is, or holds, parallel work that would take one core longer than launching it does."""
    if isinstance(statement, Nest):
        return needs_own_kernel(statement) or sizes.work((statement,)) >= WORTH_A_LAUNCH
    if isinstance(statement, If):
        arms = ((statement.then, True), (statement.otherwise, False))
        return any(holds_launches(arm, place.in_arm(statement, side), sizes) for arm, side in arms)
    if not isinstance(statement, For):
        return False
    is_large = sizes.work((statement,)) >= WORTH_A_LAUNCH
    if is_large and sizes.of(statement.count) > 1 and is_parallel(statement, place):
        return True
    return holds_launches(statement.body, place.inside(statement), sizes.inside(statement))


def holds_launches(body: Body, place: Place, sizes: Sizes) -> bool:
    return any(is_worth_a_launch(each, at, sizes) for each, at in zip(body, place.of_each(body), strict=True))
