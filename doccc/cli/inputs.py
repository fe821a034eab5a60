"""The arrays that commands give a library: read from files, or made up."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doccc.errors import InputError
from doccc.runtime.arrays import FOREIGN_TYPES, numpy_dtype
from doccc.runtime.formulas import value_of
from doccc.runtime.metadata import SignatureRecord, TensorRecord

ValuesAt = Callable[[Mapping[str, int]], Mapping[str, tuple[int, int]]]
"""Gives the valid range of each input that is no float, at these sizes of the dimensions."""

_SHARE_OF_ONES = 0.75  # in a mask


def read_inputs(signature: SignatureRecord, texts: Sequence[str]) -> list[NDArray[Any]]:
    """The arrays that NAME=FILE.npy options give, in the order of the signature."""
    names = [tensor.name for tensor in signature.inputs]
    files: dict[str, Path] = {}
    for text in texts:
        # Both a name and a path may hold "=", so the model's names decide where to split.
        name = max((name for name in names if text.startswith(f"{name}=")), key=len, default=None)
        if name is None:
            known = ", ".join(map(repr, names))
            raise InputError(f"--input takes NAME=FILE.npy, not {text!r}; the model's inputs are {known}")
        if name in files:
            raise InputError(f"--input gives {name!r} twice")
        files[name] = Path(text[len(name) + 1 :])
    if missing := [name for name in names if name not in files]:
        raise InputError(f"input {missing[0]!r} is missing")
    return [_read(files[tensor.name], tensor.dtype) for tensor in signature.inputs]


def sample_inputs(
    signature: SignatureRecord, dims: Mapping[str, tuple[int, ...]], values_at: ValuesAt | None = None
) -> list[NDArray[Any]]:
    """Seeded values. Integers and bools lie in the ranges of `values_at`, or else in the library's own."""
    sizes = {dim.name: min(max(dim.min, 1), dim.max) for dim in signature.dims} | signature.passing_sizes
    sizes |= dict.fromkeys(signature.lengths, 0)
    for name, (low, high, *_) in dims.items():
        if name not in sizes:
            raise InputError(f"the library has no open dimension {name!r}")
        if low != high:
            raise InputError(f"--dim {name} needs one size here, not a range")
        sizes[name] = low
    random = np.random.default_rng(0)
    ranges = values_at(sizes) if values_at else signature.valid_values
    arrays = []
    for tensor in signature.inputs:
        shape = [value_of(signature.formulas[n], sizes) if isinstance(n, str) else n for n in tensor.shape]
        values = _drawn(tensor, shape, ranges.get(tensor.name, (1, 1)), random)
        arrays.append(np.asarray(values, numpy_dtype(tensor.dtype)))
    return arrays


def _drawn(
    tensor: TensorRecord, shape: Sequence[int], valid: tuple[int, int], random: np.random.Generator
) -> NDArray[Any]:
    if "float" in tensor.dtype:
        return random.standard_normal(shape)
    if valid == (0, 1):
        mask = np.atleast_1d(random.random(shape) < _SHARE_OF_ONES)
        mask[..., :1] = True  # a softmax over a row that is all masked has no meaning
        return mask.reshape(shape)
    values = random.integers(*valid, shape, endpoint=True)
    if "offset" in tensor.name.lower() and len(shape) == 1 and numpy_dtype(tensor.dtype).itemsize > 2:
        values.sort()  # as for bags of embeddings, of which the first starts at 0
        values[:1] = 0
    return values


def _read(path: Path, dtype: str) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is not a .npy array: {error}") from error
    # The format has no name for a foreign type, and stores it as plain bytes.
    is_unnamed = dtype in FOREIGN_TYPES and array.dtype == f"V{numpy_dtype(dtype).itemsize}"
    return array.view(numpy_dtype(dtype)) if is_unnamed else array
