"""A 16-bit model is rounded wherever a result would show it, and nowhere else."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import doccc
from doccc.ir.expr import Apply
from doccc.ir.operations import Op
from doccc.ir.traversal import postorder
from doccc.ir.types import DType
from doccc.passes import pipeline
from tests.frontend.support import imported, parse
from tests.frontend.torch_support import Function, normal
from tests.passes.models import Limits
from tests.quantization.support import model_of

LEVELS = torch.arange(256) / 255


def whole(x, largest):
    return (x * largest).round()


JUMPS = {
    "bytes": lambda x: (x * 255).to(torch.uint8),
    "fp8": lambda x: (x.float() / (x.amax() / 437).float()).to(torch.float8_e4m3fn).to(x.dtype),
    "chain": lambda x: ((x / 3 + 0.5).clamp(0, 1) * 255).round(),
    "comparison": lambda x: x * 1.1 > x + x / 10,
    "fraction": lambda x: x * 7.3 - (x * 7.3).floor(),
    "remainder": lambda x: x * 17.3 % 3,
    "sign": lambda x: (x * 1.3 - x - x * 0.3).sign(),
    "overflow": lambda x: (x * 300 * 300).isinf(),
    "argmax": lambda x: (x * 0.02 + 5).view(16, 16).argmax(1),
    "argsort": lambda x: (5 - x * 0.03).view(32, 8).argsort(stable=True),
    "sum": lambda x: (x * 99).view(32, 8).sum(1).long(),
    "product": lambda x: (whole(x, 40).view(16, 16) @ whole(x, 9).view(16, 16)).long(),
    "linear": lambda x: functional.linear(whole(x, 40).view(16, 16), whole(x, 30).view(16, 16)).long(),
    "convolution": lambda x: functional.conv1d(whole(x, 40).view(4, 64), whole(x, 30).view(4, 4, 16)).long(),
    "widened": lambda x: (x * x * 1.7).float(),
}


@pytest.fixture(scope="module")
def outcomes(target):
    def forward(*images):
        return [function(x) for x in images for function in JUMPS.values()]

    inputs = LEVELS.half(), LEVELS.bfloat16()
    results = doccc.compile(Function(forward), inputs, target=target)(*inputs)
    # oneDNN's convolution in bfloat16 is wrong on some Xeons.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return list(zip(results, forward(*inputs), strict=True))


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_sees_the_values_that_eager_does(outcomes, name):
    for result, expected in outcomes[list(JUMPS).index(name) :: len(JUMPS)]:
        torch.testing.assert_close(result, expected, rtol=0, atol=0)


def test_an_onnx_model_is_rounded_too_in_a_loop_and_out():
    model = parse(
        """(float16[256] x, float16 top, float16 third, int64 trips) => (uint8[256] y, float[256] z) {
            scaled = Mul(x, top)
            y = Cast<to=2>(scaled)
            last = Loop(trips, , x) <body = step (int64 n, bool goes, float16[256] old) => (goes, new) {
                part = Mul(old, third)
                new = Add(part, x)
            }>
            z = Cast<to=1>(last)
        }"""
    )
    x, third = LEVELS.half().numpy(), np.array(1 / 3, np.float16)
    y, z = doccc.compile(model)(x, np.array(255, np.float16), third, np.array(2))
    np.testing.assert_array_equal(y, np.arange(256))
    np.testing.assert_array_equal(z, (x * third + x) * third + x)


class Decoder(nn.Module):
    """Its norms and its softmax are in float32, as a language model's are."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(4, 32, 3), nn.BatchNorm1d(32), nn.LeakyReLU())
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(6))

    def forward(self, x):
        *projections, mix, feed, head = self.layers
        x = self.stem(x).mT
        q, k, v = (layer(self.norm(x)) for layer in projections)
        x = x + mix((q @ k.mT * 0.17).softmax(-1, dtype=torch.float32).to(x.dtype) @ v)
        logits = head(self.norm(x + functional.gelu(feed(self.norm(x)))))
        return logits.float(), logits.argmax(-1)

    @staticmethod
    def norm(x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def roundings(region):
    nodes = postorder(*(nest.value for nest in region.nests))
    return sum(isinstance(node, Apply) and node.op is Op.ROUND_F16 for node in nodes)


def test_layers_with_no_bias_and_norms_round_only_as_they_store():
    stem = nn.Sequential(nn.Conv1d(4, 32, 3, bias=False), nn.BatchNorm1d(32), nn.SiLU(), nn.GroupNorm(4, 32))
    projections = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(3))

    def forward(x):
        x = stem(x).mT
        return functional.scaled_dot_product_attention(*(layer(x) for layer in projections))

    module = Function(forward)
    module.layers = nn.ModuleList([stem, projections])
    program = pipeline.optimize(imported(module.eval().half(), (normal(2, 4, 18).half(),)), Limits(), None)
    assert not any(map(roundings, program.regions))
    assert "merged 3 contractions of one operand" in [remark.message for remark in program.remarks]


def test_other_products_with_no_bias_round_only_as_they_store():
    model = model_of(
        """(float16[1,4,4,8] x, float16[1,2,4,8] offsets) => (float16[1,2,9,16] y) {
        a = DeformConv(x, w0, offsets)  b = Tanh(a)  c = ConvTranspose<strides=[2,2], pads=[0,0,0,1]>(b, w1)
        d = Tanh(c)  e = com.microsoft.MatMulNBits<K=16, N=16, block_size=16>(d, codes, scales)
        y = Tanh(e) }""",
        w0=normal(4, 4, 1, 1).half(),
        w1=normal(4, 2, 3, 3).half(),
        codes=np.arange(128, dtype=np.uint8).reshape(16, 1, 8),
        scales=normal(16).half(),
    )
    assert not any(map(roundings, pipeline.optimize(imported(model), Limits(), None).regions))


def test_only_a_decoders_logits_gain_a_rounding_and_no_fusion_is_lost(monkeypatch):
    program = imported(Decoder().eval().half(), (normal(2, 4, 18).half(),))
    rounded = pipeline.optimize(program, Limits(), DType.F32).regions
    monkeypatch.setattr(pipeline, "keep_visible_roundings", lambda program: program)
    plain = pipeline.optimize(program, Limits(), DType.F32).regions
    assert [region.kind for region in rounded] == [region.kind for region in plain]
    gained = [roundings(a) - roundings(b) for a, b in zip(rounded, plain, strict=True)]
    assert [count for count in gained if count] == [1]
