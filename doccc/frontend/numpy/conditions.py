"""Traces the expressions that evaluate only a part of themselves: `x if c else y`, `and` and `or`."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.elementwise import chosen, negated, truth_of
from doccc.frontend.numpy.frames import Flow
from doccc.frontend.numpy.liveness import locals_of
from doccc.frontend.numpy.slots import common_type
from doccc.frontend.numpy.values import (
    BOOL,
    UNKNOWN,
    Value,
    element_of,
    is_number,
    is_python_number,
    number_of,
)
from doccc.frontend.ops import scalar
from doccc.ir.expr import Const, Expr, Holds, holds
from doccc.ir.types import DType

_CHOSEN = "(chosen)"


def truth(b: Builder, value: Value) -> Expr:
    """Of a value that has been reported as an error, it is open, so that both arms are traced."""
    return b.graph.buffer((), DType.BOOL)[()] if value is UNKNOWN else truth_of(b, value)


def choose(flow: Flow, condition: Expr, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    """Each arm is evaluated only where it is chosen. Two that are plain arithmetic need no branch."""
    if isinstance(condition, Const):
        return then() if condition.value else otherwise()
    start, variables = flow.b.place, flow.frame.variables
    position, values, is_plain = len(start.statements), [], []

    def arm(evaluate: Callable[[], Value]) -> None:
        place, value = flow.b.place, evaluate()
        values.append(value)
        is_plain.append(is_number(value) and not place.statements and flow.frame.variables == variables)
        flow.frame.variables[_CHOSEN] = value

    live = locals_of(flow.frame.closure.definition.node) | {_CHOSEN}
    flow.branch(condition, partial(arm, then), partial(arm, otherwise), live)
    if is_plain != [True, True]:
        return flow.frame.variables.pop(_CHOSEN)
    del start.statements[position:]
    flow.b.place, flow.frame.variables = start, variables
    dtype = common_type(values)
    element = chosen(condition, *(element_of(value, dtype) for value in values))
    return number_of(element, dtype, all(map(is_python_number, values)))


def short_circuit(flow: Flow, is_and: bool, tests: Sequence[Callable[[], Expr]]) -> Expr:
    """The result is an `and` or an `or` of the tests, so it gives the facts that they do."""
    first, *others = tests
    left = first()
    if not others or (isinstance(left, Const) and bool(left.value) != is_and):
        return left
    if isinstance(left, Const):
        return short_circuit(flow, is_and, others)
    found: list[Expr] = []

    def rest() -> Value:
        place = flow.b.place
        right = short_circuit(flow, is_and, others)
        found.extend([] if place.statements else [right])
        return number_of(right, BOOL)

    value = choose(flow, left if is_and else negated(left), rest, lambda: np.bool_(not is_and))
    right = found[0] if found else truth(flow.b, value)
    if isinstance(right, Const):
        return left if bool(right.value) == is_and else right
    if is_and and isinstance(left, Holds) and isinstance(right, Holds):
        return holds(left.guard + right.guard)
    return scalar.both(left, right) if is_and else scalar.either(left, right)
