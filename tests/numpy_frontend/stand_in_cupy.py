"""As much of CuPy as `doccc.jit` uses, for the emulated GPU, whose memory is the host's."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np


class ndarray:
    device = SimpleNamespace(id=0)

    def __init__(self, shape, dtype, data, strides):
        interface = {"data": (data.ptr, False), "typestr": dtype.str, "shape": shape, "strides": strides}
        self._host = np.asarray(SimpleNamespace(__array_interface__={"version": 3, **interface}))
        self.shape, self.dtype, self.data, self.strides = shape, dtype, data, strides
        self.get, self.item = self._host.copy, self._host.item

    def __getitem__(self, key):
        return self._view(self._host[key, ...] if key != () else self._host)

    def ravel(self):
        return self._view(self._host.ravel())

    def reshape(self, shape):
        return self._view(self._host.reshape(shape))

    def copy(self):
        return asarray(self._host)

    def _view(self, host):
        return ndarray(host.shape, host.dtype, _Pointer(host.ctypes.data, self.data.owner), host.strides)


class _Pointer:
    def __init__(self, ptr, owner):
        self.ptr, self.owner = ptr, owner

    def __add__(self, offset):
        return _Pointer(self.ptr + offset, self.owner)


def asarray(values, blocking=True):
    host = np.array(values)
    return ndarray(host.shape, host.dtype, _Pointer(host.ctypes.data, host), host.strides)


def empty(shape, dtype):
    return asarray(np.empty(shape, dtype))


cuda = SimpleNamespace(Device=nullcontext, get_current_stream=lambda device: SimpleNamespace(ptr=0))
