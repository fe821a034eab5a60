"""Contractions, convolutions, pools and normalizations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.onnx.loading import element_type
from doccc.frontend.onnx.node import TRANSLATIONS, Node, translates
from doccc.frontend.ops import (
    contractions,
    deconvolution,
    indexing,
    linear_algebra,
    normalization,
    reductions,
    scalar,
    updates,
    views,
    windows,
)
from doccc.frontend.ops.windows import Window
from doccc.frontend.sizes import axis_of, equal, require, text
from doccc.ir.addressing import ravel, unravel
from doccc.ir.expr import index_value, where
from doccc.ir.index import Index, ceil_div, maximum, product
from doccc.ir.operations import Op
from doccc.ir.types import DType

TRANSLATIONS["MatMul"] = lambda node, a, b: contractions.matmul(a, b)
TRANSLATIONS["Det"] = lambda node, x: linear_algebra.determinant(x)
TRANSLATIONS["Einsum"] = lambda node, *operands: contractions.einsum(node.get("equation"), operands)


@translates("Gemm")
def gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    fits = b.rank == 2 and (a.rank == 2 or node.opset >= 29)
    require(fits, f"it needs matrices, not {text(a.shape)} and {text(b.shape)}")
    a = views.swap(a, -2, -1) if node.get("transA") and a.rank > 1 else a
    return contractions.gemm(a, b, c, node.get("alpha"), node.get("beta"), node.get("transB"))


def _declared_windows(node: Node, kernel: Sequence[Index]) -> list[Window]:
    rank = len(kernel)
    strides, dilations = (node.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.get("pads") or [0] * 2 * rank
    rows = zip(kernel, strides, dilations, pads[:rank], pads[rank:], strict=True)
    return [Window(*row, ceil=bool(node.get("ceil_mode"))) for row in rows]


def _auto_pad(node: Node) -> str:
    return node.choice("auto_pad", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")


def _shared_out(window: Window, padding: Index, more_after: bool) -> Window:
    before = padding // 2 if more_after else padding - padding // 2
    return replace(window, before=before, after=padding - before)


def windows_of(node: Node, image: Sequence[Index], kernel: Sequence[Index]) -> list[Window]:
    def padded(window: Window, length: Index) -> Window:
        if not _auto_pad(node).startswith("SAME"):
            return window if _auto_pad(node) == "NOTSET" else replace(window, before=0, after=0)
        reach = (ceil_div(length, window.stride) - 1) * window.stride + window.span
        return _shared_out(window, maximum(reach - length, 0), _auto_pad(node) == "SAME_UPPER")

    return [padded(w, length) for w, length in zip(_declared_windows(node, kernel), image, strict=True)]


@translates("Conv")
def conv(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return windows.conv(x, weight, bias, windows_of(node, x.shape[2:], weight.shape[2:]), node.get("group"))


@translates("ConvTranspose")
def _conv_transpose(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rank, auto_pad = x.rank - 2, _auto_pad(node)

    def cropped(window: Window, length: Index, extra: int, wanted: Index | None) -> Window:
        if wanted is None and auto_pad.startswith("SAME"):
            wanted = length * window.stride
        if wanted is None:
            return replace(window, after=window.after - extra)
        full = (length - 1) * window.stride + window.span
        before = _shared_out(window, maximum(full + extra - wanted, 0), auto_pad == "SAME_UPPER").before
        return replace(window, before=before, after=full - before - wanted)

    extras, sizes = node.get("output_padding", [0] * rank), node.get("output_shape", [None] * rank)[-rank:]
    rows = zip(_declared_windows(node, weight.shape[2:]), x.shape[2:], extras, sizes, strict=True)
    return deconvolution.conv_transpose(x, weight, bias, [cropped(*row) for row in rows], node.get("group"))


@translates("Col2Im")
def _col2im(node: Node, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    return windows.columns_to_image(x, node.sizes(image), _declared_windows(node, node.sizes(block)))


def _pool_windows(node: Node, x: Tensor) -> list[Window]:
    return windows_of(node, x.shape[2:], node.get("kernel_shape"))


@translates("MaxPool")
def _max_pool(node: Node, x: Tensor) -> tuple[Tensor, ...]:
    maxima, image = windows.pool(Op.MAX, x, _pool_windows(node, x)), x.shape[2:]
    if not node.wants(1):
        return (maxima,)
    positions = windows.max_pool_positions(x, maxima, _pool_windows(node, x))
    if node.get("storage_order"):
        transposed = node.graph.map(
            [product(image)], lambda i: index_value(ravel(unravel(i[0], image)[::-1], image[::-1])), DType.I64
        )
        positions = indexing.take(transposed, positions, 0)
    return maxima, node.graph.map(
        maxima.shape,
        lambda i: positions[i] + index_value(ravel(i[:2], x.shape[:2]) * product(image)),
        DType.I64,
    )


@translates("MaxUnpool")
def _max_unpool(node: Node, x: Tensor, indices: Tensor, wanted: Tensor | None = None) -> Tensor:
    pairs = zip(_declared_windows(node, node.get("kernel_shape")), x.shape[2:], strict=True)
    shape = [*x.shape[:2], *((n - 1) * w.stride + w.span - w.before - w.after for w, n in pairs)]
    shape = node.sizes(wanted) if wanted else shape
    zeros = node.graph.full([product(shape)], 0, x.dtype)
    return views.reshape(updates.scatter(zeros, views.flatten(indices), views.flatten(x), 0, None), shape)


@translates("AveragePool")
def average_pool(node: Node, x: Tensor) -> Tensor:
    sliding, counts_padding = _pool_windows(node, x), node.get("count_include_pad")
    if counts_padding and not any(w.before != 0 or w.after != 0 for w in sliding):
        for window, length in zip(sliding, x.shape[2:], strict=True):
            require(
                window.dilation == 1
                or equal(window.count(length), replace(window, ceil=False).count(length)),
                "ONNX's tests and ONNX Runtime disagree on whether count_include_pad counts what a dilated "
                "window overhangs when there are no pads; set it to 0, or give pads",
            )
    return windows.average_pool(x, sliding, counts_padding)


@translates("LpPool")
def _lp_pool(node: Node, x: Tensor) -> Tensor:
    powers = pointwise(lambda v: scalar.constant_power(scalar.absolute(v), node.get("p")), x.widened())
    sums = windows.pool(Op.ADD, powers, _pool_windows(node, x))
    return pointwise(scalar.constant_power, sums, 1 / node.get("p"), dtype=x.dtype)


TRANSLATIONS["GlobalAveragePool"] = lambda node, x: reductions.mean(x, range(2, x.rank))
TRANSLATIONS["GlobalMaxPool"] = lambda node, x: reductions.reduce(Op.MAX, x, range(2, x.rank))
TRANSLATIONS["GlobalLpPool"] = lambda node, x: reductions.norm(x, node.get("p"), range(2, x.rank))


@translates("BatchNormalization")
def _batch_norm(
    node: Node, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> Tensor | tuple[Tensor, ...]:
    epsilon, momentum = node.get("epsilon"), node.get("momentum")
    if not node.get("spatial", 1):
        weight, bias, mean, variance = map(views.flatten, (weight, bias, mean, variance))
        flat = normalization.batch_norm(views.flatten(x, 1), weight, bias, mean, variance, epsilon)
        return views.reshape(flat, x.shape)
    if not node.get("training_mode"):
        return normalization.batch_norm(x, weight, bias, mean, variance, epsilon)
    seen = normalization.batch_statistics(x)
    running = (
        (old.to(new.dtype) * momentum + new * (1 - momentum)).to(old.dtype)
        for old, new in zip((mean, variance), seen, strict=True)
    )
    return normalization.batch_norm(x, weight, bias, *seen, epsilon), *running


@translates("LayerNormalization")
def _layer_norm(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, ...]:
    axes = range(axis_of(node.get("axis"), x.rank), x.rank)
    values, *statistics = normalization.layer_norm(x, axes, weight, bias, node.get("epsilon"))
    return values, *(statistic.to(element_type(node.get("stash_type"))) for statistic in statistics)


@translates("RMSNormalization")
def _rms_norm(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    axes = range(axis_of(node.get("axis"), x.rank), x.rank)
    return normalization.rms_norm(x, axes, weight, node.get("epsilon")).to(weight.dtype)


@translates("InstanceNormalization", "GroupNormalization")
def _group_norm(node: Node, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    groups = node.get("num_groups", x.shape[1])
    if node.operator == "GroupNormalization" and node.opset < 21:
        each = (groups, x.shape[1] // groups)
        weight, bias = (views.flatten(views.expand(views.along(p, 0, 2), each)) for p in (weight, bias))
    return normalization.group_norm(x, groups, weight, bias, node.get("epsilon")).values


@translates("LpNormalization")
def _lp_norm(node: Node, x: Tensor) -> Tensor:
    norms = reductions.norm(x.widened(), node.get("p"), [node.get("axis")])
    return pointwise(lambda v, norm: where(scalar.equal(norm, 0), 0, v / norm), x, norms, dtype=x.dtype)


@translates("LRN")
def _lrn(node: Node, x: Tensor) -> Tensor:
    return normalization.local_response_norm(x, *map(node.get, ("size", "alpha", "beta", "bias")))
