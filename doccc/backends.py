"""The back end of each target. It is imported only when it is asked for."""

from doccc.codegen.backend import Backend
from doccc.options import Options


def backend_for(options: Options) -> Backend:
    if options.target == "cuda":
        from doccc.backend_cuda.backend import CudaBackend

        return CudaBackend(options)
    from doccc.backend_cpu.backend import CpuBackend

    return CpuBackend(options)
