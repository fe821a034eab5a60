"""What calibration keeps of an activation, in memory that does not grow with the samples."""

import numpy as np

from doccc.ir.types import Array

_EXTREME_ROWS = 96
_ORDINARY_ROWS = 288


class Statistics:
    """Each channel's range and mean, and a stratified sample of rows. Rows that are not finite are left out.

    Clipping harms a few rows greatly, and rounding harms all a little. So the sample has the rows with the
    largest values, and others that are drawn at random.
    """

    def __init__(self, width: int) -> None:
        self.count = 0
        self.low = np.zeros(width, np.float32)
        self.high = np.zeros(width, np.float32)
        self._totals = np.zeros(width)
        self._extreme = _Best(_EXTREME_ROWS, width)
        self._ordinary = _Best(_ORDINARY_ROWS, width)
        self._random = np.random.default_rng(0)

    def add(self, rows: Array) -> None:
        peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1))
        if not (is_finite := np.isfinite(peaks)).all():
            rows, peaks = rows[is_finite], peaks[is_finite]
        self.count += len(rows)
        self.low = np.minimum(self.low, rows.min(axis=0, initial=0))
        self.high = np.maximum(self.high, rows.max(axis=0, initial=0))
        self._totals += rows.sum(axis=0, dtype=np.float64)
        displaced, is_extreme = self._extreme.add(rows, peaks)
        self._ordinary.add(displaced, self._random.random(len(displaced)))
        self._ordinary.add(rows, np.where(is_extreme, -1, self._random.random(len(rows))))

    @property
    def means(self) -> Array:
        return self._totals / self.count

    def sample(self) -> tuple[Array, Array]:
        """The rows, and the share of all rows that each stands for."""
        extreme, ordinary = self._extreme.rows, self._ordinary.rows
        each = (self.count - len(extreme)) / max(len(ordinary), 1)
        counts = np.concatenate([np.ones(len(extreme)), np.full(len(ordinary), each)])
        return np.concatenate([extreme, ordinary]), counts / self.count


class _Best:
    """The rows with the highest scores so far. One with a negative score is never kept."""

    def __init__(self, capacity: int, width: int) -> None:
        self._capacity = capacity
        self._scores = np.zeros(0)
        self.rows: Array = np.zeros((0, width), np.float32)

    def add(self, rows: Array, scores: Array) -> tuple[Array, Array]:
        """Gives the old rows that it drops, and which new ones it keeps."""
        old, scores = self.rows, np.concatenate([self._scores, scores])
        is_kept = np.zeros(len(scores), bool)
        is_kept[np.argsort(-scores, kind="stable")[: self._capacity]] = True
        is_kept &= scores >= 0
        of_old, of_new = is_kept[: len(old)], is_kept[len(old) :]
        self.rows, self._scores = np.concatenate([old[of_old], rows[of_new]]), scores[is_kept]
        return old[~of_old], of_new
