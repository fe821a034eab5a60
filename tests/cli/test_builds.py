"""Whole builds in awkward places, with broken tools, and when they are cut short."""

import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

import doccc
from doccc.codegen import library
from doccc.codegen.cache import Cache
from doccc.codegen.toolchain import find_nvcc
from tests.cli.support import assert_right, contents, finish, save_model, start
from tests.frontend.support import parse

AWKWARD = 'it\'s a "b" $(c) `d` #%;*\\ 模型 é'
TARGETS = [
    pytest.param(["--target", "cpu"], id="cpu"),
    pytest.param(["--target", "cuda", "--arch", "sm_80"], id="cuda", marks=pytest.mark.nvcc),
]


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setenv("TMPDIR", tempfile.tempdir)
    return tmp_path / "scratch"


@pytest.fixture
def old(cli, tmp_path):
    """The files of a good library out/m.so."""
    assert cli("compile", save_model("m.onnx"), "-o", "out/").status == 0
    return contents(tmp_path / "out")


@pytest.mark.parametrize("target", TARGETS)
def test_builds_are_equal_whatever_the_paths_the_hash_seed_and_the_jobs(tmp_path, target):
    builds = []
    for jobs, name in enumerate(("plain", AWKWARD), start=1):
        (folder := tmp_path / name).mkdir()
        saving = {"save_as_external_data": True, "location": "w.data", "size_threshold": 0}
        words = ["compile", save_model(folder / "m.onnx", **saving), "-o", f"{folder}/", "-j", jobs, *target]
        places = {"TMPDIR": folder, "DOCCC_CACHE_DIR": folder / "cache"}
        builds.append(start(*words, cwd=folder, PYTHONHASHSEED=jobs, **places))
    assert [finish(build) for build in builds] == [(0, "")] * 2
    for name in ("m.so", "m.h"):
        assert (tmp_path / "plain" / name).read_bytes() == (tmp_path / AWKWARD / name).read_bytes()


@pytest.mark.parametrize("stem", [AWKWARD, "-o", "@m", os.fsdecode(b"caf\xe9")], ids=ascii)
def test_a_model_may_have_any_name(tmp_path, stem):
    save_model(tmp_path / "m.onnx").rename(tmp_path / f"{stem}.onnx")
    build = start("compile", "--", f"{stem}.onnx", cwd=tmp_path, PYTHONIOENCODING="utf-8:strict")
    assert finish(build) == (0, "")
    assert_right(tmp_path / f"{stem}.so")


def test_the_compiler_may_have_any_path(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(script(tmp_path / AWKWARD / "c++", 'exec g++ "$@"')))
    assert cli("compile", save_model("m.onnx")).status == 0
    assert_right("m.so")


@pytest.mark.parametrize(
    ("target", "advice"), [("cpu", "apt install g++"), ("cuda", "install the CUDA toolkit")]
)
def test_a_missing_compiler_says_what_to_install(cli, monkeypatch, target, advice):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    result = cli("compile", save_model("m.onnx"), "--target", target)
    assert (result.status, advice in result.err, result.err.count("\n")) == (1, True, 1)


@pytest.mark.parametrize("target", TARGETS)
def test_a_failing_compiler_says_where_its_log_is(cli, monkeypatch, tmp_path, scratch, target):
    variable, tool, real = ("CUDA_HOME", "nvcc", find_nvcc()) if "cuda" in target else ("CXX", "c++", "g++")
    failing = 'case "$*" in *unit.c*) echo "a note"; echo "error: out of order" >&2; exit 1;; esac'
    path = script(tmp_path / "bin" / tool, f'{failing}\nexec "{real}" "$@"')
    monkeypatch.setenv(variable, str(tmp_path if tool == "nvcc" else path))
    result = cli("compile", save_model("m.onnx"), "--no-cache", *target)
    found = re.fullmatch(r"error: (.*) failed: error: out of order\nThe whole log is in (.*)\n", result.err)
    assert (result.status, found[1], Path("m.so").exists()) == (1, tool, False)
    assert "a note" in Path(found[2]).read_text()


def test_a_setting_that_is_no_command_is_named(cli, monkeypatch):
    monkeypatch.setenv("CXX", "g++ 'open")
    assert "CXX is not a command" in cli("compile", save_model("m.onnx")).err


# Each has its own count of columns, so that its kernel is not in the cache.
@pytest.mark.parametrize(
    ("step", "name", "columns"),
    [("unit.cc", "INT", 11), ("unit.cc", "KILL", 12), ("-shared", "INT", 13), ("-shared", "KILL", 14)],
)
def test_a_signal_leaves_the_old_library_and_a_usable_cache(cli, old, tmp_path, scratch, step, name, columns):
    half_done = f'for last; do :; done; echo half > "$last"; kill -{name} 0; exit 1'
    compiler = script(tmp_path / "c++", f'case "$*" in *{step}*) {half_done};; esac\nexec g++ "$@"')
    save_model("m.onnx", scale=2, columns=columns)
    # A test runner that ignores SIGINT would hand that on.
    prefix = ["env", "--default-signal=INT"]
    build = start("compile", "m.onnx", "-o", "out/", cwd=tmp_path, prefix=prefix, CXX=compiler)
    assert finish(build)[0] == {"INT": 130, "KILL": -signal.SIGKILL}[name]
    assert contents(tmp_path / "out").items() >= old.items()
    if name == "INT":
        assert (contents(tmp_path / "out"), contents(scratch)) == (old, {})

    for draft in (tmp_path / "out").glob(".*"):
        os.utime(draft, (0, 0))
    assert cli("compile", "m.onnx", "-o", "out/").status == 0
    assert contents(tmp_path / "out").keys() == old.keys()
    assert_right("out/m.so", 2, columns)


