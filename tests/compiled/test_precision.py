"""What `--precision fp16` must not store in 16 bits."""

import numpy as np
import pytest
import torch

import doccc
from tests.frontend.support import draw, onnx_runtime, parse
from tests.frontend.torch_support import normal
from tests.passes.models import model_of
from tests.support.accuracy import error_between
from tests.support.merged import run_merged

LOWEST = float(np.finfo(np.float32).min)

MASKS = {
    "added": "m = Mul(hidden, fill)  c = Add(b, m)",
    "chosen": "h = Cast<to=9>(hidden)  c = Where(h, fill, b)",
    "an outer product": """h = ReduceMin(hidden, first)  t = Transpose(h)  o = MatMul(t, h)  m = Mul(o, fill)
        c = Add(b, m)""",
    "made after a contraction": """r = ReduceMax(q)  z = Sub(r, r)  h = Add(hidden, z)  m = Mul(h, fill)
        low = ReduceMin(m, first)  c = Add(b, low)""",
}


def masked_attention(mask, fill, outputs):
    """With the weights among the outputs, the softmax cannot be streamed, and its logits are stored."""
    model = model_of(
        f"""(float[40,32] x, float[40,40] hidden) => ({outputs})
        <float fill = {{{fill}}}, float s = {{0.002}}> {{
        q = MatMul(x, wq)  k = MatMul(x, wk)  kt = Transpose(k)  a = MatMul(q, kt)  b = Mul(a, s)
        {MASKS[mask]}  p = Softmax(c)  y = MatMul(p, x) }}""",
        wq=(32, 32),
        wk=(32, 32),
        first=[0],
    )
    x, _ = draw(model)
    hidden = np.tile(np.float32(np.arange(40) > 9), (40, 1))
    hidden[0] = 1
    return model, [x / 3, hidden]


def written_out_layer_norm(axis, width):
    """Its squares, and its variance, are far beyond the largest 16-bit float."""
    model = model_of(
        f"""(float[{width},16] x) => (y) <float two = {{2}}, float eps = {{1e-12}}> {{
        h = MatMul(x, w)  mean = ReduceMean(h, axis)  d = Sub(h, mean)  s = Pow(d, two)
        variance = ReduceMean(s, axis)  e = Add(variance, eps)  r = Sqrt(e)
        n = Div(d, r)  y = MatMul(n, v) }}""",
        w=(16, 48),
        v=(48, 16),
        axis=axis,
    )
    model.graph.initializer[-2].raw_data = (
        np.random.default_rng(0).standard_normal((48, 16), np.float32).tobytes()
    )
    return model, [draw(model)[0] * 300]


CASES = {
    "masks of -1e12": [masked_attention(mask, -1e12, "y") for mask in MASKS],
    "the lowest masks": [masked_attention(mask, LOWEST, "y, p") for mask in MASKS],
    "layer norm": [written_out_layer_norm(axis, 1100) for axis in ([1], [0], [0, 1])],
}


@pytest.mark.parametrize("name", CASES)
def test_large_values_survive_fp16(target, name):
    runs = CASES[name]
    for number, outputs in enumerate(run_merged(runs, target=target, precision="fp16")):
        for result, wanted in zip(outputs, onnx_runtime(*runs[number]), strict=True):
            assert error_between(result, wanted) < 1e-2, number


def test_a_product_of_bytes_is_exact_beyond_what_float32_holds(target):
    model = parse("(uint8[9,3001] a, uint8[3001,20] b, uint8 zero) => (y) { y = MatMulInteger(a, b, zero) }")
    a, b = (np.random.default_rng(0).integers(200, 256, shape, np.uint8) for shape in ((9, 3001), (3001, 20)))
    with doccc.compile(model, target=target, precision="fp16") as library:
        np.testing.assert_array_equal(
            library(a, b, np.uint8(3)), (np.int32(a) - 3) @ np.int32(b), strict=True
        )
        assert "contraction" in [region["kind"] for region in library.report["regions"]]


def test_the_sums_of_a_groups_channels_stay_wide_over_a_range_of_images(target):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1), torch.nn.GroupNorm(4, 8)).requires_grad_(False)
    sizes = (dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC),)
    program = torch.export.export(module, (normal(2, 3, 9, 8),), dynamic_shapes=sizes)
    dims = {"input_2": (2, 50), "input_3": (2, 50)}
    with doccc.compile(program, target=target, precision="fp16", dims=dims) as library:
        for x in (normal(2, 3, 2, 3) * 100, normal(2, 3, 47, 50) * 100 + 100):
            assert error_between(library(x), module(x)) < 1e-2
