"""doccc behind ONNX's backend interface, and behind torch.compile."""

import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import doccc
from tests.frontend.support import parse

X = np.arange(-3, 3, dtype=np.float32)


def test_a_shape_that_is_an_input_is_followed_from_call_to_call():
    graph = "(float[n] x, int64[2] shape) => (float[a,b] y) { r = Relu(x)  y = Reshape(r, shape) }"
    prepared = doccc.onnx_backend.prepare(parse(graph))
    for x, shape in ((X, [2, 3]), (X, [3, 2]), (X[:4], [2, 2]), (-X, [2, 3])):
        np.testing.assert_array_equal(prepared.run([x, np.array(shape)])["y"], x.clip(0).reshape(shape))
    with pytest.raises(doccc.InputError, match="has the inputs"):
        prepared.run({"x": X})


def test_one_node_runs_alone():
    (y,) = doccc.onnx_backend.run_node(onnx.helper.make_node("Mul", ["a", "a"], ["y"]), [X, X])
    np.testing.assert_array_equal(y, X * X)
    assert doccc.onnx_backend.supports_device("CPU")
    assert not doccc.onnx_backend.supports_device("TPU")


def test_a_model_is_refused_when_it_is_prepared():
    with pytest.raises(doccc.InputError, match="RandomUniformLike"):
        doccc.onnx_backend.prepare(parse("(float[2] x) => (float[2] y) { y = RandomUniformLike(x) }"))


@pytest.fixture
def backend():
    """What the package's entry point names, whether or not the package is installed."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    yield EntryPoint("doccc", project["entry-points"]["torch_dynamo_backends"]["doccc"], "").load()
    torch.compiler.reset()


def test_torch_compile_follows_new_shapes_and_new_weights(backend):
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh())
    compiled = torch.compile(module, backend=backend)
    for rows in (2, 5, 5):
        with torch.no_grad():
            module[0].bias += 1
            x = torch.randn(rows, 4)
            torch.testing.assert_close(compiled(x), module(x))
    with pytest.raises(doccc.InputError, match="no gradients"):
        compiled(x).sum().backward()


def test_torch_compile_passes_numbers_through_a_graph_break(backend):
    def function(x, scale):
        y, rows = x.sin() * scale, x.shape[0] * 2
        torch._dynamo.graph_break()
        return y + rows, rows

    compiled = torch.compile(function, backend=backend, dynamic=True)
    for x, scale in ((torch.randn(3), 0.3), (torch.randn(3), 0.7)):
        torch.testing.assert_close(compiled(x, scale), function(x, scale))


def test_torch_compile_keeps_strides_views_and_writes_to_inputs(backend):
    def function(x):
        turned, row = (x.mul_(2) + 1).t(), x[0]
        torch._dynamo.graph_break()
        return turned.t().view(-1), row.neg_()

    ours, theirs = (torch.arange(6.0).reshape(3, 2) for _ in range(2))
    torch.testing.assert_close(torch.compile(function, backend=backend)(ours), function(theirs))
    torch.testing.assert_close(ours, theirs)


def test_torch_compile_takes_the_fused_transformer_layers(backend):
    layers = [
        torch.nn.TransformerEncoderLayer(8, 2, 16, 0, name, batch_first=True, norm_first=first).eval()
        for name, first in (("relu", False), ("gelu", True))
    ]

    def function(x, padding, ahead):
        x = layers[1](layers[0](x, src_key_padding_mask=padding), ahead)
        mixed = torch.nn.functional.scaled_dot_product_attention(*[x[None]] * 3, is_causal=True)
        return *layers[0].self_attn(x, x, x), mixed

    inputs = torch.randn(2, 5, 8), torch.arange(5) > torch.tensor([[2], [4]]), torch.ones(5, 5).triu(1).bool()
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(function, backend=backend)(*inputs), function(*inputs))
