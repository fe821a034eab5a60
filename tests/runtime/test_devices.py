"""What a CUDA library is told about devices, streams and host memory.

The toy engine runs on the host, and a stand-in for CuPy says that its arrays are on a GPU.
"""

import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import doccc
from tests.support.toy import build_toy, check_toy, toy_inputs

X, INDEX = toy_inputs()


class FakeCuPy:
    def __init__(self):
        class Array:
            def __init__(self, host, ordinal=1):
                self.host, self.flags, self.data = host, host.flags, SimpleNamespace(ptr=host.ctypes.data)
                self.dtype, self.shape, self.itemsize = host.dtype, host.shape, host.itemsize
                self.device = SimpleNamespace(id=ordinal)

            def __array__(self, dtype=None, copy=None):
                return self.host

        self.ndarray, self.stream, self.streams_of_allocations = Array, 77, []
        self.cuda = SimpleNamespace(
            Device=nullcontext,
            Stream=SimpleNamespace(from_external=lambda other: self._using(other.__cuda_stream__()[1])),
            get_current_stream=lambda device: SimpleNamespace(ptr=self.stream),
        )

    def empty(self, shape, dtype):
        self.streams_of_allocations.append(self.stream)
        return self.ndarray(np.empty(shape, dtype))

    def asarray(self, data, blocking):
        return self.ndarray(data.copy())

    @contextmanager
    def _using(self, stream, device=None):
        before, self.stream = self.stream, stream
        yield
        self.stream = before


@pytest.fixture
def cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", FakeCuPy())
    return sys.modules["cupy"]


@pytest.fixture(scope="module")
def cuda_library(tmp_path_factory):
    return build_toy(tmp_path_factory.mktemp("cuda") / "toy.so", target="cuda")


def test_host_arrays_go_by_the_host_memory_flag(cuda_library):
    outputs = doccc.load(cuda_library, device="cuda:1")(X, INDEX)
    seen = check_toy(outputs, X, INDEX)
    assert isinstance(outputs[0], np.ndarray)
    assert (seen.host_memory, seen.device) == (1, 1)


def test_device_arrays_go_uncopied_on_the_current_stream(cuda_library, cupy):
    outputs = doccc.load(cuda_library, device=1)(cupy.ndarray(X), cupy.ndarray(INDEX))
    seen = check_toy(outputs, X, INDEX)
    assert isinstance(outputs[0], cupy.ndarray)
    assert (seen.host_memory, seen.stream, seen.x_address) == (0, 77, X.ctypes.data)


@pytest.mark.parametrize("stream", [5, SimpleNamespace(ptr=5), SimpleNamespace(cuda_stream=5)])
@pytest.mark.parametrize("release", [13, 14])
def test_a_given_stream_serves_the_call_and_its_allocations(cuda_library, cupy, stream, release):
    if release < 14:
        cupy.cuda.Stream, cupy.cuda.ExternalStream = object, cupy._using
    outputs = doccc.load(cuda_library, device=1)(cupy.ndarray(X), cupy.ndarray(INDEX), stream=stream)
    assert check_toy(outputs, X, INDEX).stream == 5
    assert (cupy.streams_of_allocations, cupy.stream) == ([5, 5, 5], 77)


@pytest.mark.parametrize("batch", [0, 4])
def test_a_host_array_among_device_arrays_is_uploaded(cuda_library, cupy, batch):
    x, index = toy_inputs(batch)
    seen = check_toy(doccc.load(cuda_library, device=1)(np.asfortranarray(x), cupy.ndarray(index)), x, index)
    assert seen.host_memory == 0


def test_an_array_on_another_device_is_named(cuda_library, model, cupy):
    with pytest.raises(doccc.InputError, match="input 'index' is on cuda:0, but the model is on cuda:1"):
        doccc.load(cuda_library, device=1)(cupy.ndarray(X), cupy.ndarray(INDEX, ordinal=0))
    with pytest.raises(doccc.InputError, match="input 'x' is on cuda:1, but the model is on the CPU"):
        model(cupy.ndarray(X), INDEX)


def test_load_needs_the_device_at_once(cuda_library):
    with pytest.raises(doccc.DeviceError, match="no GPU 2"):
        doccc.load(cuda_library, device=2)


def test_a_compiled_model_takes_the_device_of_its_first_inputs(cuda_library, cupy):
    assert check_toy(doccc.Model(cuda_library)(cupy.ndarray(X), INDEX), X, INDEX).device == 1
