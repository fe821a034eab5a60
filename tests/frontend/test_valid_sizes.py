"""Ranges with gaps: those that the user asks for, and those that the model's own shapes need."""

import numpy as np
import pytest
import torch
from torch import nn

import doccc
from doccc.errors import InputError
from doccc.frontend.valid_sizes import ValidSizes
from doccc.ir.addressing import evaluate
from doccc.ir.index import Dim
from doccc.ir.interpreter import run
from tests.frontend.support import assert_same, draw, imported, onnx_runtime, parse
from tests.frontend.torch_support import Function, assert_gives, normal

HALVE = "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>"
LEVELS = f"""(float[1,2,h,w] x) => (y) <float[4] twice = {{1,1,2,2}}> {{
    half = {HALVE}(x)  quarter = {HALVE}(half)  eighth = {HALVE}(quarter)
    a = Resize(eighth, , twice)  b = Add(a, quarter)  c = Resize(b, , twice)  d = Concat<axis=1>(c, half)"""
PYRAMID = parse(LEVELS + " y = Relu(d) }")
U_NET = parse(LEVELS + " e = Resize(d, , twice)  y = Concat<axis=1>(e, x) }")


@pytest.mark.parametrize("remainders", [(0,), (3,), (0, 6, 7), (1, 2, 5), (0, 2, 3, 4, 7)])
def test_a_dimension_is_rounded_down_to_its_valid_sizes(remainders):
    sizes = np.arange(2, 60)
    valid = ValidSizes.among(Dim("n", 2, 59), np.isin(sizes % 8, remainders))
    passing = [n for n in sizes if n % 8 in remainders]
    assert (valid.period, valid.remainders) == (8, remainders)
    for size in range(passing[0], passing[-1] + 1):
        assert evaluate(valid.rounded, {valid.dim: size}) == max(n for n in passing if n <= size)


@pytest.mark.parametrize(
    ("model", "condition", "sizes"),
    [(U_NET, "h must be a multiple of 8", [8, 24]), (PYRAMID, "h % 8 must be 0 or 7", [7, 8, 23])],
    ids=["u-net", "pyramid"],
)
def test_a_model_is_held_to_the_sizes_at_which_its_shapes_agree(model, condition, sizes):
    program = imported(model, dims={"h": (3, 30), "w": (8, 33)})
    assert condition in [each.text for each in program.signature.conditions]
    for h in sizes:
        inputs = draw(model, h=h, w=16)
        assert_same(run(program, inputs), onnx_runtime(model, inputs))


def test_a_library_serves_each_step_and_refuses_the_sizes_between(target):
    library = doccc.compile(U_NET, dims={"*": (16, 70, 16), "w": (8, 24, 8)}, target=target)
    assert library.dims == {"h": (16, 64), "w": (8, 24)}
    assert library.outputs[0].shape == (1, 6, "h", "w")
    for h, w in [(16, 24), (64, 8)]:
        inputs = draw(U_NET, h=h, w=w)
        assert_same([library(*inputs)], onnx_runtime(U_NET, inputs))
    with pytest.raises(InputError, match=r"h=24.*h must be a multiple of 16"):
        library(*draw(U_NET, h=24, w=8))


def test_sizes_with_steps_are_still_tied():
    model = parse("(float[a] x, float[b] z) => (y) { y = Add(x, z) }")
    signature = imported(model, dims={"*": (3, 33, 5)}).signature
    assert [port.shape for port in signature.inputs] == [signature.dims] * 2
    assert [each.text for each in signature.conditions] == ["a % 5 must be 3"]


def test_an_arm_that_may_not_run_takes_no_sizes_from_the_model():
    model = parse("""(float[n] x, bool c) => (y) <int64[2] s = {-1,2}, int64[2] t = {-1,1}> { y = If(c) <
        then_branch = a () => (p) { p = Reshape(x, s) },
        else_branch = b () => (q) { q = Reshape(x, t) }> }""")
    with pytest.raises(InputError, match="cannot reshape"):
        imported(model, dims={"n": (1, 8)})
    assert imported(model, dims={"n": (2, 8, 2)}).signature.conditions


PADDINGS = {
    "twice Mod": "over = Mod(n, seven)  lack = Sub(seven, over)  more = Mod(lack, seven)",
    "Mod of a negative": "minus = Neg(n)  more = Mod(minus, seven)",
    "Mod of either sign": "lack = Sub(seven, n)  more = Mod(lack, seven)",
    "a float's ceiling": """f = Cast<to=1>(n)  s = Cast<to=1>(seven)  q = Div(f, s)  c = Ceil(q)
        i = Cast<to=7>(c)  all = Mul(i, seven)  more = Sub(all, n)""",
}


