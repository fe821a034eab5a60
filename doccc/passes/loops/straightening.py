"""Turns a loop's body into straight-line nests, so that the loop can be raised.

A branch becomes a choice between values, which computes both of its arms. An index from data becomes a gather
or a scatter. Both cost more than the loop as written, unless the loop is then raised.
"""

from dataclasses import replace

from doccc.analysis.dependence import target_of
from doccc.analysis.liveness import Place, dims_used, live_before, names_read
from doccc.ir.addressing import dims_in
from doccc.ir.expr import Apply, Expr, Gather, Load, apply, index_value, update, where
from doccc.ir.imperative import Body, If, Let, Statement, assign
from doccc.ir.index import Atom, Dim, Index, terms_of
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import map_loads, may_fault, result_of
from doccc.ir.types import DType
from doccc.passes.loops.indices import checked_index, stays_in_bounds
from doccc.passes.loops.rewriting import Fresh


def straightened(body: Body, place: Place, fresh: Fresh) -> Body | None:
    """From the end, so that what follows each statement is nests already."""
    nests: list[Nest] = []
    for statement, at in reversed(list(zip(body, place.of_each(body), strict=True))):
        if isinstance(statement, Nest):
            nests.insert(0, statement)
        elif isinstance(statement, If) and (choices := _as_choices(statement, at, fresh)):
            nests[:0] = choices
        elif isinstance(statement, Let) and (gathering := _with_gathers(statement, nests, fresh)):
            nests = gathering
        else:
            return None
    return tuple(nests)


def _as_choices(branch: If, place: Place, fresh: Fresh) -> list[Nest] | None:
    taken = fresh.buffer("taken", (), DType.BOOL)
    nests = [assign(taken, branch.condition, branch.source)]
    defined = set(live_before([branch], place.live))
    for arm, is_then in ((branch.then, True), (branch.otherwise, False)):
        straight = straightened(arm, place, fresh)
        if straight is None or not stays_in_bounds(straight, place.facts):
            return None
        needed_later = live_before(branch.otherwise, place.live) | place.live if is_then else place.live
        kept = defined & needed_later  # the values that must survive if this arm is not taken
        for nest in straight:
            assert isinstance(nest, Nest)
            if excused := _excused_check(nest, apply(Op.NOT, taken[()]) if is_then else taken[()]):
                nest = excused
            elif not _is_harmless(nest):
                return None
            if nest.buffer.name in kept and not (is_then and _also_stores(branch.otherwise, nest)):
                old = result_of(nest)
                value = where(taken[()], nest.value, old) if is_then else where(taken[()], old, nest.value)
                nest = replace(nest, value=value)
            nests.append(nest)
            defined.add(nest.buffer.name)
    return nests


def _excused_check(nest: Nest, is_skipped: Expr) -> Nest | None:
    """The check of a condition, which also passes where the source would skip it."""
    match nest.value:
        case Apply(Op.CHECK, (condition,)) if _is_harmless(replace(nest, value=condition)):
            return replace(nest, value=apply(Op.CHECK, apply(Op.OR, condition, is_skipped)))
    return None


def _also_stores(arm: Body, store: Nest) -> bool:
    """Whether the arm replaces the same elements, whatever they hold."""
    nests = (statement for statement in arm if isinstance(statement, Nest) and not statement.guard)
    is_same = (result_of(nest) is result_of(store) and nest.axes == store.axes for nest in nests)
    return any(is_same) and store.buffer.name not in names_read(arm)


def _is_harmless(statement: Statement) -> bool:
    """Whether it may run where the source would skip it."""
    return isinstance(statement, Nest) and not (statement.combiner or statement.guard or may_fault(statement))


def _with_gathers(let: Let, rest: list[Nest], fresh: Fresh) -> list[Nest] | None:
    """A gather checks its own position, which takes the place of the index's check."""
    dim, value = let.dim, let.value
    checks = {nest: found[1] for nest in rest if (found := checked_index(nest.value)) and found[0] is dim}
    if len(set(checks.values())) == 1:
        (limit,) = set(checks.values())
        atom, wrapped = dim % limit, where(apply(Op.LT, value, 0), value + index_value(limit), value)
    elif dim.low == 0 and not checks:
        atom, limit, wrapped = dim, dim.high + 1, apply(Op.MIN, apply(Op.MAX, value, 0), dim.high)
    else:
        return None
    position = fresh.buffer("position", (), DType.I64)
    users = [nest for nest in rest if nest not in checks]
    if not isinstance(atom, Atom) or dim not in dims_used(users):
        return None
    nests = [_gathering(nest, dim, atom, limit, position[()]) for nest in users]
    return None if dim in dims_used(nests) else [assign(position, wrapped, let.source), *nests]


def _gathering(nest: Nest, dim: Dim, atom: Atom, limit: Index, position: Expr) -> Nest:
    def gathered(element: Load) -> Load | Gather:
        for dimension, index in enumerate(element.indices):
            step = terms_of(index).get((atom,), 0)
            if step > 0 and not element.guard:
                indices = (
                    *element.indices[:dimension],
                    index - step * atom,
                    *element.indices[dimension + 1 :],
                )
                return Gather(element.buffer, indices, dimension, step, limit, position)
        return element

    nest = map_loads(nest, gathered)
    target = target_of(nest)
    if nest.combiner or not isinstance(target, Load) or dim not in dims_in(*nest.indices):
        return nest
    old = gathered(target)
    return (
        replace(nest, indices=old.indices, value=update(old, nest.value)) if isinstance(old, Gather) else nest
    )
