"""The CPU's matrix instructions. Each names a struct of doccc/cpu/multiply.h or dot.h, which issues it."""

from dataclasses import replace

from doccc.backend_cpu.chip import Chip
from doccc.codegen.c_text import C_TYPES
from doccc.ir.instructions import Fragment, MatrixInstruction
from doccc.ir.kinds import as_sum_of_products
from doccc.ir.nests import Nest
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


def byte_dot(chip: Chip, right: DType = DType.I8) -> MatrixInstruction:
    """The exact product of bytes, with the type of left factor that the chip takes beside `right`."""
    is_x86, lanes = chip.machine == "x86_64", chip.lanes(DType.I32)
    if not chip.has_byte_dot:
        return MatrixInstruction(
            name="dot_i16",
            left=DType.I16,
            right=right,
            accumulator=DType.I32,
            shape=(1, lanes, 2),
            packing=2,
            fragment=Fragment.VECTOR,
            microkernel=f"doccc::DotPairs<{C_TYPES[right]}>",
            rate=1.5 if is_x86 else 1,
            latency=1 if is_x86 else 4,
            registers=1 if is_x86 else 0,
        )
    opposite = DType.U8 if right is DType.I8 else DType.I8
    left = opposite if is_x86 else right
    return MatrixInstruction(
        name="dot_i8",
        left=left,
        right=right,
        accumulator=DType.I32,
        shape=(1, lanes, 4),
        packing=4,
        fragment=Fragment.VECTOR,
        microkernel=f"doccc::DotBytes<{C_TYPES[left]}, {C_TYPES[right]}>",
        rate=2,
        latency=4,
    )


def packed_instruction(chip: Chip, codes: DType, allows_int8: bool) -> MatrixInstruction:
    """What multiplies rows by packed weights with these codes. Each names a struct of doccc/cpu/packed.h."""
    is_x86, bits = chip.machine == "x86_64", codes.bits
    if not allows_int8 or not (is_x86 or chip.has_byte_dot):
        return replace(fma(DType.F32, codes, chip), microkernel="doccc::packed::FloatRows")
    if chip.has_byte_dot:
        name, accumulator, rate = "dot_i8", DType.I32, 2.0
        multiply = "Dot<uint8_t, 0>" if is_x86 else f"Dot<int8_t, {0 if bits == 4 else 128}>"
    elif bits == 4:
        name, accumulator, rate, multiply = "dot_i8_pairs", DType.I16, 1.5, "ShortAccumulator"
    else:
        name, accumulator, rate, multiply = "dot_i8_pairs", DType.I32, 1.0, "MovedSigns"
    return MatrixInstruction(
        name=name,
        left=DType.I8,
        right=codes,
        accumulator=accumulator,
        shape=(1, chip.lanes(DType.I32), 4),
        packing=4,
        fragment=Fragment.VECTOR,
        microkernel=f"doccc::packed::ByteRows<doccc::packed::{multiply}>",
        rate=rate,
    )


def instruction_for(product: Nest, chip: Chip) -> MatrixInstruction:
    """The fastest instruction that the chip has for a sum of products."""
    if product.multiplies_bytes and (factors := as_sum_of_products(product)):
        return byte_dot(chip, factors.right.dtype)
    if product.multiply is DType.BF16 and chip.has_bf16_dot:
        return DOT_BF16
    return fma(product.value.dtype, product.multiply or product.value.dtype, chip)
