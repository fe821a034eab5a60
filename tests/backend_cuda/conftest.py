"""The device that CUDA tests run on: this machine's GPU, or else the emulator."""

import os

import pytest

from doccc.codegen.toolchain import find_nvcc
from tests.backend_cuda import host


def pytest_runtest_setup(item):
    # The emulator may be standing in for a GPU by now, for the tests beside this one.
    if item.get_closest_marker("gpu") and not host.has_real_gpu():
        pytest.skip("there is no NVIDIA GPU")


@pytest.fixture(scope="module")
def cuda_device():
    """Under this, CUDA libraries compile and run. It is the Emulator, or None on a machine with a GPU."""
    if find_nvcc() is None:  # the engine needs the toolkit's cuda.h
        (pytest.fail if os.environ.get("CI") else pytest.skip)("nvcc was not found")
    with host.cuda_device() as emulator:
        yield emulator


@pytest.fixture
def emulator(cuda_device):
    """For tests that look inside the driver, or that would cost a real GPU its context."""
    if cuda_device is None:
        pytest.skip("this machine has a real GPU")
    return cuda_device
