"""On CUDA a convolution's epilogue crops its result, so a transposed one needs no second kernel."""

import pytest
import torch
from torch import nn

import doccc
from doccc.ir.interpreter import run
from doccc.options import Options
from tests.frontend.support import assert_same, draw, imported, onnx_runtime, parse
from tests.support.planning import canonical, plan_for

MODELS = {
    "residual": """(float[2, 8, 3, n] x, float[8, 4, 4, 4] w, float[4, 1, 1] b) => (y) {
        t = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(x, w)  s = Add(t, b)  y = Relu(s) }""",
    "groups": """(float[1, 8, 9] x, float[8, 3, 6] w, float[1, 6, 27] z) => (y) {
        t = ConvTranspose<strides=[3], pads=[1, 2], group=2>(x, w)  y = Add(t, z) }""",
    "causal": """(float[2, 8, 9] x, float[8, 8, 3] w) => (y)
        <int64[1] s = {0}, int64[1] e = {9}, int64[1] a = {2}> {
        t = Conv<pads=[2, 2]>(x, w)  c = Slice(t, s, e, a)  y = Tanh(c) }""",
}


@pytest.mark.parametrize("name", MODELS)
def test_a_crop_joins_its_convolution(name):
    model, options = parse(MODELS[name]), Options("cuda", "fp32", ("sm_80",))
    dims = {"n": (2, 5)} if ", n]" in MODELS[name] else {}
    program = canonical(imported(model, dims=dims), options)
    assert len(program.regions) == 1
    plan, inputs = plan_for(imported(model, dims=dims), options), draw(model, n=4)
    for each in (program, plan.program):
        assert_same(run(each, inputs), onnx_runtime(model, inputs))


def test_compiled_crops(cuda_device):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv1d(8, 64, 1),
        nn.ConvTranspose1d(64, 32, 4, 2, 1),
        nn.ReLU(),
        nn.ConvTranspose1d(32, 8, 16, 8, 4),
    ).eval()
    x = torch.randn(2, 8, 21)
    library = doccc.compile(module, (x,), target="cuda", arch="sm_90a", precision="fp16")
    assert {region["kind"] for region in library.report["regions"]} == {"contraction"}
    torch.testing.assert_close(library(x), module(x).detach(), atol=2e-3, rtol=0)
