"""Watches the Python ints that a loop only adds to, so that they cannot wrap around unseen.

A check of each addition would read the sum so far, and so keep the loop serial. The loop instead adds up an
estimate in float64 beside the sum, and the two are compared once it has ended.
"""

import ast
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping

from doccc.frontend.numpy import overflow
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.values import (
    FLOAT,
    INT,
    Scalar,
    Value,
    element_of,
    fits,
    known_index,
    number_of,
    real_part,
)

Addition = ast.BinOp | ast.AugAssign

_SMALL_TERM = 1 << 16  # The estimate leaves these out, since it would take 2^46 of them to mislead it.
_SAFE_START = 1 << 62  # from which small terms cannot wrap around


class Total:
    """`additions` says of each whether its left operand is the total, and not the term."""

    def __init__(self, b: Builder, start: Value, additions: dict[Addition, bool]) -> None:
        self._b, self._additions = b, additions
        self._estimate = b.array((), FLOAT, lambda _: element_of(start, FLOAT))
        self._may_wrap = overflow.magnitude(start) > _SAFE_START

    def add(self, node: Addition, left: Value, right: Value) -> Value:
        """The new total, which is not checked yet."""
        combine = operator.add if isinstance(node.op, ast.Add) else operator.sub
        term = right if self._additions[node] else left
        if overflow.magnitude(term) > _SMALL_TERM:
            self._may_wrap = True
            self._b.fill(self._estimate, lambda _: combine(self._estimate.at(()), element_of(term, FLOAT)))
        if isinstance(left, int) and isinstance(right, int):
            return combine(left, right)
        first, second = known_index(left), known_index(right)
        if first is not None and second is not None and fits(combine(first, second), INT):
            return self._b.integer(combine(first, second))
        return number_of(combine(element_of(left, INT), element_of(right, INT)), INT, is_python=True)

    def check(self, end: Value) -> None:
        if self._may_wrap and isinstance(end, Scalar) and overflow.is_python_int(end):
            overflow.check_near(self._b, end, real_part(self._estimate.at(())))


def totals_in(loop: ast.For | ast.While, starts: Mapping[str, Value]) -> dict[str, dict[Addition, bool]]:
    """The Python ints that the loop adds to and uses in no other way, each with its additions.

    It may also read one that only counts, since that never wraps around.
    """
    additions: defaultdict[str, dict[Addition, bool]] = defaultdict(dict)
    own_uses: set[ast.AST] = set()
    for node in ast.walk(loop):
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name) and _adds(node):
            additions[node.target.id][node] = True
            own_uses.add(node.target)
        elif isinstance(node, ast.Assign) and len(node.targets) == 1:
            for target, value in _assignments(node.targets[0], node.value):
                if path := _path_to(target.id, value):
                    sums = (each for each in path if isinstance(each, ast.BinOp))
                    additions[target.id] |= {each: each.left in path for each in sums}
                    own_uses.update([target, *path])
    others = [node for node in ast.walk(loop) if isinstance(node, ast.Name) and node not in own_uses]
    read = {node.id for node in others}
    assigned = {node.id for node in others if not isinstance(node.ctx, ast.Load)}
    return {
        name: found
        for name, found in additions.items()
        if overflow.is_python_int(starts.get(name)) and name not in assigned
        if name not in read or _only_counts(starts[name], found)
    }


def _only_counts(start: Value, additions: dict[Addition, bool]) -> bool:
    terms = (
        node.value if isinstance(node, ast.AugAssign) else node.right if is_left else node.left
        for node, is_left in additions.items()
    )
    return overflow.magnitude(start) <= _SAFE_START and all(
        isinstance(term, ast.Constant) and isinstance(term.value, int) and term.value <= _SMALL_TERM
        for term in terms
    )


def _adds(node: Addition) -> bool:
    return isinstance(node.op, ast.Add | ast.Sub)


def _assignments(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.Name, ast.expr]]:
    if isinstance(target, ast.Name):
        yield target, value
    else:
        for pair in zip(_items(target), _items(value), strict=False):
            yield from _assignments(*pair)


def _items(node: ast.expr) -> list[ast.expr]:
    """Those of a tuple, if their positions are known."""
    items = node.elts if isinstance(node, ast.Tuple) else []
    return [] if any(isinstance(item, ast.Starred) for item in items) else items


def _path_to(name: str, value: ast.expr) -> list[ast.expr]:
    """The nodes from the value down to the variable, if the value is that variable plus some terms."""
    below: list[ast.expr] = []
    match value:
        case ast.Name() if value.id == name:
            return [value]
        case ast.BinOp(left, op, right) if _adds(value):
            below = _path_to(name, left) or (_path_to(name, right) if isinstance(op, ast.Add) else [])
        case ast.IfExp(_, then, otherwise):
            arms = _path_to(name, then), _path_to(name, otherwise)
            below = arms[0] + arms[1] if all(arms) else []
    return [value, *below] if below else []
