"""The CPU's matrix instructions. Each names a struct of doccc/cpu/multiply.h, which issues it."""

from doccc.backend_cpu.chip import Chip
from doccc.codegen.c_text import C_TYPES
from doccc.ir.instructions import Fragment, MatrixInstruction
from doccc.ir.program import Nest
from doccc.ir.types import DType

DOT_BF16 = MatrixInstruction(
    name="dot_bf16",
    left=DType.BF16,
    right=DType.BF16,
    accumulator=DType.F32,
    shape=(1, 16, 2),
    packing=2,
    fragment=Fragment.VECTOR,
    microkernel="doccc::DotBf16",
    rate=2,
    latency=6,
)


def fma(dtype: DType, right: DType, chip: Chip) -> MatrixInstruction:
    """A fused multiply-add in `dtype`. The right operand may be narrower, and is widened as it loads."""
    return MatrixInstruction(
        name="fma",
        left=dtype,
        right=right,
        accumulator=dtype,
        shape=(1, chip.lanes(dtype), 1),
        packing=1,
        fragment=Fragment.VECTOR,
        microkernel=f"doccc::Fma<{C_TYPES[dtype]}>",
        rate=2,
        latency=4,
    )


def instruction_for(product: Nest, chip: Chip) -> MatrixInstruction:
    """The fastest instruction that the chip has for a sum of products."""
    if product.multiply is DType.BF16 and chip.has_bf16_dot:
        return DOT_BF16
    return fma(product.value.dtype, product.multiply or product.value.dtype, chip)
