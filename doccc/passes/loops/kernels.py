"""Turns imperative statements into one region, whose loops and branches run inside its kernel.

A counter becomes an axis, and so does a dimension that the data set. A branch on indices becomes a loop that
runs once or never, which keeps what it says about them. The result is in canonical form.
"""

import itertools
from collections.abc import Iterator, Mapping, Set
from dataclasses import replace

from doccc.analysis.dependence import is_parallel, target_of
from doccc.analysis.liveness import Place, guard_implied, is_allocation, live_before, nests_of
from doccc.ir.addressing import Guard, extents
from doccc.ir.expr import Buffer, Const, Expr, Gather, Holds, Load, Space, apply, holds, index_value, where
from doccc.ir.imperative import Body, For, If, Let, Statement, assign
from doccc.ir.index import Atom, Axis, Index, maximum, minimum, substitute, upper
from doccc.ir.nests import Nest, Source
from doccc.ir.operations import Op
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.transform import axes_for, flatten_accesses, map_accesses, reindex
from doccc.ir.types import DType
from doccc.passes.loops.rewriting import Fresh, nest_at

_Axes = Mapping[Atom, Index]


def serial_kernel(body: Body, place: Place, fresh: Fresh) -> Region:
    statements = _Lowering(body, place, fresh).statements(body, place, {})
    return Region((Loop(Axis("only", 1), LoopKind.INDEPENDENT, statements),))


def parallel_kernel(loop: For, place: Place, fresh: Fresh) -> Region:
    return Region((_Lowering((loop,), place, fresh).shared_out(loop, place, {}),))


def trips_if(guard: Guard) -> Index:
    """One where the guard holds, and else at most zero."""
    trips: Index = 1
    for condition in guard:
        trips = minimum(trips, condition + 1)
    return trips


def as_loops(branch: If, fresh: Fresh) -> Iterator[For]:
    """The arms of a branch on indices alone."""
    taken = trips_if(guard_implied(branch.condition, True))
    for count, arm in ((taken, branch.then), (1 - maximum(taken, 0), branch.otherwise)):
        if arm:
            yield For(fresh.dim("once", 0, 0), count, arm)


