"""torch's and CuPy's arrays, streams and graphs, on a real GPU."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import doccc
from tests.directives.support import named_model
from tests.support.cases import CONTRACTIONS, combined
from tests.support.layers import ENTRIES, check_layers, compile_layers, layer_inputs
from tests.tuner.tasks import eventually

pytestmark = [pytest.mark.gpu, pytest.mark.nvcc]

_STALL_CYCLES = 100_000_000  # long enough that work on the wrong stream comes out ahead


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return compile_layers(tmp_path_factory.mktemp("frameworks") / "layers.so", target="cuda")


@pytest.fixture
def model(path):
    with doccc.load(path) as model:
        yield model


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this torch was built without CUDA")
    return module


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def tensors(torch, arrays):
    return [torch.from_numpy(array).cuda() for array in arrays]


def check_tensors(outputs, inputs):
    assert all(output.is_cuda for output in outputs)
    check_layers([output.cpu().numpy() for output in outputs], *inputs)


def test_tensors_of_any_strides_and_alignment_give_tensors(model, torch):
    inputs = layer_inputs()
    x, at = tensors(torch, inputs)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    for variant in (x, x.T.contiguous().T, shifted, inputs[0]):
        check_tensors(model(variant, at), inputs)


def test_a_call_with_out_copies_and_allocates_nothing(model, torch):
    inputs = layer_inputs()
    given = tensors(torch, inputs)
    out = [torch.empty_like(output) for output in model(*given)]
    torch.cuda.synchronize()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    results = model(*given, out=out)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert [result.data_ptr() for result in results] == [tensor.data_ptr() for tensor in out]
    check_tensors(out, inputs)


def test_many_calls_at_changing_addresses_take_no_more_device_memory(model, torch):
    calls = [tensors(torch, layer_inputs(seed=seed)) for seed in range(4)]

    def free_bytes_after(count):
        for number in range(count):
            outputs = model(*calls[number % 4])
        check_tensors(outputs, layer_inputs(seed=3))
        return torch.cuda.mem_get_info()[0]

    assert free_bytes_after(2000) == free_bytes_after(2000)


@pytest.mark.parametrize("named", [False, True])
def test_a_call_follows_the_work_on_its_stream(model, torch, named):
    inputs, stream = layer_inputs(), torch.cuda.Stream()
    source, at = tensors(torch, inputs)
    x = torch.zeros_like(source)
    model(x, at)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(_STALL_CYCLES)
        x.copy_(source)
        outputs = None if named else model(x, at)
    outputs = outputs or model(x, at, stream=stream)
    stream.synchronize()
    check_tensors(outputs, inputs)


@pytest.mark.parametrize("warm", [False, True])
def test_a_call_is_captured_into_torchs_graph(path, torch, warm):
    model, graph = doccc.Model(path), torch.cuda.CUDAGraph()
    given = tensors(torch, layer_inputs())
    if warm:
        model(*given)
    with torch.cuda.graph(graph):
        outputs = model(given[0] + 0, given[1])
    for seed in (1, 2):
        inputs = layer_inputs(seed=seed)
        for tensor, array in zip(given, inputs, strict=True):
            tensor.copy_(torch.from_numpy(array))
        graph.replay()
        check_tensors(model(*given), inputs)
        check_tensors(outputs, inputs)


def test_a_fault_gives_nans_and_is_raised_by_synchronize(model, torch):
    x, at = tensors(torch, layer_inputs())
    spoiled = at + ENTRIES
    model(x, at)
    torch.cuda._sleep(_STALL_CYCLES)  # so that all three are queued before the fault is known
    before, bad, after = model(x, at), model(x, spoiled), model(x, at)
    with pytest.raises(doccc.InputError, match=r"index is out of range at node 'picked', .* input 'at'"):
        model.synchronize()
    assert all(output.isnan().all() for output in bad)
    for outputs in (before, after, model(x, at)):
        check_tensors(outputs, layer_inputs())


def test_torchs_graph_gives_nans_only_when_it_faults_and_outlives_the_model(path, torch):
    model, graph, (x, at) = doccc.load(path), torch.cuda.CUDAGraph(), tensors(torch, layer_inputs())
    with torch.cuda.graph(graph):
        outputs = model(x, at)
    model.close()
    for _ in range(100):
        at += ENTRIES
        graph.replay()
        assert all(output.isnan().all() for output in outputs)
        at -= ENTRIES
        graph.replay()
        check_tensors(outputs, layer_inputs())


def test_device_memory_goes_with_torchs_graphs(torch):
    """A workspace is freed while the next capture is under way, which must not spoil that."""
    workspace = 64 << 20
    source = named_model("(float[4096, 4096] x) => (y)", "a = Softmax(x) y = Softmax<axis = 0>(a)")
    x, y = torch.randn(2, 4096, 4096, device="cuda")
    expected = x.softmax(1).softmax(0)

    def capture_and_drop(count):
        for _ in range(count):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                model(x, out=y)
                time.sleep(0.01)
            y.zero_()
            graph.replay()
            torch.testing.assert_close(y, expected)
            graph.reset()

    def free_bytes():
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    with doccc.compile(source, target="cuda") as model:
        model(x, out=y)
        torch.testing.assert_close(y, expected)
        before, kept = free_bytes(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(kept):
            model(x, out=y)
        held = before - free_bytes()
        assert held > workspace / 2  # other tests' graphs may be freed meanwhile
        kept.reset()
        capture_and_drop(40)
        assert eventually(lambda: before - free_bytes() < held / 2)


@pytest.mark.parametrize("ending", ["", "del graph, model; time.sleep(0.05)"], ids=["alive", "just freed"])
def test_python_may_exit_with_a_graph(path, torch, ending):
    script = f"""if True:
        import sys, time, torch, doccc
        model, graph = doccc.load(sys.argv[1]), torch.cuda.CUDAGraph()
        inputs = torch.ones(9, 64, device="cuda"), torch.ones(9, dtype=torch.int64, device="cuda")
        with torch.cuda.graph(graph):
            outputs = model(*inputs)
        graph.replay()
        {ending}"""
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_threads_on_streams_of_their_own_get_their_own_answers(model, torch):
    def work(seed):
        inputs = layer_inputs(60 + seed, seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            given = tensors(torch, inputs)
            for outputs in [model(*given) for _ in range(100)]:
                check_tensors(outputs, inputs)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_early_starts_change_no_bit(tmp_path, monkeypatch):
    source, inputs, _ = combined(CONTRACTIONS)
    overlapping = doccc.compile(source, target="cuda", precision="fp16", output=tmp_path / "cases.so")
    runs = [overlapping(*inputs) for _ in range(20)]
    monkeypatch.setenv("DOCCC_CUDA_OVERLAP", "0")
    expected = [output.tobytes() for output in doccc.load(overlapping.path)(*inputs)]
    assert all([output.tobytes() for output in outputs] == expected for outputs in runs)


def test_cupy_arrays_give_cupy_arrays(model, cupy):
    inputs = layer_inputs()
    x, at = map(cupy.asarray, inputs)
    for variant in (x, cupy.asfortranarray(x), inputs[0]):
        check_layers([output.get() for output in model(variant, at)], *inputs)
    out = [cupy.full_like(output, np.nan) for output in model(x, at)]
    model(x, at, out=out)
    check_layers([output.get() for output in out], *inputs)


@pytest.mark.filterwarnings("error::DeprecationWarning")
@pytest.mark.parametrize("named", [False, True])
def test_a_call_is_captured_from_cupys_stream(model, cupy, named):
    """Only work that is on the stream ends up in the graph."""
    inputs, stream = layer_inputs(), cupy.cuda.Stream(non_blocking=True)
    x, at = map(cupy.asarray, inputs)
    out = [cupy.zeros_like(output) for output in model(x, at)]
    cupy.cuda.Device().synchronize()
    stream.begin_capture()
    with cupy.cuda.Stream.null if named else stream:
        model(x, at, out=out, stream=stream if named else None)
    graph = stream.end_capture()
    assert not out[0].get().any()
    graph.launch(stream)
    stream.synchronize()
    check_layers([output.get() for output in out], *inputs)
