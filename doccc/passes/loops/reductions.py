"""Finds the stores that combine a term with what their element holds, as `c[i] += a[i, k] * b[k]` does.

While a loop is raised, such a store is a nest that `accumulates`. Afterwards it is a plain reduction into a
temporary, and a map that combines the two.
"""

import itertools
from collections.abc import Iterator, Set
from dataclasses import replace
from functools import partial, reduce

from doccc.analysis.liveness import fills, reads_of
from doccc.ir.addressing import extents, volume
from doccc.ir.expr import Apply, Expr, Load, apply, const, holds, load, where
from doccc.ir.fourier import as_fourier
from doccc.ir.imperative import Body, Statement, walk
from doccc.ir.index import Axis, Dim, upper
from doccc.ir.kinds import as_contraction
from doccc.ir.nests import Nest, merged_sources
from doccc.ir.operations import Op, identity
from doccc.ir.transform import inlined, reindex, result_of
from doccc.ir.traversal import postorder, rewrite, substitute_axes
from doccc.passes.loops.rewriting import Fresh, follows

_COMBINERS = (Op.ADD, Op.MUL, Op.MAX, Op.MIN)
_FEW_TERMS = 4
_DEEP_PRODUCT = 128  # and as wide, for half of its arithmetic to outweigh a pass over its result


def split_term(value: Expr, old: Expr) -> tuple[Op, Expr] | None:
    """The combiner and the term, if `value` combines one with `old`."""
    if not isinstance(value, Apply) or old not in postorder(value):
        return None
    if value.op is Op.WHERE:
        return _running_extreme(value, old) or _conditional_term(value, old)
    if value.op is Op.SUB:
        first, second = value.arguments
        return split_term(Apply(Op.ADD, (first, -second), value.dtype), old)
    if value.op not in _COMBINERS:
        return None
    for own, rest in (value.arguments, value.arguments[::-1]):
        if own is old:
            return value.op, rest
        if old in postorder(own):
            found = split_term(own, old)
            return (value.op, apply(value.op, found[1], rest)) if found and found[0] is value.op else None
    return None


def _running_extreme(choice: Apply, old: Expr) -> tuple[Op, Expr] | None:
    """`if x > best: best = x` passes over a NaN, which the IR's maximum would keep."""
    test, chosen, otherwise = choice.arguments
    is_comparison = isinstance(test, Apply) and test.op in (Op.LT, Op.LE)
    if not (is_comparison and set(test.operands) == {chosen, otherwise} and old in test.operands):
        return None
    combiner = Op.MAX if chosen is test.operands[1] else Op.MIN
    if not old.dtype.is_float:
        return combiner, chosen if otherwise is old else otherwise
    term = where(apply(Op.EQ, chosen, chosen), chosen, identity(combiner, old.dtype))
    return (combiner, term) if otherwise is old else None


def _conditional_term(choice: Apply, old: Expr) -> tuple[Op, Expr] | None:
    test, *arms = choice.arguments
    found = [split_term(arm, old) for arm in arms]
    combiners = {each[0] for each in found if each}
    if len(combiners) != 1 or any(not each and arm is not old for each, arm in zip(found, arms, strict=True)):
        return None
    (combiner,) = combiners
    neutral = const(identity(combiner, old.dtype), old.dtype)
    return combiner, where(test, *(each[1] if each else neutral for each in found))


def as_accumulation(nest: Nest) -> Nest | None:
    """Not for a narrow float, which rounds after each term."""
    if nest.accumulates:
        return nest
    is_plain = not (nest.combiner or nest.update) and nest.buffer.dtype is nest.value.dtype
    found = split_term(nest.value, result_of(nest)) if is_plain else None
    return replace(nest, value=found[1], combiner=found[0], accumulates=True) if found else None


def with_joined_sums(body: Body, counter: Dim, private: Set[str]) -> Body:
    """A reduction whose result is only accumulated along the loop becomes a part of that accumulation."""
    result: list[Statement] = []
    for statement in body:
        inner = result[-1] if result else None
        if isinstance(inner, Nest) and isinstance(statement, Nest) and inner.buffer.name in private:
            uses = sum(read.buffer.name == inner.buffer.name for s in walk(body) for read in reads_of(s))
            is_along_loop = uses == 1 and not follows(statement.indices, counter)
            if (
                is_along_loop
                and statement.buffer.name not in private
                and (joined := _joined(inner, statement))
            ):
                result[-1] = joined
                continue
        result.append(statement)
    return tuple(result)


