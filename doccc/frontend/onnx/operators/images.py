"""Operators that sample images."""

import math
from collections.abc import Sequence

import numpy as np

from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.onnx.node import Node, translates
from doccc.frontend.onnx.operators.layers import windows_of
from doccc.frontend.ops import resize, sampling, scalar
from doccc.frontend.sizes import axis_of, fixed, mismatch, require
from doccc.ir.expr import Expr, const, holds, where
from doccc.ir.index import Index, bounds, maximum, minimum, total
from doccc.ir.operations import Op
from doccc.ir.types import DType

_ALIGNMENTS = {
    "half_pixel": "centres",
    "pytorch_half_pixel": "centres",
    "half_pixel_symmetric": "centres",
    "align_corners": "corners",
    "asymmetric": "origins",
    "tf_half_pixel_for_nn": None,
    "tf_crop_and_resize": None,
}


@translates("Resize", "Upsample")
def _resize(node: Node, x: Tensor, *inputs: Tensor | None) -> Tensor:
    given = [
        None if tensor is None or tensor.shape == (0,) else tensor for tensor in (*inputs, None, None, None)
    ]
    is_old = node.opset < 11
    region, scales, sizes = (None, given[0], None) if is_old else given[:3]
    axes = [axis_of(axis, x.rank) for axis in node.get("axes", range(x.rank))]
    old = [x.shape[axis] for axis in axes]
    new, factors = _new_sizes(node, old, scales, sizes)
    transform = "asymmetric" if is_old else node.choice("coordinate_transformation_mode", *_ALIGNMENTS)
    is_crop = transform == "tf_crop_and_resize"
    if new == old and not is_crop:
        return x  # Whatever the scales, as in ONNX Runtime and PyTorch.
    corners = node.array(region).tolist() if is_crop and region else [0] * len(axes) + [1] * len(axes)
    rows = zip(axes, old, new, factors, corners[: len(axes)], corners[len(axes) :], strict=True)
    resamplings = [_resampling(transform, *row) for row in rows]
    if not is_crop:  # Open sizes may agree in some calls only.
        changes = [mismatch(n, m) for n, m in zip(old, new, strict=True)]
        any_changes = minimum(total(changes), 1)
        resamplings = [
            resampling.copied_unless(own if factor in (None, 1) else any_changes)
            for resampling, own, factor in zip(resamplings, changes, factors, strict=True)
        ]
    result = _sampled(node, x, resamplings, factors)
    return _extrapolated(result, x, resamplings, node.get("extrapolation_value")) if is_crop else result


def _new_sizes(
    node: Node, old: Sequence[Index], scales: Tensor | None, sizes: Tensor | None
) -> tuple[list[Index], list[float | None]]:
    """The sizes of the result, and the scales where those are not simply the ratios of the sizes."""
    if sizes is None:
        factors = node.array(scales).tolist() if scales else node.get("scales")
        require(factors and min(factors) > 0, "it needs sizes or positive scales")
        return [resize.scaled(n, factor, np.float32) for n, factor in zip(old, factors, strict=True)], factors
    require(scales is None, "it has both sizes and scales")
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return node.found_sizes(sizes), [None] * len(old)
    ratios = [fixed(m) / fixed(n) for m, n in zip(node.sizes(sizes), old, strict=True)]
    factor = min(ratios) if policy == "not_larger" else max(ratios)
    return [math.floor(fixed(n) * factor + 0.5) for n in old], [factor] * len(old)


