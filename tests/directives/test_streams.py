"""Stream loops: their meaning in the interpreter, their memory, and both engines."""

import random
from contextlib import suppress

import numpy as np
import pytest

import doccc
from doccc.codegen.launches import launches_of
from doccc.codegen.memory import Weights, plan_memory
from doccc.ir.addressing import evaluate
from doccc.ir.control import Stream, walk
from doccc.ir.interpreter import run
from doccc.ir.parser import parse
from doccc.ir.printer import program_text
from doccc.ir.verifier import verify
from doccc.runtime.library import Context, Library, ffi
from doccc.runtime.metadata import read_metadata
from tests.backend_cuda.driver import Driver
from tests.directives.support import directed, drawn, error_of, layers, named_model, planned
from tests.support.random_graphs import assert_matches, random_graph


def streamed(match="*", axis=0, chunks=3):
    return {"match": match, "stream": {"axis": axis, "chunks": chunks}}


def convolutions(batch):
    return named_model(
        f"(float[{batch}, 8, 7, 6] x) => (float[{batch}, 8, 7, 6] y)",
        """first = Conv(x, a) bent = Relu(first) second = Conv<pads=[1, 1, 1, 1]>(bent, b)
        squashed = Tanh(second) y = Conv(squashed, c)""",
        a=(16, 8, 1, 1),
        b=(16, 16, 3, 3),
        c=(8, 16, 1, 1),
    )


ATTENTION = named_model(
    "(float[5, 9, 32] x) => (float[5, 9, 32] y)",
    """p = MatMul(x, w) r = Reshape(p, split) q = Transpose<perm=[0, 2, 1, 3]>(r)
    k = Transpose<perm=[0, 2, 3, 1]>(r) s = MatMul(q, k) m = Softmax(s) o = MatMul(m, q)
    t = Transpose<perm=[0, 2, 1, 3]>(o) j = Reshape(t, whole) y = MatMul(j, w)""",
    w=(32, 32),
    split=[5, 9, 2, 16],
    whole=[5, 9, 32],
)
FLATTENED = named_model(
    "(float[20, 8] x) => (float[4, 5, 8] y)",
    "p = MatMul(x, w) y = Reshape(p, shape)",
    w=(8, 8),
    shape=[4, 5, 8],
)
IN_A_LOOP = named_model(
    "(float[5, 32] x) => (float[5, 32] y)",
    """y = Loop(trips, "", x) <body = step (int64 i, bool going, float[5, 32] h)
    => (bool on, float[5, 32] n) {
    on = Identity(going) [inner] p = MatMul(h, w) t = Tanh(p) [outer] n = MatMul(t, w) }>""",
    w=(32, 32),
    trips=np.int64(30),
)

# A model, its input's shape, the directives, and how many regions each loop should hold.
CASES = {
    "uneven batch": (layers(), (7, 5, 32), [streamed()], [3]),
    "single rows": (layers(), (7, 5, 32), [streamed(chunks=100)], [3]),
    "middle axis": (layers(), (7, 5, 32), [streamed(axis=1, chunks=2)], [3]),
    "behind an axis of one": (layers(1, 9), (1, 9, 32), [streamed(axis=1)], [3]),
    "columns": (layers(), (7, 5, 32), [streamed("first", -1), streamed("third", 2, 2)], [1, 1]),
    "another axis in between": (layers(6, 6), (6, 6, 32), [streamed(), streamed("norm", 1)], [1, 1, 1]),
    "switched off again": (layers(), (7, 5, 32), [streamed(), streamed("third", chunks=1)], [2]),
    "images": (convolutions(5), (5, 8, 7, 6), [streamed()], [3]),
    "windows reach into other chunks": (convolutions(1), (1, 8, 7, 6), [streamed(axis=2)], [1, 2]),
    "attention": (ATTENTION, (5, 9, 32), [streamed(chunks=2)], [3]),
    "the low digit of an axis": (FLATTENED, (20, 8), [streamed(axis=1, chunks=2)], [1]),
    "inside a loop": (IN_A_LOOP, (5, 32), [streamed("*inner"), streamed("*outer")], [2]),
}


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("case", CASES)
def test_chunks_mean_what_the_model_means(case, target):
    model, shape, entries, lengths = CASES[case]
    program = planned(model, *entries, target=target, precision="fp32").program

    verify(program)
    assert parse(program_text(program)) == program
    assert [len(s.body[0].regions) for s in walk(program.steps) if isinstance(s, Stream)] == lengths
    assert error_of(run(program, [drawn(shape)]), model, drawn(shape)) < 1e-4


@pytest.mark.parametrize(
    ("model", "entry", "cause"),
    [
        (layers(), streamed("norm", axis=2), "axis 2 of region 1 .'second'.: the region reduces along it"),
        (layers(), streamed("first", axis=3), "its first output has 3 axes"),
        (layers(1), streamed(), "has just one result along it"),
        (ATTENTION, streamed("o", axis=3), "each chunk would repeat it"),
        (
            named_model("(float[4, 9] x) => (float[4, 1] y)", "y = ReduceSum(x, axes)", axes=[1]),
            streamed(axis=1),
            "the region reduces it",
        ),
    ],
)
def test_an_axis_that_cannot_be_split_is_refused(model, entry, cause):
    with pytest.raises(doccc.InputError, match=f"entry 1 .*{cause}"):
        planned(model, entry)


