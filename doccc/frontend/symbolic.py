"""Evaluates small tensors whose elements depend on named dimensions: a model's own shape arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Protocol

from doccc.frontend.rounded_sizes import rounded_size
from doccc.frontend.sizes import equal
from doccc.ir.addressing import extents, ravel
from doccc.ir.expr import (
    Apply,
    Const,
    Expr,
    Gather,
    IndexValue,
    Load,
    Update,
    apply,
    cast,
    const,
    index_value,
    where,
)
from doccc.ir.index import Axis, Index, bounds, ceil_div, is_nonnegative, maximum, minimum, upper
from doccc.ir.kinds import Rows, as_rows
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.primitives import SCANS_BY_COMBINER
from doccc.ir.traversal import rewrite, substitute_axes, with_operands
from doccc.ir.types import Array, DType

MOST_POINTS = 256
_EXACT_IN_FLOAT = 1 << 24


class Elements(Protocol):
    """A tensor's elements, by their addresses."""

    def __getitem__(self, address: int, /) -> Expr: ...


def elements(nest: Nest, arrays: Mapping[str, Array], found: Mapping[str, Elements]) -> list[Expr] | None:
    """What `nest` writes, in row-major order, from the `arrays` and the elements `found` before."""
    sizes = [size for size in extents(nest.all_axes) if isinstance(size, int)]
    if len(sizes) < len(nest.all_axes) or math.prod(sizes) > MOST_POINTS:
        return None

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Load | Gather):
            return _simplified(node)
        if (address := _known_address(node)) is None:
            return node
        if node.buffer.name in arrays:
            return const(arrays[node.buffer.name].flat[address], node.buffer.dtype)
        return found[node.buffer.name][address]

    if primitive := as_rows(nest):
        return _running_totals(primitive, found.get(primitive.operand.buffer.name))

    points = [dict(zip(nest.all_axes, p, strict=True)) for p in itertools.product(*map(range, sizes))]
    if nest.update:
        return _updated(nest.update, points, rule)
    values = [rewrite(substitute_axes(nest.value, point), rule) for point in points]
    if nest.combiner:
        combined, count = partial(apply, nest.combiner), math.prod(sizes[len(nest.axes) :])
        runs = [values[start : start + count] for start in range(0, len(values), count)]
        values = [reduce(lambda a, b: _simplified(combined(a, b)), run) for run in runs]
    return [cast(value, nest.buffer.dtype) for value in values]


def _running_totals(rows: Rows, operand: Elements | None) -> list[Expr] | None:
    """A scan of integers, such as the offsets of parts with given sizes. No other primitive is worked out."""
    combiner = next((op for op, function in SCANS_BY_COMBINER.items() if function is rows.function), None)
    if not (combiner and operand and rows.operand.dtype.is_integer):
        return None
    totals = [operand[address] for address in range(upper(rows.operand.buffer.size))]
    inner, length = upper(rows.inner), upper(rows.length)
    for address in range(len(totals)):
        if address // inner % length:
            totals[address] = _simplified(apply(combiner, totals[address - inner], totals[address]))
    return totals


def _known_address(access: Load | Gather) -> int | None:
    point = list(access.indices)
    if isinstance(access, Gather):
        if not (isinstance(access.position, Const) and 0 <= access.position.value < upper(access.limit)):
            return None
        point[access.dimension] += int(access.position.value) * access.step
    elif access.guard:
        return None
    address = ravel(point, access.buffer.shape)
    return address if isinstance(address, int) else None


def _updated(
    stores: Update, points: Iterable[Mapping[Axis, Index]], rule: Callable[[Expr], Expr]
) -> list[Expr] | None:
    """The destination's elements after the stores. `rule` works out one node of an element."""
    if not stores.old or not isinstance(size := stores.old.buffer.size, int) or size > MOST_POINTS:
        return None
    flat = replace(stores.old.buffer, shape=(size,))
    values = [rule(flat[address]) for address in range(size)]
    for point in points:
        old, new, mask = (substitute_axes(part, point) for part in (stores.old, stores.new, stores.mask))
        old = with_operands(old, (rewrite(position, rule) for position in old.operands))
        assert isinstance(old, Load | Gather)
        if (address := _known_address(old)) is None:
            return None
        new = rewrite(new, rule)
        new = _simplified(apply(stores.combiner, values[address], new)) if stores.combiner else new
        values[address] = where(rewrite(mask, rule), cast(new, flat.dtype), values[address])
    return values


