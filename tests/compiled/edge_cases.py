"""Small models of the kinds that compilers get wrong. The right values are given, or are ONNX Runtime's."""

import itertools

import numpy as np

from tests.frontend.support import draw, onnx_runtime, parse

NAN, INF = np.nan, np.inf
LEAST = np.iinfo(np.int64).min


def f32(*values):
    return np.array(values, np.float32)


def given(graph, inputs, outputs, opset=21):
    return parse(graph, opset), inputs, outputs


def compared(graph, inputs=None, opset=21):
    model = parse(graph, opset)
    inputs = draw(model) if inputs is None else inputs
    return model, inputs, onnx_runtime(model, inputs)


def windows():
    yield given(
        """(float[1,1,9] x) => (y) {
        y = AveragePool<kernel_shape=[7], strides=[3], pads=[3,3], ceil_mode=1, count_include_pad=1>(x) }""",
        [np.ones((1, 1, 9), np.float32)],
        [f32([[4 / 7, 1, 6 / 7, 3 / 6]])],
    )
    yield given(
        """(float[1,1,4] x) => (y) <int64[6] p = {0,0,1,0,0,1}> {
        z = Pad(x, p)  y = MaxPool<kernel_shape=[2], strides=[2]>(z) }""",
        [f32([[-1, -2, -3, -4]])],
        [f32([[0, -2, 0]])],
    )
    placings = ('auto_pad="SAME_LOWER"', 'auto_pad="SAME_UPPER"', "pads=[2,0,1,1]")
    for operator, placing in itertools.product(("MaxPool", "AveragePool", "Conv", "ConvTranspose"), placings):
        weights = ", w" * operator.startswith("Conv")
        overhang = ", ceil_mode=1" * (not weights and "pads" in placing)
        yield compared(f"""(float[1,3,7,6] x {", float[3,3,3,2] w" * bool(weights)}) => (y) {{
            y = {operator}<kernel_shape=[3,2], strides=[2,2], {placing}{overhang}>(x{weights}) }}""")
    yield compared("""(float[1,2,5,5] x, float[2,2,3,3] w) => (y)
        <int64[8] p = {0,0,1,1,0,0,1,1}, float fill = {2}> {
        z = Pad(x, p, fill)  y = Conv<pads=[1,1,1,1]>(z, w) }""")


def positions():
    yield given(
        '(float[1,1,3] x) => (y) <float[3] s = {1,1,1.5}> { y = Resize<mode="nearest">(x, , s) }',
        [f32([[0, 1, 2]])],
        [f32([[0, 0, 1, 2]])],
    )
    yield given(
        f"""(float[10] x) => (y) <int64[1] b = {{-1}}, int64[1] e = {{{LEAST}}}, int64[1] a = {{0}},
        int64[1] s = {{-3}}> {{ y = Slice(x, b, e, a, s) }}""",
        [f32(*range(10))],
        [f32(9, 6, 3, 0)],
    )
    yield given(
        "(float[3,2] x, int64[2] i) => (y) { y = Gather(x, i) }",
        [f32([0, 1], [2, 3], [4, 5]), np.array([0, -1])],
        [f32([0, 1], [4, 5])],
    )
    yield compared("(float[1,1] x) => (y) <int64[1] s = {5}> { y = Expand(x, s) }")
    yield compared("(float[2,3,4] x) => (y) { y = Softmax(x) }", opset=11)
    yield compared("""(float[3,3] a, float[3,1] b) => (y) <float[1,4] c = {0,1,2,3}> {
        m = MatMul(a, b)  y = Add(m, c) }""")


def empty_tensors():
    for operator, value in {"Sum": 0, "Prod": 1, "Max": -INF, "Min": INF, "L2": 0, "LogSumExp": -INF}.items():
        yield given(
            f"(float[2,0] x) => (y) <int64[1] a = {{1}}> {{ y = Reduce{operator}<keepdims=0>(x, a) }}",
            [f32([], [])],
            [f32(value, value)],
        )
    yield compared("(float[0] a, float[2] b) => (y) { y = Concat<axis=0>(a, b, a) }")
    yield given(
        "(float[2,0] a, float[0,3] b, float[3] c) => (y) { m = MatMul(a, b)  y = Add(m, c) }",
        [f32([], []), f32([], [], []).T, f32(1, 2, 3)],
        [f32([1, 2, 3], [1, 2, 3])],
    )
    yield compared("(float[0,2,4,4] x, float[3,2,3,3] w) => (y) { c = Conv(x, w)  y = Softmax(c) }")
    yield compared("(float[3,2] x, int64[0] i) => (y) { y = Gather(x, i) }")
    yield compared("(float[0] x) => (y) <int64[2] p = {1,2}, float fill = {7}> { y = Pad(x, p, fill) }")
    yield compared("(float[4] x) => (a, b) <int64[2] s = {0,4}> { a, b = Split(x, s) }")


