"""The limits of the rules that move scales out of sums."""

import ml_dtypes
import numpy as np
import pytest

from doccc.ir.interpreter import run
from tests.frontend.support import onnx_runtime
from tests.quantization.support import error_of, model_of, optimized, products_in

RANDOM = np.random.default_rng(0)


def product(weights, scales, attributes="", x_scale=0.05, x_zero=3):
    return model_of(
        f"""(uint8[3,{len(weights)}] x) => (y) {{ a = DequantizeLinear(x, s, z)
        b = DequantizeLinear{attributes}(w, ws)  y = MatMul(a, b) }}""",
        w=weights,
        ws=np.float32(scales),
        s=np.float32(x_scale),
        z=np.uint8(x_zero),
    )


def missed(program):
    return " ".join(remark.message for remark in program.remarks if remark.kind == "missed")


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
@pytest.mark.parametrize(
    ("attributes", "shape", "in_bytes"),
    [
        ("", (), True),
        ("<axis=1>", (5,), True),
        ("<axis=0>", (32,), False),
        ("<axis=0, block_size=16>", (2, 5), False),
    ],
)
def test_scales_leave_the_sum_unless_they_change_along_it(dtype, attributes, shape, in_bytes):
    model = product(RANDOM.integers(-8, 8, (32, 5)).astype(dtype), RANDOM.uniform(0.1, 1, shape), attributes)
    program, x = optimized(model), RANDOM.integers(0, 256, (3, 32), np.uint8)
    assert error_of(run(program, [x])[0], onnx_runtime(model, [x])[0]) < 1e-6
    assert products_in(program) == (in_bytes, not in_bytes)
    assert ("changes along the sum" in missed(program)) == (shape == (32,))


@pytest.mark.parametrize(("scale", "in_bytes"), [(0.05, True), (-0.05, False)])
def test_a_relu_that_is_not_quantized_again_stays_in_bytes(scale, in_bytes):
    model = model_of(
        """(uint8[1,4,5,5] x) => (y) { a = DequantizeLinear(x, s, z)  r = Relu(a)
        b = DequantizeLinear(w, ws)  y = Conv<pads=[1,1,1,1]>(r, b) }""",
        w=RANDOM.integers(-128, 128, (6, 4, 3, 3), np.int8),
        ws=np.float32(0.1),
        s=np.float32(scale),
        z=np.uint8(100),
    )
    program, x = optimized(model), RANDOM.integers(0, 256, (1, 4, 5, 5), np.uint8)
    assert error_of(run(program, [x])[0], onnx_runtime(model, [x])[0]) < 1e-6
    assert products_in(program) == (in_bytes, not in_bytes)


@pytest.mark.parametrize(("weight", "in_bytes"), [(-128, False), (100, True)])
def test_a_deep_sum_is_in_bytes_only_if_its_weights_keep_it_within_int32(weight, in_bytes):
    weights = np.int8([weight, 1])[None].repeat(70_000, 0)
    program = optimized(product(weights, 1, x_scale=1, x_zero=0))
    (y,) = run(program, [np.full((3, len(weights)), 255, np.uint8)])
    np.testing.assert_allclose(y[0], 255.0 * weights.sum(axis=0), rtol=1e-7)
    assert ("might not fit in int32" in missed(program)) != in_bytes


@pytest.mark.parametrize("columns", [[100, 100], [100, 50]])
def test_scales_whose_product_would_underflow_stay_apart(columns):
    """Weights that are all alike become one more scale."""
    program = optimized(product(np.int8([columns] * 4), 1e-21, x_scale=1e-21, x_zero=0))
    (y,) = run(program, [np.full((3, 4), 250, np.uint8)])
    np.testing.assert_allclose(y[0], 1e-39 * np.array(columns), rtol=1e-6)
