"""What release 0.1.0 stored still opens whole. That release wrote the files in v1/, so never change them.

doccc compile model.onnx --dim batch=1..4 -o cpu.so --arch x86-64-v3
doccc compile model.onnx --dim batch=1..4 -o cuda.so --arch sm_90a --target cuda
doccc explain cpu.so --schedule cpu.toml, and likewise for cuda.so
doccc compile model.onnx --dim batch=1..4 --arch x86-64-v3 --tune 60, for tuning.sqlite
"""

import platform
import shutil
import sqlite3
import subprocess
import tomllib
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

import doccc
from doccc.ir.parser import parse
from doccc.tuner.store import Store, TuningKey
from doccc.tuner.workload import workload_of
from tests.directives.support import drawn, error_of

FILES = Path(__file__).with_name("v1")
MODEL = FILES / "model.onnx"
INPUTS = drawn((2, 32, 12, 12)), np.array([4, 1])
ARCHS = {"cpu": "x86-64-v3", "cuda": "sm_90a"}
TOLERANCES = {"cpu": 1e-5, "cuda": 2e-3}

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the libraries are for x86-64")


def error(output):
    return error_of(output, onnx.load(MODEL), *INPUTS)


def built(target, **options):
    return doccc.compile(MODEL, target=target, arch=ARCHS[target], dims={"batch": (1, 4)}, **options)


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_library_runs_and_refuses_bad_calls(target):
    with doccc.load(FILES / f"{target}.so") as library:
        assert library.dims == {"batch": (1, 4)}
        assert error(library(*INPUTS)) < TOLERANCES[target]
        with pytest.raises(doccc.InputError, match="out of range"):
            library(INPUTS[0], np.array([0, 5]))
        with pytest.raises(doccc.InputError, match="batch"):
            library(drawn((5, 32, 12, 12)), np.zeros(5, np.int64))


@pytest.mark.parametrize("target", ARCHS)
def test_a_library_is_explained(cli, target):
    result = cli("explain", FILES / f"{target}.so", "--schedule", "again.toml", "--html", "page.html")

    assert (result.status, result.err) == (0, "")
    assert Path("again.toml").read_text() == (FILES / f"{target}.toml").read_text()
    assert "attention" in Path("page.html").read_text()


def test_a_library_is_checked_against_its_model(cli):
    result = cli("check", FILES / "cpu.so", MODEL)
    assert (result.status, result.err) == (0, "")


def test_a_schedule_file_is_followed(target):
    entries = tomllib.loads((FILES / f"{target}.toml").read_text())["region"]
    with built(target, schedule=FILES / f"{target}.toml") as library:
        variants = [variant for region in library.report["regions"] for variant in region["variants"]]
        assert library.report["warnings"] == []
        assert [variant["recipe"] for variant in variants] == [entry["recipe"] for entry in entries]
        for variant, entry in zip(variants, entries, strict=True):
            assert entry["parameters"].items() <= variant["parameters"].items()
        assert error(library(*INPUTS)) < TOLERANCES[target]


def test_a_program_for_the_header_runs_with_a_new_library(tmp_path):
    built("cpu", output=tmp_path / "cpu.so")
    source, program = Path(__file__).with_name("client.c"), tmp_path / "client"
    command = ["gcc", source, f"-I{FILES}", tmp_path / "cpu.so", "-Wl,-rpath,$ORIGIN", "-o", program]
    subprocess.run(command, check=True)
    result = subprocess.run([program], input=b"".join(map(bytes, INPUTS)), capture_output=True, check=True)

    assert error(np.frombuffer(result.stdout, np.float32).reshape(2, 36, 24)) < TOLERANCES["cpu"]


def test_a_tuning_store_is_read_whole(tmp_path):
    store = Store(Path(shutil.copy(FILES / "tuning.sqlite", tmp_path)))
    with closing(sqlite3.connect(store.path)) as database:
        texts = [text for (text,) in database.execute("SELECT text FROM regions")]
        (results,) = database.execute("SELECT count(*) FROM results").fetchone()
        (measurements,) = database.execute("SELECT count(*) FROM measurements").fetchone()
    (device,) = store.devices(ARCHS["cpu"])
    found = store.results(ARCHS["cpu"], device)
    keys = (TuningKey(workload_of(best.text), best.sizes, ARCHS["cpu"], device) for best in found)

    assert all(parse(text).regions for text in texts)
    assert len(found) == results > 0
    assert sum(len(store.measurements(key)) for key in keys) == measurements
