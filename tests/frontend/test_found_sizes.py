"""Slices, ranges and repeats whose ends come from the data."""

import itertools

import numpy as np
import pytest
import torch

import doccc
from doccc.errors import InputError
from doccc.ir.index import upper
from doccc.ir.interpreter import run
from tests.frontend.support import assert_same, draw, imported, onnx_runtime, parse
from tests.frontend.torch_support import Function, assert_gives, normal

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 top = {20}, int64[1] first = {0},
    int64[1] second = {1}, float low = {0}, float high = {9}, float half = {0.5}>"""


def model_of(body, outputs="y"):
    return parse(f"(float[n,6] x, int64[3] lengths) => ({outputs}) {CONSTANTS} {{ {body} }}")


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_takes_any_ends_from_the_data(step):
    model = parse(f"""(float[n,2] x, int64[1] start, int64[1] stop) => (y)
        <int64[1] axis = {{0}}, int64[1] step = {{{step}}}> {{ y = Slice(x, start, stop, axis, step) }}""")
    program, x = imported(model, dims={"n": (1, 9)}), draw(model, n=6)[0]
    for start, stop in itertools.product([-(2**63), -7, -2, 0, 3, 6, 2**62], repeat=2):
        inputs = [x, np.array([start]), np.array([stop])]
        assert_same(run(program, inputs), onnx_runtime(model, inputs))


TOTAL = "total = ReduceSum<keepdims=0>(lengths) "
INFERRED = {
    "a clipped total": (TOTAL + "m = Clip(total, zero, top)  y = Range(zero, m, one)", 20),
    "a clipped float": (TOTAL + "f = Cast<to=1>(total)  m = Clip(f, low, high)  y = Range(low, m, half)", 18),
    "a count": (
        """p = Greater(x, low)  i = Cast<to=7>(p)  m = ReduceSum<keepdims=0>(i)  y = Range(zero, m, one)""",
        24,
    ),
    "a padded maximum": (
        """c = Clip(lengths, zero, one)  pads = Concat<axis=0>(second, first)  p = Pad(c, pads, top)
        m = ReduceMax<keepdims=0>(p)  y = Range(zero, m, one)""",
        20,
    ),
    "the best few": ("k = Slice(lengths, first, second)  y, at = TopK<axis=0>(x, k)", 4),
}


@pytest.mark.parametrize("name", INFERRED)
def test_the_model_itself_may_bound_a_size(name):
    body, bound = INFERRED[name]
    model = model_of(body)
    program = imported(model, dims={"n": (3, 4)})
    assert upper(program.signature.outputs[0].shape[0]) == bound
    for lengths in ([2, 1, 4], [3, 30, 0], [1, -5, 0]):
        inputs = [draw(model, n=3)[0], np.array(lengths)]
        assert_same(run(program, inputs), onnx_runtime(model, inputs))


LONGEST = "most = ReduceMax(lengths)  m = Squeeze(most) "
BOUNDED = {
    "a mask": LONGEST + "r = Range(zero, m, one)  c = Unsqueeze(lengths, second)  y = Less(r, c)",
    "a shape of two origins": LONGEST
    + """s = Shape<end=1>(x)  t = Concat<axis=0>(s, most)  c = ConstantOfShape(t)  r = Range(zero, m, one)
    f = Cast<to=1>(r)  y = Add(c, f)""",
    "a range and a slice": LONGEST
    + "r = Range(zero, m, one)  f = Cast<to=1>(r)  s = Slice(x, first, most, second)  y = Mul(s, f)",
    "repeats": LONGEST + "t = Concat<axis=0>(second, most)  y = Tile(x, t)",
    "a counted loop": LONGEST
    + """y = Loop(m, "") <body = b (int64 i, bool c) => (bool d, int64 o) {
        d = Identity(c)  o = Mul(i, i) }>""",
    "a loop that the data end": LONGEST
    + """t = Less(zero, m)  y = Loop("", t) <body = b (int64 i, bool c) => (bool d, int64 o) {
        o = Add(i, one)  d = Less(o, m) }>""",
}


@pytest.mark.parametrize("name", BOUNDED)
def test_a_bound_admits_the_sizes_up_to_it_and_faults_beyond(name):
    model = model_of(BOUNDED[name])
    with pytest.raises(InputError, match="--bound"):
        imported(model, dims={"n": (1, 4)})
    program, x = imported(model, dims={"n": (1, 4)}, bounds={"*": 5}), draw(model, n=2)[0]
    for inputs in ([x, np.array([1, 3, 2])], [x, np.array([5, 0, 0])]):
        assert_same(run(program, inputs), onnx_runtime(model, inputs))
    with pytest.raises(InputError, match="past its bound"):
        run(program, [x, np.array([6, 0, 0])])


def test_a_library_names_the_flag_and_the_node_of_a_size_past_its_bound(target):
    model = model_of(BOUNDED["a mask"])
    with pytest.raises(InputError, match="--bound r=N"):
        doccc.compile(model, dims={"n": 1}, target=target)
    with pytest.raises(InputError, match="no node whose size the data decide is 'y'"):
        doccc.compile(model, dims={"n": 1}, bounds={"r": 5, "y": 5}, target=target)
    library, x = doccc.compile(model, dims={"n": 1}, bounds={"r": 5}, target=target), draw(model, n=1)[0]
    with pytest.raises(InputError, match=r"past its bound \(see --bound\) at node 'r'.*'lengths'"):
        library(x, np.array([6, 0, 0]))
    assert_same([library(x, np.array([1, 3, 2]))], onnx_runtime(model, [x, np.array([1, 3, 2])]))


def masked_and_trimmed(x, lengths):
    longest = lengths.max().item()
    torch._check(longest >= 0)
    torch._check(longest <= 6)
    return x[:, :longest] * (torch.arange(longest) < lengths[:, None]) + torch.ones(3, longest)


FUNCTIONS = {
    "trim": (lambda x, lengths: x[:, : lengths.max().item()].sum(1), {}),
    "checked": (masked_and_trimmed, {}),
    "given size": (lambda x, lengths: x.repeat_interleave(lengths, 0, output_size=6), {}),
    "repeats": (lambda x, lengths: x.repeat_interleave(lengths, 0), {"*": 8}),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_pytorch_takes_sizes_from_items(name):
    function, bounds = FUNCTIONS[name]
    program = imported(Function(function), (normal(3, 6), torch.tensor([1, 2, 3])), bounds=bounds)
    for lengths in ([1, 2, 3], [0, 6, 0], [2, 0, 4]):
        inputs = normal(3, 6), torch.tensor(lengths)
        assert_gives(program, inputs, function(*inputs))
    if name in ("given size", "repeats"):
        for lengths in ([5, 5, 5], [7, -1, 0]):
            with pytest.raises(InputError, match=r"past its bound|check"):
                run(program, [normal(3, 6).numpy(), np.array(lengths)])
