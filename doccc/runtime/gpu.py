"""The little that Python itself asks of NVIDIA's driver."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

from doccc.errors import DeviceError

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]


@cache
def driver() -> ctypes.CDLL | None:
    """The initialized driver, or None if it is absent or finds no GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return library if library.cuInit(0) == 0 else None


def list_gpus() -> list[Gpu]:
    """The visible GPUs, by ordinal."""
    cuda = driver()
    if cuda is None:
        return []
    count = ctypes.c_int()
    cuda.cuDeviceGetCount(ctypes.byref(count))
    return [_describe(cuda, ordinal) for ordinal in range(count.value)]


def _describe(cuda: ctypes.CDLL, ordinal: int) -> Gpu:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(256)
    cuda.cuDeviceGet(ctypes.byref(device), ordinal)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(errors="replace"), (major.value, minor.value))


_first_user = cache(os.getpid)  # the process that first asked for its device


def current_device() -> int:
    """The ordinal of the GPU that this thread is using, or else the first's."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    cuda = driver()
    if _first_user() != os.getpid():
        return 0  # the child of a fork must not call the driver, and the library will tell it so
    # Asking for the device with no context would be an error in the eyes of compute-sanitizer.
    if cuda and cuda.cuCtxGetCurrent(ctypes.byref(context)) == 0 and context:
        cuda.cuCtxGetDevice(ctypes.byref(device))
    return device.value


def call(function: str, *arguments: object) -> None:
    cuda = driver()
    if cuda is None:
        raise DeviceError("there is no NVIDIA GPU, or no driver for it")
    if status := getattr(cuda, function)(*arguments):
        raise DeviceError(f"{function} failed with CUDA error {status}")


@contextmanager
def using(ordinal: int) -> Iterator[None]:
    """Makes a GPU's primary context this thread's current one."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    call("cuDeviceGet", ctypes.byref(device), ordinal)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    with ExitStack() as undo:
        undo.callback(call, "cuDevicePrimaryCtxRelease_v2", device)
        call("cuCtxPushCurrent_v2", context)
        undo.callback(call, "cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
        yield


@contextmanager
def copies_on(ordinal: int, buffers: Sequence[tuple[int, int]]) -> Iterator[list[int]]:
    """The device addresses of copies of host buffers, each given as an address and a size in bytes."""
    with using(ordinal), ExitStack() as undo:
        addresses = []
        for source, size in buffers:
            copy = ctypes.c_uint64()
            call("cuMemAlloc_v2", ctypes.byref(copy), ctypes.c_size_t(max(size, 1)))
            undo.callback(call, "cuMemFree_v2", copy)
            call("cuMemcpyHtoD_v2", copy, ctypes.c_void_p(source), ctypes.c_size_t(size))
            addresses.append(copy.value)
        call("cuCtxSynchronize")  # a copy from pageable memory may return before it has arrived
        yield addresses
