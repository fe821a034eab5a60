"""Contractions, convolutions, pools, normalizations and resizing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from doccc.frontend.graph import Tensor
from doccc.frontend.ops import (
    contractions,
    deconvolution,
    normalization,
    resize,
    sampling,
    scalar,
    views,
    windows,
)
from doccc.frontend.ops.windows import Window
from doccc.frontend.sizes import fixed, mismatch, require
from doccc.frontend.torch.call import Call, translates
from doccc.ir.expr import Const, Expr, const, holds, where
from doccc.ir.index import Index, total
from doccc.ir.operations import Op

_SMALL_IMAGE = 128  # height plus width

translates("linear")(lambda call, x, weight, bias: contractions.linear(x, weight, bias))
translates("matmul mm bmm mv dot")(lambda call, a, b: contractions.matmul(a, b))
translates("einsum")(
    lambda call, equation, xs, path=None: contractions.einsum(equation, [*map(call.tensor, xs)])
)
translates("addmm baddbmm addmv")(
    lambda call, c, a, b, beta=1, alpha=1: contractions.gemm(a, b, c, alpha, beta)
)


@translates("scaled_dot_product_attention")
def _attention(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    require(dropout == 0, "with dropout it is random; call eval() on the module")
    if enable_gqa:
        k, v = (contractions.share_heads(x, q.shape[-3]) for x in (k, v))
    if isinstance(scale, Tensor):
        q, scale = q * scale.to(q.dtype), 1
    return contractions.attention(q, k, v, mask, causal, scale)


def _ranks(*patterns: str) -> str:
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


def _rank(call: Call) -> int:
    """The 2 of `max_pool2d`."""
    return int(next(letter for letter in call.operator if letter.isdigit()))


def _each(values: Any, rank: int) -> list[Any]:
    """One value stands for all axes."""
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * rank if len(listed) == 1 else listed


def _windows(
    rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool = False
) -> list[Window]:
    rows = zip(
        *(_each(values, rank) for values in (kernel, stride or kernel, dilation, padding)), strict=True
    )
    return [Window(size, step, spacing, pad, pad, ceil) for size, step, spacing, pad in rows]


@translates("convolution")
def _convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Tensor:
    rank, batched = weight.rank - 2, x if x.rank == weight.rank else views.unsqueeze(x, [0])
    sliding = _windows(rank, weight.shape[2:], stride, 0 if isinstance(padding, str) else padding, dilation)
    if padding == "same":
        sliding = [replace(w, before=(w.span - 1) // 2, after=w.span // 2) for w in sliding]
    if transposed:
        sliding = [replace(w, after=w.after - n) for w, n in zip(sliding, _each(extra, rank), strict=True)]
    result = (deconvolution.conv_transpose if transposed else windows.conv)(
        batched, weight, bias, sliding, groups
    )
    return result if batched is x else views.squeeze(result, [0])


@translates(_ranks("conv{}d", "conv{}d.padding"))
def _conv(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    stride, padding, dilation, groups = arguments
    return _convolution(call, x, weight, bias, stride, padding, dilation, False, 0, groups)


@translates("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def _conv_transpose(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    stride, padding, extra, groups, dilation = arguments
    return _convolution(call, x, weight, bias, stride, padding, dilation, True, extra, groups)


@translates("im2col")
def _im2col(call: Call, x: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    batched = x if x.rank == 4 else views.unsqueeze(x, [0])
    result = windows.image_to_columns(batched, _windows(2, kernel, stride, padding, dilation))
    return result if batched is x else views.squeeze(result, [0])


@translates("col2im")
def _col2im(
    call: Call, x: Tensor, image: Any, kernel: Any, dilation: Any, padding: Any, stride: Any
) -> Tensor:
    batched = x if x.rank == 3 else views.unsqueeze(x, [0])
    result = windows.columns_to_image(
        batched, _each(image, 2), _windows(2, kernel, stride, padding, dilation)
    )
    return result if batched is x else views.squeeze(result, [0])


@translates(_ranks("max_pool{}d", "max_pool{}d_with_indices"))
def _max_pool(call: Call, x: Tensor, *arguments: Any) -> Tensor | tuple[Tensor, Tensor]:
    sliding = _windows(_rank(call), *arguments)
    maxima = windows.pool(Op.MAX, x, sliding)
    return (maxima, windows.max_pool_positions(x, maxima, sliding)) if "indices" in call.operator else maxima


@translates(_ranks("avg_pool{}d"))
def _average_pool(
    call: Call,
    x: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    padded: bool,
    divisor: Any = None,
) -> Tensor:
    sliding = _windows(_rank(call), kernel, stride, padding, 1, ceil)
    return (
        windows.pool(Op.ADD, x.widened(), sliding) / divisor
        if divisor
        else windows.average_pool(x, sliding, padded)
    )


@translates(_ranks("adaptive_avg_pool{}d") + " _adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average_pool(call: Call, x: Tensor, image: Any) -> Tensor:
    return windows.adaptive_pool(Op.ADD, x, _each(image, _rank(call)))


@translates(_ranks("adaptive_max_pool{}d"))
def _adaptive_max_pool(call: Call, x: Tensor, image: Any) -> tuple[Tensor, Tensor]:
    maxima = windows.adaptive_pool(Op.MAX, x, _each(image, _rank(call)))
    return maxima, windows.adaptive_pool_positions(x, maxima, _rank(call))


@translates("batch_norm")
def _batch_norm(
    call: Call, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Tensor:
    training, _, epsilon, _ = rest
    require(not (training and mean), "in training mode it updates its statistics; call eval() on the module")
    mean, variance = normalization.batch_statistics(x) if training else (mean, variance)
    return normalization.batch_norm(x, weight, bias, mean, variance, epsilon)


@translates("_native_batch_norm_legit_no_training")
def _stored_batch_norm(call: Call, x: Tensor, *arguments: Any) -> tuple[Tensor, None, None]:
    weight, bias, mean, variance, _, epsilon = arguments
    return normalization.batch_norm(x, weight, bias, mean, variance, epsilon), None, None


@translates("_native_batch_norm_legit.no_stats")
def _measured_batch_norm(call: Call, x: Tensor, *arguments: Any) -> tuple[Tensor, None, None]:
    weight, bias, _, _, epsilon = arguments
    return normalization.batch_norm(x, weight, bias, *normalization.batch_statistics(x), epsilon), None, None


@translates("layer_norm native_layer_norm")
def _layer_norm(call: Call, x: Tensor, shape: Any, weight: Any, bias: Any, epsilon: float, *_: Any) -> Any:
    result = normalization.layer_norm(x, range(-len(shape), 0), weight, bias, epsilon)
    return result.values if call.operator == "layer_norm" else result


@translates("rms_norm")
def _rms_norm(call: Call, x: Tensor, shape: Any, weight: Tensor | None, epsilon: float | None) -> Tensor:
    epsilon = float(np.finfo(x.dtype.value_type.numpy).eps) if epsilon is None else epsilon
    return normalization.rms_norm(x, range(-len(shape), 0), weight, epsilon)


@translates("group_norm")
def _group_norm(
    call: Call, x: Tensor, groups: int, weight: Any, bias: Any, epsilon: float, _: bool
) -> Tensor:
    return normalization.group_norm(x, groups, weight, bias, epsilon).values


@translates("native_group_norm")
def _native_group_norm(call: Call, x: Tensor, weight: Any, bias: Any, *rest: Any) -> normalization.Normalized:
    return normalization.group_norm(x, rest[-2], weight, bias, rest[-1])


def _resamplings(x: Tensor, sizes: Any, scales: Any, alignment: str) -> list[resize.Resampling]:
    def along(axis: int, old: Index, new: Index, scale: float | None) -> resize.Resampling:
        def position(i: Expr) -> Expr:
            n, m = scalar.number(old, i.dtype), scalar.number(new, i.dtype)
            if alignment == "corners":
                return where(holds([new - 2]), (n - 1) / (m - 1), 0) * i
            step = n / m if scale is None else const(1 / scale, i.dtype)
            return step * i if alignment == "origins" else step * (i + 0.5) - 0.5

        return resize.Resampling(axis, new, position, resize.line_of(alignment, old, new, scale))

    image = x.shape[2:]
    if scales is not None:
        sizes = [resize.scaled(n, scale, np.float64) for n, scale in zip(image, scales, strict=True)]
    rows = zip(range(2, x.rank), image, sizes, scales or [None] * len(image), strict=True)
    return [along(*row) for row in rows]


@translates(_ranks("upsample_nearest{}d.vec"))
def _nearest(call: Call, x: Tensor, sizes: Any, scales: Any) -> Tensor:
    resamplings = _resamplings(x, sizes, scales, "origins")
    if scales and x.rank == 4:
        room = _SMALL_IMAGE - total(r.size for r in resamplings)
        by_size = _resamplings(x, [r.size for r in resamplings], None, "origins")
        pairs = zip(x.shape[2:], resamplings, by_size, scales, strict=True)
        resamplings = [r if scale % 1 == 0 else _if_small(n, r, plain, room) for n, r, plain, scale in pairs]
    return resize.nearest(x, resamplings, "floor")


def _if_small(
    old: Index, scaled: resize.Resampling, plain: resize.Resampling, room: Index
) -> resize.Resampling:
    """PyTorch's kernel for small images ignores the scale of an axis that stays or doubles in size.

    The image is small where `room` is not negative, and `plain` is the resampling that ignores the scale.
    """
    is_irregular = mismatch(old, scaled.size) * mismatch(2 * old, scaled.size)
    ignores_scale = holds([room, -is_irregular])
    if isinstance(ignores_scale, Const):
        return plain if ignores_scale.value else scaled

    def position(i: Expr) -> Expr:
        return where(ignores_scale, plain.position(i), scaled.position(i))

    return replace(scaled, position=position, line=None)


@translates(_ranks("_upsample_nearest_exact{}d.vec"))
def _nearest_exact(call: Call, x: Tensor, sizes: Any, scales: Any) -> Tensor:
    return resize.nearest(x, _resamplings(x, sizes, scales, "centres"), "round_prefer_ceil")


@translates(
    "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_bicubic2d.vec "
    "_upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec"
)
def _interpolate(call: Call, x: Tensor, sizes: Any, corners: bool, scales: Any) -> Tensor:
    require(x.dtype.is_float, "interpolating integers is not supported")
    is_cubic, is_antialiased = "cubic" in call.operator, call.operator.endswith("_aa")
    resamplings = _resamplings(x, sizes, scales, "corners" if corners else "centres")
    # PyTorch copies an axis whose size stays, whatever its scale. Only plain bicubic applies that scale.
    if is_antialiased or not (is_cubic and scales):
        resamplings = [r.copied_unless(mismatch(x.shape[r.axis], r.size)) for r in resamplings]
    if not is_antialiased:
        return (
            resize.filtered(x, resamplings, resize.cubic(-0.75), 2)
            if is_cubic
            else resize.linear(x, resamplings)
        )
    require(not corners, "antialiasing with aligned corners is not supported")
    pairs = zip(x.shape[2:], resamplings, strict=True)
    ratios = scales or [1 if r.size == old else fixed(r.size) / fixed(old) for old, r in pairs]
    kernel, radius = (resize.cubic(-0.5), 2) if is_cubic else (resize.triangle, 1)
    return resize.filtered(
        x, resamplings, kernel, radius, [max(1 / r, 1) for r in ratios], exclude_outside=True
    )


@translates("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(call: Call, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return sampling.grid_sample(x, grid, modes[mode], paddings[padding], corners)
