"""What all tests share: a cache of their own, the markers for nvcc and a GPU, devices and the command."""

import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from doccc.codegen.toolchain import find_nvcc
from tests.backend_cuda import host
from tests.support import commands
from tests.support.precompiled import precompiling_in


def pytest_configure(config):
    # Workers inherit the controller's environment, and with it the one cache.
    if not hasattr(config, "workerinput"):
        folder = tempfile.mkdtemp(prefix="doccc-test-cache-")
        os.environ["DOCCC_CACHE_DIR"] = folder
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_finish():
    """The frameworks are imported by now, and their many objects need no search for cycles."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def precompiled_headers():
    with tempfile.TemporaryDirectory(prefix="doccc-test-headers-") as name, precompiling_in(Path(name)):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("nvcc"):
        require_nvcc()
    if item.get_closest_marker("gpu") and not host.has_real_gpu():
        pytest.skip("there is no NVIDIA GPU")


def require_nvcc():
    if find_nvcc() is None:
        if os.environ.get("CI"):
            pytest.fail("nvcc was not found, and CI must run the CUDA tests")
        pytest.skip("nvcc was not found")


@pytest.fixture(scope="module")
def cuda_device():
    """Under this, CUDA libraries compile and run. It is the Emulator, or None on a machine with a GPU."""
    require_nvcc()  # the engine needs the toolkit's cuda.h
    with host.cuda_device() as emulator:
        yield emulator


@pytest.fixture
def emulator(cuda_device):
    """For tests that look inside the driver, or that would cost a real GPU its context."""
    if cuda_device is None:
        pytest.skip("this machine has a real GPU")
    return cuda_device


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def target(request):
    """With no GPU, CUDA is emulated."""
    if request.param == "cuda":
        request.getfixturevalue("cuda_device")
    return request.param


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs commands in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return commands.cli
