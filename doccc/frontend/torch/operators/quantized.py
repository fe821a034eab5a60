"""The operators in the graphs of PT2E and torchao, and fake quantization."""

from collections.abc import Sequence
from typing import Any

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.ops import contractions, quantization, scalar, views
from doccc.frontend.ops.quantization import Bounds
from doccc.frontend.sizes import axis_of, equal, require, text
from doccc.frontend.torch.call import Call, Scalar, element_type, translates
from doccc.ir.expr import Expr
from doccc.ir.index import Index
from doccc.ir.types import LARGEST_FLOAT8, DType

_PT2E = "quantized_decomposed::"
_FLOAT32_EPSILON = 2.0**-23
_SMALLEST_NORMAL = {DType.F16: 2.0**-14}


def _quantized(x: Tensor, scale: Tensor, zero: Tensor | None, dtype: DType, bounds: Bounds) -> Tensor:
    """PyTorch multiplies by the scale's reciprocal, where ONNX divides."""
    steps = x.to(DType.F32) * pointwise(scalar.reciprocal, scale).to(DType.F32)
    if dtype.is_float8:
        return quantization.to_float8(steps, dtype, saturates=True)
    return quantization.rounded(steps, zero, dtype, bounds)


def _dequantized(codes: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """A zero point that is found at run time is one of the codes, and must be seen to be."""
    if zero and zero.dtype.is_integer and codes.graph.known(zero) is None:
        zero = zero.to(codes.dtype)
    return quantization.dequantize(codes, scale.to(DType.F32), zero)


def _faked(x: Tensor, scale: Tensor, zero: Tensor, bounds: Bounds) -> Tensor:
    low, high = bounds
    dtype = next((t for t in (DType.U8, DType.I8) if t.lowest <= low and high <= t.highest), DType.I32)
    require(zero.dtype.is_integer, "its zero points must be integers")
    return _dequantized(_quantized(x, scale, zero, dtype, bounds), scale, zero)


def _single(call: Call, scale: Tensor | Scalar, zero: Tensor | Scalar) -> tuple[Tensor, Tensor]:
    wide = scale if isinstance(scale, Tensor) else call.tensor(scale, DType.F64)
    return views.reshape(wide, ()), views.reshape(call.tensor(zero, DType.I32), ())


def _by_channel(parameter: Tensor, x: Tensor, axis: int) -> Tensor:
    return views.along(parameter, axis_of(axis, x.rank), x.rank)


def _by_block(parameter: Tensor, x: Tensor, block: Sequence[Index]) -> Tensor:
    """A parameter with one value for each block, in a shape that broadcasts to `x`."""
    is_whole = [equal(size, length) for size, length in zip(x.shape, block, strict=True)]
    axes = list(zip(is_whole, x.shape, block, strict=True))
    table = views.reshape(parameter, [1 if whole else size // length for whole, size, length in axes])
    shape = [1 if whole else size for whole, size, _ in axes]
    return x.graph.map(
        shape,
        lambda i: table[
            tuple(0 if whole else n // length for n, (whole, _, length) in zip(i, axes, strict=True))
        ],
        parameter.dtype,
    )


def _bounds(dtype: Any, low: int | None, high: int | None) -> Bounds:
    """Those of the type stand in for any that are not given."""
    codes = element_type(dtype)
    largest = LARGEST_FLOAT8.get(codes, codes.highest)
    return max(codes.lowest, -largest - 1) if low is None else low, largest if high is None else high


# PT2E


@translates(f"{_PT2E}quantize_per_tensor {_PT2E}quantize_per_tensor.tensor")
def _quantize(call: Call, x: Tensor, scale: Any, zero: Any, low: int, high: int, dtype: Any) -> Tensor:
    return _quantized(x, *_single(call, scale, zero), call.dtype, (low, high))


@translates(f"{_PT2E}dequantize_per_tensor {_PT2E}dequantize_per_tensor.tensor")
def _dequantize(call: Call, codes: Tensor, scale: Any, zero: Any, *_: Any, out_dtype: Any = None) -> Tensor:
    return _dequantized(codes, *_single(call, scale, zero))


@translates(f"{_PT2E}quantize_per_channel")
def _quantize_channels(
    call: Call, x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, dtype: Any
) -> Tensor:
    return _quantized(x, _by_channel(scale, x, axis), _by_channel(zero, x, axis), call.dtype, (low, high))


@translates(f"{_PT2E}dequantize_per_channel")
def _dequantize_channels(
    call: Call, codes: Tensor, scale: Tensor, zero: Tensor | None, axis: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    return _dequantized(codes, _by_channel(scale, codes, axis), zero and _by_channel(zero, codes, axis))


@translates(f"{_PT2E}quantize_per_token")
def _quantize_rows(
    call: Call, x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: Any
) -> Tensor:
    return _quantized(x, scale, zero, call.dtype, (low, high))


@translates(f"{_PT2E}dequantize_per_token")
def _dequantize_rows(call: Call, codes: Tensor, scale: Tensor, zero: Tensor, *_: Any) -> Tensor:
    return _dequantized(codes, scale, zero)


@translates(f"{_PT2E}dequantize_per_channel_group")
def _dequantize_groups(call: Call, codes: Tensor, scale: Tensor, zero: Tensor | None, *_: Any) -> Tensor:
    block = [1, codes.shape[1] // (views.flatten(scale).shape[0] // codes.shape[0])]
    return _dequantized(codes, _by_block(scale, codes, block), zero and _by_block(zero, codes, block))


@translates(f"{_PT2E}choose_qparams.tensor {_PT2E}choose_qparams_symmetric.tensor")
def _choose(call: Call, x: Tensor, low: int, high: int, epsilon: float, dtype: Any) -> list[Tensor]:
    extremes = quantization.extremes(x, range(x.rank))
    if "symmetric" in call.operator:
        middle = 128 if element_type(dtype) is DType.U8 else 0
        found = _symmetric(*extremes, (low, high), epsilon), call.graph.full((), middle, DType.I32)
    else:
        found = _asymmetric(*extremes, (low, high), epsilon)
    return [views.reshape(parameter, (1,)) for parameter in found]


@translates(f"{_PT2E}choose_qparams_per_token_asymmetric {_PT2E}_choose_qparams_per_token_asymmetric_impl")
def _choose_for_rows(call: Call, x: Tensor, dtype: Any) -> tuple[Tensor, Tensor]:
    bounds = DType.I8.lowest, DType.I8.highest
    return _asymmetric(*quantization.extremes(x, [x.rank - 1]), bounds, _FLOAT32_EPSILON)


def _symmetric(least: Tensor, most: Tensor, bounds: Bounds, epsilon: float) -> Tensor:
    half = (bounds[1] - bounds[0]) / 2
    return pointwise(lambda a, b: scalar.larger(scalar.larger(-a, b) / half, epsilon), least, most)


def _asymmetric(least: Tensor, most: Tensor, bounds: Bounds, epsilon: float) -> tuple[Tensor, Tensor]:
    low, high = bounds
    scale = pointwise(lambda a, b: scalar.larger((b - a) / (high - low), epsilon), least, most)
    zero = pointwise(lambda a, step: scalar.clamp(low - scalar.rint(a / step), low, high), least, scale)
    return scale, zero


# torchao


@translates("torchao::choose_qparams_affine")
def _choose_for_blocks(
    call: Call,
    x: Tensor,
    mapping: str,
    block: Sequence[Index],
    dtype: Any,
    low: int | None,
    high: int | None,
    epsilon: float | None,
    *_: Any,
) -> list[Tensor]:
    counts = [
        1 if equal(size, length) else size // length for size, length in zip(x.shape, block, strict=True)
    ]
    blocks = views.reshape(x, [size for pair in zip(counts, block, strict=True) for size in pair])
    least, most = quantization.extremes(blocks, range(1, blocks.rank, 2))
    bounds = _bounds(dtype, low, high)
    epsilon = _SMALLEST_NORMAL.get(x.dtype, 2.0**-126) if epsilon is None else epsilon

    def unclipped(a: Expr, b: Expr) -> Expr:
        return scalar.larger(scalar.larger(a / bounds[0], b / bounds[1]), epsilon)

    if mapping == "ASYMMETRIC":
        scale, zero = _asymmetric(least, most, bounds, epsilon)
    else:
        is_plain = mapping == "SYMMETRIC"
        scale = _symmetric(least, most, bounds, epsilon) if is_plain else pointwise(unclipped, least, most)
        zero = call.graph.full(scale.shape, int((sum(bounds) + 1) / 2), DType.I32)
    is_kept = call.result[0].dim() == x.rank
    shape = [
        count for count, length in zip(counts, block, strict=True) if is_kept or length == 1 or count != 1
    ]
    return [views.reshape(parameter, shape) for parameter in (scale, zero)]


@translates("torchao::quantize_affine")
def _quantize_blocks(
    call: Call,
    x: Tensor,
    block: Sequence[Index],
    scale: Tensor,
    zero: Tensor | None,
    dtype: Any,
    low: int | None,
    high: int | None,
) -> Tensor:
    spread = _by_block(scale, x, block), zero and _by_block(zero, x, block)
    return _quantized(x, *spread, call.dtype, _bounds(dtype, low, high))


@translates("torchao::dequantize_affine")
def _dequantize_blocks(
    call: Call, codes: Tensor, block: Sequence[Index], scale: Tensor, zero: Tensor | None, *_: Any
) -> Tensor:
    return _dequantized(codes, _by_block(scale, codes, block), zero and _by_block(zero, codes, block))


@translates("torchao::quantize_affine_float8_non_decomposed")
def _quantize_float8(call: Call, x: Tensor, scale: Tensor, dtype: Any) -> Tensor:
    return quantization.to_float8(x.widened() / scale.widened(), call.dtype, saturates=True)


@translates("torchao::dequantize_affine_float8_non_decomposed")
def _dequantize_float8(call: Call, codes: Tensor, scale: Tensor, dtype: Any) -> Tensor:
    return _dequantized(codes, scale, None)


@translates("_int_mm")
def _multiply_bytes(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return contractions.matmul(a.to(DType.I32), b.to(DType.I32))


@translates("_scaled_mm")
def _multiply_scaled(
    call: Call, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, bias: Tensor | None, *_: Any
) -> Tensor:
    require(not call.dtype.is_float8, "its result must be wider than 8 bits")
    for scale, axis in ((a_scale, -1), (b_scale, 0)):
        is_plain = scale.rank < 2 or equal(scale.shape[axis], 1)
        require(is_plain, f"its scales must be for tensors, rows or columns, and not {text(scale.shape)}")
    sums = contractions.matmul(_dequantized(a, a_scale, None), _dequantized(b, b_scale, None))
    return contractions.add_bias(sums, bias, call.dtype)


# Fake quantization


@translates("fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine.tensor_qparams")
def _fake(call: Call, x: Tensor, scale: Any, zero: Any, low: int, high: int) -> Tensor:
    return _faked(x, *_single(call, scale, zero), (low, high))


@translates(f"fake_quantize_per_channel_affine {_PT2E}fake_quant_per_channel")
def _fake_channels(
    call: Call, x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int
) -> Tensor:
    return _faked(x, _by_channel(scale, x, axis), _by_channel(zero, x, axis), (low, high))


@translates("_fake_quantize_learnable_per_tensor_affine")
def _fake_learned(
    call: Call, x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, _: float
) -> Tensor:
    return _fake(call, x, scale, _whole(zero, low, high), low, high)


@translates("_fake_quantize_learnable_per_channel_affine")
def _fake_learned_channels(
    call: Call, x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, _: float
) -> Tensor:
    return _fake_channels(call, x, scale, _whole(zero, low, high), axis, low, high)


def _whole(zero: Tensor, low: int, high: int) -> Tensor:
    return pointwise(lambda value: scalar.clamp(scalar.rint(value), low, high), zero).to(DType.I32)


@translates("fused_moving_avg_obs_fake_quant")
def _fake_observed(call: Call, x: Tensor, observes: Tensor, rounds: Tensor, *others: Any) -> Tensor:
    """What quantization-aware training leaves in a model."""
    scale, zero, _, low, high, axis, has_channels = others[2:9]
    is_observing, is_rounding = call.graph.known(observes), call.graph.known(rounds)
    complaint = "it updates its statistics; apply disable_observer to the module, or convert it"
    require(is_observing is not None and is_rounding is not None and not is_observing.any(), complaint)
    if is_rounding is None or not is_rounding.any():
        return x
    if has_channels:
        return _fake_channels(call, x, scale, zero, axis, low, high)
    return _fake(call, x, scale, zero, low, high)
