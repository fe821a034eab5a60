"""The corners of ONNX's operators, against ONNX Runtime or values worked out by hand."""

import itertools

import numpy as np
import pytest

from doccc.errors import InputError
from doccc.ir.expr import Gather
from doccc.ir.interpreter import run
from tests.frontend.support import assert_matches_onnx_runtime, assert_same, draw, imported, parse

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    "operator", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,", "LpPool<"]
)
def test_pools_slide_as_onnx_runtimes_do(operator):
    paddings = ["pads=[0,0]", "pads=[1,2]", "pads=[2,0],ceil_mode=1", "pads=[2,2],ceil_mode=1", "ceil_mode=1"]
    paddings += ['auto_pad="SAME_LOWER"', 'auto_pad="SAME_UPPER"', 'auto_pad="VALID"']
    paddings += ["dilations=[2],pads=[1,1]", "dilations=[2],pads=[1,0],ceil_mode=1"]
    for length, stride, padding in itertools.product([7, 9], [1, 2, 3], paddings):
        node = f"{operator}kernel_shape=[3],strides=[{stride}],{padding}>"
        assert_matches_onnx_runtime(parse(f"(float[1,2,{length}] x) => (y) {{ y = {node}(x) }}"))


@pytest.mark.parametrize(
    "attributes",
    [
        "pads=[0,1,2,0]",
        "dilations=[2,1]",
        'auto_pad="SAME_LOWER"',
        'auto_pad="SAME_UPPER"',
        'auto_pad="VALID"',
    ],
)
@pytest.mark.parametrize(("operator", "weight"), [("Conv", "6,2,3,2"), ("ConvTranspose", "4,3,3,2")])
def test_grouped_strided_convolutions(operator, weight, attributes):
    node = f"y = {operator}<group=2,strides=[2,1],{attributes}>(x, w, b)"
    assert_matches_onnx_runtime(
        parse(f"(float[2,4,8,5] x, float[{weight}] w, float[6] b) => (y) {{ {node} }}")
    )


