from tests.backend_cuda.conftest import cuda_device, emulator

__all__ = ["cuda_device", "emulator"]
