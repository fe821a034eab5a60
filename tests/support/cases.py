"""Small models at awkward sizes, by the recipe that they are meant for, with ONNX Runtime's answers."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.compose
import onnxruntime

from tests.support.accuracy import error_between


@dataclass(frozen=True)
class Case:
    """`nodes` compute y. Shapes are tuples; a list or an array is taken as it is."""

    nodes: str
    inputs: dict
    weights: dict = field(default_factory=dict)


def convolution(image, filters, window, attributes="", then="y = Relu(c)", **more):
    """A first pointwise layer makes the image channels-last, as it is inside a network."""
    channels = image[1]
    nodes = (
        f"a = Conv(x, first) t = Tanh(a) c = Conv{f'<{attributes}>' if attributes else ''}(t, w, b) {then}"
    )
    group = next((int(part.split("=")[1]) for part in attributes.split(", ") if part.startswith("group")), 1)
    weights = {
        "first": (channels, channels, 1, 1),
        "w": (filters, channels // group, *window),
        "b": (filters,),
    }
    return Case(nodes, {"x": image}, weights | more)


def linear(rows, depth, columns, then="y = Gelu(c)", **more):
    """A first layer gives the second an operand in the precision's own type."""
    nodes = f"a = MatMul(x, first) t = Tanh(a) m = MatMul(t, w) c = Add(m, b) {then}"
    return Case(
        nodes, {"x": (rows, 24)}, {"first": (24, depth), "w": (depth, columns), "b": (columns,)} | more
    )


def attention(heads, queries, keys, size, mask=None):
    masked = "t = Add(s, mask)" if mask is not None else "t = Identity(s)"
    nodes = f"""qp = MatMul(q, wq) kp = MatMul(k, wk) vp = MatMul(k, wv) kt = Transpose<perm=[0, 2, 1]>(kp)
        s = MatMul(qp, kt) {masked} p = Softmax(t) y = MatMul(p, vp)"""
    inputs = {"q": (heads, queries, 16), "k": (heads, keys, 16)} | ({} if mask is None else {"mask": mask})
    return Case(
        nodes, inputs, {"wq": np.float32(0.4) * _drawn((16, size), 7), "wk": (16, size), "wv": (16, size)}
    )


def _drawn(shape, seed):
    fan_in = np.prod(shape[1:]) if len(shape) == 4 else shape[0] if len(shape) == 2 else 1
    return (np.random.default_rng(seed).standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32)


_NORM = "r = Add(c, t) y = LayerNormalization(r, scale, shift)"
_FIRST_KEYS_MASKED = np.where(np.arange(197) < 70, -np.inf, 0).astype(np.float32)

CONTRACTIONS = {
    "padded, strided convolution with a residual": convolution(
        (2, 64, 13, 11),
        40,
        (3, 3),
        "strides=[2, 2], pads=[1, 1, 1, 1]",
        "s = Conv<strides=[2, 2]>(t, side) r = Add(c, s) y = Relu(r)",
        side=(40, 64, 1, 1),
    ),
    "deep convolution on few pixels": convolution((1, 128, 5, 7), 64, (3, 3), "pads=[1, 1, 1, 1]"),
    "dilated convolution, padded on one side": convolution(
        (3, 16, 9, 8), 24, (2, 3), "dilations=[2, 2], pads=[3, 0, 0, 1]"
    ),
    "patches that do not overlap": convolution((2, 32, 8, 12), 32, (4, 4), "strides=[4, 4]"),
    "grouped convolution": convolution((1, 48, 7, 7), 36, (3, 3), "group=3, pads=[1, 1, 1, 1]"),
    "narrow groups": convolution((2, 64, 7, 5), 64, (3, 3), "group=16, pads=[1, 1, 1, 1]"),
    "narrow groups that join into one": convolution((1, 24, 9, 5), 15, (3, 3), "group=3, strides=[2, 2]"),
    "groups of three chunks": convolution((1, 72, 6, 5), 30, (3, 3), "group=3, strides=[2, 1]"),
    "three channels": Case(
        "c = Conv<strides=[2, 2], pads=[3, 3, 3, 3]>(x, w, b) y = Relu(c)",
        {"x": (1, 3, 29, 31)},
        {"w": (16, 3, 7, 7), "b": (16,)},
    ),
    "three channels, many tiles": Case(
        "y = Conv<pads=[2, 2, 2, 2]>(x, w)", {"x": (1, 3, 199, 181)}, {"w": (5, 3, 5, 5)}
    ),
    "matmul with GELU": linear(197, 160, 96),
    "prime sizes": linear(67, 37, 53),
    "a depth that is copied four bytes at a time": linear(35, 58, 32),
    "one row": linear(1, 256, 100),
    "rows normalized in the epilogue": linear(70, 160, 160, _NORM, scale=(160,), shift=(160,)),
    "ragged rows normalized in the epilogue": linear(9, 24, 24, _NORM, scale=(24,), shift=(24,)),
    "two run-time operands": Case("y = MatMul(a, b)", {"a": (3, 35, 72), "b": (3, 72, 44)}),
    "two run-time operands, depth last": Case("y = Gemm<transB=1>(a, b)", {"a": (70, 96), "b": (45, 96)}),
    "a transposed left operand": Case("y = Gemm<transA=1>(a, b)", {"a": (19, 33), "b": (19, 7)}),
}

