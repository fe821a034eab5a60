"""Weights that are quantized in blocks."""

from collections.abc import Sequence

from doccc.frontend.graph import Point, Tensor
from doccc.frontend.sizes import require, text
from doccc.ir.expr import Expr, cast
from doccc.ir.index import Index, ceil_div
from doccc.ir.types import DType


def dequantize_blocks(
    codes: Tensor, scale: Tensor, zero: Tensor | int, block: Sequence[Index], dtype: DType | None = None
) -> Tensor:
    """(codes - zero) * scale, where each `block` of codes has a scale, and a zero point if that is a tensor.

    The result has the scale's type, unless `dtype` gives another.
    """
    counts = tuple(ceil_div(size, length) for size, length in zip(codes.shape, block, strict=True))
    for name, part in (("scales", scale), ("zero points", zero)):
        if isinstance(part, Tensor):
            require(part.shape == counts, f"its {name} have the shape {text(part.shape)}, not {text(counts)}")
    shared = _shared_value(zero) if isinstance(zero, Tensor) else zero
    dtype = dtype or scale.dtype

    def value(i: Point) -> Expr:
        number = [index // length for index, length in zip(i, block, strict=True)]
        wide = dtype.value_type
        offset = cast(zero[number], wide) if isinstance(zero, Tensor) and shared is None else shared or 0
        return (cast(codes[i], wide) - offset) * cast(scale[number], wide)

    return codes.graph.map(codes.shape, value, dtype)


def _shared_value(zero: Tensor) -> int | None:
    """The one integer that all the zero points are, as they are in symmetric quantization."""
    array = zero.graph.known(zero) if zero.dtype.is_integer else None
    if array is None or not array.size or (array != array.flat[0]).any():
        return None
    return int(array.flat[0])
