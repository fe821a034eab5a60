"""The engine, as a C caller sees it: device addresses, streams and graphs."""

import ctypes
import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import doccc
from doccc.runtime import gpu
from doccc.runtime.library import Context, Library, ffi
from doccc.runtime.metadata import read_metadata
from doccc.runtime.session import Contexts, Session
from doccc.runtime.timing import time_library
from tests.backend_cuda.driver import Driver
from tests.directives.support import drawn, named_model
from tests.frontend.support import parse
from tests.support.layers import (
    ENTRIES,
    LARGEST_BATCH,
    WIDTH,
    check_layers,
    compile_layers,
    layer_inputs,
    layer_outputs,
)
from tests.tuner.tasks import eventually


@pytest.fixture(scope="module")
def path(cuda_device, tmp_path_factory):
    return compile_layers(tmp_path_factory.mktemp("engine") / "layers.so", target="cuda")


@pytest.fixture
def driver(cuda_device):
    with Driver() as driver:
        yield driver


@pytest.fixture
def context(path):
    return Context(Library(read_metadata(path)), 0, 0)


class Buffers:
    """One call's inputs and outputs on the device, each `offset` bytes into an allocation."""

    def __init__(self, driver, batch=70, seed=0, offset=0):
        self.driver, self.batch = driver, batch
        self.values = layer_inputs(batch, seed)
        self.inputs = [driver.upload(array, offset) for array in self.values]
        self.outputs = [driver.allocate(array.nbytes, offset) for array in layer_outputs(*self.values)]

    def run(self, context, stream=0):
        context.run(self.inputs, self.outputs, ffi.new("int64_t[]", [self.batch]), stream, False)

    def refill(self, seed):
        self.values = layer_inputs(self.batch, seed)
        for address, array in zip(self.inputs, self.values, strict=True):
            self.driver.write(address, array)

    def spoil(self):
        self.driver.write(self.inputs[1], np.array([ENTRIES]))

    def read(self):
        return list(map(self.driver.read, self.outputs, ((self.batch, WIDTH), self.batch)))

    def check(self):
        check_layers(self.read(), *self.values)

    def check_nans(self):
        assert all(np.isnan(output).all() for output in self.read())


def test_host_arrays_are_copied_both_ways_at_any_size(path):
    with doccc.load(path) as model:
        for batch in (1, LARGEST_BATCH, 0, 67):
            inputs = layer_inputs(batch, seed=batch)
            check_layers(model(*inputs), *inputs)


def test_calls_still_in_flight_keep_their_own_addresses(driver, context):
    calls = [Buffers(driver, seed=seed) for seed in range(4)]
    for call in calls:
        call.run(context)
    context.synchronize()
    for call in calls:
        call.check()


def test_a_repeated_call_only_launches_its_graph(emulator, driver, context):
    call = Buffers(driver)
    call.run(context)
    before = emulator.calls()
    call.run(context)
    assert emulator.calls() - before == 5


def test_new_addresses_patch_only_the_kernels_that_use_them(emulator, driver, context):
    call = Buffers(driver)
    call.run(context)
    call.outputs[0] = Buffers(driver).outputs[0]
    functions = ("cuGraphExecKernelNodeSetParams", "cuGraphInstantiate", "cuMem")
    before = np.array([emulator.calls(name) for name in functions])
    call.run(context)
    assert ([emulator.calls(name) for name in functions] - before).tolist() == [
        2,
        0,
        0,
    ]  # and the fault kernel
    context.synchronize()
    call.check()


def test_new_sizes_take_over_a_graph_and_those_that_return_keep_one(emulator, path):
    def counted(function, batches):
        before = emulator.calls(function)
        for batch in batches:
            inputs = layer_inputs(batch)
            check_layers(model(*inputs), *inputs)
        return emulator.calls(function) - before

    with doccc.load(path) as model:
        assert counted("cuGraphInstantiate", range(41, 49)) == 1
        assert counted("cuGraphInstantiate", [41, 42, 43]) == 3
        assert counted("cuGraphExecKernelNodeSetParams", [41, 42, 43, 48] * 2) == 0
        counted("cu", [size for start in range(1, 49, 8) for size in [*range(start, start + 8)] * 2])
        live = emulator.live_objects()
        counted("cu", [49, 50, 49])
        assert emulator.live_objects() <= live


