"""The arrays that `run` and `bench` give a library: read from files, or made up."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doccc.errors import InputError
from doccc.runtime.arrays import numpy_dtype
from doccc.runtime.formulas import value_of
from doccc.runtime.metadata import SignatureRecord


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


def sample_inputs(signature: SignatureRecord, dims: Mapping[str, tuple[int, int]]) -> list[NDArray[Any]]:
    """Seeded normal floats, and ones for other types: 1 is a divisor, a mask and nearly always an index."""
    sizes = {dim.name: min(max(dim.min, 1), dim.max) for dim in signature.dims} | signature.passing_sizes
    for name, (low, high) in dims.items():
        if name not in sizes:
            raise InputError(f"the library has no open dimension {name!r}")
        if low != high:
            raise InputError(f"--dim {name} needs one size here, not a range")
        sizes[name] = low
    random = np.random.default_rng(0)
    arrays = []
    for tensor in signature.inputs:
        shape = [value_of(signature.formulas[n], sizes) if isinstance(n, str) else n for n in tensor.shape]
        values = random.standard_normal(shape) if "float" in tensor.dtype else np.ones(shape)
        arrays.append(np.asarray(values, numpy_dtype(tensor.dtype)))
    return arrays


def _read(path: Path, dtype: str) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is not a .npy array: {error}") from error
    # The format has no name for bfloat16, and stores it as pairs of bytes.
    return array.view(numpy_dtype(dtype)) if dtype == "bfloat16" and array.dtype == "V2" else array
