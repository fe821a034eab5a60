import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from doccc import CompileError
from doccc.codegen.cache import Cache
from doccc.codegen.toolchain import Toolchain, Unit

NO_CACHE = Cache(enabled=False)


@pytest.fixture
def count_compiles(tmp_path, monkeypatch):
    """Puts a script in CXX that logs each run of g++."""
    script, log = tmp_path / "logging-c++", tmp_path / "runs"
    script.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec "{shutil.which("g++")}" "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    return lambda: log.read_text().count("unit.cc")


def test_a_unit_is_compiled_again_only_if_something_in_it_changed(tmp_path, count_compiles):
    header = tmp_path / "include" / "nested" / "text.h"
    header.parent.mkdir(parents=True)
    header.write_text('#define TEXT "alpha"\n')
    unit = Unit('#include "nested/text.h"\nconst char* text = TEXT MORE;', flags=('-DMORE="-one"',))
    unit = replace(unit, includes=(tmp_path / "include",))

    def build(unit):
        (built,) = Toolchain().build([unit], tmp_path, Cache(tmp_path / "cache"))
        return built.path.read_bytes()

    assert b"alpha-one" in build(unit)
    assert b"alpha-one" in build(unit)
    assert count_compiles() == 1
    assert b"alpha-two" in build(replace(unit, flags=('-DMORE="-two"',)))
    header.write_text('#define TEXT "omega"\n')
    assert b"omega-one" in build(unit)


def test_another_version_of_the_compiler_misses_the_cache(tmp_path, count_compiles):
    for version in ("12", "13"):
        toolchain = Toolchain()
        toolchain.cxx_version = version
        toolchain.build([Unit("int x;")], tmp_path, Cache(tmp_path / "cache"))
    assert count_compiles() == 2


def test_results_come_in_order_and_equal_units_are_compiled_once(tmp_path, count_compiles):
    names, steps = ["first", "second", "first"], []
    units = [Unit(f"#warning {name}\nint {name};") for name in names]
    built = Toolchain().build(units, tmp_path, NO_CACHE, jobs=2, progress=lambda *step: steps.append(step))
    assert all(name in one.stderr for name, one in zip(names, built, strict=True))
    assert all(name.encode() in one.path.read_bytes() for name, one in zip(names, built, strict=True))
    assert count_compiles() == 2
    assert steps == [("build", 0, 2), ("build", 1, 2), ("build", 2, 2)]


def test_a_failure_gives_its_cause_and_keeps_the_log_and_the_source(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(CompileError, match="nonsense") as caught:
        Toolchain().build([Unit("nonsense x;")], tmp_path, NO_CACHE)
    log = Path(re.search(r"log is in (.*)", str(caught.value))[1])
    assert "nonsense" in log.read_text()
    assert (log.parent / "unit.cc").read_text() == "nonsense x;"


def test_a_missing_compiler_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(CompileError, match=r"apt install g\+\+\)"):
        Toolchain().build([Unit("")], tmp_path, NO_CACHE)
    with pytest.raises(CompileError, match=r"apt install g\+\+-riscv64-linux-gnu"):
        Toolchain("riscv64").build([Unit("")], tmp_path, NO_CACHE)
    with pytest.raises(CompileError, match="nvcc was not found in CUDA_HOME"):
        Toolchain().build([Unit("", "cuda")], tmp_path, NO_CACHE)


@pytest.mark.nvcc
def test_nvcc_gives_equal_cubins_and_its_report_survives_the_cache(tmp_path):
    source = (
        '#include "doccc/fault.h"\nextern "C" __global__ void raise_it(int* p) { *p = DOCCC_FAULT_INDEX; }'
    )
    unit = Unit(source, "cuda", ("-cubin", "-arch=sm_80", "-Xptxas=-v"))
    cache, cubins = Cache(tmp_path / "cache"), set()
    for each in (NO_CACHE, cache, cache):
        (built,) = Toolchain().build([unit], tmp_path, each)
        assert re.search(r"Used \d+ registers", built.stderr)
        cubins.add(built.path.read_bytes())
    assert len(cubins) == 1


@pytest.mark.nvcc
def test_host_code_can_include_the_drivers_header(tmp_path):
    toolchain = Toolchain()
    unit = Unit("#include <cuda.h>\nCUresult the_result;", includes=(toolchain.cuda_include,))
    (built,) = toolchain.build([unit], tmp_path, NO_CACHE)
    assert b"the_result" in built.path.read_bytes()
