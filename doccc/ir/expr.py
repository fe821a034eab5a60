"""Buffers and scalar expressions. Expressions are shared DAGs, so equal ones are the same object.

Build them with the lower-case functions and the arithmetic operators, which check types and fold
what is plain to see.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum

import numpy as np

from doccc.ir.addressing import NEVER, Guard, guard_of, ravel
from doccc.ir.index import Index, Symbolic, product, upper
from doccc.ir.interning import Interned
from doccc.ir.operations import COMPARISONS, FOURIER_PARTS, REINTERPRETED, ROUNDINGS, Op, compute, is_checked
from doccc.ir.primitives import RowFunction
from doccc.ir.types import DType


class Space(Enum):
    GLOBAL = "memory"  # an input, an output, or a part of the arena
    CONSTANT = "constant"  # known at build time
    LOCAL = "local"  # lives inside one region; once scheduled, inside one step of its parallel loop
    SHARED = "shared"  # like LOCAL, but in a GPU block's shared memory


@dataclass(frozen=True)
class Buffer:
    """A dense row-major view of storage. Buffers with one name are views of the same storage."""

    name: str
    shape: tuple[Index, ...]
    dtype: DType
    space: Space = Space.GLOBAL

    def __getitem__(self, indices: Index | Sequence[Index]) -> Expr:
        return load(self, indices if isinstance(indices, Sequence) else (indices,))

    @property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def most_bytes(self) -> int:
        return upper(self.size) * self.dtype.size

    @property
    def is_private(self) -> bool:
        return self.space in (Space.LOCAL, Space.SHARED)


class Expr(metaclass=Interned):
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    def __add__(self, other: Expr | float) -> Expr:
        return apply(Op.ADD, self, other)

    def __radd__(self, other: float) -> Expr:
        return apply(Op.ADD, other, self)

    def __sub__(self, other: Expr | float) -> Expr:
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return apply(Op.MUL, self, other)

    def __rmul__(self, other: float) -> Expr:
        return apply(Op.MUL, other, self)

    def __truediv__(self, other: Expr | float) -> Expr:
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply(Op.DIV, other, self)

    def __neg__(self) -> Expr:
        return apply(Op.NEG, self)


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: float
    dtype: DType


@dataclass(frozen=True, eq=False)
class IndexValue(Expr):
    index: Index
    dtype = DType.I64


@dataclass(frozen=True, eq=False)
class Holds(Expr):
    guard: Guard
    dtype = DType.BOOL


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    op: Op
    arguments: tuple[Expr, ...]
    dtype: DType

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.arguments

    @property
    def can_fault(self) -> bool:
        match self.op, self.arguments:
            case Op.DIV | Op.REM, (_, Const(value=divisor)) if divisor:
                return False
        return is_checked(self.op, self.dtype)


@dataclass(frozen=True, eq=False)
class Load(Expr):
    """An element of `buffer`; or `fill`, with no access, where the guard fails."""

    buffer: Buffer
    indices: tuple[Index, ...]
    guard: Guard
    fill: Const

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.buffer.dtype.value_type

    @property
    def address(self) -> Index:
        return ravel(self.indices, self.buffer.shape)


@dataclass(frozen=True, eq=False)
class Gather(Expr):
    """The element at `indices`, but along `dimension` moved on by `position` steps of `step`.

    The position is an I64 from data. One outside `0 <= position < limit` is a fault.
    """

    buffer: Buffer
    indices: tuple[Index, ...]
    dimension: int
    step: Index
    limit: Index
    position: Expr

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.buffer.dtype.value_type

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.position,)


class Collisions(Enum):
    """Which of a scatter's points may aim at the same element. Any but the first is a promise."""

    ANY = "any"
    ADJACENT = "adjacent"  # only those that follow each other
    NONE = "none"


@dataclass(frozen=True, eq=False)
class Update(Expr):
    """The whole value of a nest whose result is another buffer, its destination, but for the nest's points.

    `old` is the destination's element that `new` replaces. It is None in the first part of a buffer whose
    other elements have no value yet.

    If `old` is a gather, the nest is a scatter, and the remaining fields apply. Its points go in row-major
    order, and store only where `mask` holds. So the last one at an element wins, unless a combiner joins each
    to what the element holds. A position out of range is a fault, whatever the mask.
    """

    old: Load | Gather | None
    new: Expr
    mask: Expr
    combiner: Op | None
    collisions: Collisions

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.new.dtype

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.new, self.mask, self.old) if self.old else (self.new, self.mask)


@dataclass(frozen=True, eq=False)
class EveryPosition(Expr):
    """As the position of a gather, it makes that stand for the whole row that it would choose from."""

    dtype = DType.I64


@dataclass(frozen=True, eq=False)
class Primitive(Expr):
    """The element at `place` of a function of a whole row, such as its running totals or its sorted order.

    The row is a gather at every position. So a pass that knows gathers keeps it in memory, in its own order.
    """

    function: RowFunction
    row: Gather
    place: Expr

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.row.dtype if self.function.is_scan else DType.I64

    @property
    def operands(self) -> tuple[Expr, ...]:
        return (self.row, self.place)


def const(value: float, dtype: DType) -> Const:
    """`value` as `dtype` would store it."""
    return Const(dtype.round(np.asarray(value)).astype(dtype.value_type.numpy).item(), dtype.value_type)


def index_value(index: Index) -> Expr:
    return IndexValue(index) if isinstance(index, Symbolic) else const(index, DType.I64)


