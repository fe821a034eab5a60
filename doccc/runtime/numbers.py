"""Python's numbers and complex arrays as a library's inputs, which are all arrays of real types."""

from typing import Any

import numpy as np

from doccc.errors import InputError
from doccc.runtime.arrays import numpy_dtype
from doccc.runtime.metadata import TensorRecord


def as_input(tensor: TensorRecord, given: Any) -> Any:
    """`given` itself, unless it is a number for a scalar input, or complex for one that ends in pairs."""
    dtype = numpy_dtype(tensor.dtype)
    is_number = type(given) in (bool, int, float, complex)
    if dtype in (np.float32, np.float64) and tensor.shape[-1:] == (2,):
        array = np.array(given, np.result_type(dtype, 1j)) if type(given) is complex else given
        if getattr(getattr(array, "dtype", None), "kind", "") == "c":
            return array[..., None].view(array.real.dtype)
    if not is_number or tensor.shape or np.result_type(dtype, given) != dtype:
        return given
    try:
        return np.array(given, dtype)
    except OverflowError as error:
        raise InputError(f"input {tensor.name!r} has type {dtype}, which cannot hold {given}") from error