def _joined(inner: Nest, store: Nest) -> Nest | None:
    outer = as_accumulation(store)
    if not (outer and inner.combiner is outer.combiner and inner.indices == inner.axes and fills(inner)):
        return None
    is_negated = outer.combiner is Op.ADD and _negated(outer.value) is not None
    result = _negated(outer.value) if is_negated else outer.value
    if not (isinstance(result, Load) and result.buffer.name == inner.buffer.name) or result.guard:
        return None
    if inner.accumulates or volume(inner.axes) != volume(outer.axes):
        return None
    over = tuple(Axis(f"joined{n}", axis.extent) for n, axis in enumerate(inner.over))
    term = inlined(reindex(inner, dict(zip(inner.over, over, strict=True)), inner.axes, over), result)
    return replace(
        outer, value=-term if is_negated else term, over=over, sources=merged_sources((inner, outer))
    )


def _negated(value: Expr) -> Expr | None:
    return value.arguments[0] if isinstance(value, Apply) and value.op is Op.NEG else None


def spelled_out(statement: Statement, fresh: Fresh) -> Iterator[Statement]:
    """Without `accumulates`. A sum of negated terms is subtracted, so that it stays a sum of products."""
    if not (isinstance(statement, Nest) and statement.accumulates and statement.combiner):
        yield statement
        return
    positive = _negated(statement.value) if statement.combiner is Op.ADD else None
    buffer = fresh.buffer("total", extents(statement.axes), statement.value.dtype)
    total = replace(
        statement, buffer=buffer, indices=statement.axes, value=positive or statement.value, accumulates=False
    )
    yield total
    value = apply(Op.SUB if positive else statement.combiner, result_of(statement), result_of(total))
    yield Nest(statement.axes, statement.buffer, statement.indices, value, sources=statement.sources)


def matrix_products(nest: Nest) -> list[Nest] | None:
    """If the nest sums only products that each have rows and columns, a nest for each of them."""
    value = nest.value
    if nest.combiner is Op.ADD and isinstance(value, Apply) and value.op is Op.ADD:
        first, second = (matrix_products(replace(nest, value=term)) for term in value.arguments)
        return first + second if first and second else None
    found = as_contraction(nest)
    return [nest] if found and found.rows else None


def without_start(nest: Nest) -> Nest:
    """Drops the infinity that a running maximum or minimum has started from."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, Apply) and node.op in (Op.MAX, Op.MIN):
            start = const(identity(node.op, node.dtype), node.dtype)
            return (
                next((x for x in node.arguments if x is not start), start)
                if start in node.arguments
                else node
            )
        return node

    return replace(nest, value=rewrite(nest.value, rule))


def unrolled(nest: Nest, most_terms: int = _FEW_TERMS) -> Nest:
    """A reduction over a few coordinates as a map, which can then be a part of its reader."""
    count = volume(nest.over)
    if not (nest.combiner and isinstance(count, int) and 0 < count <= most_terms) or as_fourier(nest):
        return nest
    if nest.multiplies_bytes or matrix_products(nest):
        return nest
    points = itertools.product(*(range(upper(axis.extent)) for axis in nest.over))
    terms = (substitute_axes(nest.value, dict(zip(nest.over, point, strict=True))) for point in points)
    return replace(
        nest, value=reduce(partial(apply, nest.combiner), terms), over=(), combiner=None, allows_tf32=False
    )


def mirrored(nest: Nest, fresh: Fresh) -> list[Nest]:
    """A symmetric product, such as `a.T @ a`, as its lower triangle and a map that reads only that."""
    product = as_contraction(nest)
    if not product or len(nest.axes) != 2 or upper(volume(nest.over)) < _DEEP_PRODUCT:
        return [nest]
    i, j = nest.axes
    if i.extent != j.extent or upper(i.extent) < _DEEP_PRODUCT or nest.multiplies_bytes:
        return [nest]
    if substitute_axes(product.left, {i: j, j: i}) is not product.right:
        return [nest]
    lower = fresh.buffer("lower", extents(nest.axes), nest.value.dtype)
    value = where(holds([i - j]), load(lower, (i, j), [i - j]), load(lower, (j, i), [j - i]))
    whole = Nest(nest.axes, nest.buffer, nest.indices, value, sources=nest.sources)
    return [replace(nest, buffer=lower, indices=nest.axes), whole]


def apart(nest: Nest, fresh: Fresh) -> Iterator[Nest]:
    """A sum of several matrix products, as one contraction for each and a map that adds them."""
    products = matrix_products(nest) or []
    if len(products) < 2:
        yield nest
        return
    shape, dtype = extents(nest.axes), nest.value.dtype
    parts = [
        replace(part, buffer=fresh.buffer("product", shape, dtype), indices=nest.axes) for part in products
    ]
    yield from parts
    first, *others = map(result_of, parts)
    yield Nest(nest.axes, nest.buffer, nest.indices, sum(others, first), sources=nest.sources)
