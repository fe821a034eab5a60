"""ONNX Runtime's own quantized operators give its answers."""

import numpy as np
import pytest

from doccc.errors import InputError
from doccc.ir.interpreter import run
from tests.frontend.support import imported, onnx_runtime
from tests.quantization.support import error_of, model_of, optimized, products_in, quantized_dynamically

RANDOM = np.random.default_rng(0)
PARAMETERS = {
    "s": np.float32(0.02),
    "t": np.float32(0.013),
    "u": np.float32(1 / 256),
    "z": np.uint8(120),
    "o": np.uint8(7),
    "w": RANDOM.integers(-60, 60, (6, 5), np.int8),
    "ws": RANDOM.uniform(0.001, 0.002, 5).astype(np.float32),
    "wz": np.zeros(5, np.int8),
    "bias": RANDOM.standard_normal(5).astype(np.float32),
    "c": RANDOM.integers(-999, 999, 5, np.int32),
    "k": RANDOM.integers(-60, 60, (5, 6, 2, 2), np.int8),
    "flags": RANDOM.random((4, 6)) < 0.5,
}
ON_IMAGES = [
    "QLinearSigmoid(x, s, z, u, o)",
    "QLinearLeakyRelu<alpha=0.2>(x, s, z, t, z)",
    "QLinearSoftmax<axis=1, opset=13>(x, s, z, u, o)",
    "QLinearAdd(x, s, z, x, t, o, s, o)",
    "QLinearMul(x, s, z, x, t, o, s, z)",
    "QLinearWhere(flags, x, s, z, x, t, o, s, z)",
    "QLinearConcat<axis=1>(s, z, x, s, z, x, t, o)",
    "QLinearGlobalAveragePool<channels_last=1>(x, s, z, t, z)",
    "QLinearAveragePool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x, s, z, t, z)",
    "QLinearAveragePool<kernel_shape=[2,2], channels_last=1>(x, s, z, t, z)",
    "NhwcMaxPool<kernel_shape=[2,2], pads=[1,0,0,1]>(x)",
    "QLinearConv<channels_last=1, pads=[1,1,0,0]>(x, s, z, k, ws, wz, t, z, c)",
]
ON_MATRICES = [
    "QGemm<alpha=0.5>(x, s, z, w, ws, wz, c, t, z)",
    "QGemm(x, s, z, w, ws, wz, c)",
    "MatMulIntegerToFloat(x, w, s, ws, z, wz, bias)",
]


@pytest.mark.parametrize("call", ON_IMAGES + ON_MATRICES)
def test_an_operator_on_bytes(call):
    shape = [2, 5, 4, 6] if call in ON_IMAGES else [7, 6]
    model = model_of(f"(uint8{shape} x) => (y) {{ y = com.microsoft.{call} }}", **PARAMETERS)
    x = RANDOM.integers(0, 256, shape, np.uint8)
    (y,), (wanted,) = run(optimized(model), [x]), onnx_runtime(model, [x])
    assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype)
    if y.dtype == np.uint8:  # A value that lies next to a tie may round the other way.
        assert np.abs(y.astype(int) - wanted).max() <= 1
        assert np.mean(y != wanted) < 0.03
    else:
        assert error_of(y, wanted) < 1e-6


def test_a_dynamic_product():
    graph = "(float[3,7,6] x) => (y) { y = com.microsoft.DynamicQuantizeMatMul(x, w, ws, wz, bias) }"
    model, x = model_of(graph, **PARAMETERS), RANDOM.standard_normal((3, 7, 6)).astype(np.float32)
    program = optimized(model)
    assert error_of(run(program, [x])[0], onnx_runtime(model, [x])[0]) < 1e-6
    assert products_in(program) == (1, 0)


def attention(tmp_path, mask, attributes="", has_past=False):
    ports = f"float[2,5,16] x, int32{list(mask.shape)} mask" + ", float[2,2,2,3,8] past" * has_past
    results = "float[2,5,16] y" + ", float[2,2,2,8,8] present" * has_past
    call = f"com.microsoft.Attention<num_heads=2{attributes}>(x, w, b, mask{', past' * has_past})"
    model = model_of(
        f"({ports}) => ({results}) {{ y{', present' * has_past} = {call} }}", w=(16, 48), b=(48,)
    )
    return quantized_dynamically(model, tmp_path, per_channel=True)


@pytest.mark.parametrize(
    ("mask", "attributes", "has_past"),
    [
        ([5, 3], "", False),
        ([5, 4, 0, 2], ", scale=0.2", False),
        ([[1, 1, 0, 1, 0], [1, 1, 1, 1, 1]], ", unidirectional=1", False),
        (np.tri(5)[None].repeat(2, 0), ", mask_filter_value=-3.0", False),
        (np.arange(16).reshape(2, 8) != 2, ", unidirectional=1", True),
    ],
)
def test_attention(tmp_path, mask, attributes, has_past):
    model = attention(tmp_path, np.int32(mask), attributes, has_past)
    x, past = (RANDOM.standard_normal(shape).astype(np.float32) for shape in ((2, 5, 16), (2, 2, 2, 3, 8)))
    inputs, program = [x, np.int32(mask), past][: 2 + has_past], optimized(model)
    assert "QAttention" in {node.op_type for node in model.graph.node}
    for result, wanted in zip(run(program, inputs), onnx_runtime(model, inputs), strict=True):
        assert error_of(result, wanted) < 1e-5
    assert sum(region.attention is not None for region in program.regions) == 1


def test_attention_refuses_a_mask_of_another_shape(tmp_path):
    with pytest.raises(InputError, match=r"its mask is \[3\]"):
        imported(attention(tmp_path, np.ones(3)))


@pytest.mark.parametrize("per_channel", [False, True])
def test_an_lstm_errs_no_more_than_in_onnx_runtime(tmp_path, per_channel):
    source = model_of(
        """(float[7,3,10] x) => (float[7,2,3,12] y) {
        y = LSTM<hidden_size=12, direction="bidirectional">(x, w, r, b) }""",
        w=(2, 48, 10),
        r=(2, 48, 12),
        b=(2, 96),
    )
    model = quantized_dynamically(source, tmp_path, per_channel=per_channel)
    x = RANDOM.standard_normal((7, 3, 10)).astype(np.float32)
    program = optimized(model)
    (y,), (theirs,), (exact,) = run(program, [x]), onnx_runtime(model, [x]), onnx_runtime(source, [x])
    assert [node.op_type for node in model.graph.node] == ["DynamicQuantizeLSTM"]
    assert error_of(y, theirs) < 0.005
    assert error_of(y, exact) < 1.05 * error_of(theirs, exact)
    assert next(nest for nest in program.nests if nest.sums_products).multiplies_bytes
