"""Merges the constant terms of a sum of contractions' results.

(a + bias_a) + (b + bias_b)  ->  a + b + shift

The other terms keep their brackets. A constant leaves its place only if both of these hold:

- It is added to a value that is rounded already (`Exactness`), so the model errs there by as much as the
  constant's last bit. In `x - mean` and `mask * 1e9 - 1e9` it does not.
- It is of moderate size. A huge one is a mask, or is meant to round.

Sums that hold no contraction's result stay as they are.
"""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import NamedTuple

from doccc.ir.addressing import volume
from doccc.ir.expr import Apply, Expr, apply
from doccc.ir.index import upper
from doccc.ir.kinds import as_sum_of_products, is_constant
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.traversal import accesses, axes_in, postorder, replace_nodes
from doccc.passes.algebra.affine import users_in
from doccc.passes.algebra.graph import Graph


class _Sum(NamedTuple):
    """`rest` plus the `moved` constants. `terms` are all the summands as the model has them."""

    rest: Expr
    moved: tuple[Expr, ...]
    terms: tuple[Expr, ...]


def merge_shifts(graph: Graph, nest: Nest) -> None:
    results = {read for read in nest.reads if (made := graph.producer(read)) and as_sum_of_products(made)}
    if not results:
        return
    users, rounded = users_in(nest.value), graph.exactness.rounded_parts(nest.value)
    partial: dict[Expr, _Sum] = {}
    merged: dict[Expr, Expr] = {}

    def opened(term: Expr) -> _Sum:
        return partial.get(term) or _Sum(replace_nodes(term, merged), (), (term,))

    for node in postorder(nest.value):
        if not (isinstance(node, Apply) and _is_sum(node)) or is_constant(node):
            continue
        found = _joined(graph, node, opened(node.arguments[0]), opened(node.arguments[1]), rounded)
        if _is_partial(node, users):
            partial[node] = found
        elif not results.isdisjoint(found.terms) and (shift := _shift(graph, nest, found)):
            merged[node] = found.rest + shift
    if merged:
        graph.update(replace(nest, value=replace_nodes(nest.value, merged)))
        graph.remark(nest, "merged the constant terms of a sum")


def _is_sum(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op in (Op.ADD, Op.SUB)


def _is_partial(node: Expr, users: Mapping[Expr, list[Expr]]) -> bool:
    return len(users[node]) == 1 and _is_sum(users[node][0])


def _joined(graph: Graph, node: Apply, left: _Sum, right: _Sum, rounded: Set[Expr]) -> _Sum:
    """The sum or difference `node` of `left` and `right`, less either if it is a constant that may move."""
    first, second = node.arguments

    def signed(term: Expr) -> Expr:
        return -term if node.op is Op.SUB else term

    moved, terms = (*left.moved, *map(signed, right.moved)), left.terms + right.terms
    if first in rounded and graph.constants.may_move(second):
        return _Sum(left.rest, (*moved, signed(second)), terms)
    if second in rounded and graph.constants.may_move(first):
        return _Sum(signed(right.rest), (*moved, first), terms)
    return _Sum(apply(node.op, left.rest, right.rest), moved, terms)


def _shift(graph: Graph, nest: Nest, found: _Sum) -> Expr | None:
    """The moved constants as one, if there are several and their table is no larger than one of theirs."""
    if len(found.moved) < 2:
        if sum(map(is_constant, found.terms)) >= 2:
            reason = "one is huge, or may cancel a large mean exactly"
            graph.refuse(nest, "constant terms of a sum not merged", reason)
        return None
    offset = sum(found.moved[1:], start=found.moved[0])
    largest = max((upper(access.buffer.size) for access in accesses(offset)), default=1)
    return graph.constants.shift(nest.all_axes, offset) if upper(volume(axes_in(offset))) <= largest else None
