"""The GPU's matrix instructions. Each names a microkernel in doccc/device/, which issues it over whole tiles.

The rates are nominal: an H100's for `wgmma`, and an A100's for the others.
"""

from dataclasses import replace

from doccc.ir.instructions import Fragment, MatrixInstruction
from doccc.ir.nests import Nest
from doccc.ir.products import unwidened
from doccc.ir.program import Tile
from doccc.ir.types import DType

CLUSTER_SUM = "cluster_sum"  # the primitive that adds up the accumulators of a cluster, for split-K
LOAD_ONCE = "load_once"  # copies to registers around L1, and widens the elements only as they are used
LEFT_FRAGMENTS = "left_fragments"  # rounds accumulators to another product's left operand

# The microkernels for quantized weights. The second is for one row, with the weights staged in shared memory.
PACKED_BLOCK, PACKED_ROW = "doccc::packed::Block", "doccc::packed::Row"

# How many neighbouring columns a lane's accumulators hold: from the tensor cores, and after
# `doccc::regroup_columns`.
FRAGMENT_RUN, REGROUPED_RUN = 2, 8

MMA_F16 = MatrixInstruction(
    name="mma",
    left=DType.F16,
    right=DType.F16,
    accumulator=DType.F32,
    shape=(16, 8, 16),
    packing=2,
    fragment=Fragment.WARP,
    microkernel="doccc::multiply_mma",
    rate=1 / 2,
    registers=32,
)
MMA_BF16 = replace(MMA_F16, left=DType.BF16, right=DType.BF16)
MMA_TF32 = replace(MMA_F16, left=DType.TF32, right=DType.TF32, shape=(16, 8, 8), packing=1)
MMA_F64 = replace(MMA_TF32, left=DType.F64, right=DType.F64, accumulator=DType.F64, rate=1 / 16, registers=48)
MMA_I8 = replace(MMA_F16, left=DType.I8, right=DType.I8, accumulator=DType.I32, shape=(16, 8, 32), packing=4)

# Plain multiply-adds, which keep their accumulators where `mma` would.
FMA = MatrixInstruction(
    name="fma",
    left=DType.F32,
    right=DType.F32,
    accumulator=DType.F32,
    shape=(16, 8, 8),
    packing=1,
    fragment=Fragment.WARP,
    microkernel="doccc::multiply_fma",
    rate=1 / 16,
)

# Three tf32 products of the high and low parts of float32 factors.
MMA_SPLIT = replace(
    FMA, name="mma_split", microkernel="doccc::multiply_mma_split", rate=MMA_TF32.rate / 3, registers=48
)

# One `wgmma` takes any multiple of these columns up to 256, and as much more time.
WGMMA_F16 = MatrixInstruction(
    name="wgmma",
    left=DType.F16,
    right=DType.F16,
    accumulator=DType.F32,
    shape=(64, 8, 16),
    packing=2,
    fragment=Fragment.WARPGROUP,
    microkernel="doccc::multiply_wgmma",
    rate=1 / 4,
    registers=32,  # besides its accumulators
)
WGMMA_BF16 = replace(WGMMA_F16, left=DType.BF16, right=DType.BF16)
WGMMA_TF32 = replace(WGMMA_F16, left=DType.TF32, right=DType.TF32, shape=(64, 8, 8), packing=1)
WGMMA_E4M3 = replace(WGMMA_F16, left=DType.E4M3, right=DType.E4M3, shape=(64, 8, 32), packing=4)
WGMMA_I8 = replace(WGMMA_E4M3, left=DType.I8, right=DType.I8, accumulator=DType.I32)

# By the type in which the factors are multiplied. An instruction for bytes takes either sign in each factor.
WARP_INSTRUCTIONS = {each.left: each for each in (MMA_F16, MMA_BF16, MMA_TF32, MMA_F64, MMA_I8, FMA)}
WARPGROUP_INSTRUCTIONS = {
    each.left: each for each in (WGMMA_F16, WGMMA_BF16, WGMMA_TF32, WGMMA_E4M3, WGMMA_I8)
}


def narrow_type(product: Nest) -> DType | None:
    """The type in which tensor cores multiply a sum of products, if it is narrower than its sums."""
    return DType.I8 if product.multiplies_bytes else product.multiply


def warp_instruction(product: Nest) -> MatrixInstruction:
    """The instruction with which one warp of any GPU computes a sum of products."""
    return WARP_INSTRUCTIONS[narrow_type(product) or product.value.dtype]


def warpgroup_instruction(product: Nest) -> MatrixInstruction:
    """Hopper's instruction for a sum of products that has narrow factors."""
    dtype = narrow_type(product)
    assert dtype
    return WARPGROUP_INSTRUCTIONS[dtype]


def issued(instruction: MatrixInstruction, product: Nest) -> Tile:
    """The tile in which `instruction` multiplies the left factor of `product` by its right one."""
    if product.multiplies_bytes:
        left, right = map(unwidened, product.value.operands)
        instruction = replace(instruction, left=left.dtype, right=right.dtype)
    return Tile(instruction, product)