@pytest.mark.parametrize("name", PADDINGS)
def test_padding_to_a_multiple_is_a_size(name):
    model = parse(f"""(float[n_] x) => (y)
        <int64[1] seven = {{7}}, int64[1] zero = {{0}}, int64[2] s2 = {{-1,7}}> {{
        n = Shape(x)  {PADDINGS[name]}
        pads = Concat<axis=0>(zero, more)  p = Pad(x, pads)  y = Reshape(p, s2) }}""")
    program = imported(model, dims={"n_": (1, 40)})
    assert (program.control, program.signature.conditions) == ((), ())
    for n in (1, 7, 8, 40):
        inputs = draw(model, n_=n)
        assert_same(run(program, inputs), onnx_runtime(model, inputs))


@pytest.mark.parametrize("scaled", ["Mul(f, tenths)", "Div(f, tenths)", "Sqrt(f)"])
def test_a_size_that_is_computed_in_floats_is_the_frameworks_at_every_size(scaled):
    model = parse(f"""(float[n] x) => (y) <float[1] tenths = {{0.7}}> {{
        s = Shape(x)  f = Cast<to=1>(s)  g = {scaled}  i = Cast<to=7>(g)  y = ConstantOfShape(i) }}""")
    program = imported(model, dims={"n": (1, 100)}, bounds={"y": 10} if "Sqrt" in scaled else {})
    for n in range(1, 101):
        assert_same(run(program, draw(model, n=n)), onnx_runtime(model, draw(model, n=n)))


SQUEEZED = """(float[n,3] x) => (y) <int64[1] first = {0}, int64[1] one = {1}, int64[2] rows = {-1,3}> {
    s = Shape<end=1>(x)  c = Equal(s, one)  z = If(c) <
        then_branch = a () => (p) { p = Squeeze(x, first) }, else_branch = b () => (q) { q = Identity(x) }>"""


def test_only_a_reshape_takes_a_tensor_whose_rank_follows_a_size():
    model = parse(SQUEEZED + " y = Reshape(z, rows) }")
    program = imported(model, dims={"n": (1, 4)})
    for n in (1, 3):
        assert_same(run(program, draw(model, n=n)), draw(model, n=n))
    with pytest.raises(InputError, match="rank depends on whether n is 1"):
        imported(parse(SQUEEZED + " y = Softmax<axis=0>(z) }"), dims={"n": (1, 4)})


def test_shapes_fix_an_input_whose_sizes_share_a_name():
    model = parse("(float[None,None] x) => (y) { y = Relu(x) }")
    assert imported(model, shapes={"x": (2, 5)}).signature.outputs[0].shape == (2, 5)


class Masked(nn.Module):
    def forward(self, input_ids, attention_mask):
        return (input_ids * attention_mask).sum(1)


def test_dims_open_a_plain_module_and_a_call_takes_keywords():
    examples = {"input_ids": normal(1, 4), "attention_mask": normal(1, 4)}
    library = doccc.compile(Masked(), examples, dims={"*_0": (1, 8), "*_1": (1, 16)})
    assert library.dims == {"input_ids_0": (1, 8), "input_ids_1": (1, 16)}
    for x, mask in [(normal(1, 1), normal(1, 1)), (normal(3, 9), normal(3, 9) + 1)]:
        torch.testing.assert_close(library(attention_mask=mask, input_ids=x), Masked()(x, mask))
        torch.testing.assert_close(library(x, attention_mask=mask), Masked()(x, mask))
    with pytest.raises(InputError, match="both by its position and by its name"):
        library(x, input_ids=x)
    with pytest.raises(InputError, match="no input 'token_type_ids'"):
        library(x, mask, token_type_ids=x)


@pytest.mark.parametrize(
    ("dims", "name"), [({}, "batch"), ({"batch": (2, 8)}, "batch"), ({"input_0": (2, 8)}, "input_0")]
)
def test_a_dim_keeps_its_name_unless_the_user_names_its_place(dims, name):
    layer, shapes = nn.Linear(4, 4).requires_grad_(False), ({0: torch.export.Dim("batch", max=8)},)
    program = imported(layer, (normal(2, 4),), dynamic_shapes=shapes, dims=dims)
    assert [dim.name for dim in program.signature.dims] == [name]
    assert_gives(program, normal(5, 4), layer(normal(5, 4)))


def test_a_module_with_a_skip_connection_takes_a_range():
    def skip(x):
        return x + nn.functional.interpolate(nn.functional.avg_pool2d(x, (1, 4)), scale_factor=4.0)

    program = imported(Function(skip), (normal(1, 2, 16),), dims={"inputs_0_2": (8, 64, 4)})
    for length in (8, 60):
        assert_gives(program, normal(1, 2, length), skip(normal(1, 2, length)))