def test_each_size_runs_right_between_others(driver, context):
    calls = [Buffers(driver, batch, seed) for seed, batch in enumerate((3, 130, 0, 3, 130))]
    for call in calls:
        call.run(context)
    context.synchronize()
    for call in calls:
        call.check()


def test_misaligned_buffers_are_staged(driver, context):
    calls = [Buffers(driver, 5, offset=8), Buffers(driver, 5, seed=1), Buffers(driver, 99, seed=2, offset=8)]
    for call in calls:
        call.run(context)
    context.synchronize()
    for call in calls:
        call.check()


def test_a_call_follows_the_last_one_on_another_stream(driver, context):
    first, second, streams = Buffers(driver), Buffers(driver, seed=1), [driver.stream(), driver.stream()]
    first.run(context, streams[0])
    second.run(context, streams[1])
    driver.wait(streams[1])
    first.check()
    second.check()


@pytest.mark.parametrize("offset", [0, 8])
def test_a_first_call_can_be_captured_and_replayed(driver, path, offset):
    call, stream = Buffers(driver, offset=offset), driver.stream()
    with driver.capture(stream) as replay:
        context = Context(Library(read_metadata(path)), 0, 0)
        call.run(context, stream)
    for seed in (1, 2):
        call.refill(seed)
        replay(stream)
        driver.wait(stream)
        call.check()


def test_each_capture_has_a_workspace_of_its_own(emulator, driver, context):
    call, stream, allocations = Buffers(driver), driver.stream(), []
    for _ in range(2):
        before = emulator.calls("cuMemAlloc")
        with driver.capture(stream):
            call.run(context, stream)
            call.run(context, stream)
        allocations.append(emulator.calls("cuMemAlloc") - before)
    assert allocations == [2, 2]  # the arena and the fault words


def test_a_captures_workspace_goes_with_its_graph(emulator, driver, context):
    call, stream, counts = Buffers(driver), driver.stream(), []
    context.synchronize()
    for _ in range(2):
        live = emulator.live_objects()
        with driver.capture(stream) as graph:
            call.run(context, stream)
        graph(stream)
        graph.close()  # with its launch still waiting
        context.synchronize()
        counts.append(emulator.live_objects() - live)
        driver.wait(stream)
        call.check()
        assert eventually(lambda live=live: emulator.live_objects() == live)
    assert counts == [2, 2]


def test_a_graph_keeps_a_closed_library_until_it_is_gone_itself(cuda_device, driver, path, tmp_path):
    def is_loaded():
        return str(own) in Path("/proc/self/maps").read_text()

    own, call, stream = shutil.copy(path, tmp_path), Buffers(driver), driver.stream()
    context = Context(Library(read_metadata(Path(own))), 0, 0)
    with driver.capture(stream) as graph:
        call.run(context, stream)
    del context
    Path(own).unlink()
    for step in (call.spoil, lambda: call.refill(1)):
        step()
        graph(stream)
        driver.wait(stream)
    call.check()
    assert is_loaded()
    frees = cuda_device and cuda_device.calls("cuModuleUnload")
    graph.close()
    assert eventually(lambda: not is_loaded())
    assert not cuda_device or cuda_device.calls("cuModuleUnload") > frees


def test_a_call_on_host_memory_cannot_be_captured(driver, path):
    stream = driver.stream()
    with doccc.load(path) as model, driver.capture(stream), pytest.raises(doccc.InputError, match="captured"):
        model(*layer_inputs(), stream=stream)


def test_a_random_call_is_captured_only_with_a_seed(driver):
    model = doccc.compile(parse("() => (y) { y = RandomUniform<shape=[8]>() }"), target="cuda")
    context, stream = Context(Library(read_metadata(model.path)), 0, 0), driver.stream()
    run = partial(context.run, [], [output := driver.allocate(32)], ffi.NULL, stream, False)
    with driver.capture(stream) as replay:
        with pytest.raises(doccc.InputError, match="same random numbers"):
            run()
        context.use_seed(5)
        run()
    context.use_seed(6)
    replay(stream)
    driver.wait(stream)
    np.testing.assert_array_equal(driver.read(output, 8), model(seed=5))


