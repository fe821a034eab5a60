"""One program serves every size in the ranges of its named dimensions."""

import pytest

from doccc.errors import InputError
from doccc.ir.index import Dim
from doccc.ir.interpreter import run
from tests.frontend.support import assert_same, draw, imported, onnx_runtime, parse

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] second = {1},
    int64[1] rest = {-1}, int64[1] two = {2}, int64[1] far = {9223372036854775807},
    float[4] twice = {1,1,2,2}>"""

BODIES = {
    "reshape by its own shape": """s = Shape(x)  n = Gather(s, zero)  m = Unsqueeze(n, first)
        t = Concat<axis=0>(m, two, rest)  y = Reshape(x, t)""",
    "reshape by a product": """s = Shape<start=2>(x)  p = ReduceProd(s)  t = Concat<axis=0>(first, rest, p)
        y = Reshape(x, t)""",
    "expand as exporters write it": """s = Shape(x)  u = Concat<axis=0>(two, s)  e = Equal(u, rest)
        t = Where(e, second, u)  y = Expand(x, t)""",
    "positions": "s = Shape(x)  n = Gather(s, two)  m = Squeeze(n)  y = Range(zero, m, one)",
    "slices": """a = Slice(x, second, far, two, two)  y = Slice(x, rest, far, two)
        z = Concat<axis=2>(a, y, x)""",
    "a size as a value": "s = Shape(x)  f = Cast<to=1>(s)  r = Sqrt(f)  g = Gather(r, two)  y = Div(x, g)",
    "a size scaled in floating point": """s = Shape(x)  f = Cast<to=1>(s)  g = Mul(f, twice)  l = Floor(g)
        t = Cast<to=7>(l)  y = Resize<mode="linear">(x, , , t)""",
    "nearest by scales": "y = Resize(x, , twice)",
    "pool and resize back": """p = AveragePool<kernel_shape=[3,3],strides=[2,2],pads=[1,1,1,1]>(x)
        s = Shape(x)  r = Resize<mode="linear">(p, , , s)  y = Add(r, x)  z = Resize(p, , , s)""",
    "same padding": 'y = MaxPool<kernel_shape=[3,3],strides=[2,2],auto_pad="SAME_UPPER">(x)',
    "means": "y = GlobalAveragePool(x)  z = Softmax(x)",
    "a mask": "s = Shape<start=2>(x)  c = ConstantOfShape<value=float[1]{1}>(s)  y = Trilu(c)",
    "a branch that a fixed size decides": """s = Shape(x)  c = Gather(s, second)  e = Equal(c, two)
        y = If(e) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>""",
}


@pytest.mark.parametrize("name", BODIES)
def test_shape_arithmetic_follows_the_dimensions(name):
    outputs = "y, z" if " z = " in BODIES[name] else "y"
    model = parse(f"(float[n,2,h,w] x) => ({outputs}) {CONSTANTS} {{ {BODIES[name]} }}")
    program = imported(model, dims={"n": (1, 4), "h": (1, 9), "w": (2, 16)})
    for n, h, w in [(1, 1, 2), (3, 4, 7), (4, 9, 16)]:
        inputs = draw(model, n=n, h=h, w=w)
        assert_same(run(program, inputs), onnx_runtime(model, inputs))


def test_a_cache_may_be_empty_and_a_size_may_be_a_sum():
    model = parse("""(float[past,3] cache, float[new,3] x, float["past + new",1] mask) => (y) {
        all = Concat<axis=0>(cache, x)  y = Mul(all, mask) }""")
    program = imported(model, dims={"past": (0, 8), "new": (1, 4)})
    for past in (0, 5):
        inputs = draw(model, past=past, new=2, **{"past + new": past + 2})
        assert_same(run(program, inputs), onnx_runtime(model, inputs))


@pytest.mark.parametrize("masked", ["total", '"past + 1"'])
def test_sizes_that_an_exporter_named_apart_are_tied(masked):
    model = parse(f"""(float[past] k, float[other] v, float[new] x, float[{masked}] mask) => (y) {{
        both = Add(k, v)  all = Concat<axis=0>(both, x)  y = Mul(all, mask) }}""")
    dims = {"past": (0, 8), "other": (0, 8), "new": (1, 4)} | (
        {"total": (1, 12)} if masked == "total" else {}
    )
    program = imported(model, dims=dims)
    past, new = program.signature.dims
    assert [port.shape for port in program.signature.inputs] == [(past,), (past,), (new,), (past + new,)]
    assert "other must equal past" in program.remarks[0].message
    inputs = draw(model, past=3, other=3, new=2, total=5, **{"past + 1": 5})
    assert_same(run(program, inputs), onnx_runtime(model, inputs))


OPEN = parse("(float[batch,?,3] x) => (y) { y = Relu(x) }")


def test_a_range_of_one_size_is_a_plain_number():
    signature = imported(OPEN, dims={"batch": (1, 8), "x_1": (5, 5)}).signature
    assert signature.dims == (Dim("batch", 1, 8),)
    assert signature.outputs[0].shape == (Dim("batch", 1, 8), 5, 3)
    assert imported(OPEN, shapes={"x": (2, 5, 3)}).signature.outputs[0].shape == (2, 5, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--dim batch=1 --dim x_1=1"),
        ({"dims": {"bach": (1, 1)}}, "no dimension 'bach'; it has 'batch', 'x_1'"),
        ({"shapes": {"z": (1,)}}, "no input 'z'"),
        ({"shapes": {"x": (1, 1, 4)}}, "cannot be"),
        ({"shapes": {"x": (1, 1, 3)}, "dims": {"batch": (2, 2)}}, "two different sizes"),
    ],
)
def test_options_must_settle_every_size(options, message):
    with pytest.raises(InputError, match=message):
        imported(OPEN, **options)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(float[n] x) => (y) <int64[2] s = {-1,5}> { y = Reshape(x, s) }", r"cannot reshape \[n\]"),
        ("(float[n] x, float[4] z) => (y) { y = Add(x, z) }", "do not broadcast"),
        ("(float[n,2] x) => (y) { y = Squeeze(x) }", "whether n is 1"),
        ("(float[n] x, int64[1] s) => (y) { y = Reshape(x, s) }", "the data in 's'"),
    ],
)
def test_what_holds_for_only_one_size_is_refused(graph, message):
    with pytest.raises(InputError, match=message):
        imported(parse(graph), dims={"n": (1, 8)})