def test_a_second_interrupt_abandons_no_compiler_and_no_folder(tmp_path, scratch):
    interrupts = "trap '' INT; kill -INT 0; sleep 1; kill -INT 0"
    stubborn = f"{interrupts}; sleep 2; touch '{tmp_path}/ended'; trap - INT; kill -INT $$"
    compiler = script(tmp_path / "c++", f'case "$*" in *unit.cc*) {stubborn};; esac\nexec g++ "$@"')
    words = ["compile", save_model(tmp_path / "m.onnx"), "--no-cache", "--jobs", 1]
    build = start(*words, cwd=tmp_path, prefix=["env", "--default-signal=INT"], CXX=compiler)
    assert finish(build)[0] == 130
    assert (tmp_path / "ended").exists()
    assert contents(scratch) == {}


@pytest.mark.parametrize(
    ("most_bytes", "is_cached"), [(1000, False), (40_000, False), (40_000, True)], ids=str
)
def test_a_disk_that_takes_no_more_leaves_the_old_library(cli, old, tmp_path, scratch, most_bytes, is_cached):
    """A limit on the size of files makes writes fail part way, as a full disk does."""
    save_model("m.onnx", scale=2, columns=(columns := 1024 + most_bytes // 1000 + is_cached))
    if is_cached:
        assert cli("compile", "m.onnx").status == 0
    build = start(
        "compile", "m.onnx", "-o", "out/", cwd=tmp_path, prefix=["prlimit", f"--fsize={most_bytes}"]
    )
    status, errors = finish(build)
    assert (status, contents(tmp_path / "out")) == (1, old)
    assert re.match("error: (cannot write|.* failed:) .*File (too large|size limit)", errors)
    assert cli("compile", "m.onnx", "-o", "out/").status == 0
    assert_right("out/m.so", 2, columns)


def test_two_builds_at_once_leave_one_whole_library_with_its_header(tmp_path):
    builds = [
        start(
            "compile",
            save_model(tmp_path / f"{n}.onnx", n),
            "-o",
            "out/m.so",
            "--name",
            f"net{n}",
            cwd=tmp_path,
        )
        for n in (3, 4)
    ]
    assert [finish(build) for build in builds] == [(0, "")] * 2
    assert contents(tmp_path / "out").keys() == {"m.so", "m.h"}
    assert_right(tmp_path / "out/m.so", int(re.search(r"net(\d)_run", (tmp_path / "out/m.h").read_text())[1]))


def test_a_build_that_is_overtaken_caches_its_own_library(cli, monkeypatch):
    assert cli("compile", save_model("other.onnx", 5)).status == 0
    replace = Path.replace

    def overtaken(draft, path):
        replace(draft, path)
        if path.name == "m.so":
            shutil.copy("other.so", path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", overtaken)
        assert cli("compile", save_model("m.onnx", 6)).status == 0
    assert_right("m.so", 5)
    monkeypatch.setattr(library, "write_data", None)  # so it must come from the cache
    assert cli("compile", "m.onnx").status == 0
    assert_right("m.so", 6)
    assert Path("m.so").stat().st_mode == Path("other.so").stat().st_mode


def test_a_corrupt_cache_is_rebuilt_and_a_small_one_keeps_to_its_size(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCCC_CACHE_DIR", str(tmp_path / "cache"))
    assert cli("compile", save_model("m.onnx")).status == 0
    first, entries = Path("m.so").read_bytes(), list((tmp_path / "cache").glob("*/*/*"))
    whole = [entry.read_bytes() for entry in entries]
    for entry, data in zip(entries, whole, strict=True):
        entry.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert cli("compile", "m.onnx").status == 0
    assert (Path("m.so").read_bytes(), [entry.read_bytes() for entry in entries]) == (first, whole)

    assert Cache().size() > 20_000
    monkeypatch.setenv("DOCCC_CACHE_SIZE", "20 kB")
    assert cli("compile", save_model("m.onnx", 2)).status == 0
    assert Cache().size() <= 20_000
    assert_right("m.so", 2)


def test_explain_prints_any_name_in_an_ascii_locale(tmp_path):
    model = parse('(float[3] "größe") => ("符号") { "符号" = Neg("größe") }')
    doccc.compile(model, output=tmp_path / "m.so")
    explain = start("explain", "m.so", cwd=tmp_path, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    out, err = explain.communicate()
    assert (explain.returncode, err) == (0, "")
    assert "gr\\xf6\\xdfe" in out
