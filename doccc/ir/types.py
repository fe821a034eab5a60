"""Element types."""

from enum import Enum
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class DType(Enum):
    """How an element is stored. The narrow floats are storage only: their values are F32.

    So are the 4-bit integers, whose values are bytes. As in NumPy, each has a byte to itself, in its low
    half. Weights lie two to a byte once they are packed.
    """

    BOOL = "bool"
    I4 = "i4"
    I8 = "i8"
    I16 = "i16"
    I32 = "i32"
    I64 = "i64"
    U4 = "u4"
    U8 = "u8"
    U16 = "u16"
    U32 = "u32"
    U64 = "u64"
    E4M3 = "e4m3"
    E5M2 = "e5m2"
    F16 = "f16"
    BF16 = "bf16"
    TF32 = "tf32"
    F32 = "f32"
    F64 = "f64"

    def __str__(self) -> str:
        return self.value

    @staticmethod
    def of(dtype: np.dtype[Any]) -> "DType | None":
        """The type that holds NumPy's `dtype`, if there is one."""
        return _FROM_NUMPY.get(dtype)

    @property
    def numpy(self) -> np.dtype[Any]:
        return _TO_NUMPY[self]

    @property
    def size(self) -> int:
        return self.numpy.itemsize

    @property
    def bits(self) -> int:
        return 4 if self in (DType.I4, DType.U4) else 8 * self.size

    @property
    def is_float(self) -> bool:
        return self.value_type in (DType.F32, DType.F64)

    @property
    def is_half(self) -> bool:
        return self in (DType.F16, DType.BF16)

    @property
    def is_float8(self) -> bool:
        return self in (DType.E4M3, DType.E5M2)

    @property
    def is_integer(self) -> bool:
        return self.value_type.numpy.kind in "iu"

    @property
    def value_type(self) -> "DType":
        """The type that a load gives, and that a store takes and rounds."""
        if self.bits == 4:
            return DType.I8 if self is DType.I4 else DType.U8
        return DType.F32 if self in _NARROW_FLOATS else self

    @property
    def lowest(self) -> float:
        if not self.is_integer:
            return -np.inf if self.is_float else False
        is_signed = self.value_type.numpy.kind == "i"
        return -(1 << self.bits - 1) if is_signed else 0

    @property
    def highest(self) -> float:
        if not self.is_integer:
            return np.inf if self.is_float else True
        return self.lowest + (1 << self.bits) - 1

    def round(self, values: Array) -> Array:
        """`values` as this type stores them. E4M3 has no infinity, so it saturates."""
        if self is DType.E4M3 and np.asarray(values).dtype != self.numpy:
            values = np.clip(np.asarray(values, np.float32), -LARGEST_FLOAT8[self], LARGEST_FLOAT8[self])
        with np.errstate(all="ignore"):
            stored = np.asarray(values).astype(self.numpy, copy=False)
        if self is not DType.TF32:
            return stored
        # Ten bits of mantissa; a tie goes away from zero, as in the hardware's conversion.
        bits = (stored.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
        return np.where(np.isfinite(stored), bits.view(np.float32), stored)


LARGEST_FLOAT8 = {DType.E4M3: 448.0, DType.E5M2: 57344.0}

_NARROW_FLOATS = (DType.F16, DType.BF16, DType.TF32, DType.E4M3, DType.E5M2)
_TO_NUMPY: dict[DType, np.dtype[Any]] = {
    DType.BOOL: np.dtype(np.bool_),
    DType.I4: np.dtype(ml_dtypes.int4),
    DType.I8: np.dtype(np.int8),
    DType.I16: np.dtype(np.int16),
    DType.I32: np.dtype(np.int32),
    DType.I64: np.dtype(np.int64),
    DType.U4: np.dtype(ml_dtypes.uint4),
    DType.U8: np.dtype(np.uint8),
    DType.U16: np.dtype(np.uint16),
    DType.U32: np.dtype(np.uint32),
    DType.U64: np.dtype(np.uint64),
    DType.E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    DType.E5M2: np.dtype(ml_dtypes.float8_e5m2),
    DType.F16: np.dtype(np.float16),
    DType.BF16: np.dtype(ml_dtypes.bfloat16),
    DType.TF32: np.dtype(np.float32),
    DType.F32: np.dtype(np.float32),
    DType.F64: np.dtype(np.float64),
}
_FROM_NUMPY = {numpy: dtype for dtype, numpy in _TO_NUMPY.items() if dtype is not DType.TF32}
