"""Integer functions of the named dimensions, as a library stores them."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Formula: TypeAlias = int | str | list[Any]
"""A number, the name of a dimension, or an operation's name followed by its operands."""

_OPERATIONS: dict[str, Callable[..., int]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}


def value_of(formula: Formula, dims: Mapping[str, int]) -> int:
    if isinstance(formula, list):
        name, *operands = formula
        return _OPERATIONS[name](*(value_of(operand, dims) for operand in operands))
    return dims[formula] if isinstance(formula, str) else formula


def dims_in(formula: Formula) -> set[str]:
    if isinstance(formula, list):
        return set().union(*map(dims_in, formula[1:]))
    return {formula} if isinstance(formula, str) else set()
