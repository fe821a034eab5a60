"""The pieces of C++ text that both emitters share: types, literals, and an indenting writer."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from doccc.ir.codes import Rounding
from doccc.ir.expr import Apply, Const, Expr
from doccc.ir.operations import Op
from doccc.ir.types import DType

C_TYPES = {
    DType.BOOL: "bool",
    DType.I4: "doccc::i4",
    DType.I8: "int8_t",
    DType.I16: "int16_t",
    DType.I32: "int32_t",
    DType.I64: "int64_t",
    DType.U4: "doccc::u4",
    DType.U8: "uint8_t",
    DType.U16: "uint16_t",
    DType.U32: "uint32_t",
    DType.U64: "uint64_t",
    DType.E4M3: "doccc::e4m3",
    DType.E5M2: "doccc::e5m2",
    DType.F16: "doccc::f16",
    DType.BF16: "doccc::bf16",
    DType.TF32: "doccc::tf32",
    DType.F32: "float",
    DType.F64: "double",
}


def c_const(constant: Const) -> str:
    value, dtype = constant.value, constant.dtype
    if dtype is DType.BOOL:
        return "true" if value else "false"
    if dtype.is_integer:
        return f"{C_TYPES[dtype]}({value if abs(value) < 1 << 31 else f'{value % (1 << 64)}ull'})"
    if math.isfinite(value):
        return f"{dtype.numpy.type(value)}f" if dtype is DType.F32 else repr(value)
    return f"{C_TYPES[dtype]}({'NAN' if math.isnan(value) else 'INFINITY' if value > 0 else '-INFINITY'})"


def c_call(node: Apply, arguments: list[str]) -> str:
    """The call into doccc/scalar.h that carries out `node`. One that can fault needs `FaultWords.call`."""
    if node.op is Op.CAST:
        return f"doccc::cast<{C_TYPES[node.dtype]}>({arguments[0]})"
    return f"doccc::{node.op.value}({', '.join(arguments)})"


def c_quantize(node: Expr) -> tuple[str, Expr] | None:
    """If `node` rounds a float32 to a narrow code, the parameters of `quantize`, and its operand."""
    found = Rounding.of(node)
    if not (found and found.dtype.size <= 2 and found.steps.dtype is DType.F32):
        return None
    zero = found.zero
    if not (isinstance(zero, Const) and zero.value % 1 == 0 and abs(zero.value) <= DType.U16.highest):
        return None
    parameters = ", ".join(str(int(number)) for number in (zero.value, found.low, found.high))
    return f"{C_TYPES[found.dtype]}, {parameters}", found.steps


class Writer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def line(self, text: str = "") -> None:
        self._lines.append("  " * self._depth + text if text else "")

    @contextmanager
    def block(self, head: str = "", end: str = "}") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line(end)

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"
