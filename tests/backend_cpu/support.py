"""Running libraries outside Python, where an emulator or a sanitizer can watch them."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from doccc.api import build
from doccc.backend_cpu.chip import CHIPS, host_chip
from doccc.options import Options

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{', '.join(missing)} was not found")


def require_chip(arch):
    chip, host = next(chip for chip in CHIPS if chip.name == arch), host_chip()
    if chip.machine != host.machine or not chip.features <= host.features:
        pytest.skip(f"this CPU cannot run {arch}")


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
    assert (result.returncode, result.stderr.decode()) == (0, "")
    ends = np.cumsum([answer.size for answer in answers.values()])
    parts = np.split(np.frombuffer(result.stdout, np.float32), ends[:-1])
    return [part.reshape(answer.shape) for part, answer in zip(parts, answers.values(), strict=True)]
