"""Sums of codes that pass from one region to another, under a 16-bit precision."""

import numpy as np
import pytest

from doccc.ir.interpreter import run
from doccc.ir.types import DType
from doccc.passes.pipeline import optimize
from doccc.passes.quantizer import Quantizer
from tests.frontend.support import draw, imported, onnx_runtime
from tests.passes.models import Limits
from tests.quantization.support import error_of, model_of, types_between_regions
from tests.support.handwritten import any_inputs, joined

TWO_PRODUCTS = """
    x = input("x", u8[8, 3000])
    v = input("v", u8[3000, 16])
    z = input("z", u8[8, 40])
    w = input("w", u8[40, 16])
    first = memory(i32[8, 16])
    second = memory(i32[8, 16])
    y = output("y", f32[8, 16])
    for i, j, k in grid(8, 16, 3000):
        first[i, j] = sum(i32(x[i, k]) * i32(v[k, j]), over=[k])
    for i, j, k in grid(8, 16, 40):
        second[i, j] = sum(i32(z[i, k]) * i32(w[k, j]), over=[k])
    for i, j in grid(8, 16):
        y[i, j] = {}
"""


@pytest.mark.parametrize(
    ("result", "stored", "tolerance"),
    [
        ("f32(first[i, j]) + f32(second[i, j])", DType.F16, 2**-11),
        ("f32(first[i, j] - second[i, j])", DType.I32, 0),
    ],
)
def test_they_are_narrowed_unless_they_are_needed_as_integers(result, stored, tolerance):
    program = joined({"both": TWO_PRODUCTS.format(result)})
    optimized = optimize(program, Limits(), DType.F16)

    assert [buffer.dtype for buffer in optimized.regions[0].outputs] == [stored]
    for inputs in (any_inputs(program), [np.full_like(x, 255) for x in any_inputs(program)]):
        np.testing.assert_allclose(run(optimized, inputs)[0], run(program, inputs)[0], rtol=tolerance)


@pytest.mark.parametrize(
    "reader", ["b = Conv(z, w)  y = Add(a, b)", "t = Abs(a)  y = Conv<strides=[2]>(t, narrow)"]
)
def test_sums_of_8_bit_floats_do_not_overflow_before_they_are_scaled(reader):
    text = f"(float[1,64,8] x, float[1,64,8] z) => (y) {{ a = Conv(x, v)  {reader} }}"
    model = model_of(text, v=(32, 64, 1), w=(32, 64, 1), narrow=np.ones((2, 32, 1), np.float32))
    optimized, inputs = (
        optimize(imported(model), Limits(), DType.F16, quantizer=Quantizer("fp8")),
        draw(model),
    )
    assert DType.BF16 in types_between_regions(optimized)
    assert error_of(run(optimized, inputs)[0], onnx_runtime(model, inputs)[0]) < 0.06
