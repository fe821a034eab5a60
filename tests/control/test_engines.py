"""How each engine carries control flow out: graphs, waits, faults and bounded outputs."""

import numpy as np
import pytest

import doccc
from doccc.runtime.library import Context, Library, ffi
from doccc.runtime.metadata import read_metadata
from tests.backend_cuda.driver import Driver
from tests.frontend.support import parse

SUMS = parse("""(float[T, 3] x, float[3] start) => (last, sums) {
    last, sums = Scan <num_scan_inputs = 1, body = step (old, item) => (new, sum) {
        new = Add(old, item)
        sum = Identity(new)
    }> (start, x)
}""")

# It follows links until it meets a 0, so a link that faults would otherwise end it by chance or never.
CHASE = parse("""(int64[6] links, int64 start) => (last, linked) {
    yes = Constant <value = bool {1}> ()
    last = Loop <body = step (int64 i, bool going, at) => (more, next) {
        next = Gather(links, at)
        more = Cast <to = 9> (next)
    }> ("", yes, start)
    linked = NonZero(links)
}""")
LINKS = np.array([3, 0, 1, 2, 0, 9])


@pytest.fixture(scope="module")
def sums(cuda_device):
    with doccc.compile(SUMS, target="cuda", dims={"T": (0, 5000)}) as model:
        yield model


@pytest.fixture(scope="module")
def cuda_chase(cuda_device):
    with doccc.compile(CHASE, target="cuda") as model:
        yield model


@pytest.fixture(scope="module")
def cpu_chase():
    with doccc.compile(CHASE) as model:
        yield model


@pytest.fixture(params=["cpu", "cuda"])
def chase(request):
    return request.getfixturevalue(f"{request.param}_chase")


@pytest.fixture
def driver(cuda_device):
    with Driver() as driver:
        yield driver


def context_of(model):
    return Context(Library(read_metadata(model.path)), 0, 0)


class Summing:
    """One call of SUMS on the device."""

    def __init__(self, driver, steps, seed=0):
        self.driver, self.steps = driver, steps
        self.x = np.random.default_rng(seed).integers(-9, 9, (steps, 3)).astype(np.float32)
        self.inputs = [driver.upload(self.x), driver.upload(np.ones(3, np.float32))]
        self.outputs = [driver.allocate(12), driver.allocate(self.x.nbytes)]

    def run(self, context, stream=0):
        context.run(self.inputs, self.outputs, ffi.new("int64_t[]", [self.steps]), stream, False)

    def check(self):
        results = list(map(self.driver.read, self.outputs, (3, self.x.shape)))
        np.testing.assert_equal(results, [self.x.sum(0) + 1, self.x.cumsum(0) + 1])


def test_a_counted_loop_is_one_graph(emulator, driver, sums):
    call, context = Summing(driver, 40), context_of(sums)
    call.run(context)
    before = emulator.calls()
    call.run(context)
    assert emulator.calls() - before == 5


@pytest.mark.parametrize("steps", [0, 7, 4500])
def test_each_iteration_gets_new_addresses_however_long_the_loop(driver, sums, steps):
    calls, context = [Summing(driver, steps, seed) for seed in range(2)], context_of(sums)
    for call in calls:
        call.run(context)
    context.synchronize()
    for call in calls:
        call.check()


def test_a_counted_loop_can_be_captured(driver, sums):
    call, context, stream = Summing(driver, 7), context_of(sums), driver.stream()
    with driver.capture(stream) as replay:
        call.run(context, stream)
    replay(stream)
    driver.wait(stream)
    call.check()


def test_control_that_data_decide_cannot_be_captured(driver, cuda_chase):
    inputs, outputs = [driver.upload(LINKS), driver.allocate(8)], [driver.allocate(8), driver.allocate(48)]
    context, stream = context_of(cuda_chase), driver.stream()
    with (
        driver.capture(stream),
        pytest.raises(doccc.InputError, match=r"the data decide.*cannot be captured"),
    ):
        context.run(inputs, outputs, ffi.NULL, stream, False)


def test_a_fault_ends_a_loop_and_leaves_the_context_usable(chase):
    with pytest.raises(doccc.InputError, match=r"out of range at node 'next', .* 'links' or 'start'"):
        chase(LINKS, np.array(5))
    np.testing.assert_equal(chase(LINKS, np.array(0)), (0, [[0, 2, 3, 5]]))


def test_found_sizes_that_differ_are_named_as_the_cause(target):
    text = "(int64[4] x, int64[4] y) => (z) { a = NonZero(x)  b = NonZero(y)  z = Add(a, b) }"
    two, other_two, three, none = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [1, 1, 1, 0], [0, 0, 0, 0]])
    with doccc.compile(parse(text), target=target) as model:
        for inputs in ((two, three), (three, two), (none, two), (two, none)):
            with pytest.raises(doccc.InputError, match=r"two sizes .* differ.* node 'b', .* input 'y'"):
                model(*inputs)
        assert (model(two, other_two).tolist(), model(none, none).tolist()) == ([[1, 5]], [[]])


def test_a_bounded_output_fills_the_start_of_the_callers_array(chase):
    room = np.full((1, 6), -1)
    _, linked = chase(LINKS, np.array(0), out=(np.array(0), room))
    assert chase.outputs[1].shape == (1, "at most 6")
    assert np.shares_memory(linked, room)
    assert (linked.tolist(), room.tolist()) == ([[0, 2, 3, 5]], [[0, 2, 3, 5, -1, -1]])


def test_every_region_of_a_loop_is_timed(chase):
    seconds = chase._time_regions(LINKS, np.array(0), repeats=1)
    assert len(seconds) == len(chase.report["regions"])
    assert min(seconds) > 0
