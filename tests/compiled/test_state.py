"""Models that keep state from call to call, on both targets."""

import copy
import mmap
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import torch
from torch import nn

import doccc
from doccc.errors import InputError
from tests.backend_cuda.host import has_real_gpu
from tests.frontend.torch_support import normal
from tests.runtime.programs import build_program


class Listener(nn.Module):
    """A streaming speech model: a causal convolution with its tail, an LSTM's cell, and a ring of results."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.filters, self.cell = nn.Conv1d(2, 4, 3), nn.LSTMCell(24, 8)
        self.register_buffer("tail", torch.zeros(1, 2, 2))
        self.register_buffer("h", torch.full((1, 8), 0.5))
        self.register_buffer("c", torch.zeros(1, 8), persistent=False)
        self.register_buffer("ring", torch.zeros(600, 8))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, samples, energy):
        window = torch.cat([self.tail, samples], 2)
        self.tail.copy_(window[..., -2:])
        before = self.h
        self.h, self.c = self.cell(self.filters(window).flatten(1), (self.h, self.c))
        self.ring.index_copy_(0, self.position % 600, self.h)
        self.position += 1
        energy += samples.square().sum(2)
        return before, self.ring[:4].sum(0)


@pytest.fixture(scope="module")
def listener(target):
    return doccc.compile(Listener(), (normal(1, 2, 6), torch.zeros(1, 2)), target=target, precision="fp32")


def heard(function, seed, steps, **keywords):
    energy, sound = (
        torch.zeros(1, 2),
        torch.randn(steps, 1, 2, 6, generator=torch.Generator().manual_seed(seed)),
    )
    with torch.no_grad():
        results = [[y.clone() for y in function(samples, energy, **keywords)] for samples in sound]
    return results, energy


def test_a_stream_of_calls_follows_the_module(listener):
    module, steps = Listener(), 300 if listener.target == "cpu" else 6
    listener.reset_state()

    torch.testing.assert_close(heard(listener, 1, steps), heard(module, 1, steps))
    kept = {name: torch.tensor(array) for name, array in listener.state.tensors.items()}
    torch.testing.assert_close(kept, dict(module.named_buffers()))
    assert not any("19,200 bytes" in remark["message"] for remark in listener.report["remarks"])


def test_states_go_their_own_ways(listener):
    first = listener.new_state()
    start = heard(listener, 1, 2, state=first)
    states = [first.copy(), copy.deepcopy(first), listener.new_state()]
    for name, array in first.tensors.items():
        states[-1].tensors[name] = array
    wanted = heard(listener, 2, 3, state=first)
    with ThreadPoolExecutor(len(states) if listener.target == "cpu" else 1) as threads:
        found = list(threads.map(lambda state: heard(listener, 2, 3, state=state), states))

    torch.testing.assert_close(found, [wanted] * 3, rtol=0, atol=0)
    first.reset()
    torch.testing.assert_close(heard(listener, 1, 2, state=first), start, rtol=0, atol=0)


def test_a_refused_call_leaves_the_state(listener):
    state, samples = listener.new_state(), normal(1, 2, 6)
    for message, inputs in {
        "must have": (normal(1, 2, 5), torch.zeros(1, 2)),
        "is written, so it must be contiguous": (samples, torch.zeros(1, 4)[:, ::2]),
        "is written, and overlaps input 'samples'": (samples, samples[0, :1, :2]),
    }.items():
        with pytest.raises(InputError, match=message):
            listener(*inputs, state=state)
    with pytest.raises(InputError, match="new_state"):
        listener(samples, torch.zeros(1, 2), state={})
    with pytest.raises(InputError, match=r"is float32 \(1, 8\), not"):
        state.tensors["h"] = np.zeros(8, np.float32)

    assert state.tensors["position"] == 0


DECODER = """<ir_version: 10, opset_import: ["": 20]>
decoder (float[2, past, 64] "past.key", float[2, new, 64] x, float[2, past, 64] "past.value", float[1] calls)
    => (float[2, total, 64] "present.key", float[2, new, 64] y,
        float[2, total, 64] "present.value", float[1] n) {
    "present.key" = Concat<axis=1>("past.key", x)
    v = Tanh(x)
    "present.value" = Concat<axis=1>("past.value", v)
    keys = Transpose<perm=[0, 2, 1]>("present.key")
    scores = MatMul(x, keys)
    weights = Softmax(scores)
    y = MatMul(weights, "present.value")
    one = Constant<value_float=1.0>()
    n = Add(calls, one)
}"""
STATE = {"present.*": "past.*", "n": "calls"}
RANGES = {"past": (0, 40), "new": (1, 30)}


@pytest.fixture(scope="module")
def decoder(target, tmp_path_factory):
    path = tmp_path_factory.mktemp("state") / "libdecoder.so"
    model = onnx.parser.parse_model(DECODER)
    return doccc.compile(model, target=target, dims=RANGES, state=STATE, output=path, name="decoder")


def test_a_cache_grows_in_place_until_it_is_full(decoder):
    tokens, state = normal(2, 41, 64) / 4, decoder.new_state()
    for start, end in ((0, 9), (9, 10), (10, 40), (40, 41)):
        seen, x = tokens[:, :end], tokens[:, start:end]
        torch.testing.assert_close(decoder(x, state=state), (x @ seen.mT).softmax(-1) @ seen.tanh())
    with pytest.raises(InputError, match="the state is full: past is 41"):
        decoder(tokens[:, :1], state=state)

    assert (state.dims, state.tensors["calls"]) == ({"past": 41}, 4)
    np.testing.assert_array_equal(state.copy().tensors["past.key"], tokens)
    assert not any(remark["message"].startswith("copies") for remark in decoder.report["remarks"])
    state.reset()
    assert state.tensors["past.key"].shape == (2, 0, 64)


ROOMY = """<ir_version: 10, opset_import: ["": 20]>
roomy (float[2, 16, past, 3] "past.key", float[2, 16, 1, 3] x, float[5001] "past.sums")
    => (float[2, 16, total, 3] "present.key", float[5001] "present.sums", float sum) {
    "present.key" = Concat<axis=2>("past.key", x)
    sum = ReduceSum<keepdims=0>(x)
    "present.sums" = Add("past.sums", sum)
}"""


def test_a_state_takes_memory_for_what_it_holds():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    model = doccc.compile(
        onnx.parser.parse_model(ROOMY), dims={"past": (0, 2**18)}, state={"present.*": "past.*"}
    )
    rows = normal(2, 16, 2, 3)
    model(rows[:, :, :1], state=model.new_state())
    before = resident_bytes()
    for row in rows.split(1, 2):
        model(row)
    twin = model.state.copy()
    model.reset_state()

    assert resident_bytes() - before < 2**24  # Each state has room for 100 MB.
    np.testing.assert_array_equal(twin.tensors["past.key"], rows)
    assert twin.tensors["past.sums"].all()
    assert not model.state.tensors["past.sums"].any()


def test_a_state_from_c(decoder):
    if decoder.target == "cuda" and not has_real_gpu():
        pytest.skip("the emulator serves only this process")
    client = build_program("state_client", decoder.path.parent, decoder.path)
    subprocess.run([client], check=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"next": "calls"}}, "names no output"),
        ({"state": {"present.*": "old.*"}}, "there is no input 'old.key'"),
        ({"state": {"present.*": "calls"}}, r"as many \* on both sides"),
        ({"state": {"y": "x"}}, "needs one size for new"),
        ({"state": {"y": "calls"}}, r"'calls' is f32\[1\], and cannot become"),
        ({"dims": RANGES | {"past": (1, 40)}}, "from empty"),
    ],
)
def test_what_cannot_be_state_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        doccc.compile(onnx.parser.parse_model(DECODER), **{"dims": RANGES, "state": STATE} | options)
