"""The scalar operations, and their meaning in NumPy."""

import math
from enum import Enum
from typing import Any

import numpy as np

from doccc.errors import InputError
from doccc.ir.types import Array, DType


class Op(Enum):
    """Operands have one type, which is also the result's, except where a comment says otherwise."""

    NEG = "neg"
    ABS = "abs"
    NOT = "invert"  # logical on bool, bitwise on integers; so are AND, OR and XOR
    CHECK = "check"  # a bool as it is, and a fault unless it is true
    EXP = "exp"
    EXPM1 = "expm1"
    LOG = "log"
    LOG1P = "log1p"
    LOG2 = "log2"  # LOG2 and LOG10 are exact at the powers of their base
    LOG10 = "log10"
    SQRT = "sqrt"
    SIN = "sin"
    COS = "cos"
    TAN = "tan"
    ASIN = "asin"
    ACOS = "acos"
    ATAN = "atan"
    SINH = "sinh"
    COSH = "cosh"
    TANH = "tanh"
    ASINH = "asinh"
    ACOSH = "acosh"
    ATANH = "atanh"
    ERF = "erf"
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNC = "trunc"
    RINT = "rint"  # a tie goes to the even neighbour
    ROUND_F16 = "round_f16"  # an F32 to the nearest one that the narrow type can hold
    ROUND_BF16 = "round_bf16"
    ROUND_E4M3 = "round_e4m3"
    ROUND_E5M2 = "round_e5m2"
    CAST = "cast"  # to any value type; a float is truncated
    REINTERPRET = "reinterpret"  # the same bits, as the type that REINTERPRETED gives
    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    DIV = "div"  # integers truncate, and a zero divisor is a fault
    REM = "rem"  # takes the dividend's sign
    POW = "pow"  # floats only
    ATAN2 = "atan2"
    MAX = "maximum"  # MAX and MIN propagate NaN
    MIN = "minimum"
    AND = "bit_and"
    OR = "bit_or"
    XOR = "bit_xor"
    SHL = "shift_left"  # a count outside the type's width shifts every bit out
    SHR = "shift_right"
    SAME_SIZE = "same_size"  # the first of two I64s, and a fault unless they are equal
    AT_MOST = "at_most"  # likewise, and a fault unless it lies from 0 to the second
    INDEX = "checked_index"  # likewise, and a fault unless Python takes it as an index into the second
    EQ = "equal"  # comparisons give bool
    LT = "less"
    LE = "less_equal"
    WHERE = "where"  # the first operand is bool; both others are evaluated
    # The parts of (a + i b) exp(-2 pi i k n / length), of two floats and three I64s. See ir/fourier.py.
    FOURIER_REAL = "fourier_real"
    FOURIER_IMAG = "fourier_imag"


ROUNDINGS = {
    DType.F16: Op.ROUND_F16,
    DType.BF16: Op.ROUND_BF16,
    DType.E4M3: Op.ROUND_E4M3,
    DType.E5M2: Op.ROUND_E5M2,
}
CHECKS = frozenset({Op.CHECK, Op.SAME_SIZE, Op.AT_MOST, Op.INDEX})
COMPARISONS = frozenset({Op.EQ, Op.LT, Op.LE})
REINTERPRETED = {DType.F32: DType.I32, DType.I32: DType.F32, DType.F64: DType.I64, DType.I64: DType.F64}
FOURIER_PARTS = frozenset({Op.FOURIER_REAL, Op.FOURIER_IMAG})
COMMUTATIVE = frozenset({Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.AND, Op.OR, Op.XOR, Op.EQ})


def arity(op: Op) -> int:
    """`Op` lists the unary operations first, then the binary ones from ADD on."""
    if op in FOURIER_PARTS:
        return 5
    return 3 if op is Op.WHERE else 1 if list(Op).index(op) < list(Op).index(Op.ADD) else 2


def is_checked(op: Op, dtype: DType) -> bool:
    """Whether some operands are a fault."""
    return op in CHECKS or (op in (Op.DIV, Op.REM) and dtype.is_integer)


def identity(combiner: Op, dtype: DType) -> float:
    """What a reduction over nothing gives."""
    return {Op.ADD: 0, Op.MUL: 1, Op.MAX: dtype.lowest, Op.MIN: dtype.highest}[combiner]


def compute(op: Op, arguments: list[Array], dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(MEANINGS[op](*arguments)).astype(dtype.numpy, copy=False)


def _remainder(a: Array, b: Array) -> Any:
    if b.dtype.kind != "f" and not b.all():
        raise InputError("integer division by zero")
    return np.fmod(a, b)


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - _remainder(a, b)) // b


def _same_size(a: Array, b: Array) -> Array:
    if (a != b).any():
        raise InputError("two sizes that the data decide differ, where they must be equal")
    return a


def _at_most(size: Array, bound: Array) -> Array:
    if ((size < 0) | (size > bound)).any():
        raise InputError("a size that the data decide is negative, or is past its bound (see --bound)")
    return size


def _checked_index(index: Array, size: Array) -> Array:
    if ((index < -size) | (index >= size)).any():
        raise InputError("an index is out of range")
    return index


def _check(condition: Array) -> Array:
    if not condition.all():
        raise InputError("a check that the model makes on its data failed")
    return condition


def _reinterpret(x: Array) -> Array:
    return np.asarray(x).view(f"{'i' if x.dtype.kind == 'f' else 'f'}{x.itemsize}")


def _log10(x: Array) -> Any:
    """NumPy's own float32 function misses some powers of ten."""
    return np.log10(x.astype(np.float64))


MEANINGS: dict[Op, Any] = {
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.NOT: np.invert,
    Op.CHECK: _check,
    Op.EXP: np.exp,
    Op.EXPM1: np.expm1,
    Op.LOG: np.log,
    Op.LOG1P: np.log1p,
    Op.LOG2: np.log2,
    Op.LOG10: _log10,
    Op.SQRT: np.sqrt,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.TAN: np.tan,
    Op.ASIN: np.arcsin,
    Op.ACOS: np.arccos,
    Op.ATAN: np.arctan,
    Op.SINH: np.sinh,
    Op.COSH: np.cosh,
    Op.TANH: np.tanh,
    Op.ASINH: np.arcsinh,
    Op.ACOSH: np.arccosh,
    Op.ATANH: np.arctanh,
    Op.ERF: np.frompyfunc(math.erf, 1, 1),
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.TRUNC: np.trunc,
    Op.RINT: np.rint,
    **{op: dtype.round for dtype, op in ROUNDINGS.items()},
    Op.CAST: np.asarray,
    Op.REINTERPRET: _reinterpret,
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: _divide,
    Op.REM: _remainder,
    Op.POW: np.power,
    Op.ATAN2: np.arctan2,
    Op.MAX: np.maximum,
    Op.MIN: np.minimum,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.SAME_SIZE: _same_size,
    Op.AT_MOST: _at_most,
    Op.INDEX: _checked_index,
    Op.EQ: np.equal,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.WHERE: np.where,
}
