"""The thread pool, and the engine around it."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import doccc
from doccc.backend_cpu.backend import INCLUDE
from doccc.codegen import toolchain
from doccc.cores import within_quotas
from tests.backend_cpu.cases import SAMPLE
from tests.support.cases import combined
from tests.support.layers import check_layers, compile_layers, layer_inputs


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return compile_layers(tmp_path_factory.mktemp("engine") / "layers.so")


def thread_ids():
    return {task.name for task in Path("/proc/self/task").iterdir()}


def threads_started_by(model):
    before = thread_ids()
    inputs = layer_inputs(200)
    outputs = model(*inputs)
    started = thread_ids() - before  # before the check, since NumPy starts threads too
    check_layers(outputs, *inputs)
    return started


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_any_number_of_threads_gives_the_same_bits(tmp_path):
    model, inputs, _ = combined(SAMPLE)
    expected = doccc.compile(model, output=tmp_path / "model.so")(*inputs)

    for threads in (1, 3, 16):
        with doccc.load(tmp_path / "model.so", threads=threads) as library:
            for actual, first in zip(library(*inputs), expected, strict=True):
                assert actual.tobytes() == first.tobytes()


def test_idle_threads_sleep_and_end_with_the_library(path):
    with doccc.load(path, threads=4) as model:
        started = threads_started_by(model)
        states = [Path(f"/proc/self/task/{thread}/status") for thread in started]
        assert len(started) == 3
        assert eventually(lambda: all("State:\tS" in state.read_text() for state in states))
    assert eventually(lambda: not started & thread_ids())


def test_the_thread_pool_follows_the_affinity_mask(path, monkeypatch):
    monkeypatch.delenv("DOCCC_NUM_THREADS", raising=False)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with doccc.load(path) as model:
            assert not threads_started_by(model)
    finally:
        os.sched_setaffinity(0, cores)


@pytest.fixture(scope="module")
def quota_reader(tmp_path_factory):
    program = tmp_path_factory.mktemp("quota") / "quota"
    source = """#include "doccc/cpu/system.h"
        int main(int, char** arguments) { return doccc::within_quotas(64, arguments[1], arguments[2]); }"""
    subprocess.run(
        ["g++", f"-I{INCLUDE}", f"-I{toolchain.INCLUDE}", "-xc++", "-", "-o", program],
        input=source,
        text=True,
        check=True,
    )
    return program


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/seen/only/outside", {"cpu.max": "400000 100000"}, 4),
        ("4:cpu,x:/a\n0::/", {"cpu,x/a/cpu.cfs_quota_us": "600", "cpu,x/a/cpu.cfs_period_us": "100"}, 6),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_runtime_and_compiler_follow_the_smallest_quota(quota_reader, tmp_path, groups, files, cores):
    for name, text in (files | {"groups": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    assert subprocess.run([quota_reader, tmp_path / "groups", tmp_path]).returncode == cores
    assert within_quotas(64, tmp_path / "groups", tmp_path) == cores


def test_callers_that_share_an_oversubscribed_thread_pool_get_their_own_answers(path):
    def call(seed):
        inputs = layer_inputs(seed % 201, seed)
        check_layers(models[seed % 3](*inputs), *inputs)

    models = [doccc.load(path, threads=threads) for threads in (2, 7, 32)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, range(1500)))
    for model in models:
        model.close()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_a_thread_pool_of_its_own(path):
    with doccc.load(path, threads=3) as model:
        threads_started_by(model)
        if (child := os.fork()) == 0:
            try:
                os._exit(len(threads_started_by(model)))
            finally:
                os._exit(99)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        assert not threads_started_by(model)


def test_timing_gives_each_region_a_time(path):
    with doccc.load(path) as model:
        seconds = model._time_regions(*layer_inputs(), repeats=2)
        assert len(seconds) == len(model.report["regions"])
        assert min(seconds) > 0
