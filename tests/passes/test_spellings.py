"""One computation has one hash, however it was spelled."""

import pytest
import torch
from torch.nn import functional

from doccc.frontend import import_model
from doccc.ir.types import DType
from doccc.options import ImportOptions
from doccc.passes.canonical import region_hash
from doccc.passes.pipeline import optimize
from tests.passes.models import Limits, model_of, optimized


def hashes(program):
    return [region_hash(region) for region in program.regions]


def linear(body, x="6, 5", y="6, 7", **weights):
    text = f"(float[{x}] x) => (float[{y}] y) {{ {body} y = Relu(h) }}"
    return hashes(optimized(model_of(text, **{"b": (7,), **weights})))


def from_torch(function, shape, *weights):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            generator = torch.Generator().manual_seed(0)
            self.weights = torch.nn.ParameterList(torch.rand(s, generator=generator) for s in weights)

        def forward(self, x):
            return function(x, *self.weights)

    program = import_model(Module().eval(), [torch.zeros(shape)], ImportOptions())
    return hashes(optimize(program, Limits(), DType.F32))


@pytest.fixture(scope="module")
def gemm():
    return linear("h = Gemm(x, w, b)", w=(5, 7))


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("h = Gemm<transB = 1>(x, w, b)", {"w": (7, 5)}),
        ("h = Gemm<alpha = 0.5, beta = 2.0>(x, w, b)", {"w": (5, 7)}),
        ("p = MatMul(x, w) h = Add(p, b)", {"w": (5, 7)}),
        ("p = MatMul(x, w) h = Add(b, p)", {"w": (5, 7), "b": (1, 1, 7), "x": "2, 3, 5", "y": "2, 3, 7"}),
        ('p = Einsum<equation = "jk,ik->ij">(w, x) h = Add(p, b)', {"w": (7, 5)}),
        ("t = Transpose(x) p = MatMul(w, t) q = Transpose(p) h = Add(q, b)", {"w": (7, 5)}),
        ("h = Conv(x, w, b)", {"w": (7, 5, 1, 1), "x": "6, 5, 1, 1", "y": "6, 7, 1, 1"}),
        (
            "t = Transpose<perm = [0, 3, 1, 2]>(x) p = Conv(t, w, b) h = Transpose<perm = [0, 2, 3, 1]>(p)",
            {"w": (7, 5, 1, 1), "x": "1, 2, 3, 5", "y": "1, 2, 3, 7"},
        ),
        ("p = MatMul(x, w) h = BatchNormalization(p, b, b, b, b)", {"w": (5, 7)}),
    ],
)
def test_onnx_spellings_of_a_linear_layer(gemm, body, options):
    assert linear(body, **options) == gemm


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: functional.linear(x, w, b).relu(),
        lambda x, w, b: (b + torch.einsum("ik,jk->ij", x, w)).relu(),
    ],
    ids=["linear", "einsum"],
)
def test_pytorch_spellings_of_a_linear_layer(gemm, function):
    assert from_torch(function, (6, 5), (7, 5), (7,)) == gemm


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("h = MatMul(x, w)", {"w": (5, 7)}),
        ("h = Gemm<transA = 1>(x, w, b)", {"w": (5, 7), "x": "5, 6"}),
        ("h = Gemm(x, w, b)", {"w": (4, 7), "x": "6, 4"}),
    ],
)
def test_another_computation_has_another_hash(gemm, body, options):
    assert linear(body, **options) != gemm


def test_a_batch_norm_hashes_as_the_bias_that_an_export_makes_of_it():
    def block(x, w, b):
        y = functional.conv2d(x, w, stride=2, padding=1)
        return functional.batch_norm(y, b.detach(), b.detach(), b, b).relu()

    body = "h = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w, b)"
    exported = linear(body, "1, 3, 9, 9", "1, 7, 5, 5", w=(7, 3, 3, 3))
    assert from_torch(block, (1, 3, 9, 9), (7, 3, 3, 3), (7,)) == exported


def test_a_reshape_of_a_reshape_hashes_as_one():
    def moved(body):
        text = f"(float[4, 12] x) => (float[12, 4] y) {{ {body} y = Transpose(t) }}"
        return hashes(optimized(model_of(text, first=[3, 16], second=[4, 12])))

    assert moved("a = Reshape(x, first) b = Relu(a) t = Reshape(b, second)") == moved("t = Relu(x)")


def test_attention_hashes_alike_wherever_its_scale_is_written():
    def attention(query_scale, score_scale):
        def function(x, q, k, v, b):
            scores = ((x @ q + b) * query_scale) @ (x @ k + b).mT * score_scale
            return scores.softmax(-1) @ (x @ v + b)

        return from_torch(function, (6, 5), (5, 4), (5, 4), (5, 4), (4,))

    assert attention(0.5, 1) == attention(1, 0.5)
