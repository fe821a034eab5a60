"""Fourier transforms. A complex tensor has a last axis of 2, and a real one a last axis of 1."""

from __future__ import annotations

from doccc.frontend.graph import Tensor
from doccc.frontend.onnx.node import Node, translates
from doccc.frontend.ops import fourier, views
from doccc.frontend.ops.fourier import Complex
from doccc.frontend.sizes import axis_of, or_empty, require
from doccc.ir.index import Index


def _transform(x: Tensor, axis: int, length: Index, inverse: bool, onesided: bool) -> Tensor:
    require(x.shape[-1] in (1, 2) and axis < x.rank - 1, "the last axis must hold real and imaginary parts")
    real = views.select(x, -1, 0)
    signal = Complex(real, views.select(x, -1, 1)) if x.shape[-1] == 2 else real
    if inverse and onesided:
        side = Complex.of_real(signal) if isinstance(signal, Tensor) else signal
        parts = [fourier.real_inverse(side, axis, length)]
    else:
        spectrum = fourier.transform(signal, axis, length, inverse, onesided)
        parts = [spectrum.real, spectrum.imag]
    return views.stack([fourier.scaled_by_length(part, length, -1 if inverse else 0) for part in parts], -1)


@translates("DFT")
def _dft(node: Node, x: Tensor, length: Tensor | None = None, axis: Tensor | None = None) -> Tensor:
    number = axis_of(node.array(axis).item() if axis else node.get("axis", -2), x.rank)
    inverse, onesided = node.get("inverse"), node.get("onesided")
    natural = or_empty(2 * (x.shape[number] - 1)) if inverse and onesided else x.shape[number]
    return _transform(x, number, node.sizes(length)[0] if length else natural, inverse, onesided)


@translates("STFT")
def _stft(
    node: Node, x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None
) -> Tensor:
    x = views.unsqueeze(x, [2]) if x.rank == 2 else x  # as PyTorch's exporter writes a real signal
    (hop,), (batch, samples, parts) = node.sizes(step), x.shape
    size = node.sizes(length)[0] if length else window.shape[0] if window else samples
    shape = [batch, or_empty((samples - size) // hop + 1), size, parts]
    frames = node.graph.map(shape, lambda i: x[i[0], i[1] * hop + i[2], i[3]], x.dtype)
    return _transform(
        frames * views.along(window, 2, 4) if window else frames, 2, size, False, node.get("onesided")
    )
