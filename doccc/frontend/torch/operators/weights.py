"""PyTorch's products with packed weights, which torchao's weight-only configurations call."""

import numpy as np
import torch

from doccc.errors import InputError
from doccc.frontend.graph import Tensor
from doccc.frontend.ops import contractions, views
from doccc.frontend.ops.weights import dequantize_blocks
from doccc.frontend.sizes import fixed
from doccc.frontend.torch.call import Call, translates
from doccc.ir.types import Array, DType

_ROWS_AT_ONCE = 256


@translates("_weight_int8pack_mm")
def _int8_product(call: Call, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    weights = dequantize_blocks(codes, views.unsqueeze(scales, [1]), 0, (1, codes.shape[1]))
    return contractions.matmul(x, weights, transposed=True)


@translates("_weight_int4pack_mm _weight_int4pack_mm_for_cpu")
def _int4_product(call: Call, x: Tensor, packed: Tensor, block: int, scales_and_shifts: Tensor) -> Tensor:
    """A weight is its signed code times its block's scale, plus its block's shift."""
    graph = call.graph
    data, parameters = graph.known(packed), graph.known(scales_and_shifts)
    if data is None or parameters is None:
        raise InputError("its weights must be constants")
    scales, shifts = np.ascontiguousarray(parameters.astype(np.float32).transpose(2, 1, 0))
    device = "cpu" if call.operator.endswith("for_cpu") else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        raise InputError("its weights are packed for a GPU, so it must be compiled on a machine with one")
    codes = _unpacked(data, len(scales), fixed(x.shape[1]), block, device)

    # A block with no scale is its shift alone, which a scale of 1 and codes of 0 also give.
    codes[np.repeat(scales == 0, block, axis=1)] = 0
    scales[scales == 0] = 1
    scale, zero = graph.constant(scales.astype(parameters.dtype)), graph.constant(-shifts / scales)
    weights = dequantize_blocks(graph.constant(codes.astype(DType.I4.numpy)), scale, zero, (1, block))
    return contractions.matmul(x, weights, transposed=True)


def _unpacked(packed: Array, columns: int, depth: int, block: int, device: str) -> Array:
    """PyTorch's layout is private, and differs between chips. So its own kernel multiplies by an identity."""
    multiply, dtype = torch.ops.aten._weight_int4pack_mm_for_cpu, torch.float32
    if device == "cuda":
        multiply, dtype = torch.ops.aten._weight_int4pack_mm, torch.bfloat16
    unscaled = (
        torch.tensor([1, 0], dtype=dtype, device=device).expand(depth // block, columns, 2).contiguous()
    )
    weights, codes = torch.tensor(packed, device=device), np.empty((columns, depth), np.int8)
    for first in range(0, depth, _ROWS_AT_ONCE):
        positions = torch.arange(first, min(first + _ROWS_AT_ONCE, depth), device=device)
        identity = torch.nn.functional.one_hot(positions, depth).to(dtype)
        rows = multiply(identity, weights, block, unscaled)
        codes[:, first : first + _ROWS_AT_ONCE] = rows.float().cpu().numpy().T
    return codes
