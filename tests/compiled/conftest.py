"""Whole models, compiled for each target and compared with an independent answer."""

import pytest

from tests.backend_cuda.conftest import cuda_device  # noqa: F401


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def target(request):
    """With no GPU, CUDA is emulated."""
    if request.param == "cuda":
        request.getfixturevalue("cuda_device")
    return request.param
