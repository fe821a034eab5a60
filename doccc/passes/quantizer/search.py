"""Chooses the scheme that adds the least error to the results of an activation's layers.

Two things are searched. Smoothing gives wide channels a larger step, which their weights make up for, so
that a few outlying channels do not cost all others their precision. Clipping gives up the rarest large values
for a finer step. A candidate is judged by the squared error that it adds to the sums, on sampled rows.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from doccc.ir.types import Array, DType
from doccc.options import Scheme
from doccc.passes.quantizer.activations import Activation
from doccc.passes.quantizer.schemes import SIGNED_CODES, SMALLEST_PEAK, by_rows, largest_code
from doccc.passes.quantizer.statistics import Statistics

_SMOOTHINGS = (0.0, 0.5)  # the share of a channel's width, as an exponent, that goes into its step
_WIDEST_SMOOTHING = 64  # A channel that was silent in the samples may not be in other data.
_CLIPPINGS = (1.0, 0.85, 0.7, 0.55, 0.4)  # the share of the observed range that the codes cover
_FLOAT8_HEADROOM = 2  # for data beyond the samples' range. It costs a float no precision.
_WORTHWHILE = 0.95  # A bolder candidate must cut the error to this share, since the samples are few.
_SAMPLED_COLUMNS = 128
# An error is relative to the data's mean square, but to no more than this many times their variance. Raw
# measurements around a large offset would otherwise seem to lose nothing.
_LARGEST_OFFSET_SHARE = 4
_FEWEST_ROWS_FOR_VARIANCE = 16

_GOOD_ERROR = {"int8": 0.03, "fp8": 0.06}  # Beyond this, scaling each row at run time may be worth its cost.
_WORST_ERROR = 0.1  # Beyond this, the layers stay in floating point.


def choose_scheme(
    activation: Activation,
    statistics: Statistics,
    constants: Mapping[str, Array],
    pads_any_code: bool,
    is_forced: bool,
) -> Scheme:
    """Unless the target `pads_any_code` for nothing, a padded tensor's zero point is 0 in either sign."""
    search = _Search(activation, statistics, constants)
    is_symmetric = not pads_any_code and any(layer.is_padded for layer in activation.layers)
    best = _best(search.static_schemes(is_symmetric))
    if _error(best) > _GOOD_ERROR[activation.precision] and all(each.has_rows for each in activation.layers):
        best = _best(iter([best, *search.row_schemes()]))
    if _error(best) > _WORST_ERROR and not is_forced:
        return Scheme("none", error=best.error)
    return replace(best, mean_bytes=statistics.means.astype("<f4").tobytes())


def _error(scheme: Scheme) -> float:
    return scheme.error or 0.0


def _best(candidates: Iterator[Scheme]) -> Scheme:
    best = next(candidates)
    for candidate in candidates:
        best = candidate if _error(candidate) < _WORTHWHILE * _error(best) else best
    return best