def test_a_call_on_host_memory_reports_its_fault_once(path):
    x, at = layer_inputs()
    with doccc.load(path) as model:
        with pytest.raises(doccc.InputError, match="index is out of range"):
            model(x, at + ENTRIES)
        check_layers(model(x, at), x, at)


@pytest.mark.parametrize("reporter", ["synchronize", "the next call"])
def test_a_fault_on_the_device_is_reported_once(driver, context, reporter):
    bad, good = Buffers(driver), Buffers(driver)
    bad.spoil()
    bad.run(context)
    driver.wait(0)
    bad.check_nans()
    with pytest.raises(
        doccc.InputError, match=r"in an earlier call, .* out of range at node 'picked', .* 'at'"
    ):
        context.synchronize() if reporter == "synchronize" else good.run(context)
    good.run(context)
    context.synchronize()
    good.check()


@pytest.mark.parametrize("offset", [0, 8])
def test_only_the_replay_that_faults_gives_nans(driver, context, offset):
    call, stream = Buffers(driver, 7, offset=offset), driver.stream()
    with driver.capture(stream) as replay:
        call.run(context, stream)
    call.spoil()
    replay(stream)
    driver.wait(stream)
    call.check_nans()
    call.refill(1)
    replay(stream)
    driver.wait(stream)
    call.check()
    with pytest.raises(doccc.InputError, match="index is out of range at node 'picked'"):
        context.synchronize()


def test_a_fault_fills_float_outputs_of_any_type_and_number(driver):
    types = [1, 10, 11, 16] * 17
    casts = " ".join(f"y{n} = Cast <to = {to}> (picked)" for n, to in enumerate(types))
    names = ", ".join(f"y{n}" for n in range(len(types)))
    graph = named_model(f"(int64[11] at) => ({names})", f"picked = Gather(table, at) {casts}", table=(4,))
    with doccc.compile(graph, target="cuda") as model:
        out = model(np.full(11, 3))
        with pytest.raises(doccc.InputError, match="index is out of range"):
            model(np.full(11, 4), out=out)
        assert np.isnan(np.float64(out)).all()
        assert np.isfinite(np.float64(model(np.full(11, 3)))).all()


def test_a_model_that_cannot_fault_launches_no_fault_kernel(emulator):
    with doccc.compile(named_model("(float[8] x) => (y)", "y = Relu(x)"), target="cuda") as model:
        before = emulator.calls("cuLaunchKernel")
        model(drawn((8,)))
        assert emulator.calls("cuLaunchKernel") - before == 1


def test_threads_get_their_own_answers_and_keep_no_context(path):
    def work(seed):
        inputs = layer_inputs(10 + seed % 3, seed)
        check_layers(model(*inputs), *inputs)
        model.synchronize()
        current = ctypes.c_void_p()
        gpu.driver().cuCtxGetCurrent(ctypes.byref(current))
        return current.value

    with doccc.load(path) as model, ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(24))) == {None}


def test_synchronize_waits_for_a_context_that_a_caller_holds(driver, path):
    metadata = read_metadata(path)
    contexts, call = Contexts(Library(metadata), 0, 0), Buffers(driver)

    def while_holding(context, *_):
        call.run(context, driver.stream())
        contexts.synchronize()
        call.check()

    Session(contexts, metadata.signature).call(layer_inputs(), None, None, while_holding)


def test_contexts_share_the_weights_and_the_last_frees_everything(emulator, path):
    gc.collect()
    live = emulator.live_objects()
    with doccc.load(path) as first:
        loads, uploads = emulator.calls("cuModuleLoad"), emulator.calls("cuMemcpyHtoD")
        second = doccc.load(path)
        assert emulator.calls("cuModuleLoad") == loads
        assert emulator.calls("cuMemcpyHtoD") == uploads + 1  # which clears its fault words
        first(*layer_inputs())
    inputs = layer_inputs()
    check_layers(second(*inputs), *inputs)
    second.close()
    assert emulator.live_objects() == live


