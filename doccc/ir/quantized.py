"""Recognizes quantized weights in the ordinary expression that dequantizes them.

Every spelling comes down to (level - zero) * scale. The level depends only on an element's code, which is a
byte, a 4-bit value or an 8-bit float. A block, a channel or the whole tensor shares a zero point and a scale.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from doccc.ir.addressing import volume
from doccc.ir.expr import Apply, Buffer, Const, Expr, Gather, Load, Space, apply, cast, const, where
from doccc.ir.index import upper
from doccc.ir.kinds import Contraction
from doccc.ir.operations import Op
from doccc.ir.traversal import accesses, axes_in, replace_nodes
from doccc.ir.types import DType


@dataclass(frozen=True)
class Quantized:
    """With no `zero`, nothing is subtracted.

    `levels` has the level of each code, from the lowest. It is empty for 8-bit floats, which are their own.
    """

    codes: Load
    levels: tuple[float, ...]
    zero: Expr | None
    scale: Expr

    @property
    def bits(self) -> int:
        return self.codes.buffer.dtype.bits

    @property
    def centre(self) -> int | None:
        """Which of the codes has the level 0, if they count in steps of one. Otherwise None."""
        if not self.levels:
            return None
        first = self.levels[0]
        is_even = all(level == first + number for number, level in enumerate(self.levels))
        return -int(first) if is_even and first % 1 == 0 else None

    @property
    def has_codebook(self) -> bool:
        return bool(self.levels) and self.centre is None


def holds_codes(buffer: Buffer) -> bool:
    return buffer.space is Space.CONSTANT and buffer.dtype.is_integer and buffer.dtype.size == 1


def is_narrow(buffer: Buffer) -> bool:
    """Whether it holds integer codes or 8-bit floats."""
    return holds_codes(buffer) or buffer.dtype.is_float8


def looked_up(code: Expr, levels: Sequence[float], first: int = 0) -> Expr:
    """The level of a code, by bisection. Unlike a gather it cannot fault, and it shows the codebook."""
    if len(levels) == 1:
        return const(levels[0], DType.F32)
    half = len(levels) // 2
    lower, higher = looked_up(code, levels[:half], first), looked_up(code, levels[half:], first + half)
    return where(apply(Op.LT, code, first + half), lower, higher)


def unsigned_code(code: Expr, dtype: DType) -> Expr:
    """A code of this type as a byte that counts from the lowest one."""
    return cast(code, DType.U8) + -int(dtype.lowest)


@lru_cache(maxsize=1024)
def as_quantized(value: Expr) -> Quantized | None:
    """None unless `value` dequantizes constants to float32 or to a 16-bit float."""
    reads = accesses(value)
    if value.dtype is not DType.F32 or any(r.buffer.space is not Space.CONSTANT for r in reads):
        return None
    if any(isinstance(read, Gather) or read.guard for read in reads):
        return None
    narrow = [read for read in reads if isinstance(read, Load) and is_narrow(read.buffer)]
    if not narrow:
        return None
    codes = max(narrow, key=lambda read: (upper(volume(axes_in(read))), upper(read.buffer.size)))
    factors = list(_factors(value))
    coded = [factor for factor in factors if codes in accesses(factor)]
    if len(coded) != 1 or not (parts := _level_and_zero(coded[0], codes)):
        return None
    level, zero = parts
    scale = math.prod((factor for factor in factors if factor is not coded[0]), start=const(1, DType.F32))
    levels = _levels(level, codes)
    return None if levels is None else Quantized(codes, levels, zero, scale)


def quantized_weights(contraction: Contraction) -> Quantized | None:
    """Those that meet rows of a wider type. A product of two 8-bit floats has kernels of its own."""
    if any(read.buffer.dtype.is_float8 for read in accesses(contraction.left)):
        return None
    return as_quantized(contraction.right)


def _factors(value: Expr) -> Iterator[Expr]:
    """Roundings are left out, since a 16-bit model may be carried in float32."""
    if isinstance(value, Apply) and value.op in (Op.MUL, Op.ROUND_F16, Op.ROUND_BF16):
        is_rounded_scale = value.op is not Op.MUL and not any(is_narrow(r.buffer) for r in accesses(value))
        if not is_rounded_scale:
            yield from (factor for operand in value.operands for factor in _factors(operand))
            return
    yield value


def _level_and_zero(centred: Expr, codes: Load) -> tuple[Expr, Expr | None] | None:
    if accesses(centred) == (codes,):
        return centred, None
    match centred:
        case Apply(op=Op.CAST, arguments=(wide,)) if wide.dtype in (DType.I16, DType.I32, DType.I64):
            return _level_and_zero(wide, codes)
        case Apply(op=Op.SUB, arguments=(level, zero)) if accesses(level) == (codes,):
            return None if codes in accesses(zero) else (cast(level, DType.F32), cast(zero, DType.F32))
    return None


def _levels(level: Expr, codes: Load) -> tuple[float, ...] | None:
    """None if the level also depends on where the element lies."""
    dtype = codes.buffer.dtype
    if dtype.is_float8:
        return () if level is codes else None
    every = range(int(dtype.lowest), int(dtype.highest) + 1)
    levels = [replace_nodes(level, {codes: const(code, dtype)}) for code in every]
    known = tuple(each.value for each in levels if isinstance(each, Const))
    return known if len(known) == len(levels) else None
