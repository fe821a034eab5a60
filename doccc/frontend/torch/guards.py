"""Checks the ranges of the dimensions against what `torch.export` assumed while it traced.

A guard such as `size % 2 == 0` records which way a Python branch went, so the graph is wrong wherever the
guard fails. Guards are Python expressions, and are tried along each dimension and at seeded points.
"""

import ast
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from doccc.errors import InputError
from doccc.frontend.graph import Graph, Tensor
from doccc.frontend.sizes import require_equal
from doccc.ir.addressing import dims_in, evaluate
from doccc.ir.index import Atom, Dim, Index

_SIZE = re.compile(r"\bL((?:\[[^\]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")
_LONGEST_SWEEP = 2048
_SEEDED_POINTS = 256
# Tracing assumes that a size is at least this, but its result holds for smaller ones as well.
SMALLEST_TRACED = 2


class _Guard(NamedTuple):
    text: str
    formula: ast.expr  # over a list called `sizes`
    sizes: list[Index]


def check_guards(graph: Graph, guards: Sequence[str], inputs: Mapping[str, Tensor]) -> None:
    """`inputs` go by the names of their placeholders."""
    parsed = []
    for text in dict.fromkeys(guards):
        places = [
            (re.sub(r"\W+", "_", path).strip("_").lower(), int(axis)) for path, axis in _SIZE.findall(text)
        ]
        if not places or "L[" in _SIZE.sub("", text):
            continue  # It is about strides, which doccc chooses itself.
        if all(name in inputs for name, _ in places):
            formula = _SIZE.sub("sizes[{}]", text).format(*range(len(places)))
            parsed.append(
                _Guard(text, ast.parse(formula, mode="eval").body, [inputs[n].shape[a] for n, a in places])
            )
        else:
            graph.remark(f"torch.export assumed that {text}, which could not be checked")
    for guard in parsed:
        if (sizes := _counterexample(guard)) is not None:
            complaint = f"torch.export assumed that {guard.text}, which fails at the sizes {sizes}"
            complaint += "; narrow the --dim ranges"
            # Two guards that bound each other's sides say that those are equal.
            bounds = [sides for other in parsed for sides in _ordered_sides(other)]
            for a, b in _ordered_sides(guard):
                if any(a - b == d - c for c, d in bounds):
                    require_equal(a, b, complaint)
            raise InputError(complaint)


def _function(formula: ast.expr) -> Callable[[Sequence[Index]], Any]:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    function: Callable[[Sequence[Index]], Any] = eval(
        f"lambda sizes: {ast.unparse(formula)}", {**SYMPY_INTERP, "math": math}
    )
    return function


def _ordered_sides(guard: _Guard) -> list[tuple[Index, Index]]:
    """The pairs (a, b) for which the guard says a <= b, if it compares two polynomials."""
    plain = (ast.Compare, ast.cmpop, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.UnaryOp, ast.USub)
    operands = (ast.Subscript, ast.Name, ast.Load, ast.Constant)
    match guard.formula:
        case ast.Compare(left=left, ops=[op], comparators=[right]):
            if all(isinstance(node, plain + operands) for node in ast.walk(guard.formula)):
                a, b = _function(left)(guard.sizes), _function(right)(guard.sizes)
                return {ast.LtE: [(a, b)], ast.GtE: [(b, a)], ast.Eq: [(a, b), (b, a)]}.get(type(op), [])
    return []


def _counterexample(guard: _Guard) -> list[int] | None:
    holds = _function(guard.formula)
    points = _points(dims_in(*guard.sizes))
    rows = np.transpose(np.broadcast_arrays(*(np.atleast_1d(evaluate(size, points)) for size in guard.sizes)))
    return next((row for row in rows.tolist() if min(row) >= SMALLEST_TRACED and not holds(row)), None)


def _points(dims: Sequence[Dim]) -> dict[Atom, Any]:
    """Columns of values: each dimension from its low end with the others at their highest, then at random."""
    generator = np.random.default_rng(0)
    lows, highs = [min(max(dim.low, SMALLEST_TRACED), dim.high) for dim in dims], [dim.high for dim in dims]
    rows = [
        [*highs[:number], value, *highs[number + 1 :]]
        for number, (low, high) in enumerate(zip(lows, highs, strict=True))
        for value in range(low, high + 1)[:_LONGEST_SWEEP]
    ]
    if dims:
        rows += generator.integers(lows, highs, (_SEEDED_POINTS, len(dims)), endpoint=True).tolist()
    return dict(zip(dims, np.transpose(rows), strict=True))
