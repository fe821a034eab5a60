"""The comparison by which tests hold a result to a relative tolerance."""

import numpy as np

from doccc.ir.accuracy import error_of

# A test's model has a few layers, so its errors are spread more evenly than those of a whole network.
ELEMENT_ALLOWANCE = 6


def error_between(result, expected, least_size=0.0):
    """The relative error of the whole result, or a sixth of its worst element's if that is more."""
    return error_of(np.asarray(result), np.asarray(expected), ELEMENT_ALLOWANCE, least_size)
