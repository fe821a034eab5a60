"""Runs CUDA libraries on a machine with no GPU.

g++ compiles the emitted kernels against the host versions of the device primitives in include/, and a
stand-in for NVIDIA's driver, built from driver/, runs them with a fiber for each thread. The engine is the
real one. A kernel that breaks a rule of the hardware raises a DeviceError that names the rule.

    with cuda_device():
        model = doccc.compile("model.onnx", target="cuda", arch="sm_90a")
        model(x)

DOCCC_EMULATOR_SEED chooses another order for the threads.
"""

import ctypes
import os
import re
import struct
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import archspec.cpu
import msgspec

from doccc.codegen.cache import Cache, digest
from doccc.codegen.toolchain import Toolchain, Unit, run
from doccc.runtime import gpu
from doccc.runtime.scratch import Scratch

INCLUDE = Path(__file__).with_name("include")
DRIVER = Path(__file__).with_name("driver")

_DRIVER_UNITS = (("device", "streams", "tensor_maps"), ("scheduler", "matrices", "copies"))
_KERNEL_FLAGS = (
    *("-O1", "-fno-strict-aliasing", "-fno-gnu-unique", "-Wno-unknown-pragmas"),
    *("-fsanitize=alignment,bounds", "-fno-sanitize-recover=all"),
)


class Emulator:
    """The stand-in driver. It cannot be unloaded, so outside `cuda_device` it says that it has no GPU."""

    def __init__(self):
        self._scratch = Scratch()
        self.path = _build_driver(self._scratch.folder)
        # From here on its soname answers everyone who asks for the driver.
        self._library = ctypes.CDLL(str(self.path))
        self._library.emulator_count_calls.restype = ctypes.c_long
        self._library.emulator_count_live_objects.restype = ctypes.c_long
        self._settings = {"capability": 0, "multiprocessors": 132, "memory_bytes": 16 << 30}
        self._apply()

    @contextmanager
    def configured(self, **changes):
        """A GPU with another `capability` (as 86), count of `multiprocessors`, or `memory_bytes`."""
        try:
            with mock.patch.dict(self._settings, changes):
                self._apply()
                yield self
        finally:
            self._apply()

    def calls(self, prefix="cu"):
        """How often the driver's functions whose names start with `prefix` have been called."""
        return self._library.emulator_count_calls(prefix.encode())

    def live_objects(self):
        """The allocations, modules, streams, events and graphs that have not been freed."""
        return self._library.emulator_count_live_objects()

    def environment(self):
        """The variables that give another process an emulated Hopper."""
        return {"LD_LIBRARY_PATH": str(self.path.parent)}

    def _apply(self):
        capability, multiprocessors, memory_bytes = self._settings.values()
        seed = ctypes.c_uint64(int(os.environ.get("DOCCC_EMULATOR_SEED", "0")))
        self._library.emulator_configure(capability, multiprocessors, ctypes.c_size_t(memory_bytes), seed)
        gpu.driver.cache_clear()


@cache
def has_real_gpu():
    """Its first call comes before the stand-in is loaded."""
    return bool(gpu.list_gpus())


@contextmanager
def cuda_device(*, capability=90, multiprocessors=132):
    """Within this, CUDA libraries compile and run. Gives the Emulator, or None on a machine with a GPU."""
    if has_real_gpu():
        yield None
        return
    emulator = _emulator()
    with (
        emulator.configured(capability=capability, multiprocessors=multiprocessors),
        _compiling_for(emulator),
    ):
        yield emulator


_emulator = cache(Emulator)


def _build_driver(folder):
    toolchain = Toolchain()
    features = archspec.cpu.host().features
    flags = ("-Wno-psabi", *(f"-m{name}" for name in ("avx2", "fma", "f16c") if name in features))
    sources = ["".join(f'#include "{name}.cc"\n' for name in names) for names in _DRIVER_UNITS]
    includes = (DRIVER, INCLUDE, toolchain.cuda_include)
    units = [Unit(sources[0], flags=("-O0",), includes=includes), Unit(sources[1], "c++", flags, includes)]
    objects = [str(built.path) for built in toolchain.build(units, folder, Cache())]
    path = folder / "libcuda.so.1"
    run([*toolchain.cxx, "-shared", "-Wl,-z,defs,-Bsymbolic,-soname=libcuda.so.1", *objects, "-o", str(path)])
    return path


@contextmanager
def _compiling_for(emulator):
    """Makes every Toolchain compile CUDA units into images for the stand-in."""
    compile_natively = Toolchain._compile

    def compile_unit(toolchain, unit):
        if unit.language != "cuda":
            return compile_natively(toolchain, unit)
        capability = re.search(r"(?:sm|compute)_(\d+)", " ".join(unit.flags))[1]
        definitions = [flag for flag in unit.flags if flag.startswith("-D")]
        flags = (*_KERNEL_FLAGS, *definitions, f"-D__CUDA_ARCH__={capability}0")
        entry = compile_natively(toolchain, Unit(unit.source, "c++", flags, (INCLUDE, *unit.includes)))
        module = _link_module(toolchain, msgspec.msgpack.decode(entry)[0], emulator)
        return msgspec.msgpack.encode((struct.pack("=8sQ", b"EMULATED", len(module)) + module, ""))

    # nvcc's version is in the key of every cache entry that holds a kernel.
    headers = [path.read_bytes() for path in sorted(INCLUDE.rglob("*.*"))]
    version = f"emulated {digest(Path(__file__).read_bytes(), *headers)}"
    with mock.patch.multiple(Toolchain, _compile=compile_unit, nvcc_version=property(lambda _: version)):
        yield


def _link_module(toolchain, code, emulator):
    with tempfile.TemporaryDirectory(prefix="doccc-") as name:
        folder = Path(name)
        (folder / "unit.o").write_bytes(code)
        run([*toolchain.cxx, "-shared", "-Wl,-z,defs", "unit.o", str(emulator.path), "-o", "module"], folder)
        return (folder / "module").read_bytes()
