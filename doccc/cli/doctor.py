"""`doccc doctor`."""

import os
import platform
from collections.abc import Callable

import typer

from doccc.cli.printing import print_table
from doccc.cores import usable_cores
from doccc.errors import CompileError, DeviceError, Error
from doccc.report.text import quantity

_VECTOR_FEATURES = ("avx512f", "avx2", "fma", "f16c", "asimd")
_SMALL_MODEL = """<ir_version: 10, opset_import: ["" : 21]>
    small (float[24,24] x) => (float[24,24] y) { scores = MatMul(x, x)  y = Softmax(scores) }"""


def doctor() -> None:
    """Check the compilers, CPU, GPU and cache, and say what to mend."""
    needed = {"cpu": _cpu, "c++": _cxx, "cache": _cache}
    optional = {"nvcc": _nvcc, "gpu": _gpu, "torch": _torch}
    rows = [(name, *_attempt(check, "FAILED")) for name, check in needed.items()]
    rows += [(name, *_attempt(check, "missing")) for name, check in optional.items()]
    print_table(rows)
    raise typer.Exit(int(any(verdict == "FAILED" for _, verdict, _ in rows)))


def _attempt(check: Callable[[], str], failure: str) -> tuple[str, str]:
    try:
        return "ok", check()
    except Error as error:
        return failure, ". ".join(str(error).splitlines())


def _cpu() -> str:
    import archspec.cpu

    chip = archspec.cpu.host()
    features = " ".join(feature for feature in _VECTOR_FEATURES if feature in chip) or "no wide vectors"
    return f"{platform.machine()} ({chip.name}), {usable_cores()} cores, {features}"


def _cxx() -> str:
    """Builds a small model's library, and runs it."""
    import numpy as np
    import onnx.parser

    from doccc.api import compile
    from doccc.codegen.toolchain import Toolchain

    toolchain = Toolchain()
    with compile(onnx.parser.parse_model(_SMALL_MODEL), cache=False) as model:
        if not np.allclose(model(np.ones((24, 24), np.float32)), 1 / 24):
            raise CompileError(f"{toolchain.cxx[0]} builds wrong code: name another compiler in CXX")
    return f"{toolchain.cxx[0]}: {toolchain.cxx_version.splitlines()[0]}"


def _cache() -> str:
    from doccc.codegen.cache import Cache

    cache = Cache()
    nearest = next(folder for folder in (cache.folder, *cache.folder.absolute().parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise CompileError(f"{cache.folder} cannot be written: move the cache with DOCCC_CACHE_DIR")
    return f"{cache.folder}: {quantity(cache.size(), 'B')} of at most {quantity(cache.limit, 'B')}"


def _nvcc() -> str:
    from doccc.codegen.toolchain import Toolchain

    toolchain = Toolchain()
    release = next((line for line in toolchain.nvcc_version.splitlines() if "release" in line), "")
    return f"{toolchain.nvcc}: {release}; headers in {toolchain.cuda_include}"


def _gpu() -> str:
    from doccc.runtime.gpu import list_gpus

    if gpus := list_gpus():
        return ", ".join("{} (sm_{}{})".format(gpu.name, *gpu.capability) for gpu in gpus)
    raise DeviceError("CUDA libraries build without one, but need an NVIDIA GPU and its driver to run")


def _torch() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("torch")
    except PackageNotFoundError:
        raise CompileError("only PyTorch models need it: pip install torch") from None
