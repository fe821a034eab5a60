"""What every test shares: a cache of the run's own, and the markers for nvcc and a GPU."""

import os
import shutil
import tempfile

import pytest

from doccc.codegen.toolchain import find_nvcc
from doccc.runtime.gpu import list_gpus


def pytest_configure(config):
    # Workers inherit the controller's environment, and with it the one cache.
    if not hasattr(config, "workerinput"):
        folder = tempfile.mkdtemp(prefix="doccc-test-cache-")
        os.environ["DOCCC_CACHE_DIR"] = folder
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_runtest_setup(item):
    if item.get_closest_marker("nvcc") and find_nvcc() is None:
        if os.environ.get("CI"):
            pytest.fail("nvcc was not found, and CI must run the CUDA tests")
        pytest.skip("nvcc was not found")
    if item.get_closest_marker("gpu") and not list_gpus():
        pytest.skip("there is no NVIDIA GPU")
