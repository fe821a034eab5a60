from tests.backend_cuda.conftest import cuda_device, emulator, pytest_runtest_setup

__all__ = ["cuda_device", "emulator", "pytest_runtest_setup"]
