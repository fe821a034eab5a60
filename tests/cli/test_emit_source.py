"""`--emit-source`: make builds the very same library from the folder alone."""

import os
import subprocess
from pathlib import Path

import pytest

import doccc
from doccc.codegen import linking
from doccc.codegen.toolchain import find_nvcc
from tests.backend_cpu.support import require
from tests.cli.support import assert_right, save_model
from tests.support.symbols import assert_loads_on_old_glibc


def make(folder, *words):
    # Under `make test`, that make's own settings would reach this one.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    return subprocess.run(["make", "-j2", *words], cwd=folder, env=variables, capture_output=True, text=True)


def assert_builds(folder, library, *words):
    moved = Path(folder).rename("some where else")
    home = str(Path(doccc.__file__).parent).encode()
    files = [path for path in moved.rglob("*") if not path.is_dir()]
    assert not [
        path for path in files if path.is_symlink() or path.suffix == ".o" or home in path.read_bytes()
    ]
    result = make(moved, *words)
    assert result.returncode == 0, result.stderr
    for path in (Path(library), Path(library).with_suffix(".h")):
        assert (moved / path.name).read_bytes() == path.read_bytes()
    assert_loads_on_old_glibc(moved / Path(library).name)
    return moved


def test_a_cpu_library_is_rebuilt_under_any_name(cli, monkeypatch):
    monkeypatch.setattr(linking, "_BYTES_IN_AN_OBJECT", 100)  # as large weights are cut
    name = '-it\'s $(a) "b" `c` #%;\\ 模型.so'
    assert cli("compile", save_model("m.onnx"), f"--output={name}", "--emit-source", "sources").status == 0
    before = {path.relative_to("sources") for path in Path("sources").rglob("*")}
    moved = assert_builds("sources", name)
    assert_right(moved / name)
    assert make(moved, "clean").returncode == 0
    assert {path.relative_to(moved) for path in moved.rglob("*")} == before


@pytest.mark.nvcc
def test_a_cuda_library_is_rebuilt_with_its_kernels(cli):
    words = ["--target", "cuda", "--precision", "fp16", "--emit-source", "sources"]
    assert cli("compile", save_model("m.onnx"), "--arch", "sm_80", "--arch", "sm_90a", *words).status == 0
    assert [path.name for path in Path("sources").rglob("*.blob")] == ["doccc_weights.blob"]
    assert_builds("sources", "m.so", f"NVCC={find_nvcc()}")


def test_a_library_for_another_machine_is_rebuilt(cli):
    require("aarch64-linux-gnu-g++")
    assert cli("compile", save_model("m.onnx"), "--arch", "aarch64", "--emit-source", "sources").status == 0
    assert_builds("sources", "m.so")


def test_a_second_export_replaces_the_first_and_a_broken_one_does_not_build(cli):
    def export(scale):
        return cli("compile", save_model("m.onnx", scale), "--emit-source", "sources")

    assert (export(1).status, make("sources").returncode, export(2).status) == (0, 0, 0)
    assert make("sources").returncode == 0
    assert_right("sources/m.so", 2)
    Path("sources/m.h").unlink()
    Path("sources/m.h").mkdir()
    assert "cannot write the sources" in export(3).err
    assert "export them again" in make("sources").stderr
    assert_right("m.so", 2)


@pytest.mark.parametrize("name", ["Makefile", "src"])
def test_other_files_are_never_replaced(cli, name):
    Path(name).write_text("mine")
    result = cli("compile", save_model("m.onnx"), "--emit-source", ".")
    assert (result.status, "is not from doccc" in result.err, Path(name).read_text()) == (2, True, "mine")
