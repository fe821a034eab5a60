"""The commands, on toy libraries."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import doccc
from doccc.options import ImportOptions, Options
from tests.support.toy import REPORT, build_toy, check_toy, toy_inputs

# Memory that is the host's, under the names of the driver's functions.
FAKE_DRIVER = """
#include <stdlib.h>
#include <string.h>
#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuInit) SUCCEEDS(cuCtxGetCurrent) SUCCEEDS(cuDeviceGet) SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuCtxPushCurrent_v2) SUCCEEDS(cuCtxPopCurrent_v2)
int cuMemAlloc_v2(void** p, size_t bytes) { memset(*p = malloc(bytes), 0xff, bytes); return 0; }
int cuMemFree_v2(void* p) { free(p); return 0; }
int cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); return 0; }
"""


@pytest.fixture
def requests(monkeypatch):
    """Puts a toy in the compiler's place. Some models' names make it fail."""
    received = []
    failures = {"bad.onnx": doccc.InputError("it is bad"), "bug.onnx": KeyError("oops")}

    def compile_model(model, example_inputs, options, output, progress):
        received.append(options)
        if model in failures:
            raise failures[model]
        if progress:
            progress("linking", 1, 2)
        build_toy(output)

    monkeypatch.setitem(sys.modules, "doccc.compiler", SimpleNamespace(compile_model=compile_model))
    return received


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_toy(tmp_path_factory.mktemp("cli") / "toy.so")


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "doccc", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "compile" in result.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "onnx", "torch", "cffi", "tqdm", "rich"}


def test_version(cli):
    assert cli("--version").out == f"doccc {doccc.__version__}\n"


def test_compile_passes_its_options_on(cli, requests):
    words = "--target cuda --precision bf16 --arch sm_80 --arch sm_90a --dim n=1..8 --dim a=b=3 --shape x=1x3"
    result = cli(
        "compile", "in/m.onnx", *words.split(), "--name", "net", "--dump", "d", "--no-cache", "-j", 2
    )
    importing = ImportOptions({"n": (1, 8, 1), "a=b": (3, 3, 1)}, {"x": (1, 3)})
    assert requests == [Options("cuda", "bf16", ("sm_80", "sm_90a"), importing, "net", Path("d"), False, 2)]
    assert (result.status, result.err, files()) == (0, "", ["m.h", "m.so"])


def test_one_failure_does_not_stop_the_other_models(cli, requests):
    result = cli("compile", "a.onnx", "bad.onnx", "zoo.py:b", "-o", "out", "--dump", "d")
    assert (result.status, result.err) == (2, "error: bad.onnx: it is bad\n")
    assert files() == ["out/a.h", "out/a.so", "out/b.h", "out/b.so"]
    assert [options.dump for options in requests] == [Path("d/a"), Path("d/bad"), Path("d/b")]
    assert cli("compile", "bad.onnx", "bug.onnx").status == 1


def test_a_traceback_needs_debug(cli, requests):
    plain = cli("compile", "bug.onnx")
    assert (plain.status, "Traceback" in plain.err, "--debug" in plain.err) == (1, False, True)
    assert "Traceback" in cli("compile", "bug.onnx", "--debug").err
    assert "Traceback" in cli("--debug", "explain", "absent.so").err


def test_a_closed_standard_error_sends_nothing_to_standard_output():
    command = ["sh", "-c", '"$0" -m doccc explain absent.so 2>&-', sys.executable]
    result = subprocess.run(command, capture_output=True, check=False)
    assert (result.returncode, result.stdout) == (2, b"")


def test_progress_shows_on_a_terminal(cli, requests):
    assert "m.so: linking" in cli("compile", "m.onnx", on_terminal=True).err


@pytest.mark.parametrize(
    "words",
    [
        "m.onnx --target tpu",
        "m.onnx --dim batch",
        "m.onnx --dim n=4..2",
        "m.onnx --dim n=1 --dim n=2",
        "m.onnx --shape x=1,3",
        "m.onnx --name 1st",
        "m.onnx -j 0",
        "m.onnx -o m.onnx",
        "a/m.onnx b/m.onnx",
        "a.onnx b.onnx --name net",
    ],
)
def test_a_bad_option_exits_with_2_before_any_work(cli, requests, words):
    result = cli("compile", *words.split())
    assert (result.status, result.out, requests) == (2, "", [])
    assert "error" in result.err.lower()


def test_run_reads_and_writes_arrays_by_name(cli, library):
    x, index = toy_inputs()
    np.save("a=b.npy", x)
    np.save("index.npy", index)
    result = cli("run", library, "--input", "index=index.npy", "--input", "x=a=b.npy", "-o", "out.npz")
    assert (result.status, result.err) == (0, "")
    with np.load("out.npz") as saved:
        check_toy([saved[name] for name in ("scaled", "picked", "seen")], x, index)


def test_run_says_when_it_makes_inputs_up(cli, library):
    result = cli("run", library)
    assert (result.status, "made up" in result.err, "3.0 3.0" in result.out) == (0, True, True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (["x=x.npy"], "input 'index' is missing"),
        (["y=x.npy"], "the model's inputs are 'x', 'index'"),
        (["x=x.npy", "index=x.npy"], "input 'index' has type float32"),
        (["x=absent.npy", "index=x.npy"], "cannot read absent.npy"),
        (["x=objects.npy", "index=x.npy"], "objects.npy is not a .npy array"),
    ],
)
def test_run_refuses_bad_inputs(cli, library, inputs, message):
    np.save("x.npy", toy_inputs()[0])
    np.save("objects.npy", np.array([{}]))
    result = cli("run", library, *(f"--input={text}" for text in inputs))
    assert (result.status, message in result.err) == (2, True)


def test_explain_prints_the_report_or_a_table(cli, library):
    assert json.loads(cli("explain", library, "--json").out) == REPORT
    rows = [line.split() for line in cli("explain", library).out.splitlines()]
    assert ["0", "map", "3", "kFLOP", "24", "B", "a", "scale"] in rows
    assert ["input", "x", "float32", "(batch,", "3)"] in rows


def test_bench_reports_ordered_figures(cli, library, monkeypatch):
    monkeypatch.setattr("doccc.cli.bench._SECONDS", 0.01)
    figures = json.loads(cli("bench", library, "--json", "--dim", "batch=50").out)
    assert 0 < figures["min_ms"] <= figures["median_ms"] <= figures["p99_ms"] <= figures["max_ms"]
    assert (figures["dims"], figures["workspace_bytes"]) == ({"batch": 50}, 128)
    assert figures["library_bytes"] == library.stat().st_size
    assert "median" in cli("bench", library).out
    assert cli("bench", library, "--dim", "length=3").status == 2


def test_bench_puts_a_cuda_librarys_inputs_on_the_device_through_the_driver(tmp_path):
    compile_driver = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile_driver, input=FAKE_DRIVER, text=True, check=True)
    command = [
        sys.executable,
        "-m",
        "doccc",
        "bench",
        build_toy(tmp_path / "toy.so", target="cuda"),
        "--json",
    ]
    # An index that was not copied would be -1, and fail the call.
    printed = subprocess.check_output(command, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert json.loads(printed)["target"] == "cuda"


def test_doctor_fails_only_for_what_every_build_needs(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    result = cli("doctor")
    assert (result.status, "unset CUDA_HOME" in result.out) == (0, True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = cli("doctor")
    assert (result.status, "no-such-compiler was not found" in result.out) == (1, True)


def test_doctor_finds_a_compiler_that_is_too_old(cli, monkeypatch, tmp_path):
    old = tmp_path / "old-g++"
    old.write_text('#!/bin/sh\n[ "$1" = -dumpversion ] && echo 9.5.0 || exec g++ "$@"\n')
    old.chmod(0o755)
    monkeypatch.setenv("CXX", str(old))
    result = cli("doctor")
    assert (result.status, "is g++ 9.5.0, and this target needs 11" in result.out) == (1, True)


def test_cache_clear_empties_the_cache(cli, monkeypatch, tmp_path):
    from doccc.codegen.cache import Cache, digest

    monkeypatch.setenv("DOCCC_CACHE_DIR", str(tmp_path / "cache"))
    Cache().fetch(digest("key"), lambda: b"old")
    assert cli("cache", "clear").status == 0
    assert Cache().fetch(digest("key"), lambda: b"new") == b"new"
