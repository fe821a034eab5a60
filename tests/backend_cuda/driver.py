"""What a C caller does with NVIDIA's driver, whether it is the real one or the stand-in."""

import ctypes
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

from doccc.runtime import gpu

_NON_BLOCKING = 1
_STRICTEST_CAPTURE = 0


class DriverError(Exception):
    pass


class Driver(ExitStack):
    """Within this the first GPU's context is current. On leaving, all that it made is freed."""

    def __enter__(self):
        self._library = gpu.driver()
        context = self.create("cuDevicePrimaryCtxRetain", None, 0)
        self.callback(self.call, "cuDevicePrimaryCtxRelease_v2", 0)
        self.call("cuCtxPushCurrent_v2", context)
        self.callback(self.call, "cuCtxPopCurrent_v2", byref(c_void_p()))
        return self

    def call(self, function, *arguments):
        if result := getattr(self._library, function)(*arguments):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(result, byref(text))
            raise DriverError(f"{function}: {text.value.decode()}")

    def create(self, function, destroy, *arguments):
        handle = c_void_p()
        self.call(function, byref(handle), *arguments)
        if destroy:
            self.callback(self.call, destroy, handle)
        return handle

    def stream(self):
        return self.create("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING).value

    def allocate(self, size, offset=0):
        """An address `offset` bytes into a new allocation, which ends `size` bytes later."""
        return self.create("cuMemAlloc_v2", "cuMemFree_v2", c_size_t(max(offset + size, 1))).value + offset

    def upload(self, array, offset=0):
        address = self.allocate(array.nbytes, offset)
        self.write(address, array)
        return address

    def write(self, address, array):
        self.call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        self.wait(0)

    def read(self, address, shape, dtype=np.float32):
        """The memory as it is now: this waits for no stream but the default one."""
        array = np.empty(shape, dtype)
        if array.size:
            to, size = c_void_p(array.ctypes.data), c_size_t(array.nbytes)
            self.call("cuMemcpyDtoHAsync_v2", to, c_uint64(address), size, None)
            self.wait(0)
        return array

    def wait(self, stream):
        self.call("cuStreamSynchronize", c_void_p(stream))

    @contextmanager
    def capture(self, stream):
        """Gives a Graph, which holds what was captured once the block has ended."""
        graph, definition = self.enter_context(Graph(self)), c_void_p()
        self.call("cuStreamBeginCapture_v2", c_void_p(stream), _STRICTEST_CAPTURE)
        try:
            yield graph
        finally:
            self.call("cuStreamEndCapture", c_void_p(stream), byref(definition))
        # As in PyTorch, only the instance is kept.
        self.call("cuGraphInstantiateWithFlags", byref(graph.instance), definition, c_uint64(0))
        graph.callback(self.call, "cuGraphExecDestroy", graph.instance)
        self.call("cuGraphDestroy", definition)


class Graph(ExitStack):
    """Calling it launches it on a stream, and closing it destroys it."""

    def __init__(self, driver):
        super().__init__()
        self.driver, self.instance = driver, c_void_p()

    def __call__(self, stream):
        self.driver.call("cuGraphLaunch", self.instance, c_void_p(stream))
