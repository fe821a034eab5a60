"""A real Dask scheduler and two workers, on the loopback address."""

import itertools
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import distributed
import onnx
import pytest

import doccc
from doccc.executors import executor_for
from doccc.tuner import service, task
from doccc.tuner.store import TuningKey
from doccc.tuner.trials import Setting
from doccc.tuner.workload import workload_of
from tests.directives.support import drawn, error_of, layers
from tests.tuner import tasks
from tests.tuner.support import ARCH, product, put_result, request_of, variants

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.fixture
def start_cluster(spawn, tmp_path):
    """Each worker may use the cores that it is given. They have a folder of their own, and so no model."""

    def start(*cores):
        home, note = tmp_path / "workers", tmp_path / "scheduler.json"
        home.mkdir()
        environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "TMPDIR": str(home)}
        options = {"cwd": home, "stderr": subprocess.DEVNULL}
        spawn(
            "-m",
            "distributed.cli.dask_scheduler",
            *LOOPBACK,
            "--port",
            0,
            "--scheduler-file",
            note,
            env=environment,
            **options,
        )
        address = json.loads(tasks.eventually(lambda: note.exists() and note.read_text()))["address"]
        workers = []
        for name, own in enumerate(cores):
            words = ("distributed.cli.dask_worker", address, *LOOPBACK, "--nthreads", 1, "--no-nanny")
            pinned = {"preexec_fn": lambda own=own: os.sched_setaffinity(0, own)}
            workers.append(spawn("-m", *words, env=environment | {"WORKER": str(name)}, **pinned, **options))
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(len(cores), timeout=120)
        return SimpleNamespace(address=address, workers=workers)

    return start


def test_a_search_goes_on_when_a_worker_is_killed_midway(start_cluster, store, monkeypatch):
    cluster, request = start_cluster(*[os.sched_getaffinity(0)] * 2), request_of(layers())
    monkeypatch.setattr(task, "_PATIENCE_FOR_ALL", 0)
    monkeypatch.setattr(task, "_LEAST_PATIENCE", 3)
    monkeypatch.setattr(task, "LEAST_GAIN", 100)  # so that the number of trials does not depend on timings

    with executor_for(cluster.address) as executor:
        start, started = executor.start, []

        def start_and_kill(function, *arguments, **options):
            """The victim holds the baseline's libraries, and has the second round's builds under way."""
            started.append(start(function, *arguments, **options))
            if len(started) == 6:
                (holder,) = executor.client.who_has([started[0].future])[started[0].future.key][:1]
                os.kill(executor.client.run(os.getpid, workers=[holder])[holder], 9)
            return started[-1]

        monkeypatch.setattr(executor, "start", start_and_kill)
        answer = service.tune(request, 3000, store, executor)

    assert sorted(worker.poll() or 0 for worker in cluster.workers) == [-9, 0]
    assert (answer.measured, answer.warnings) == (9, ())
    for text in request.regions:
        kept = store.measurements(TuningKey(workload_of(text), (), ARCH, answer.chips[0].device))
        assert [each.failure for each in kept] == [None] * 3


def test_jointly_tuned_libraries_race_on_a_worker(start_cluster, store):
    with executor_for(start_cluster(*[os.sched_getaffinity(0)] * 2).address) as executor:
        (device,) = executor.devices("cpu", ARCH)
        search = service._search(request_of(product()), Setting(device, executor, store, True, lambda: None))
        trials = [search._next_trial() for _ in range(2)]
        list(search._trials.compared(trials[:1], is_final=False))
        ((positions, ratios),) = search._trials.raced(trials)
    assert (positions, len(ratios)) == ([0, 1], 2)
    assert min(ratios) > 0


def test_measurements_go_only_to_the_right_chip_one_at_a_time_and_end_with_the_client(
    start_cluster, tmp_path
):
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        pytest.skip("workers differ here by their number of cores")
    with executor_for(start_cluster(cores[:1], cores[:2]).address) as executor:
        devices = executor.devices("cpu", ARCH)
        started = [executor.start(tasks.interval, seconds=None, device=device) for device in devices * 2]
        intervals = [task.result() for task in started]
        assert executor.devices("cpu", "aarch64") == []
        unfinished, note = executor.start(tasks.hang, tmp_path / "note", seconds=None), tmp_path / "note"
        running = tasks.eventually(lambda: note.exists() and note.read_text().split())
        assert not unfinished.future.done()
    assert tasks.eventually(lambda: all(map(tasks.has_ended, running)))
    assert [worker for _, _, worker in intervals] == ["0", "1", "0", "1"]
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(sorted(intervals)))


def test_a_batch_is_compiled_by_the_workers_as_it_would_be_here(start_cluster, cli, store):
    address = start_cluster(*[os.sched_getaffinity(0)] * 2).address
    onnx.save(layers(), "a.onnx", save_as_external_data=True, location="a weights", size_threshold=0)
    onnx.save(product(), "b.onnx")
    Path("bad.onnx").write_text("not a model")
    put_result(store, product(), rows=7)

    words = ("compile", "a.onnx", "bad.onnx", "b.onnx", "--arch", ARCH, "--no-cache", "-o")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", "a compiler that is not here")
        there = cli(*words, "there", "--cluster", address)
    here = cli(*words, "here")
    assert (there.status, there.err) == (2, here.err)
    for name in ("a.so", "a.h", "b.so", "b.h"):
        assert Path("there", name).read_bytes() == Path("here", name).read_bytes()
    assert variants(doccc.load("there/b.so"))[0]["source"] == "tuned"
    x = drawn((7, 5, 32))
    assert error_of(doccc.load("there/a.so")(x), layers(), x) < 1e-5
