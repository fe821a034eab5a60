"""The dependence test: whether two accesses in an imperative program can touch the same element.

Each access has a copy of the loops around it, and the question is whether their indices can be equal within
those loops' bounds. `Facts` decides that. A position from data may be any element of its dimension.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache

from doccc.analysis.facts import Facts
from doccc.analysis.liveness import Place, guard_implied, is_allocation, reads_of
from doccc.ir.addressing import Guard, ravel
from doccc.ir.expr import Buffer, Gather, Load
from doccc.ir.imperative import For, If, Let, Statement
from doccc.ir.index import Atom, Axis, Dim, Index, substitute, upper
from doccc.ir.nests import Nest, Source
from doccc.ir.transform import result_of


@dataclass(frozen=True)
class Access:
    """The elements at `indices`, for all values of the dimensions `bound` at which `domain` holds."""

    buffer: Buffer
    indices: tuple[Index, ...]
    domain: Guard
    bound: frozenset[Dim]
    is_write: bool
    source: Source | None


@dataclass(frozen=True)
class Dependence:
    """`later` may touch an element that `earlier` has touched, and at least one of them writes."""

    earlier: Access
    later: Access

    @property
    def is_flow(self) -> bool:
        return self.earlier.is_write and not self.later.is_write

    @property
    def is_anti(self) -> bool:
        return not self.earlier.is_write


def accesses_of(
    body: Iterable[Statement], domain: Guard = (), bound: frozenset[Dim] = frozenset()
) -> list[Access]:
    """Dimensions that are set outside the body, such as the counters around it, stay free."""
    found: list[Access] = []
    for statement in body:
        if is_allocation(statement):
            continue
        found += (access_of(read, statement, False, domain, bound) for read in reads_of(statement))
        if isinstance(statement, Nest):
            found.append(access_of(target_of(statement), statement, True, domain, bound))
        elif isinstance(statement, For):
            within = statement.count - 1 - statement.counter
            found += accesses_of(statement.body, (*domain, within), bound | {statement.counter})
        elif isinstance(statement, If):
            for arm, outcome in ((statement.then, True), (statement.otherwise, False)):
                found += accesses_of(arm, domain + guard_implied(statement.condition, outcome), bound)
        elif isinstance(statement, Let):
            bound |= {statement.dim}
    return found


def target_of(nest: Nest) -> Load | Gather:
    """The element that the nest stores."""
    target = nest.scatter.old if nest.scatter else result_of(nest)
    assert isinstance(target, Load | Gather)
    return target


def access_of(
    element: Load | Gather,
    statement: Statement,
    is_write: bool = False,
    domain: Guard = (),
    bound: frozenset[Dim] = frozenset(),
) -> Access:
    axes = statement.all_axes if isinstance(statement, Nest) else ()
    points: dict[Axis, Dim] = {axis: Dim(f"axis {axis}", 0, max(upper(axis.extent) - 1, 0)) for axis in axes}
    domain += tuple(axis.extent - 1 - point for axis, point in points.items())
    bound = bound.union(points.values())
    indices = [substitute(index, points) for index in element.indices]
    if isinstance(element, Gather):
        position = Dim("gathered position", 0, max(upper(element.limit) - 1, 0))
        indices[element.dimension] += position * element.step
        bound |= {position}
    else:
        domain += tuple(substitute(condition, points) for condition in element.guard)
    return Access(element.buffer, tuple(indices), domain, bound, is_write, getattr(statement, "source", None))


def other(dim: Dim) -> Dim:
    """The dimension as the second of two accesses has it."""
    return Dim(f"{dim.name}'", dim.low, dim.high)


@lru_cache(maxsize=1 << 14)
def may_meet(
    a: Access, b: Access, facts: Facts, order: Guard = (), apart: frozenset[Dim] = frozenset()
) -> bool:
    """The dimensions `apart` may differ between the two, as far as `order` lets each and its `other`."""
    if a.buffer.name != b.buffer.name:
        return False
    renamed: dict[Atom, Index] = {dim: other(dim) for dim in b.bound | apart}
    shape = tuple(substitute(size, renamed) for size in b.buffer.shape)
    indices = [substitute(index, renamed) for index in b.indices]
    if shape == a.buffer.shape:
        gaps = [first - second for first, second in zip(a.indices, indices, strict=True)]
    else:
        gaps = [ravel(a.indices, a.buffer.shape) - ravel(indices, shape)]
    known = facts.given(*a.domain, *(substitute(c, renamed) for c in (*b.domain, *facts.conditions)))
    return known.allows(*order, *gaps, *(-gap for gap in gaps))


def dependences(
    earlier: Sequence[Access],
    later: Sequence[Access],
    facts: Facts,
    order: Guard = (),
    apart: Iterable[Dim] = (),
) -> Iterator[Dependence]:
    varying = frozenset(apart)
    for a, b in itertools.product(earlier, later):
        is_conflict = (a.is_write or b.is_write) and a.buffer.name == b.buffer.name
        if is_conflict and may_meet(a, b, facts, order, varying):
            yield Dependence(a, b)


def carried(
    loop: For, earlier: Sequence[Access], later: Sequence[Access], facts: Facts
) -> Iterator[Dependence]:
    """From one iteration to a later one. The `facts` are those inside the loop."""
    lets = (statement.dim for statement in loop.body if isinstance(statement, Let))
    return dependences(
        earlier, later, facts, (other(loop.counter) - loop.counter - 1,), (loop.counter, *lets)
    )


def shared_accesses(body: Iterable[Statement], private: Set[str]) -> list[Access]:
    return [access for access in accesses_of(body) if access.buffer.name not in private]


def serializing(loop: For, place: Place) -> Iterator[Dependence]:
    """The dependences that keep the loop's iterations in order."""
    accesses = shared_accesses(loop.body, place.private_to(loop))
    return carried(loop, accesses, accesses, place.inside(loop).facts)


def is_parallel(loop: For, place: Place) -> bool:
    return not loop.condition and not any(serializing(loop, place))


def can_interchange(outer: For, inner: For, place: Place) -> bool:
    """Not if a later iteration of the outer loop depends on one with a higher inner counter."""
    inside = place.inside(outer)
    accesses = shared_accesses(inner.body, inside.private_to(inner))
    order = (other(outer.counter) - outer.counter - 1, inner.counter - other(inner.counter) - 1)
    facts = inside.inside(inner).facts
    return not any(dependences(accesses, accesses, facts, order, (outer.counter, inner.counter)))


def overwritten_reads(nest: Nest, facts: Facts) -> list[Load | Gather]:
    """The reads that could find what another of the nest's points has stored, if it ran in place."""
    own = [read for read in nest.operands if read.buffer.name == nest.buffer.name]
    if not (own and nest.axes):
        return []
    store = access_of(target_of(nest), nest, is_write=True)
    address = None if nest.scatter else ravel(nest.indices, nest.buffer.shape)
    others = (read for read in own if not (isinstance(read, Load) and read.address == address))
    return [read for read in others if may_meet(access_of(read, nest), store, facts)]