def aliases():
    yield given(
        """(float[2] x, float[3] unused) => (a, b, c, d, e) <int64[2] s = {2,1}> {
        a = Identity(x)  b = Constant<value=bool[2]{1,0}>()  c = Mul(x, x)  d = Identity(c)
        e = Reshape(c, s) }""",
        [f32(2, 3), f32(0, 0, 0)],
        [f32(2, 3), np.array([True, False]), f32(4, 9), f32(4, 9), f32([4], [9])],
    )
    yield compared(
        "(float[20,20] x) => (m, y, z) { m = MatMul(x, x)  t = Transpose(m)  y = Add(m, t)  z = Relu(m) }"
    )


def values_that_are_not_finite():
    # Long enough for whole vectors and a tail, with a NaN in each.
    for position in (0, 17, 36):
        x = np.linspace(-1, 1, 37, dtype=np.float32).reshape(1, 1, 37)
        x[..., position] = NAN
        yield given(
            """(float[1,1,37] x) => (a, b, c, d, e) <float low = {0}> { a = Relu(x)  b = Max(low, x)
            c = ReduceMax(x)  d = ReduceMin(x)  e = Softmax(x) }""",
            [x],
            [x.clip(0), x.clip(0), f32([[NAN]]), f32([[NAN]]), x * NAN],
        )
    yield given(
        "(float[5] x) => (a, b, c, d) { a = Softplus(x)  b = Sigmoid(x)  c = Tanh(x)  d = Elu(x) }",
        [f32(-INF, -300, 0, 300, INF)],
        [
            f32(0, 0, np.log(2), 300, INF),
            f32(0, 0, 0.5, 1, 1),
            f32(-1, -1, 0, 1, 1),
            f32(-1, -1, 0, 300, INF),
        ],
    )
    ramp = f32(*range(256))
    yield given(
        "(float[1,256] x, float[256] g, float[256] b) => (y) { y = LayerNormalization(x, g, b) }",
        [f32([1234] * 256), f32(*[1] * 256), ramp],
        [ramp[None]],
    )
    attention = """(float[40,16] q, float[256,16] k, float[256,16] v, float[256] m) => (y)
        <float s = {0.03}> { t = Transpose(k)  a = MatMul(q, t)  b = Mul(a, s)
        c = Add(b, m)  p = Softmax(c)  y = MatMul(p, v) }"""
    for mask in ([-INF] * 128 + [0] * 128, [0] + [-INF] * 255, [-INF] * 256):
        yield compared(attention, [*draw(parse(attention))[:3], f32(*mask)])


def integers():
    yield given(
        "(int64[3] a, int64[3] b) => (q, r, f) { q = Div(a, b)  r = Mod(a, b)  f = Mod<fmod=1>(a, b) }",
        [np.array([-7, 7, LEAST]), np.array([3, -3, -1])],
        [np.array([-2, -2, LEAST]), np.array([2, -2, 0]), np.array([-1, 1, 0])],
    )
    yield given(
        "(int64[2] a) => (s, m) { s = ReduceSum(a)  m = ReduceMax(a) }",
        [np.array([2**60 + 1, 2**60])],
        [np.array([2**61 + 1]), np.array([2**60 + 1])],
    )
    yield given(
        """(uint8[2] a, float[3] x) => (s, i, b) {
        t = Add(a, a)  s = Div(t, a)  i = Cast<to=6>(x)  b = Cast<to=9>(x) }""",
        [np.uint8([200, 3]), f32(-1.9, 0.5, -0.0)],
        [np.uint8([0, 2]), np.int32([-1, 0, 0]), np.array([True, True, False])],
    )


KINDS = (windows, positions, empty_tensors, aliases, values_that_are_not_finite, integers)
