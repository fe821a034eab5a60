"""Calibration samples: reading them, and fitting them to a model's inputs."""

import hashlib
import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doccc.errors import InputError
from doccc.options import Sample
from doccc.runtime.arrays import numpy_dtype
from doccc.runtime.metadata import SignatureRecord, TensorRecord
from doccc.runtime.shapes import read_dims

Array = NDArray[Any]


def read_samples(given: object) -> tuple[Sample, ...]:
    """`given` is the path of an .npz file or of a folder of them, or an iterable of inputs."""
    if given is None:
        return ()
    if isinstance(given, str | os.PathLike):
        path = Path(given)
        files = sorted(path.glob("[!.]*.npz")) if path.is_dir() else [path]
        if not files:
            raise InputError(f"the folder {path} has no .npz files to calibrate on")
        return tuple(map(_read_file, files))
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise InputError(f"calibrate must be a path, or an iterable of inputs, not a {type(given).__name__}")
    items = [given] if isinstance(given, np.ndarray) or hasattr(given, "detach") else given
    samples = tuple(_as_sample(f"calibration sample {n}", inputs) for n, inputs in enumerate(items))
    if not samples:
        raise InputError("calibrate has no samples")
    return samples


def fitted(samples: Iterable[Sample], signature: SignatureRecord) -> Iterator[Sample]:
    """Samples that are each one call's inputs, in the model's order and types."""
    for sample in samples:
        with blamed_on(sample):
            arrays = list(map(_converted, signature.inputs, _in_order(sample, signature.inputs)))
            calls = _unstacked(arrays, signature)
            if not (calls and all(_fits(signature, call) for call in (calls[0], calls[-1]))):
                read_dims(signature, [array.shape for array in arrays])  # whose error has the user's shapes
                calls = [tuple(arrays)]
        yield from (Sample(sample.origin, None, call) for call in calls)


@contextmanager
def blamed_on(sample: Sample) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{sample.origin}: {error}") from error


def digest_of(samples: Iterable[Sample]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(repr((sample.names, [(array.shape, array.dtype) for array in sample.arrays])).encode())
        for array in sample.arrays:
            digest.update(array.tobytes())
    return digest.hexdigest()


def _read_file(path: Path) -> Sample:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return Sample(str(path), tuple(archive), tuple(map(np.asarray, archive.values())))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not an .npz file of arrays, as numpy.savez writes: {error}") from error


def _as_sample(origin: str, inputs: Any) -> Sample:
    if isinstance(inputs, str | os.PathLike):
        return _read_file(Path(inputs))
    names = tuple(map(str, inputs)) if isinstance(inputs, Mapping) else None
    values = (
        inputs.values() if names is not None else inputs if isinstance(inputs, tuple | list) else [inputs]
    )
    try:
        return Sample(origin, names, tuple(map(_as_array, values)))
    except (TypeError, ValueError) as error:
        raise InputError(f"{origin} must be an array, or a tuple or a dict of arrays: {error}") from error


def _as_array(value: Any) -> Array:
    """A copy, since a data loader may reuse its buffers."""
    if hasattr(value, "detach"):  # a PyTorch tensor, whose narrow floats NumPy lacks
        tensor = value.detach().cpu()
        value = (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy()
    return np.array(value)


def _in_order(sample: Sample, inputs: Sequence[TensorRecord]) -> Sequence[Array]:
    names = [tensor.name for tensor in inputs]
    listed = ", ".join(map(repr, names))
    is_unnamed = sample.names in (None, tuple(f"arr_{n}" for n in range(len(sample.arrays))))
    if is_unnamed and len(sample.arrays) != len(names):
        raise InputError(f"it has {len(sample.arrays)} arrays, but the model's inputs are {listed}")
    if is_unnamed:
        return sample.arrays
    given = dict(zip(sample.names or (), sample.arrays, strict=True))
    if missing := [name for name in names if name not in given]:
        raise InputError(f"input {missing[0]!r} is missing: it has {', '.join(map(repr, given))}")
    return [given[name] for name in names]


def _converted(tensor: TensorRecord, array: Array) -> Array:
    """Any numbers can become floats, and other integers can become integers that hold them."""
    dtype, is_float = numpy_dtype(tensor.dtype), "float" in tensor.dtype
    if array.dtype.kind == "V" and array.dtype.isbuiltin == 0 and array.itemsize == dtype.itemsize:
        array = array.view(dtype)  # The format has no name for a foreign type, and stores plain bytes.
    if array.dtype != dtype and array.dtype.kind not in ("biuf" if is_float else "biu"):
        raise InputError(f"input {tensor.name!r} is {array.dtype}, but must be {tensor.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    if not is_float and not np.array_equal(converted, array):
        raise InputError(f"input {tensor.name!r} has values that {tensor.dtype} cannot hold")
    if is_float and array.size and not np.isfinite(converted).any():
        raise InputError(f"input {tensor.name!r} holds no finite values")
    return converted


def _fits(signature: SignatureRecord, arrays: Sequence[Array]) -> bool:
    try:
        read_dims(signature, [array.shape for array in arrays])
    except InputError:
        return False
    return True


def _unstacked(arrays: Sequence[Array], signature: SignatureRecord) -> list[tuple[Array, ...]]:
    """Several calls' inputs may be stacked along a new first axis, or along one that they overfill.

    An input that is not stacked serves all the calls. There are none if the others disagree on their number.
    """
    largest = {dim.name: dim.max for dim in signature.dims}

    def parts(tensor: TensorRecord, array: Array) -> Sequence[Array]:
        if array.ndim == len(tensor.shape) + 1 and len(array):
            return [np.asarray(part) for part in array]
        size = tensor.shape[0] if tensor.shape and array.ndim == len(tensor.shape) else 0
        most = largest.get(size, 0) if isinstance(size, str) else size
        return np.array_split(array, math.ceil(len(array) / most)) if 0 < most < len(array) else [array]

    split = list(map(parts, signature.inputs, arrays))
    counts = {len(each) for each in split} - {1} or {1}
    if len(counts) > 1:
        return []
    return [tuple(each[number % len(each)] for each in split) for number in range(*counts)]
