"""Running libraries outside Python, where an emulator or a sanitizer can watch them."""

import io
import os
import platform
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from doccc.api import build
from doccc.backend_cpu.chip import CHIPS, chips_for, host_runs
from doccc.options import Options
from tests.support.handwritten import as_model

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{', '.join(missing)} was not found")


def require_chip(arch):
    if not host_runs(next(chip for chip in CHIPS if chip.name == arch)):
        pytest.skip(f"this CPU cannot run {arch}")


def require_or_emulate(arch, monkeypatch):
    """As `require_chip`, but a CPU with only AVX2 runs AVX-VNNI's kernels too, by way of vnni.h."""
    (chip,) = chips_for((arch,))
    if arch != "x86-64-v3+vnni" or host_runs(chip):
        require_chip(arch)
        return
    require_chip("x86-64-v3")
    flags = ("-march=x86-64-v3", "-include", str(Path(__file__).with_name("vnni.h")))
    emulated = replace(chip, level="avx2", flags=flags)
    monkeypatch.setattr("doccc.backend_cpu.backend.chips_for", lambda _: (emulated,))


def build_client(folder, model, compiler=("gcc",), **options):
    library, program = folder / "model.so", folder / "client"
    build(model, None, Options(**options), library)
    source = Path(__file__).with_name("client.c")
    subprocess.run(
        [*compiler, f"-I{folder}", f"-Wl,-rpath,{folder}", source, library, "-o", program], check=True
    )
    return program


def run_client(command, inputs):
    return subprocess.run(command, input=b"".join(x.tobytes() for x in inputs), capture_output=True)


def outputs_of(result, answers):
    return _arrays(result, [answer.astype(np.float32) for answer in answers.values()])


def _arrays(result, like):
    assert (result.returncode, result.stderr.decode()) == (0, "")
    stream = io.BytesIO(result.stdout)
    return [np.frombuffer(stream.read(x.nbytes), x.dtype).reshape(x.shape) for x in like]


def run_on_arm(folder, program, arch, inputs, like):
    """The outputs of a handwritten program under emulation. They have the shapes and types of `like`."""
    require("qemu-aarch64", "aarch64-linux-gnu-g++")
    with as_model(program) as model:
        client = build_client(folder, model, ["aarch64-linux-gnu-gcc"], archs=(arch,))
    return _arrays(run_client(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", client, "2"], inputs), like)