def holds(conditions: Iterable[Index]) -> Expr:
    guard = guard_of(conditions)
    return const(not guard, DType.BOOL) if guard in ((), NEVER) else Holds(guard)


def load(buffer: Buffer, indices: Iterable[Index], guard: Iterable[Index] = (), fill: float = 0) -> Expr:
    guard = guard_of(guard)
    filler = const(fill if guard else 0, buffer.dtype.value_type)
    return filler if guard == NEVER else Load(buffer, tuple(indices), guard, filler)


def gather(buffer: Buffer, indices: Iterable[Index], dimension: int, position: Expr) -> Expr:
    """`buffer[indices]` with `position` added to one index, which is usually zero."""
    return Gather(buffer, tuple(indices), dimension, 1, buffer.shape[dimension], cast(position, DType.I64))


def update(
    old: Expr | None,
    new: Expr,
    mask: Expr | None = None,
    combiner: Op | None = None,
    collisions: Collisions = Collisions.ANY,
) -> Update:
    if not (old is None or isinstance(old, Load | Gather)) or (old and old.dtype is not new.dtype):
        raise TypeError(f"an update's destination must be an element of a buffer of {new.dtype} values")
    return Update(old, new, mask or const(True, DType.BOOL), combiner, collisions)


def primitive(function: RowFunction, rows: Buffer, point: Sequence[Index]) -> Primitive:
    """The function along the middle one of the buffer's three dimensions, at a point of its result."""
    outer, place, inner = point
    row = Gather(rows, (outer, 0, inner), 1, 1, rows.shape[1], EveryPosition())
    return Primitive(function, row, index_value(place))


def cast(value: Expr, dtype: DType) -> Expr:
    """`value` converted to `dtype`, and so rounded if that is a narrow float."""
    if dtype.bits == 4:
        return _in_four_bits(value, dtype)
    if value.dtype is not dtype.value_type:
        value = _fold(Op.CAST, (value,), dtype.value_type)
    if isinstance(value, Load) and value.buffer.dtype is dtype:
        return value
    rounding = ROUNDINGS.get(dtype)
    return apply(rounding, value) if rounding else value


def _in_four_bits(value: Expr, dtype: DType) -> Expr:
    """An integer wraps. A float that does not fit becomes zero, as it does in ONNX's reference."""
    if value.dtype.is_float:
        fits = apply(Op.AND, apply(Op.LT, dtype.lowest - 1, value), apply(Op.LT, value, dtype.highest + 1))
        return cast(where(fits, value, 0), dtype.value_type)
    return apply(Op.AND, cast(value, dtype.value_type) - dtype.lowest, 0xF) + dtype.lowest


def where(condition: Expr, chosen: Expr | float, otherwise: Expr | float) -> Expr:
    chosen, otherwise = _alike(Op.WHERE, (chosen, otherwise))
    if isinstance(condition, Const) or chosen is otherwise:
        return otherwise if isinstance(condition, Const) and not condition.value else chosen
    match condition, chosen, otherwise:
        # A guarded load says the same, and can still be a contraction's operand.
        case Holds(guard), Load(buffer, indices, own, fill), Const(value) if (
            set(own) <= set(guard) or fill is otherwise
        ):
            return load(buffer, indices, own + guard, value)
    return Apply(Op.WHERE, (condition, chosen, otherwise), chosen.dtype)


def apply(op: Op, *operands: Expr | float) -> Expr:
    """Any operation but CAST. Python numbers take the type of the expressions beside them."""
    if op is Op.WHERE:
        assert isinstance(operands[0], Expr)
        return where(operands[0], *operands[1:])
    if op in FOURIER_PARTS:
        arguments = (*_alike(op, operands[:2]), *_alike(op, operands[2:]))
        return Apply(op, arguments, arguments[0].dtype)
    arguments = _alike(op, operands)
    if op is Op.REINTERPRET:  # It is never folded, since a constant keeps no NaN's payload.
        return Apply(op, arguments, REINTERPRETED[arguments[0].dtype])
    match op, arguments:
        case (Op.MUL | Op.DIV, (x, Const(value=1))) | (Op.MUL, (Const(value=1), x)):
            return x
        case (Op.ADD | Op.SUB, (x, Const(value=0))) | (Op.ADD, (Const(value=0), x)):
            return x
        case (Op.AND, (x, Const(value=1, dtype=DType.BOOL)) | (Const(value=1, dtype=DType.BOOL), x)):
            return x
    return _fold(op, arguments, DType.BOOL if op in COMPARISONS else arguments[0].dtype)


def _alike(op: Op, operands: Sequence[Expr | float]) -> tuple[Expr, ...]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if len(dtypes) != 1:
        raise TypeError(f"{op.value} needs operands of one type, not {sorted(map(str, dtypes))}")
    (dtype,) = dtypes
    return tuple(operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands)


def _fold(op: Op, arguments: tuple[Expr, ...], dtype: DType) -> Expr:
    values = [np.asarray(x.value, x.dtype.numpy) for x in arguments if isinstance(x, Const)]
    faults = op in (Op.DIV, Op.REM, Op.CHECK) and not dtype.is_float and values and not values[-1]
    if op is Op.INDEX and len(values) == len(arguments):
        faults = not -values[1] <= values[0] < values[1]
    if len(values) == len(arguments) and not faults:
        return Const(compute(op, values, dtype).item(), dtype)
    return Apply(op, arguments, dtype)