class _Lowering:
    def __init__(self, body: Body, place: Place, fresh: Fresh) -> None:
        self._fresh = fresh
        self._outside: Set[str] = place.live | live_before(body)
        self._locals: dict[str, str] = {}
        self._numbers = itertools.count()

    def shared_out(self, loop: For, place: Place, axes: _Axes) -> Loop:
        """Perfectly nested parallel loops over a rectangle are all the recipe's to share out."""
        axis = self._axis(maximum(substitute(loop.count, axes), 0))
        axes, inside = {**axes, loop.counter: axis}, place.inside(loop)
        match loop.body:
            case (For() as inner,) if is_parallel(inner, inside) and not self._varies(inner.count, axes):
                return Loop(axis, LoopKind.INDEPENDENT, (self.shared_out(inner, inside, axes),))
        return Loop(axis, LoopKind.INDEPENDENT, self.statements(loop.body, inside, axes))

    def statements(self, body: Body, place: Place, axes: _Axes) -> tuple[Stmt, ...]:
        result: list[Stmt] = []
        for position, (statement, at) in enumerate(zip(body, place.of_each(body), strict=True)):
            if isinstance(statement, Let):
                return (*result, *self._let(statement, body[position + 1 :], place, axes))
            if isinstance(statement, For):
                result.append(self._loop(statement, at, axes))
            elif isinstance(statement, If):
                result += self._branch(statement, at, axes)
            elif isinstance(statement, Nest) and statement.scatter:
                result += self.statements(_scatter_as_loops(statement, self._fresh), at, axes)
            elif isinstance(statement, Nest) and not is_allocation(statement):
                result.append(self._nest(statement, axes))
        return tuple(result)

    @staticmethod
    def _varies(count: Index, axes: _Axes) -> bool:
        return substitute(count, axes) != count

    def _axis(self, extent: Index) -> Axis:
        return Axis(f"l{next(self._numbers)}", extent)

    def _loop(self, loop: For, place: Place, axes: _Axes) -> Loop:
        axis = self._axis(substitute(loop.count, axes))
        body = self.statements(loop.body, place.inside(loop), {**axes, loop.counter: axis})
        if loop.condition:
            return Loop(axis, LoopKind.CONDITIONAL, body, self._scalar(loop.condition))
        # A GPU's threads can share its steps if each has its own scalars, and needs no array of its own.
        private = place.private_to(loop)
        is_light = private.isdisjoint(self._outside) and all(
            (n.buffer.name in private) == (n.buffer.size == 1) for n in nests_of(loop.body)
        )
        is_shared = upper(loop.count) > 1 and is_light and is_parallel(loop, place)
        return Loop(axis, LoopKind.SHARED if is_shared else LoopKind.SERIAL, body)

    def _branch(self, branch: If, place: Place, axes: _Axes) -> Iterator[Stmt]:
        if isinstance(branch.condition, Holds):
            yield from (self._loop(arm, place, axes) for arm in as_loops(branch, self._fresh))
            return
        tests = (
            (True, branch.then, branch.condition),
            (False, branch.otherwise, apply(Op.NOT, branch.condition)),
        )
        flags = {outcome: self._kept(test, branch.source, axes) for outcome, arm, test in tests if arm}
        yield from (nest for nest, _ in flags.values())
        for outcome, (_, flag) in flags.items():
            arm = branch.then if outcome else branch.otherwise
            once = self._axis(substitute(trips_if(guard_implied(branch.condition, outcome)), axes))
            yield Loop(once, LoopKind.SERIAL, self.statements(arm, place.in_arm(branch, outcome), axes), flag)

    def _let(self, let: Let, rest: Body, place: Place, axes: _Axes) -> Iterator[Stmt]:
        dim = let.dim
        nearest = apply(Op.MIN, apply(Op.MAX, let.value, dim.low), dim.high)
        nest, step = self._kept(nearest - dim.low, let.source, axes)
        axis = self._axis(dim.high - dim.low + 1)
        yield nest
        yield Loop(axis, LoopKind.CHOSEN, self.statements(rest, place, {**axes, dim: axis + dim.low}), step)

    def _kept(self, value: Expr, source: Source | None, axes: _Axes) -> tuple[Nest, Load]:
        scalar = self._fresh.buffer("scalar", (), value.dtype)
        return self._nest(assign(scalar, value, source), axes), self._scalar(scalar)

    def _scalar(self, scalar: Buffer) -> Load:
        element = self._nest(assign(scalar, scalar[()]), {}).value
        assert isinstance(element, Load)
        return element

    def _nest(self, nest: Nest, axes: _Axes) -> Nest:
        """A local has room for its largest size."""

        def placed(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
            if buffer.name in self._outside or buffer.space is Space.CONSTANT:
                return buffer, indices
            name = self._locals.setdefault(buffer.name, f"local_{len(self._locals)}")
            return Buffer(name, (max(upper(buffer.size), 1),), buffer.dtype, Space.LOCAL), indices

        named, rank = axes_for(extents(nest.all_axes)), len(nest.axes)  # alike, so that nests can share loops
        nest = reindex(nest, dict(zip(nest.all_axes, named, strict=True)), named[:rank], named[rank:])
        nest = map_accesses(flatten_accesses(replace(nest, allows_tf32=False), lambda _: True), placed)
        return nest_at(nest, axes)


def _scatter_as_loops(nest: Nest, fresh: Fresh) -> Body:
    """Loops over its points in their order, each of which checks its position and stores one element."""
    if nest.axes:
        first, *others = nest.axes
        counter = fresh.counter(first.extent)
        return (For(counter, first.extent, (reindex(nest, {first: counter}, others, ()),)),)
    stores, target = nest.scatter, target_of(nest)
    assert stores
    assert isinstance(target, Gather)
    at, limit = fresh.dim("position", -1, upper(target.limit)), index_value(target.limit)
    indices = tuple(i + at * target.step * (d == target.dimension) for d, i in enumerate(target.indices))
    value = apply(stores.combiner, nest.buffer[indices], stores.new) if stores.combiner else stores.new
    store: Statement = Nest((), nest.buffer, indices, value, sources=nest.sources)
    if not (isinstance(stores.mask, Const) and stores.mask.value):
        store = If(stores.mask, (store,), (), nest.source)
    check = apply(Op.INDEX, where(holds([at]), index_value(at), limit), limit)
    return (
        Let(at, target.position, nest.source),
        assign(fresh.buffer("check", (), DType.I64), check, nest.source),
        If(holds([at, target.limit - 1 - at]), (store,)),
    )
