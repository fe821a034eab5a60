"""A decoding step only launches a graph, however long its caches have grown."""

import numpy as np
import onnx.parser
import pytest

import doccc
from doccc.runtime.library import Context, Library, ffi
from doccc.runtime.metadata import read_metadata
from tests.backend_cuda.driver import Driver
from tests.backend_cuda.host import has_real_gpu
from tests.compiled.test_state import DECODER, STATE
from tests.directives.support import drawn

CONTEXT = 3000


@pytest.fixture(scope="module")
def model(cuda_device):
    ranges = {"past": (0, CONTEXT), "new": 1}
    return doccc.compile(onnx.parser.parse_model(DECODER), target="cuda", dims=ranges, state=STATE)


@pytest.fixture
def driver(cuda_device):
    with Driver() as driver:
        yield driver


class Conversation:
    """Each step has an output of its own, unless they are all told to go to the first."""

    def __init__(self, model, driver, steps, seed=0):
        self.driver, self.state, self.done = driver, model.new_state(), 0
        self.tokens = drawn((steps, 2, 1, 64)) / 4 + seed / 8
        self.inputs, self.outputs = driver.upload(self.tokens), driver.allocate(self.tokens.nbytes)

    def step(self, context, stream=0, moves=True):
        offset = self.tokens[0].nbytes * self.done * moves
        context.use_state(self.state._handle)
        context.run(
            [self.inputs + offset], [self.outputs + offset], ffi.new("int64_t[]", [-1]), stream, False
        )
        self.done += 1

    def check(self):
        x = self.tokens[:, :, 0].swapaxes(0, 1).astype(np.float64)
        weights = np.tril(np.exp(x @ x.swapaxes(1, 2)))
        wanted = weights / weights.sum(2, keepdims=True) @ np.tanh(x)
        found = self.driver.read(self.outputs, self.tokens.shape)[:, :, 0].swapaxes(0, 1)
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def context_of(model):
    return Context(Library(read_metadata(model.path)), 0, 0)


def test_steps_in_flight_keep_their_own_lengths(model, driver):
    steps = CONTEXT if has_real_gpu() else 20
    conversations = [Conversation(model, driver, steps, seed) for seed in range(2)]
    context, streams = context_of(model), [driver.stream(), driver.stream()]
    for step in range(steps):
        for conversation in conversations:
            conversation.step(context, streams[step // 7 % 2])
    context.synchronize()
    for conversation in conversations:
        conversation.check()


def test_a_step_builds_nothing_patches_nothing_and_does_not_wait(emulator, model, driver):
    conversation, context = Conversation(model, driver, 1), context_of(model)
    conversation.step(context, moves=False)
    functions = ("cuGraphLaunch", "cuMemsetD32Async", "cuEventRecord", "cuCtx", "cuStreamGet", "cu")
    before = np.array([emulator.calls(name) for name in functions])
    for _ in range(5):
        conversation.step(context, moves=False)
    *expected, total = ([emulator.calls(name) for name in functions] - before).tolist()

    assert expected[:2] == [5, 5]
    assert total == sum(expected)


def test_all_lengths_run_the_same_kernels(model):
    assert {len(region["variants"]) for region in model.report["regions"]} == {1}


def test_a_grid_that_grows_past_a_change_of_carve_out_builds_no_graph(emulator, model, driver):
    with emulator.configured(multiprocessors=1):
        conversation, context = Conversation(model, driver, 1), context_of(model)
        conversation.step(context, moves=False)
        built = emulator.calls("cuGraphInstantiate")
        for _ in range(258):  # Two heads then have three parts each, which is no longer a short kernel.
            conversation.step(context, moves=False)

    assert emulator.calls("cuGraphInstantiate") == built
