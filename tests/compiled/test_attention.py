"""ONNX's Attention, in its streaming form."""

import numpy as np

import doccc
from tests.frontend.support import draw, parse
from tests.support.accuracy import error_between


def test_a_mask_is_streamed_and_a_row_with_no_key_gives_zeros(target):
    graph = """(float[1,2,32,16] q, float[1,2,48,16] k, float[1,2,48,16] v, bool[32,48] m) => (y) {
        y = Attention(q, k, v, m) }"""
    model = parse(graph, opset=23)
    q, k, v = (x / 3 for x in draw(model)[:3])
    mask = np.tri(32, 48, -1, bool)
    library = doccc.compile(model, target=target)
    assert "attention" in [region["kind"] for region in library.report["regions"]]
    weights = np.exp(q @ k.swapaxes(2, 3) / 4) * mask
    wanted = weights @ v / weights.sum(-1, keepdims=True).clip(1e-30)
    assert error_between(library(q, k, v, mask), wanted) < 5e-3


def test_fp32_does_not_round_the_weights_of_fp16_values(target):
    graph = """(float16[1,8,4] q, float16[1,4,9] k, float16[1,9,4] v) => (y) {
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"""
    model = parse(graph)
    # Small whole numbers, so that the scores are exact in 16 bits.
    q, k, v = draw(model)
    q, k = (q / 3).round(), (k / 3).round()
    weights = np.exp(q.astype(float) @ k)
    wanted = weights @ v / weights.sum(-1, keepdims=True)
    result = doccc.compile(model, target=target, precision="fp32")(q, k, v)
    np.testing.assert_array_equal(result, wanted.astype(np.float16))
