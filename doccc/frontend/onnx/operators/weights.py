"""ONNX Runtime's operators on weights that are quantized in blocks. Each becomes a plain dequantization."""

import math

import numpy as np

from doccc.frontend.graph import Point, Tensor
from doccc.frontend.onnx.contrib import translates_contrib
from doccc.frontend.onnx.node import Node
from doccc.frontend.ops import contractions, indexing, views
from doccc.frontend.ops.weights import dequantize_blocks
from doccc.frontend.sizes import axis_of, fixed, replaced, require, text
from doccc.ir.expr import Expr
from doccc.ir.index import ceil_div
from doccc.ir.quantized import looked_up
from doccc.ir.types import Array, DType

_INT8_ROWS = 4  # the accuracy_level that allows them

# The levels of the 4-bit floats and of the normal floats of bitsandbytes, by quant_type.
_FP4 = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_CODEBOOKS = {
    0: (*_FP4, *(-level for level in _FP4)),
    1: (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
}  # fmt: skip


def _bits_and_block(node: Node) -> tuple[int, int]:
    bits, block = node.get("bits", 4), node.get("block_size")
    require(bits in (2, 4, 8), f"bits is {bits}, not 2, 4 or 8")
    require(block > 0, f"block_size is {block}, and must be positive")
    return bits, block


def _unpacked(data: Array, bits: int) -> Array:
    """The codes in the bytes along the last axis, lowest bits first. 2-bit codes get four bits each."""
    if bits == 8:
        return data
    codes = data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return codes.reshape(*data.shape[:-1], -1).view(DType.U4.numpy)


def _shaped(node: Node, x: Tensor, name: str, shape: tuple[int, ...]) -> Array:
    """Older files flatten these inputs, so only their sizes must agree."""
    array = node.array(x)
    require(array.size == math.prod(shape), f"{name} has the shape {text(x.shape)}, not {text(shape)}")
    return array.reshape(shape)


def _in_groups(numbers: Array, depth: int, block: int, groups: int) -> tuple[Array, Array]:
    """An order of the depth that puts each group's elements in whole blocks, and the group of each block.

    The weights are then blocked like any others. The position `depth` fills up a group's last block, and
    stands for a zero in the rows.
    """
    require(len(numbers) == depth, f"g_idx has {len(numbers)} elements, not {depth}")
    require(0 <= numbers.min() <= numbers.max() < groups, f"g_idx must lie between 0 and {groups - 1}")
    sizes = np.bincount(numbers, minlength=groups)
    blocks = (sizes + block - 1) // block
    members = np.argsort(numbers, kind="stable")
    gaps = blocks * block - sizes
    places = np.arange(depth) + (np.cumsum(gaps) - gaps)[numbers[members]]
    order = np.full(places[-1] + 1, depth)
    order[places] = members
    return order, np.repeat(np.arange(groups), blocks)


@translates_contrib(
    "MatMulNBits",
    "A:floats B:uint8 scales:floats zero_points?:uint8|floats g_idx?:int32 bias?:floats",
    required="K N block_size",
    K=int,
    N=int,
    bits=4,
    block_size=int,
    accuracy_level=0,
    weight_prepacked=0,
)
def _matmul_nbits(
    node: Node,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    (bits, block), depth, columns, graph = _bits_and_block(node), node.get("K"), node.get("N"), node.graph
    require(not node.get("weight_prepacked"), "its weights are prepacked for a GPU; use the plain model")
    require(depth > 0 and columns > 0, "K and N must be positive")
    require(block * bits % 8 == 0, f"a block of {block} codes does not fill whole bytes")
    blocks = ceil_div(depth, block)
    codes = _unpacked(_shaped(node, b, "B", (columns, blocks * block * bits // 8)), bits)[:, :depth]
    used = np.arange(blocks)
    if groups:
        require(a.shape[-1:] == (depth,), f"A has the shape {text(a.shape)}, but K is {depth}")
        order, used = _in_groups(node.array(groups).reshape(-1)[:depth], depth, block, blocks)
        if len(order) > depth:
            a = views.pad(a, [0] * a.rank, [0] * (a.rank - 1) + [1])
        codes, a = codes[:, np.minimum(order, depth - 1)], indexing.take(a, graph.constant(order), -1)
    scale = graph.constant(_shaped(node, scales, "scales", (columns, blocks))[:, used])
    zero: Tensor | int = 1 << bits - 1
    if zeros and zeros.dtype is DType.U8:
        packed = _shaped(node, zeros, "zero_points", (columns, ceil_div(blocks * bits, 8)))
        zero = graph.constant(_unpacked(packed, bits)[:, used])
    elif zeros:
        zero = graph.constant(_shaped(node, zeros, "zero_points", (columns, blocks))[:, used])
    weights = dequantize_blocks(graph.constant(codes), scale, zero, (1, block))
    sums = contractions.matmul(a, weights, transposed=True, dtype=contractions.type_of_sums(a, bias))
    if node.get("accuracy_level") == _INT8_ROWS:
        graph.allow_int8(sums)
    return contractions.add_bias(sums, bias, a.dtype)


@translates_contrib(
    "MatMulBnb4",
    "A:floats B:uint8 absmax:floats",
    required="K N block_size quant_type",
    K=int,
    N=int,
    block_size=int,
    quant_type=int,
    transB=1,
    training_mode=0,
)
def _matmul_bnb4(node: Node, a: Tensor, b: Tensor, peaks: Tensor) -> Tensor:
    """Its blocks run on from one row of the weights to the next, and a byte's high half comes first."""
    (_, block), depth, columns = _bits_and_block(node), node.get("K"), node.get("N")
    require(node.get("quant_type") in _CODEBOOKS, "quant_type must be 0 for FP4, or 1 for NF4")
    require(depth > 0 and columns > 0, "K and N must be positive")
    levels, size = _CODEBOOKS[node.get("quant_type")], columns * depth
    pairs = _unpacked(_shaped(node, b, "B", (ceil_div(size, 2), 1)), 4)
    codes = node.graph.constant(pairs[:, ::-1].reshape(-1)[:size].reshape(columns, depth))
    scales = node.graph.constant(_shaped(node, peaks, "absmax", (ceil_div(size, block),)))

    def weight(i: Point) -> Expr:
        return looked_up(codes[i], levels) * scales[(i[0] * depth + i[1]) // block]

    weights = node.graph.map(codes.shape, weight, peaks.dtype)
    return contractions.matmul(a, weights, transposed=bool(node.get("transB")))


@translates_contrib(
    "GatherBlockQuantized",
    "data:int4|uint4|uint8 indices:indices scales:floats zero_points?:int4|uint4|uint8",
    bits=4,
    block_size=128,
    gather_axis=0,
    quantize_axis=1,
)
def _gather_block_quantized(
    node: Node, data: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None = None
) -> Tensor:
    bits, block = _bits_and_block(node)
    along, axis = axis_of(node.get("gather_axis"), data.rank), axis_of(node.get("quantize_axis"), data.rank)
    require(scales.rank == data.rank, f"scales has the shape {text(scales.shape)}, not the rank of data")
    zero: Tensor | int = zeros or 0
    if data.dtype is DType.U8:
        data, zero = node.graph.constant(_unpacked(node.array(data), bits)), 1 << bits - 1
        if zeros:
            unpacked = _unpacked(node.array(zeros), bits)
            zero = node.graph.constant(unpacked[..., : fixed(scales.shape[-1])])
    table = dequantize_blocks(data, scales, zero, replaced((1,) * data.rank, axis, block))
    return indexing.take(table, indexing.wrapped(indices, table.shape[along]), along)