def memory_of(plan, at_once):
    return plan_memory([[launch] for launch in launches_of(plan)], plan.program, Weights(), at_once)


@pytest.mark.parametrize("axis", [0, 1])
def test_intermediates_take_the_room_of_one_chunk(axis):
    whole, chunked = (planned(layers(16, 16), *entries) for entries in ([], [streamed(axis=axis, chunks=8)]))

    assert memory_of(whole, 1).arena_bytes == 2 * 16 * 16 * 64 * 4
    assert memory_of(chunked, 1).arena_bytes == 2 * 2 * 16 * 64 * 4


def test_chunks_that_run_at_once_share_no_memory():
    plan = planned(convolutions(6), streamed("first"), streamed("second"), target="cuda")
    memory, (counter,) = memory_of(plan, 2), plan.program.signature.inner_dims
    (leaving,) = plan.program.regions[1].outputs
    (own,) = plan.program.regions[0].outputs

    def start_of(slot):
        supports = memory.slots[slot].supports
        return max((start_of(below) + memory.slots[below].most_bytes for below in supports), default=0)

    def addresses(buffer, chunk):
        place = memory.places[buffer.name]
        start = start_of(place.offset) + evaluate(place.shift, {counter: chunk})
        return set(range(start, start + buffer.most_bytes))

    spans = [addresses(own, 0), addresses(own, 1), addresses(leaving, 0)]
    assert len(set().union(*spans)) == sum(map(len, spans))
    assert max(map(max, spans)) < memory.arena_bytes


def test_the_cpu_runs_chunks_in_turn_at_any_size():
    model = convolutions("batch")
    library = doccc.compile(model, dims={"batch": (0, 11)}, schedule=directed(streamed(chunks=4)))

    first = library.report["regions"][0]
    assert first["flops"] == 11 * 7 * 6 * 16 * (2 * 8 + 1)  # of all chunks: products, sums and the ReLU
    assert library(drawn((0, 8, 7, 6))).shape == (0, 8, 7, 6)
    for batch in (1, 3, 4, 11):
        x = drawn((batch, 8, 7, 6), batch)
        assert error_of(library(x), model, x) < 1e-5


@pytest.mark.parametrize("case", ["columns", "windows reach into other chunks", "inside a loop"])
def test_cuda_gives_the_right_answer(cuda_device, case):
    model, shape, entries, _ = CASES[case]
    library = doccc.compile(model, target="cuda", precision="fp32", schedule=directed(*entries))

    assert error_of(library(drawn(shape)), model, drawn(shape)) < 1e-4


@pytest.fixture(scope="module")
def path(cuda_device, tmp_path_factory):
    path = tmp_path_factory.mktemp("streams") / "layers.so"
    options = {"dims": {"batch": (1, 14)}, "schedule": directed(streamed(chunks=5)), "precision": "fp16"}
    doccc.compile(layers("batch", 37), target="cuda", output=path, **options).close()
    return path


@pytest.mark.parametrize("batch", [1, 7, 14])
def test_host_arrays_go_up_chunk_by_chunk(cuda_device, path, batch):
    x = drawn((batch, 37, 32), batch)
    with doccc.load(path) as library:
        library(-x)
        before = cuda_device and cuda_device.calls("cuMemcpyHtoDAsync")
        assert error_of(library(x), layers("batch", 37), x) < 2e-3
        if cuda_device:
            assert cuda_device.calls("cuMemcpyHtoDAsync") - before == -(-batch // 3)


def test_chunks_fork_from_and_join_the_callers_stream_or_its_capture(path):
    model, dims = layers("batch", 37), ffi.new("int64_t[]", [13])
    with Driver() as driver:
        context, stream = Context(Library(read_metadata(path)), 0, 0), driver.stream()

        def buffers(seed):
            x = drawn((13, 37, 32), seed)
            return x, [driver.upload(x)], [driver.allocate(13 * 37 * 24 * 4)]

        captured = buffers(9)
        with driver.capture(stream) as replay:
            context.run(*captured[1:], dims, stream, False)
        replay(stream)
        calls = [buffers(seed) for seed in range(3)]  # the later ones patch the graph
        for _, inputs, outputs in calls:
            context.run(inputs, outputs, dims, stream, False)
        driver.wait(stream)
        for x, _, (output,) in (captured, *calls):
            assert error_of(driver.read(output, (13, 37, 24)), model, x) < 2e-3


def random_directives(model, seed):
    """Some nodes kept apart, and for most regions a stream loop along an axis that it can split."""
    draw = random.Random(seed)
    names = [node.name or node.output[0] for node in model.graph.node]
    entries = [{"match": name, "fuse": False} for name in names if draw.random() < 0.1]
    chunks = draw.randint(2, 4)
    for part in range(len(planned(model, *entries, scheduled=False).regions)):
        entry = streamed(axis=draw.choice((0, 0, 1, -1)), chunks=chunks) | {"part": part}
        with suppress(doccc.InputError):
            planned(model, *entries, entry, scheduled=False)
            entries.append(entry)
    return entries


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_keep_their_meaning(seed):
    graph = random_graph(seed)
    program = planned(graph.model, *random_directives(graph.model, seed)).program

    verify(program)
    assert_matches(graph, run(program, graph.inputs), 1e-4)