def test_running_out_of_memory_at_any_point_is_reported_and_leaks_nothing(emulator, path):
    gc.collect()
    live, messages, inputs = emulator.live_objects(), set(), layer_inputs(130)
    for memory_bytes in range(0, 1 << 20, 16 << 10):
        with emulator.configured(memory_bytes=memory_bytes):
            try:
                with doccc.load(path) as model:
                    check_layers(model(*inputs), *inputs)
                break
            except doccc.DeviceError as error:
                messages.add(str(error).partition(" (")[0])
    purposes = ("the weights", "the workspace", "an input or output")
    assert messages == {f"the GPU has no memory left for {purpose}" for purpose in purposes}
    assert emulator.live_objects() == live


@pytest.mark.parametrize(("setting", "overlaps"), [("1", True), ("0", False)])
def test_early_starts_can_be_turned_off(emulator, path, monkeypatch, setting, overlaps):
    monkeypatch.setenv("DOCCC_CUDA_OVERLAP", setting)
    before = emulator.calls("early starts")
    doccc.load(path)(*layer_inputs())
    assert (emulator.calls("early starts") > before) == overlaps


def test_kernels_start_early_on_hopper_alone(emulator, tmp_path):
    path, inputs = compile_layers(tmp_path / "m.so", target="cuda", arch="sm_90"), layer_inputs()
    for capability in (90, 100):
        before = emulator.calls("early starts")
        with emulator.configured(capability=capability), doccc.load(path) as model:
            check_layers(model(*inputs), *inputs)
        assert (emulator.calls("early starts") > before) == (capability == 90)


def test_a_library_runs_the_plan_that_serves_the_gpu(emulator, tmp_path):
    both = compile_layers(tmp_path / "both.so", target="cuda", arch=["sm_80", "sm_90a"], precision="tf32")
    inputs = layer_inputs()
    for capability, uses_tensor_maps in ((86, False), (90, True), (120, False)):
        before = emulator.calls("cuTensorMap")
        with emulator.configured(capability=capability), doccc.load(both) as model:
            check_layers(model(*inputs), *inputs)
        assert (emulator.calls("cuTensorMap") > before) == uses_tensor_maps


@pytest.mark.parametrize(
    ("capability", "message"),
    [(86, r"built for sm_90a, and cannot run on Emulated GPU \(sm_86\)"), (0, "there is no (NVIDIA )?GPU")],
)
def test_a_gpu_that_no_plan_serves_is_refused(emulator, path, capability, message):
    with emulator.configured(capability=capability), pytest.raises(doccc.DeviceError, match=message):
        doccc.load(path)


def test_a_gpu_that_is_not_there_is_refused(path):
    with pytest.raises(doccc.DeviceError, match="there is no GPU 99"):
        doccc.load(path, device=99)


def test_a_machine_with_no_gpu_is_told_so(path):
    command = [sys.executable, "-c", "import doccc, sys; doccc.load(sys.argv[1])", path]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert "DeviceError: there is no NVIDIA" in result.stderr


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_the_parent_goes_on(path):
    inputs = layer_inputs()
    with doccc.load(path) as model:
        model(*inputs)
        if (child := os.fork()) == 0:
            try:
                model(*inputs)
            except doccc.DeviceError as error:
                model.close()
                os._exit(0 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        check_layers(model(*inputs), *inputs)


def test_timing_gives_each_region_a_time_and_leaves_the_right_outputs(driver, context, path):
    call = Buffers(driver, 3)
    seconds = context.time_regions(call.inputs, call.outputs, ffi.new("int64_t[]", [3]), 0, False, 2)
    assert len(seconds) == len(read_metadata(path).report()["regions"])
    assert min(seconds) >= 0 < seconds[0]
    call.check()


def test_regions_are_timed_right_while_the_clock_swings(emulator):
    nodes = " ".join(f"p{n} = MatMul(x{n}, w) x{n + 1} = Relu(p{n})" for n in range(20))
    model = named_model("(float[16, 16] x0) => (float[16, 16] x20)", nodes, w=(16, 16))
    seconds = doccc.compile(model, target="cuda")._time_regions(drawn((16, 16)), repeats=1)
    assert len(seconds) == 20
    assert set(np.round(seconds, 6)) == {1e-3, 1.25e-3}


def test_a_library_is_timed_on_device_copies_of_its_inputs(path):
    timing = time_library(read_metadata(path), layer_inputs(3), seconds=0)
    assert timing.dims == {"batch": 3}
    assert min(timing.latencies) > 0