ATTENTION = {
    "masked at length 197": attention(2, 197, 197, 64, _FIRST_KEYS_MASKED),
    "a wide head": attention(1, 70, 130, 96),
    "the widest head for warpgroups": attention(1, 33, 65, 128),
    "one query": attention(3, 1, 50, 32),
    "a ragged head": attention(1, 19, 7, 24),
    "a head that is copied eight bytes at a time": attention(2, 21, 40, 36),
}

# Large enough that Hopper first copies the left operand into a form that TMA reads.
STAGED = {
    "a ragged input": Case("y = MatMul(x, w)", {"x": (1301, 301)}, {"w": (301, 130)}),
    "patches of an input": Case(
        "y = Conv<strides=[14, 14]>(x, w)", {"x": (2, 3, 224, 224)}, {"w": (168, 3, 14, 14)}
    ),
    "strided and dilated windows over an input": Case(
        "y = Conv<strides=[2, 1], dilations=[1, 3], pads=[1, 2, 0, 3]>(x, w)",
        {"x": (2, 21, 59, 43)},
        {"w": (120, 21, 3, 3)},
    ),
    "windows over a repeated image": Case(
        'r = Resize<mode="nearest">(x, , , sizes) y = Conv<pads=[1, 1, 1, 1]>(r, w)',
        {"x": (1, 40, 23, 25)},
        {"w": (64, 40, 3, 3), "sizes": [1, 40, 46, 50]},
    ),
}

OTHERS = {
    "depthwise with GELU": convolution(
        (2, 24, 12, 16), 24, (3, 3), "group=24, pads=[1, 1, 1, 1]", "y = Gelu(c)"
    ),
    "wide depthwise": convolution((1, 7, 9, 9), 7, (7, 7), "group=7, pads=[3, 3, 3, 3]"),
    "wide depthwise, normalized": convolution(
        (1, 8, 6, 11),
        8,
        (5, 5),
        "group=8, pads=[2, 2, 2, 2]",
        "p = Transpose<perm=[0, 2, 3, 1]>(c) y = LayerNormalization(p, scale)",
        scale=(8,),
    ),
    "narrow groups normalized": convolution(
        (2, 3, 23, 25),
        12,
        (1, 1),
        then="""g = Reshape(c, groups) n = InstanceNormalization(g, scale, scale) s = Shape(c)
        y = Reshape(n, s)""",
        groups=[0, 4, -1],
        scale=(4,),
    ),
    "rows of channels sampled": Case("y = GridSample(x, grid)", {"x": (2, 20, 5, 7), "grid": (2, 3, 19, 2)}),
    "max pool": Case(
        "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)", {"x": (1, 3, 11, 13)}
    ),
    "mean over the image": convolution(
        (2, 16, 7, 7), 24, (1, 1), then="r = Relu(c) y = GlobalAveragePool(r)"
    ),
    "mean over a large image": convolution(
        (2, 8, 29, 31), 24, (1, 1), then="r = Relu(c) y = GlobalAveragePool(r)"
    ),
    "bilinear resize": Case(
        'y = Resize<mode="linear">(x, , , sizes)', {"x": (1, 3, 5, 7)}, {"sizes": [1, 3, 20, 14]}
    ),
    "layer norm": Case("y = LayerNormalization(x, g, b)", {"x": (5, 768)}, {"g": (768,), "b": (768,)}),
    "softmax of a prime width": Case("y = Softmax(x)", {"x": (3, 1031)}),
    "softmax of a narrow row": Case("y = Softmax(x)", {"x": (37, 3)}),
    "a long sum": Case("y = ReduceL2<keepdims=0>(x, axes)", {"x": (2, 9001)}, {"axes": [1]}),
    "matrix times vector": Case("y = MatMul(a, v)", {"a": (41, 300), "v": (300,)}),
    "vector times matrix": Case("y = MatMul(v, a)", {"v": (2100,), "a": (2100, 600)}),
    "gather": Case("y = Gather(table, at)", {"at": np.array([[4, -1, 0]])}, {"table": (11, 24)}),
    "one element": Case("y = Sigmoid(x)", {"x": (1,)}),
}


def combined(cases):
    """One model that holds all the cases side by side, its inputs, and each case's answer."""
    graph = onnx.helper.make_graph([], "cases", [], [])
    feeds = {}
    for number, case in enumerate(cases.values()):
        part = onnx.parser.parse_graph(f"case () => () {{ {case.nodes} }}")
        for seed, (name, given) in enumerate((case.inputs | case.weights).items()):
            array = _drawn(given, seed) if isinstance(given, tuple) else np.asarray(given)
            if name in case.weights:
                part.initializer.append(onnx.numpy_helper.from_array(array, name))
                continue
            if isinstance(given, tuple):
                array = np.random.default_rng(seed).standard_normal(given, np.float32)
            element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            part.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
            feeds[f"case{number}_{name}"] = array
        part.output.append(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None))
        graph.MergeFrom(onnx.compose.add_prefix_graph(part, f"case{number}_"))
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 20)])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    answers = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return model, list(feeds.values()), dict(zip(cases, answers, strict=True))


def errors_over(tolerance, outputs, answers):
    """The cases whose error is not under `tolerance`."""
    pairs = zip(answers.items(), outputs, strict=True)
    errors = {name: error_between(y, answer) for (name, answer), y in pairs}
    return {name: error for name, error in errors.items() if not error < tolerance}