def _resampling(
    transform: str, axis: int, old: Index, new: Index, scale: float | None, start: float, end: float
) -> resize.Resampling:
    def position(i: Expr) -> Expr:
        n, m = scalar.number(old, i.dtype), scalar.number(new, i.dtype)
        factor = m / n if scale is None else const(scale, i.dtype)
        centred, several = (i + 0.5) / factor - 0.5, holds([new - 2])
        return {
            "half_pixel": centred,
            "pytorch_half_pixel": where(several, centred, 0),
            "half_pixel_symmetric": n / 2 * (1 - m / (n * factor)) + centred,
            "align_corners": where(several, i * (n - 1) / (m - 1), 0),
            "asymmetric": i / factor,
            "tf_half_pixel_for_nn": (i + 0.5) / factor,
            "tf_crop_and_resize": where(
                several, start * (n - 1) + i * (end - start) * (n - 1) / (m - 1), (start + end) / 2 * (n - 1)
            ),
        }[transform]

    alignment = _ALIGNMENTS[transform]
    is_whole = old == new and scale in (None, 1) and (start, end) == (0, 1)
    is_irregular = (transform == "pytorch_half_pixel" and bounds(new)[0] < 2) or (
        transform == "half_pixel_symmetric" and scale is not None
    )
    line = None if alignment is None or is_irregular else resize.line_of(alignment, old, new, scale)
    return resize.Resampling(axis, new, position, resize.Line(1, 0, 1) if is_whole else line)


def _sampled(
    node: Node, x: Tensor, resamplings: list[resize.Resampling], factors: list[float | None]
) -> Tensor:
    mode = node.choice("mode", "nearest", "linear", "cubic")
    if mode == "nearest":
        if node.opset >= 11:
            return resize.nearest(
                x,
                resamplings,
                node.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
            )
        for resampling, factor in zip(resamplings, factors, strict=True):
            x = resize.nearest(x, [resampling], "ceil" if factor and factor < 1 else "floor")
        return x
    if not x.dtype.is_float:
        return _as_integers(
            _sampled(node, x.to(DType.F32 if x.dtype.size <= 2 else DType.F64), resamplings, factors), x.dtype
        )
    if mode == "linear" and not node.get("antialias"):
        return resize.linear(x, resamplings)
    stretches = [
        max(1 / factor if factor else fixed(x.shape[r.axis]) / fixed(r.size), 1)
        if r.size != x.shape[r.axis]
        else 1
        for r, factor in zip(resamplings, factors, strict=True)
        if node.get("antialias")
    ]
    kernel, radius = (
        (resize.triangle, 1) if mode == "linear" else (resize.cubic(node.get("cubic_coeff_a")), 2)
    )
    return resize.filtered(x, resamplings, kernel, radius, stretches, node.get("exclude_outside"))


def _extrapolated(result: Tensor, x: Tensor, resamplings: list[resize.Resampling], fill: float) -> Tensor:
    def value(i: Point) -> Expr:
        element = result[i]
        for resampling in resamplings:
            place = resampling.position(scalar.number(i[resampling.axis], DType.F32))
            last = scalar.number(maximum(x.shape[resampling.axis] - 1, 0), DType.F32)
            element = where(scalar.equal(place, scalar.clamp(place, 0, last)), element, fill)
        return element

    return x.graph.map(result.shape, value, x.dtype)


@translates("GridSample")
def _grid_sample(node: Node, x: Tensor, grid: Tensor) -> Tensor:
    mode = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding = node.choice("padding_mode", "zeros", "border", "reflection")
    return sampling.grid_sample(x, grid, mode, padding, node.get("align_corners"))


def _as_integers(x: Tensor, dtype: DType) -> Tensor:
    """ONNX does not say how to round, and ONNX Runtime truncates."""
    return pointwise(lambda value: scalar.clamp(value, dtype.lowest, dtype.highest), x).to(dtype)


@translates("RoiAlign")
def _roi_align(node: Node, x: Tensor, boxes: Tensor, owners: Tensor) -> Tensor:
    return sampling.roi_align(
        x,
        boxes.widened() * node.get("spatial_scale"),
        owners,
        [node.get("output_height"), node.get("output_width")],
        node.get("sampling_ratio"),
        Op.ADD if node.choice("mode", "avg", "max") == "avg" else Op.MAX,
        node.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel") == "half_pixel",
    )


@translates("DeformConv")
def _deform_conv(
    node: Node,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    sliding = windows_of(node, x.shape[2:], weight.shape[2:])
    return sampling.deform_conv(
        x, weight, offsets, bias, mask, sliding, node.get("group"), node.get("offset_group")
    )
