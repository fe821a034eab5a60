"""Whether new weights fit the float type in which they may be stored or multiplied later."""

from typing import NamedTuple

import numpy as np

from doccc.ir.types import Array

# How many times the error of the weights that they replace new weights may have.
_MOST_GROWTH = 8


class FloatRange(NamedTuple):
    """A float type errs by `relative_error` for ordinary numbers, and by `absolute_error` for tiny ones."""

    name: str
    largest: float
    relative_error: float
    absolute_error: float

    def holds(self, new: Array, by_column: Array, by_depth: Array, were_exact: bool) -> bool:
        """Whether no weight overflows, and no column and no place along the depth is flushed towards zero.

        Each matrix is [columns, depth]. `by_column` has the old weights of the same columns, and `by_depth`
        those of the same depth. What was as tiny before loses nothing more, such as a trained network's dead
        channel, unless the old weights `were_exact` in this type.
        """
        magnitudes = np.abs(new)
        if not 0 < float(magnitudes.max()) <= self.largest:
            return False
        for old, summed in ((by_column, 1), (by_depth, 0)):
            before = self.relative_error if were_exact else self._errors(np.abs(old), summed)
            if not (self._errors(magnitudes, summed) <= _MOST_GROWTH * before).all():
                return False
        return True

    def _errors(self, magnitudes: Array, summed: int) -> Array:
        """The relative error of each line of the matrix, once it is rounded. A line of zeros has none."""
        means = magnitudes.mean(axis=summed, dtype=np.float64)
        errors = self.absolute_error / np.maximum(means, self.absolute_error)
        return np.where(means == 0, 0, np.maximum(errors, self.relative_error))


FLOAT16 = FloatRange("float16", 65504.0, 2.0**-12, 2.0**-25)
# This is the range of bfloat16 and tf32 too. Matrix instructions may flush its subnormal numbers.
FLOAT32 = FloatRange("float32", 2.0**127, 2.0**-25, 2.0**-126)
