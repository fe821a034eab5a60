"""Python's arithmetic on sizes, which an exported graph records where they are dynamic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from doccc.frontend.found_sizes import known_or_scalars, sizes_in
from doccc.frontend.graph import Graph, Tensor, combine, pointwise
from doccc.frontend.ops import scalar, views
from doccc.frontend.sizes import require
from doccc.frontend.torch.call import tensor_of
from doccc.ir.expr import Expr, holds
from doccc.ir.index import Index, Symbolic, maximum, minimum, product
from doccc.ir.operations import Op
from doccc.ir.types import DType

_ON_SIZES: dict[str, Callable[..., Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "sym_max": maximum,
    "sym_min": minimum,
}
_ON_NUMBERS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": scalar.absolute,
    "truediv": operator.truediv,
    "floordiv": scalar.floor_divide,
    "mod": scalar.modulo,
    "pow": scalar.power,
    "_sym_sqrt": scalar.sqrt,
    "sym_max": scalar.larger,
    "sym_min": scalar.smaller,
}
COMPARISONS: dict[str, Callable[..., Expr]] = {
    "eq": scalar.equal,
    "ne": scalar.not_equal,
    "lt": scalar.less,
    "le": scalar.less_equal,
    "gt": scalar.greater,
    "ge": scalar.greater_equal,
}
_ON_TRUTHS = {"and_": Op.AND, "or_": Op.OR, "sym_not": Op.NOT}
_TO_SIZES = {"ceil": Op.CEIL, "floor": Op.FLOOR, "trunc": Op.TRUNC, "sym_int": Op.TRUNC}


def size_arithmetic(graph: Graph, name: str, arguments: Sequence[Any]) -> Index | Tensor:
    """A size is an index. A float, or a number taken from the data, is a tensor of rank 0."""
    match name, arguments:
        case "sym_size.int", [x, axis]:
            return x.shape[axis]  # type: ignore[no-any-return]
        case "sym_numel", [x]:
            return product(x.shape)
        case "item" | "_local_scalar_dense", [x]:
            number = views.reshape(x, ())
            sizes = graph.sizes(number) if x.dtype.is_integer else None
            return sizes[0] if sizes else number.to(DType.F64 if x.dtype.is_float else DType.I64)
        case "pow", [int() | Symbolic() as base, int(exponent)] if exponent >= 0:
            return product([base] * exponent)
    if name in _ON_SIZES and all(isinstance(argument, int | Symbolic) for argument in arguments):
        return _ON_SIZES[name](*arguments)
    if name in COMPARISONS and all(isinstance(argument, int | Symbolic) for argument in arguments):
        return graph.map((), lambda _: _compared_sizes(name, *arguments), DType.BOOL)
    are_whole = not any(
        isinstance(x, float) or (isinstance(x, Tensor) and x.dtype.is_float) for x in arguments
    )
    dtype = DType.I64 if are_whole and name in {*_ON_SIZES, *COMPARISONS, "abs"} else DType.F64
    numbers = [tensor_of(graph, x, dtype) for x in arguments]
    if name in _ON_TRUTHS:
        return combine(_ON_TRUTHS[name], *(x.to(DType.BOOL) for x in numbers))
    if name == "sym_float":
        return numbers[0]
    if function := COMPARISONS.get(name) or _ON_NUMBERS.get(name):
        return pointwise(function, *numbers)
    require(name in _TO_SIZES, "it is not supported on these Python numbers")
    return known_or_scalars(combine(_TO_SIZES[name], *numbers).to(DType.I64))[0]


def with_found_sizes(value: Any, argument: Any, formal: Any) -> Any:
    """An operand with a size for each number from the data that stands where its schema has an integer."""
    if isinstance(argument, list | tuple):
        return [with_found_sizes(*pair, formal) for pair in zip(value, argument, strict=True)]
    if isinstance(value, Tensor) and "int" in str(formal.type):
        return sizes_in(value, most_of(argument.meta["val"]))[0]
    return value


def most_of(size: Any) -> int | None:
    """The bound that the model's assertions, such as `torch._check`, put on one of PyTorch's sizes."""
    if isinstance(size, int):
        return size
    most = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(most) if most.is_Integer and most < 1 << 31 else None


def _compared_sizes(comparison: str, a: Index, b: Index) -> Expr:
    """A constant wherever the ranges of the sizes decide it."""
    if comparison == "ne":
        return scalar.invert(_compared_sizes("eq", a, b))
    margins = {"eq": [a - b, b - a], "lt": [b - a - 1], "le": [b - a], "gt": [a - b - 1], "ge": [a - b]}
    return holds(margins[comparison])