@pytest.mark.parametrize("transform", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize(
    "mode",
    ['"linear"', '"cubic"']
    + [f'"nearest",nearest_mode="{m}"' for m in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")],
)
def test_resizing(mode, transform):
    node = f'Resize<mode={mode},coordinate_transformation_mode="{transform}">'
    for target in ("2,3", "1.5,0.5", "0.7,2.3", "1.1,1.1"):
        graph = f"(float[1,2,5,6] x) => (y) <float[4] s = {{1,1,{target}}}> {{ y = {node}(x, , s) }}"
        assert_matches_onnx_runtime(parse(graph))
    for target in ("15,4", "1,7", "5,9"):
        graph = f"(float[1,2,5,6] x) => (y) <int64[4] s = {{1,2,{target}}}> {{ y = {node}(x, , , s) }}"
        assert_matches_onnx_runtime(parse(graph))


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_resizing_by_a_plain_ratio_needs_no_table(mode):
    graph = f'(float[1,3,4,4] x) => (y) <float[4] s = {{1,1,4,4}}> {{ y = Resize<mode="{mode}">(x, , s) }}'
    program = imported(parse(graph))
    assert not program.constants
    assert not any(isinstance(read, Gather) for nest in program.nests for read in nest.reads)


def test_slices_clamp_their_bounds():
    bounds = [INT64_MIN, -9, -2, 0, 3, 9]
    for start, stop, step in itertools.product([*bounds, INT64_MAX], bounds, [-3, -1, 2]):
        values = f"int64[1] b = {{{start}}}, int64[1] e = {{{stop}}}, int64[1] s = {{{step}}}"
        assert_matches_onnx_runtime(parse(f"(float[7] x) => (y) <{values}> {{ y = Slice(x, b, e, , s) }}"))


GRAPHS = {
    "zeros are not a pool's own padding": """(float[1,3,4] x) => (y) <int64[6] p = {0,0,2,0,0,2}> {
        z = Pad(x, p)  y = MaxPool<kernel_shape=[3]>(z) }""",
    "negative padding crops": """(float[4,5] x, float v) => (y, z) <int64[4] p = {-1,2,1,-2}> {
        y = Pad(x, p, v)  z = Pad<mode="edge">(x, p) }""",
    "expanding to a lower rank": "(float[2,1,1] x) => (y) <int64[1] s = {3}> { y = Expand(x, s) }",
    "reducing an empty axis": """(float[2,0] x) => (a, b, c) <int64[1] k = {1}> {
        a = ReduceSum(x, k)  b = ReduceMax(x, k)  c = ReduceProd(x, k) }""",
    "joining empty parts": """(float[2,0] a, float[2,3] b) => (y, z) {
        y = Concat<axis=1>(a, b, a, b)  z = Relu(a) }""",
    "a product of depth zero": "(float[2,0] a, float[0,3] b) => (y) { y = MatMul(a, b) }",
    "products of vectors and batches": """(float[3] v, float[2,1,4,3] a, float[5,3,2] b) => (x, y, z) {
        x = MatMul(a, v)  y = MatMul(v, b)  z = MatMul(a, b) }""",
    "an addend that widens a product": """(float[3,2] a, float[2,1] b, float[4] c) => (y) {
        m = MatMul(a, b)  y = Add(m, c) }""",
    "outputs that are an input, a constant and one value twice": """(float[2] x) => (a, b, c, d) {
        a = Identity(x)  b = Constant<value_ints=[1,2]>()  c = Neg(x)  d = Identity(c) }""",
    "a variadic sum of one": "(float[2] x) => (y) { y = Sum(x) }",
    "sequences": """(float[5,2] x) => (y, z) <int64 n = {2}, int64 last = {-1}> {
        s = SplitToSequence(x, n)  y = SequenceAt(s, last)  t = SequenceErase(s)
        u = SequenceInsert(t, x, last)  z = ConcatFromSequence<axis=0>(u) }""",
    "an Einstein sum of three": """(float[2,3,4] a, float[4,4] b, float[4,5] c) => (y) {
        y = Einsum<equation="...i,ii,ij->j...">(a, b, c) }""",
    "quantizing and back": """(float[3,4] x) => (y) <float[3] s = {0.5,0.02,1}, int8[3] z = {0,-5,100}> {
        q = QuantizeLinear<axis=0>(x, s, z)  y = DequantizeLinear<axis=0>(q, s, z) }""",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_graph_matches_onnx_runtime(name):
    assert_matches_onnx_runtime(parse(GRAPHS[name]))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "y = Softmax(x)"),
        (13, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=2>(x)"),
        (9, "y = Clip<min=-1.0>(x)"),
        (9, "y = Slice<starts=[1],ends=[-1],axes=[2]>(x)"),
        (9, "y = Pad<pads=[0,0,1,0,0,0,0,2],value=2.0>(x)"),
        (7, "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)"),
        (7, 'y = Upsample<scales=[1.0,1.0,2.0,1.5],mode="linear">(x)'),
        (10, "s = Constant<value=float[4]{1,1,0.6,2}>()  y = Resize(x, s)"),
        (11, "u = Unsqueeze<axes=[-1,0]>(x)  y = ReduceSum<axes=[2],keepdims=0>(u)"),
        (11, "y, z = Split<axis=2,split=[1,3]>(x)"),
    ],
)
def test_each_opset_keeps_its_meaning(opset, body):
    assert_matches_onnx_runtime(parse(f"(float[2,3,4,5] x) => (y) {{ {body} }}", opset))


@pytest.mark.parametrize(
    ("body", "given", "wanted"),
    [
        ("y = Softplus(x)", [-200, 0, 200], [0, np.log(2), 200]),
        ("y = Sigmoid(x)", [-200, 0, 200], [0, 0.5, 1]),
        ("y = Relu(x)", [np.nan, -1, 2], [np.nan, 0, 2]),
        ("y = ReduceMax(x)", [1, np.nan, 2], [np.nan]),
        ("y = Softmax(x)", [-np.inf, 1e30, 1e30], [0, 0.5, 0.5]),
        ("y = Softmax(x)", [-np.inf] * 3, [np.nan] * 3),
        ("y = ReduceLogSumExp(x)", [-np.inf] * 3, [-np.inf]),
        ("y = LayerNormalization(x, x)", [4096] * 3, [0] * 3),
        ("y = Round(x)", [0.5, 1.5, -2.5], [0, 2, -2]),
    ],
)
def test_extreme_values(body, given, wanted):
    assert_same(
        run(imported(parse(f"(float[3] x) => (y) {{ {body} }}")), [floats(*given)]), [floats(*wanted)]
    )


def test_integer_division_truncates_and_mod_takes_the_divisors_sign():
    model = parse("(int64[4] a, int64[4] b) => (q, r, p) { q = Div(a, b)  r = Mod(a, b)  p = Pow(b, a) }")
    quotient, remainder, power = run(imported(model), [np.array([-8, 8, 39, -3]), np.array([3, -3, 3, -1])])
    assert quotient.tolist() == [-2, -2, 13, 3]
    assert remainder.tolist() == [1, -1, 0, 0]
    assert power.tolist() == [0, 6561, 3**39, -1]


@pytest.mark.parametrize(
    ("indices", "body"),
    [
        ("[2]", "y = Gather(x, i)"),
        ("[1,2]", "y = GatherND(x, i)"),
        ("[1,2]", "y = GatherElements(x, i)"),
        ("[1,2]", "u = GatherND(x, i)  v = Neg(u)  y = ScatterND(x, i, v)"),
        ("[1,2]", "u = Cast<to=1>(i)  y = ScatterElements(x, i, u)"),
    ],
)
def test_indices_wrap_once_and_fault_beyond(indices, body):
    model = parse(f"(float[3,3] x, int64{indices} i) => (y) {{ {body} }}")
    x, like = draw(model)
    assert_matches_onnx_runtime(model, [x, np.array([-3, -1]).reshape(like.shape)])
    for outside in (3, -4):
        with pytest.raises(InputError, match="outside"):
            run(imported(model), [x, np.array([1, outside]).reshape(like.shape)])


def test_half_precision_statistics_do_not_overflow():
    model = parse("(float16[1,4] x, float16[4] g) => (y) { y = LayerNormalization(x, g) }")
    (y,) = run(imported(model), [np.array([[6e4, -6e4] * 2], np.float16), np.ones(4, np.float16)])
    assert y.dtype == np.float16
    assert y.tolist() == [[1, -1, 1, -1]]


def test_an_average_whose_divisor_is_in_dispute_is_refused():
    graph = """(float[1,1,8] x) => (y) { y = AveragePool<
        kernel_shape=[2], strides=[3], dilations=[2], ceil_mode=1, count_include_pad=1>(x) }"""
    with pytest.raises(InputError, match="disagree"):
        imported(parse(graph))
