"""Rounds weights to signed codes, with a scale for each block.

The plain scale gives the block's largest weight the lowest code. A slightly larger or smaller one often fits
the other weights better, so several are tried. Each is refitted to its codes by least squares, in which a
weight counts by its magnitude: large weights matter most to a model, and a plain fit would clip them.
"""

import math

import numpy as np

from doccc.ir.types import Array, DType

BLOCK = 32
SCALE = DType.BF16  # It has float32's range. The codes are rounded after the scale is, so its few bits do.

# The codes that the largest weight may aim at. The scale takes the sign that makes them negative.
_AIMS = {DType.I4: (-8, -7, -7.4, -7.7, -8.3, -8.6, -9), DType.I8: (-127, -126, -125)}
_BLOCKS_AT_ONCE = 1024  # These stay in the cache.


def quantize_blocks(weights: Array, dtype: DType) -> tuple[Array, Array]:
    """The codes and the scales of finite `weights`, whose blocks lie along the last axis."""
    *outer, length = weights.shape
    rows = weights.reshape(-1, length)
    count = math.ceil(length / BLOCK)
    codes, scales = np.empty(rows.shape, dtype.numpy), np.empty((len(rows), count), SCALE.numpy)
    step = max(_BLOCKS_AT_ONCE // count, 1)
    for first in range(0, len(rows), step):
        part = slice(first, first + step)
        padded = np.pad(rows[part].astype(np.float32), ((0, 0), (0, -length % BLOCK)))
        own_codes, own_scales = _searched(np.ascontiguousarray(padded.reshape(-1, BLOCK).T), dtype)
        codes[part] = own_codes.T.reshape(len(padded), -1)[:, :length]
        scales[part] = own_scales.reshape(-1, count)
    return codes.reshape(weights.shape), scales.reshape(*outer, count)


def _searched(blocks: Array, dtype: DType) -> tuple[Array, Array]:
    """Each column is a block."""
    lowest, highest = blocks.min(axis=0), blocks.max(axis=0)
    peaks = np.where(-lowest > highest, lowest, highest)
    shapes = _quotient(blocks, peaks)  # Their powers neither overflow nor vanish.
    importance = np.abs(shapes)
    weighted = importance * shapes

    def codes_of(steps: Array) -> Array:
        return np.clip(np.rint(steps), dtype.lowest, dtype.highest)

    best, least_error = np.zeros_like(peaks), np.full_like(peaks, np.inf)
    for aim in _AIMS[dtype]:
        codes = codes_of(shapes * np.float32(aim))
        fitted = _quotient(_dot(weighted, codes), _dot(importance * codes, codes))
        scales = SCALE.round(fitted * peaks).astype(np.float32)
        misses = codes * _quotient(scales, peaks) - shapes
        error = _dot(importance * misses, misses)
        best, least_error = np.where(error < least_error, scales, best), np.minimum(error, least_error)
    return codes_of(_quotient(blocks, best)).astype(np.int8), best


def _dot(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("kb,kb->b", first, second))


def _quotient(dividend: Array, divisor: Array) -> Array:
    """The dividend is zero wherever the divisor is."""
    return np.asarray(dividend / np.where(divisor == 0, 1, divisor))