def as_indices(values: Iterable[Expr]) -> list[Index] | None:
    indices = [_integer(value) for value in values]
    return None if None in indices else [index for index in indices if index is not None]


def _integer(value: Expr) -> Index | None:
    ratio = _ratio(value)
    return ratio[0] if ratio and ratio[1] == 1 else None


def _ratio(value: Expr) -> tuple[Index, int] | None:
    """The exact value, as a numerator and a power of two. Exporters scale sizes in floating point."""
    match value:
        case IndexValue(index=index):
            return index, 1
        case Const(value=number) if math.isfinite(number):
            return number.as_integer_ratio()
        case Apply(op=Op.CAST, arguments=(IndexValue(index=index),)):
            return (index, 1) if _fits(index, value.dtype) else None
        case Apply(op=Op.MUL, arguments=(a, b)) if (x := _ratio(a)) and (y := _ratio(b)):
            return (x[0] * y[0], x[1] * y[1]) if _fits(x[0] * y[0], value.dtype) else None
        case Apply(op=Op.DIV, arguments=(a, Const(value=number))) if value.dtype.is_float:
            is_power = math.frexp(number)[0] == 0.5
            return _ratio(a * (1 / number)) if is_power else None
    return None


def _fits(index: Index, dtype: DType) -> bool:
    low, high = (-_EXACT_IN_FLOAT, _EXACT_IN_FLOAT) if dtype.is_float else (dtype.lowest, dtype.highest)
    return low <= bounds(index)[0] and upper(index) <= high


def _simplified(node: Expr) -> Expr:
    """Turns arithmetic on sizes into a size, and a comparison that their ranges settle into a constant."""
    if not isinstance(node, Apply):
        return node
    result: Index | None = None
    integers = as_indices(node.arguments)
    if node.op is Op.WHERE:
        return where(*node.arguments)
    if node.op in (Op.FLOOR, Op.CEIL, Op.CAST) and (ratio := _ratio(node.arguments[0])):
        numerator, denominator = ratio
        if node.dtype is DType.BOOL:
            result = 1 if is_nonnegative(numerator - 1) else None
        elif node.op is Op.CEIL:
            result = ceil_div(numerator, denominator)
        elif node.op is Op.FLOOR or denominator == 1 or (node.dtype.is_integer and is_nonnegative(numerator)):
            result = numerator // denominator
    elif node.op in (Op.FLOOR, Op.CEIL, Op.CAST, Op.TRUNC) and node.arguments[0].dtype.is_float:
        is_rounded = node.op is not Op.CAST or node.dtype.is_integer
        result = rounded_size(node) if is_rounded else None
    elif node.op in (Op.AND, Op.OR) and const(node.op is Op.OR, DType.BOOL) in node.arguments:
        result = int(node.op is Op.OR)
    elif integers is not None and not (node.dtype.is_float and node.op is Op.DIV):
        result = _compute(node.op, integers)
    return cast(index_value(result), node.dtype) if result is not None and _fits(result, node.dtype) else node


def _compute(op: Op, operands: list[Index]) -> Index | None:
    match op, operands:
        case Op.NEG, [a]:
            return -a
        case Op.ABS, [a]:
            return maximum(a, -a)
        case Op.ADD, [a, b]:
            return a + b
        case Op.SUB, [a, b]:
            return a - b
        case Op.MUL, [a, b]:
            return a * b
        case Op.MAX, [a, b]:
            return maximum(a, b)
        case Op.MIN, [a, b]:
            return minimum(a, b)
        case Op.DIV | Op.REM, [a, b] if is_nonnegative(a) and is_nonnegative(b - 1):
            return a // b if op is Op.DIV else a % b
        case Op.DIV | Op.REM, [a, b] if is_nonnegative(-a) and is_nonnegative(b - 1):
            return -(-a // b if op is Op.DIV else -a % b)
        case Op.EQ, [a, b]:
            return 0 if is_nonnegative(a - b - 1) or is_nonnegative(b - a - 1) else 1 if equal(a, b) else None
        case Op.LT | Op.LE, [a, b]:
            margin = b - a - (op is Op.LT)
            return 1 if is_nonnegative(margin) else 0 if is_nonnegative(-1 - margin) else None
    return None
