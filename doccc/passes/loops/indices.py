"""Simplifies indices by what the loops and branches around them say, and takes index checks out of loops.

A checked index wraps around, which hides its stride from the dependence test. Where one test before a loop
can show that all its indices are in range, the loop is versioned: the usual case runs a copy with no checks.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from doccc.analysis.facts import Facts
from doccc.analysis.liveness import Place, guard_implied, names_written
from doccc.ir.addressing import Guard, dims_in, guard_of
from doccc.ir.expr import (
    Apply,
    Const,
    Expr,
    Gather,
    Holds,
    IndexValue,
    Load,
    cast,
    const,
    holds,
    index_value,
    load,
)
from doccc.ir.imperative import LARGEST_INDEX, Body, For, If, Let, Statement, bodies_of, walk
from doccc.ir.index import Index, maximum, minimum, substitute
from doccc.ir.nests import Nest
from doccc.ir.operations import CHECKS, Op, identity
from doccc.ir.traversal import axes_in, postorder, rewrite
from doccc.ir.types import DType
from doccc.passes.loops.rewriting import (
    Fresh,
    body_at,
    map_nest_indices,
    map_own,
    slope,
    with_bodies,
)


def simplify_indices(body: Body, facts: Facts, kept: frozenset[Index] = frozenset()) -> Body:
    """A `Let` of an index is substituted, unless its dimension is to be `kept`."""
    result: list[Statement] = []
    for position, original in enumerate(body):
        statement = map_own(original, lambda nest: _simplified(nest, facts))
        if isinstance(statement, For):
            result += _simplified_loop(statement, facts)
        elif isinstance(statement, If):
            result += _simplified_branch(statement, facts)
        elif isinstance(statement, Let) and statement.dim not in kept:
            if (index := as_index(statement.value)) is None:
                result.append(statement)
                continue
            dim = statement.dim
            rest = body_at(body[position + 1 :], {dim: minimum(maximum(index, dim.low), dim.high)})
            return (*result, *simplify_indices(rest, facts, kept))
        elif not (isinstance(statement, Nest) and any(axis.extent == 0 for axis in statement.axes)):
            result.append(statement)
    return tuple(result)


def as_index(value: Expr) -> Index | None:
    if isinstance(value, Const):
        return int(value.value)
    return value.index if isinstance(value, IndexValue) else None


def checked_index(value: Expr) -> tuple[Index, Index] | None:
    """The index and the size, if the value is a check of one against the other."""
    if isinstance(value, Apply) and value.op is Op.INDEX:
        index, size = map(as_index, value.operands)
        return None if index is None or size is None else (index, size)
    return None


def _simplified_loop(loop: For, facts: Facts) -> Body:
    count = facts.simplified(loop.count)
    if facts.proves(-count):
        return ()
    if count == 1 and not loop.condition:
        return simplify_indices(body_at(loop.body, {loop.counter: 0}), facts)
    loop = replace(loop, count=count, body=simplify_indices(loop.body, facts.given(count - 1 - loop.counter)))
    if loop.condition and loop.condition.name not in names_written(loop.body):
        return (If(cast(loop.condition[()], DType.BOOL), (replace(loop, condition=None),)),)
    return (loop,)


def _simplified_branch(branch: If, facts: Facts) -> Body:
    if isinstance(branch.condition, Const):
        return simplify_indices(branch.then if branch.condition.value else branch.otherwise, facts)
    then = simplify_indices(branch.then, facts.given(*guard_implied(branch.condition, True)))
    otherwise = simplify_indices(branch.otherwise, facts.given(*guard_implied(branch.condition, False)))
    return (replace(branch, then=then, otherwise=otherwise),)


def _simplified(nest: Nest, facts: Facts) -> Nest:
    def undecided(guard: Guard) -> list[Index]:
        return [condition for condition in guard if not facts.proves(condition)]

    def rule(node: Expr) -> Expr:
        if isinstance(node, Holds):
            return holds(undecided(node.guard)) if facts.allows(*node.guard) else const(False, DType.BOOL)
        if isinstance(node, Load) and node.guard:
            return load(node.buffer, node.indices, undecided(node.guard), node.fill.value)
        if (found := checked_index(node)) and facts.proves(found[0] + found[1], found[1] - 1 - found[0]):
            return node.operands[0]
        return node

    nest = map_nest_indices(nest, facts.simplified, facts.simplified_size)
    return replace(nest, value=rewrite(nest.value, rule))


def version_loops(body: Body, place: Place, fresh: Fresh) -> Body:
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, For) and (guard := _in_range(statement, place.facts)):
            result.append(_versioned(statement, guard, place, fresh))
        else:
            inner = partial(version_loops, fresh=fresh)
            result.append(with_bodies(statement, inner, place.of_bodies(statement)))
    return tuple(result)


def _versioned(loop: For, guard: Guard, place: Place, fresh: Fresh) -> If:
    """An index from data could be anything, so the usual version takes it again with a narrow range."""
    wide = [dim for dim in dims_in(*guard) if dim.low <= -LARGEST_INDEX]
    guard = guard_of((*guard, loop.count - 1)) if wide else guard
    facts = place.facts.given(*guard)
    usual = version_loops(simplify_indices((loop,), facts), replace(place, facts=facts), fresh)
    if narrow := {dim: fresh.dim("found", *facts.bounds(dim)) for dim in wide}:
        lets = (Let(own, index_value(dim), loop.source) for dim, own in narrow.items())
        known = (c for c in sorted(facts.conditions, key=str) if not narrow.keys().isdisjoint(dims_in(c)))
        usual = (*lets, *body_at([If(holds(known), usual)], dict(narrow.items())))
    return If(holds(guard), usual, _without_remarks((loop,)), loop.source)


def _in_range(loop: For, facts: Facts) -> Guard:
    """A guard outside the loop under which some of its checks are sure to pass, with no index wrapping."""
    wanted = (facts.simplified(condition) for condition in _needs((loop,)))
    guard = guard_of(c for c in wanted if not facts.proves(c) and facts.given(loop.count - 1).allows(c))
    return guard if guard and facts.allows(*guard) else ()


def _needs(body: Body) -> Iterator[Index]:
    """Conditions on the dimensions that are set outside the body, each of which serves one check in it."""
    lets = {statement.dim for statement in body if isinstance(statement, Let)}
    for statement in body:
        found = [condition for inner in bodies_of(statement) for condition in _needs(inner)]
        if isinstance(statement, Nest) and (check := checked_index(statement.value)):
            found = [check[0], check[1] - 1 - check[0]]
        elif isinstance(statement, For):
            found = [least for condition in found for least in _least_in(statement, condition)]
        yield from (condition for condition in found if lets.isdisjoint(dims_in(condition)))


def _least_in(loop: For, condition: Index) -> Iterator[Index]:
    """A loop that may end early says nothing by its count."""
    step = slope(condition, loop.counter)
    if step is not None and (step >= 0 or not loop.condition):
        yield substitute(condition, {loop.counter: 0 if step >= 0 else loop.count - 1})


def _without_remarks(body: Body) -> Body:
    """A loop with no source gets no remark, so that only the usual version is reported."""
    statements = (with_bodies(statement, _without_remarks) for statement in body)
    return tuple(replace(each, source=None) if isinstance(each, For) else each for each in statements)


def guard_checks(body: Body, place: Place) -> Body:
    """A nest that may have no points is skipped then, if a kernel could move a check out of its loops."""
    return tuple(_guarded(each, place.facts) if isinstance(each, Nest) else each for each in body)


def _guarded(nest: Nest, facts: Facts) -> Statement:
    checks = [
        node
        for node in postorder(nest.value)
        if isinstance(node, Gather) or (isinstance(node, Apply) and node.op in CHECKS)
    ]
    repeating = (axis for axis in nest.all_axes if any(axis not in axes_in(check) for check in checks))
    guard = [axis.extent - 1 for axis in repeating if not facts.proves(axis.extent - 1)]
    if not guard:
        return nest
    if not nest.combiner:
        return If(holds(guard), (nest,), (), nest.source)
    nothing = const(identity(nest.combiner, nest.value.dtype), nest.value.dtype)
    empty = Nest(nest.axes, nest.buffer, nest.indices, nothing, sources=nest.sources)
    return If(holds(guard), (nest,), (empty,), nest.source)


def stays_in_bounds(body: Body, facts: Facts) -> bool:
    """Whether these nests are safe wherever the facts hold, so that they may move to such a place."""
    for nest in (statement for statement in walk(body) if isinstance(statement, Nest)):
        if not facts.proves(*(axis.extent for axis in nest.all_axes)):
            return False
        for access in (nest, *nest.reads):
            known = facts.given(*access.guard) if isinstance(access, Load) else facts
            pairs = zip(access.indices, access.buffer.shape, strict=True)
            if not all(known.proves(index, size - 1 - index) for index, size in pairs):
                return False
    return True
