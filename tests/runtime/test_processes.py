"""Compiled libraries of both targets in a process that does other things too."""

import multiprocessing
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import doccc
from doccc.runtime.library import Context, Library
from doccc.runtime.metadata import read_metadata
from tests.frontend.support import parse
from tests.runtime import growth
from tests.runtime.programs import assert_server_works, build_program
from tests.support.layers import ENTRIES, check_layers, compile_layers, layer_inputs
from tests.support.symbols import assert_loads_on_old_glibc

X = np.arange(5000, dtype=np.float32)


@pytest.fixture
def environment(target, request):
    """For another process that runs a library of this target."""
    emulator = request.getfixturevalue("cuda_device") if target == "cuda" else None
    return os.environ | (emulator.environment() if emulator else {})


def compile_scaling(factor, output, target):
    graph = parse(
        f"(float[{X.size}] x) => (y) {{ c = Constant <value_float = {factor}.0> () y = Mul(x, c) }}"
    )
    return doccc.compile(graph, output=output, target=target)


def test_a_fault_reaches_only_the_thread_that_caused_it(layers):
    def call(seed):
        x, at = layer_inputs(1 + seed % 5, seed)
        if seed % 3:
            check_layers(model(x, at), x, at)
        else:
            with pytest.raises(doccc.InputError, match="index is out of range"):
                model(x, at + ENTRIES)

    with doccc.load(layers) as model, ThreadPoolExecutor(16) as pool:
        list(pool.map(call, range(200)))


def test_threads_may_load_call_and_close_at_once(layers):
    def live(seed):
        inputs = layer_inputs(40, seed)
        with doccc.load(layers) as model:
            check_layers(model(*inputs), *inputs)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(live, range(60)))


def test_closing_lets_the_calls_under_way_finish(layers):
    model, inputs, calling = doccc.load(layers), layer_inputs(), threading.Barrier(5)

    def call_until_closed():
        calling.wait()
        while True:
            check_layers(model(*inputs), *inputs)

    with ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call_until_closed) for _ in range(4)]
        calling.wait()
        model(*inputs)
        model.close()
    assert {str(caller.exception()) for caller in callers} == {f"the model {layers} is closed"}


def test_libraries_of_one_name_stay_apart_and_so_do_builds_at_one_path(target, tmp_path):
    paths = {2: "a/scale.so", 3: "b/scale.so", 4: "a/scale.so"}
    models = {factor: compile_scaling(factor, tmp_path / path, target) for factor, path in paths.items()}
    for factor, model in [*models.items(), (4, doccc.load(tmp_path / paths[4]))]:
        np.testing.assert_array_equal(model(X), X * factor)


def test_a_c_program_links_a_cpu_library_and_one_for_any_target(target, environment, tmp_path):
    compile_layers(tmp_path / "first.so")
    compile_layers(tmp_path / "second.so", target=target)
    assert_server_works(tmp_path, environment=environment)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_amid_calls_works_on_the_cpu_and_is_refused_cuda(layers, target):
    inputs, done = layer_inputs(20), threading.Event()

    def call_on():
        while not done.is_set():
            model(*inputs)
            model.synchronize()

    def in_child():
        if target == "cpu":
            check_layers(model(*inputs), *inputs)
            check_layers(doccc.load(layers)(*inputs), *inputs)
        else:
            for action in (lambda: model(*inputs), model.synchronize, lambda: doccc.load(layers)):
                with pytest.raises(doccc.DeviceError, match=r"after a fork.*'spawn'"):
                    action()
        model.close()

    with doccc.load(layers, threads=3) as model, ThreadPoolExecutor(2) as pool:
        check_layers(model(*inputs), *inputs)
        callers = [pool.submit(call_on) for _ in range(2)]
        try:
            for _ in range(5):
                assert status_of_forked(in_child) == 0
        finally:
            done.set()
        for caller in callers:
            caller.result()
        check_layers(model(*inputs), *inputs)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_may_come_while_a_context_is_being_made(tmp_path, monkeypatch):
    library = Library(read_metadata(compile_scaling(2, tmp_path / "scale.so", "cpu").path))
    create, statuses, errors = library.create, [], []

    def fork_and_create(*arguments):
        statuses.append(status_of_forked(lambda: sys.exit(len(errors))))
        return create(*arguments)

    monkeypatch.setattr(sys, "unraisablehook", errors.append)
    library.create = fork_and_create
    Context(library, 1, -1)
    assert statuses == [0]


def status_of_forked(action):
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join(30)
    child.kill()
    return child.exitcode


@pytest.mark.parametrize(("what", "count"), [("calls", 100_000), ("loads", 1000)])
def test_nothing_grows(target, environment, tmp_path, what, count):
    graph = parse("(float[8] table, int64[n] at) => (y) { y = Gather(table, at) }")
    doccc.compile(graph, target=target, dims={"n": (1, growth.LARGEST)}, output=tmp_path / "pick.so")
    command = [sys.executable, growth.__file__, tmp_path / "pick.so", what, str(count)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stderr) == (0, "")


def test_python_may_exit_while_a_thread_is_in_a_call(tmp_path):
    script = """if True:
        import sys, threading, numpy, doccc
        model, inputs = doccc.load(sys.argv[1], threads=3), (numpy.ones((200, 64), "f"), numpy.ones(200, int))
        threading.Thread(target=lambda: [model(*inputs) for _ in iter(int, 1)], daemon=True).start()
        model(*inputs)"""
    command = [sys.executable, "-c", script, compile_layers(tmp_path / "layers.so")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_library_needs_only_the_c_libraries_and_exports_only_its_own_names(layers):
    """A CUDA library opens the driver when a context is made."""
    dynamic = subprocess.check_output(["readelf", "--dynamic", layers], text=True)
    needed = set(re.findall(r"NEEDED.*\[(.*)\.so", dynamic))
    assert {"libc"} <= needed <= {"libc", "libm", "libdl", "libpthread", "ld-linux-aarch64"}
    assert "PATH" not in dynamic
    assert_loads_on_old_glibc(layers)
    exports = subprocess.check_output(
        ["nm", "-D", "--defined-only", "--format=just-symbols", layers], text=True
    )
    assert {name.partition("_")[0] for name in exports.split()} == {"layers"}


def test_a_c_program_with_no_memory_left_is_told_so_and_can_go_on(tmp_path):
    library = compile_layers(tmp_path / "layers.so")
    result = subprocess.run(
        [build_program("starved", tmp_path, "-ldl"), library], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert list(dict.fromkeys(re.sub(r"\d+ bytes", "N bytes", result.stdout).splitlines())) == [
        "3 no memory is left, even for a message",
        "3 no memory is left for N bytes of workspace",
        "3 cannot start 3 threads; ask for fewer",
        "0 ",
    ]


def test_python_with_no_memory_left_for_an_output_is_told_so_and_can_go_on():
    graph = parse("(float[n, 1, 1] a, float[n, 1] b, float[n] c) => (y) { y = Sum(a, b, c) }")
    with doccc.compile(graph, dims={"n": (1, 1 << 16)}) as model:
        for kind in (np.ones, torch.ones):
            dtype = np.float32 if kind is np.ones else torch.float32
            small, vast = ([kind((n, *[1] * rank), dtype=dtype) for rank in (2, 1, 0)] for n in (2, 1 << 16))
            with pytest.raises(doccc.DeviceError, match="cannot allocate"):
                model(*vast)
            assert (model(*small) == 3).all()