class _Search:
    def __init__(
        self, activation: Activation, statistics: Statistics, constants: Mapping[str, Array]
    ) -> None:
        self._statistics = statistics
        self._dtype = SIGNED_CODES[activation.precision]
        self._rows, self._shares = statistics.sample()
        self._squares = self._shares @ np.square(self._rows, dtype=np.float64)
        self._weights = [(layer.matrix(constants), layer.channel_matrix()) for layer in activation.layers]
        self._variances = self._shares @ np.square(self._rows - statistics.means)
        # How much a channel's squared error adds to those of all sums.
        self._gains = sum(_by_channel(np.square(w), at, activation.width) for w, at in self._weights)

    def static_schemes(self, is_symmetric: bool) -> Iterator[Scheme]:
        for exponent, divisors, weight_noise in self._smoothings():
            low, high = (self._statistics.low / divisors).min(), (self._statistics.high / divisors).max()
            peak = max(high, -low, SMALLEST_PEAK)
            if self._dtype.is_float:
                steps = divisors * (_FLOAT8_HEADROOM * peak / largest_code(self._dtype))
                rounded = self._dtype.round(self._rows / steps).astype(np.float32) * steps
                yield Scheme("static", 0, self._error(rounded, weight_noise), _stored(steps))
                continue
            if is_symmetric and low < 0:
                step, zero = peak / DType.I8.highest, -int(DType.I8.lowest)
            else:
                step = max(high - low, SMALLEST_PEAK) / DType.U8.highest
                zero = round(-low / step)
            for share in _CLIPPINGS:
                steps = divisors * (step * share)
                met = steps * self._peaks_without_value**exponent
                rounded = np.clip(np.rint(self._rows / met), -zero, DType.U8.highest - zero) * met
                yield Scheme("static", zero, self._error(rounded, weight_noise), _stored(steps))

    def row_schemes(self) -> Iterator[Scheme]:
        for _, divisors, weight_noise in self._smoothings():
            codes, scales = by_rows(self._rows / divisors, self._dtype)
            rounded = codes.astype(np.float32) * scales * divisors
            yield Scheme("rows", 0, self._error(rounded, weight_noise), _stored(divisors))

    def _smoothings(self) -> Iterator[tuple[float, Array, float]]:
        """The exponent, each channel's divisor, and the squared error of the weights that take those over."""
        peaks = np.maximum(self._statistics.high, -self._statistics.low).astype(np.float64)
        ratios = _floored(peaks) / _floored(np.sqrt(self._gains))
        for exponent in _SMOOTHINGS[:1] if self._dtype.is_float else _SMOOTHINGS:
            divisors = ((ratios / ratios.max()) ** exponent).astype(np.float32)
            yield exponent, divisors, sum(self._weight_noise(w, at, divisors) for w, at in self._weights)

    @cached_property
    def _peaks_without_value(self) -> Array:
        """For each sampled value, the share of its channel's peak that the other rows would have shown.

        In a few rows, some channels are narrow only by chance. New data would pass their ranges as often as
        one of these rows passes the range of the others, so each value is judged by the step that those give.
        """
        if len(self._rows) < self._statistics.count:
            return np.ones((), np.float32)
        sizes = np.abs(self._rows)
        second, first = _floored(np.sort(np.vstack([0 * sizes[:1], sizes]), axis=0)[-2:])
        return np.where(sizes == first, second / first, np.float32(1))

    def _weight_noise(self, weights: Array, channels: Array, divisors: Array) -> float:
        """The mean of the data adds none, since the quantizer corrects each column for it."""
        stride = max(len(weights) // _SAMPLED_COLUMNS, 1)
        channels = channels[::stride]
        smoothed = weights[::stride] * divisors[channels]
        codes, scales = by_rows(smoothed, self._dtype)
        variances = self._variances / np.square(divisors)
        return (
            float((np.square(codes.astype(np.float32) * scales - smoothed) * variances[channels]).sum())
            * stride
        )

    def _error(self, rounded: Array, weight_noise: float) -> float:
        noise = self._shares @ np.square(rounded - self._rows, dtype=np.float64) @ self._gains + weight_noise
        signal = self._squares @ self._gains
        if self._statistics.count >= _FEWEST_ROWS_FOR_VARIANCE and self._variances.any():
            signal = min(signal, _LARGEST_OFFSET_SHARE * (self._variances @ self._gains))
        return float(np.sqrt(noise / signal)) if signal else 0.0


def _by_channel(values: Array, channels: Array, width: int) -> Array:
    """The sum of each channel's values."""
    alike = values.sum(axis=0, keepdims=True) if len(channels) == 1 else values
    return np.bincount(channels.ravel(), alike.ravel(), width)


def _floored(values: Array) -> Array:
    return np.maximum(values, max(values.max() / _WIDEST_SMOOTHING, SMALLEST_PEAK))


def _stored(values: Array) -> bytes:
    return values.astype("<f4").tobytes()
