"""NumPy, torch and CuPy arrays behind one interface. A framework is used only if the caller imported it."""

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, get_args

import numpy as np

from doccc.runtime.metadata import DTypeName

# Where an array lies is a GPU's ordinal, or one of these.
HOST = -1
ELSEWHERE = -2

FOREIGN_TYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4")
"""The types that NumPy has only through ml_dtypes."""


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in FOREIGN_TYPES:
        import ml_dtypes  # It can take most of a second, and few libraries need it.

        narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return narrow
    return np.dtype(name)


class Framework(ABC):
    """Its arrays have `dtype`, `shape`, `itemsize` and `nbytes`; the rest differs, and is here."""

    def dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    @abstractmethod
    def device(self, array: Any) -> int: ...

    @abstractmethod
    def address(self, array: Any) -> int | None:
        """Where the elements start, or None unless they are dense, row-major and aligned."""

    @abstractmethod
    def dense_copy(self, array: Any) -> Any: ...

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: str, device: int) -> tuple[Any, int]:
        """A new array, and its address."""


class GpuFramework(Framework):
    """A framework that has arrays on GPUs. Its copies and allocations follow its current stream."""

    @abstractmethod
    def upload(self, data: np.ndarray[Any, Any], device: int) -> Any:
        """A copy of these bytes on the GPU."""

    @abstractmethod
    def current_stream(self, device: int) -> int: ...

    @abstractmethod
    def using_stream(self, stream: int, device: int) -> AbstractContextManager[object]: ...


class NumPy(Framework):
    def device(self, array: Any) -> int:
        return HOST

    def address(self, array: Any) -> int | None:
        dense = isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned
        return _address_of(array) if dense else None

    def dense_copy(self, array: Any) -> Any:
        return np.array(array, order="C")

    def allocate(self, shape: tuple[int, ...], dtype: str, device: int) -> tuple[Any, int]:
        array = np.empty(shape, numpy_dtype(dtype))
        return array, _address_of(array)


def _address_of(array: Any) -> int:
    """The buffer protocol takes a quarter of the time of `array.ctypes`, which shows in a small call."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))
    except (TypeError, ValueError):  # It is read-only, empty, or of a type that the protocol lacks.
        return int(array.ctypes.data)


class Torch(GpuFramework):
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._dtypes = {name: getattr(torch, name) for name in get_args(DTypeName)}
        self._torch_device = cache(lambda at: torch.device("cpu") if at == HOST else torch.device("cuda", at))

    def dtype(self, name: str) -> Any:
        return self._dtypes[name]

    def device(self, array: Any) -> int:
        return array.get_device() if array.is_cuda else HOST if array.is_cpu else ELSEWHERE

    def address(self, array: Any) -> int | None:
        if array.is_nested:
            raise RuntimeError("it is a nested tensor")
        if array.layout is not self._torch.strided:
            return None
        address: int = array.data_ptr()
        is_dense, itemsize = array.is_contiguous(), array.itemsize
        span = array.numel() if is_dense else span_of(array)
        if span and (array.storage_offset() + span) * itemsize > array.untyped_storage().nbytes():
            raise RuntimeError("its storage has been freed or shrunk")
        # A tensor with the "neg" bit set holds the negations of its values.
        return address if is_dense and not (address % itemsize or array.is_neg()) else None

    def dense_copy(self, array: Any) -> Any:
        return array.detach().to_dense().clone(memory_format=self._torch.contiguous_format)

    def allocate(self, shape: tuple[int, ...], dtype: str, device: int) -> tuple[Any, int]:
        array = self._torch.empty(size=shape, dtype=self._dtypes[dtype], device=self._torch_device(device))
        return array, array.data_ptr()

    def upload(self, data: np.ndarray[Any, Any], device: int) -> Any:
        return self._torch.from_numpy(data).to(self._torch_device(device))

    def current_stream(self, device: int) -> int:
        # The public torch.cuda.current_stream costs more than all the rest of a call.
        stream: int = self._torch._C._cuda_getCurrentRawStream(device)
        return stream

    def using_stream(self, stream: int, device: int) -> AbstractContextManager[object]:
        cuda = self._torch.cuda
        wrapped = cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
        scope: AbstractContextManager[object] = cuda.stream(wrapped)
        return scope


def span_of(tensor: Any) -> int:
    """How many elements lie from a PyTorch tensor's first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


class CuPy(GpuFramework):
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def device(self, array: Any) -> int:
        return int(array.device.id)

    def address(self, array: Any) -> int | None:
        address: int = array.data.ptr
        return address if array.flags.c_contiguous and address % array.itemsize == 0 else None

    def dense_copy(self, array: Any) -> Any:
        with array.device:
            return array.copy(order="C")

    def allocate(self, shape: tuple[int, ...], dtype: str, device: int) -> tuple[Any, int]:
        with self._cupy.cuda.Device(device):
            array = self._cupy.empty(shape, numpy_dtype(dtype))
        return array, array.data.ptr

    def upload(self, data: np.ndarray[Any, Any], device: int) -> Any:
        with self._cupy.cuda.Device(device):
            return self._cupy.asarray(data, blocking=True)

    def current_stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)

    @contextmanager
    def using_stream(self, stream: int, device: int) -> Iterator[None]:
        cuda = self._cupy.cuda
        if hasattr(cuda.Stream, "from_external"):  # since CuPy 14, which deprecates ExternalStream
            wrapped = cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
        else:
            wrapped = cuda.ExternalStream(stream, device)
        with cuda.Device(device), wrapped:
            yield


NUMPY = NumPy()


@cache
def framework_of(kind: type) -> Framework | None:
    """The framework that arrays of this type belong to."""
    if issubclass(kind, np.ndarray | np.generic):
        return NUMPY
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        return Torch(torch)
    if (cupy := sys.modules.get("cupy")) and issubclass(kind, cupy.ndarray):
        return CuPy(cupy)
    return None
