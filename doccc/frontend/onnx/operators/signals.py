"""Fourier transforms."""

from __future__ import annotations

from doccc.frontend.graph import Tensor
from doccc.frontend.onnx.node import Node, translates
from doccc.frontend.ops import views
from doccc.frontend.ops.fourier import transform
from doccc.frontend.sizes import axis_of, or_empty


@translates("DFT")
def _dft(node: Node, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None) -> Tensor:
    number = axis_of(node.array(axis).item() if axis else node.get("axis", -2), x.rank)
    inverse, onesided = node.get("inverse"), node.get("onesided")
    natural = or_empty(2 * (x.shape[number] - 1)) if inverse and onesided else x.shape[number]
    return transform(x, number, node.sizes(length)[0] if length else natural, inverse, onesided)


@translates("STFT")
def _stft(
    node: Node, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None
) -> Tensor:
    (hop,), (batch, samples, parts) = node.sizes(step), x.shape
    size = node.sizes(length)[0] if length else window.shape[0] if window else samples
    shape = [batch, or_empty((samples - size) // hop + 1), size, parts]
    frames = node.graph.map(shape, lambda i: x[i[0], i[1] * hop + i[2], i[3]], x.dtype)
    return transform(
        frames * views.along(window, 2, 4) if window else frames, 2, size, False, node.get("onesided")
    )
