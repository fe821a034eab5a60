"""Merges the constant terms of a sum of contractions' results.

(a + bias_a) + (b + bias_b)  ->  a + b + shift

Other sums keep their order, since a model may count on how they round.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from doccc.ir.addressing import volume
from doccc.ir.expr import Apply, Expr, const
from doccc.ir.index import upper
from doccc.ir.operations import Op
from doccc.ir.program import Nest
from doccc.ir.traversal import accesses, axes_in, postorder, replace_nodes
from doccc.passes.algebra.affine import users_in
from doccc.passes.algebra.graph import Graph
from doccc.passes.classify import as_sum_of_products, is_constant

_Term: TypeAlias = tuple[Expr, bool]
"""A summand, and whether it is subtracted."""


def merge_shifts(graph: Graph, nest: Nest) -> None:
    sums = {read for read in nest.reads if (made := graph.producer(read)) and as_sum_of_products(made)}
    if not sums:
        return
    users = users_in(nest.value)
    merged: dict[Expr, Expr] = {}
    for node in postorder(nest.value):
        if _is_sum(node) and not _is_partial(node, users):
            terms = _terms(node, users)
            if any(term in sums for term, _ in terms) and (shorter := _merged(graph, nest, terms, merged)):
                merged[node] = shorter
    if merged:
        graph.update(replace(nest, value=replace_nodes(nest.value, merged)))
        graph.remark(nest, "merged the constant terms of a sum")


def _is_sum(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op in (Op.ADD, Op.SUB)


def _is_partial(node: Expr, users: Mapping[Expr, list[Expr]]) -> bool:
    return _is_sum(node) and len(users[node]) == 1 and _is_sum(users[node][0])


def _terms(root: Expr, users: Mapping[Expr, list[Expr]]) -> list[_Term]:
    terms, stack = [], [(root, False)]
    while stack:
        node, is_negated = stack.pop()
        if isinstance(node, Apply) and (node is root or _is_partial(node, users)):
            stack += [(node.arguments[1], is_negated != (node.op is Op.SUB)), (node.arguments[0], is_negated)]
        else:
            terms.append((node, is_negated))
    return terms


def _merged(graph: Graph, nest: Nest, terms: Sequence[_Term], inner: Mapping[Expr, Expr]) -> Expr | None:
    known = [term for term in terms if is_constant(term[0])]
    if len(known) < 2:
        return None
    offset = _sum(known)
    largest = max((upper(access.buffer.size) for access in accesses(offset)), default=1)
    shift = (
        graph.constants.shift(nest.all_axes, offset) if upper(volume(axes_in(offset))) <= largest else None
    )
    data = [(replace_nodes(term, inner), is_negated) for term, is_negated in terms if not is_constant(term)]
    return _sum(data) + shift if shift else None


def _sum(terms: Sequence[_Term]) -> Expr:
    result: Expr = const(0, terms[0][0].dtype)
    for term, is_negated in sorted(terms, key=lambda term: term[1]):
        result = result - term if is_negated else result + term
    return result
