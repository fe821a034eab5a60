"""The graphs that torch.compile hands to doccc, and the calls of their libraries."""

import gc

import pytest
import torch
from torch import nn
from torch.nn import functional

import doccc
from doccc.torch_backend import libraries


def test_it_follows_new_shapes_and_new_weights(backend):
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh())
    compiled = torch.compile(module, backend=backend)
    for rows in (2, 5, 5):
        with torch.no_grad():
            module[0].bias += 1
            x = torch.randn(rows, 4)
            torch.testing.assert_close(compiled(x), module(x))
    with pytest.raises(doccc.InputError, match="no gradients"):
        compiled(x).sum().backward()


@torch.no_grad()
def test_later_calls_notice_what_dynamo_does_not_check(backend):
    module, x = nn.Linear(4, 4, bias=False), torch.randn(2, 4)
    unguarded = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    compiled = torch.compile(module, backend=backend, options=unguarded)
    misaligned = torch.frombuffer(bytearray(65), dtype=torch.float32, offset=1).view(4, 4)
    misaligned.numpy()[:] = torch.randn(4, 4).numpy()
    for weight in (torch.randn(4, 4), torch.randn(4, 4).t(), torch.randn(4, 4), misaligned):
        module.weight.data = weight
        for _ in range(2):
            torch.testing.assert_close(compiled(x), x @ weight.clone().t())
    for weight, left in ((torch.randn(4, 4), 0), (torch.randn(5, 4)[1:], 76), (torch.randn(4, 4).t(), 0)):
        module.weight.data = weight
        compiled(x)
        weight.untyped_storage().resize_(left)
        with pytest.raises(doccc.InputError, match="freed or shrunk"):
            compiled(x)
    module.weight.data = torch.randn(4, 4).half()
    with pytest.raises(doccc.InputError, match="must have float32"):
        compiled(x)


def test_a_refusal_names_the_users_line(backend):
    def function(x):
        return functional.dropout(x * 2, training=True)

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(doccc.InputError, match=rf"test_calls\.py:{line}: .* call eval"):
        torch.compile(function, backend=backend)(torch.ones(3))


def test_it_passes_numbers_through_a_graph_break(backend):
    def function(x, scale):
        y, rows = x.sin() * scale, x.shape[0] * 2
        torch._dynamo.graph_break()
        return y + rows, rows

    compiled = torch.compile(function, backend=backend, dynamic=True)
    for x, scale in ((torch.randn(3), 0.3), (torch.randn(3), 0.7)):
        torch.testing.assert_close(compiled(x, scale), function(x, scale))


def test_it_takes_the_fused_transformer_layers(backend):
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


def test_graphs_need_no_tensor_among_their_results_or_their_inputs(backend):
    def function(x):
        rows, _ = x.shape[0] * 3, x.sin()
        torch._dynamo.graph_break()
        steps = torch.arange(4, dtype=torch.bfloat16)
        torch._dynamo.graph_break()
        return rows, steps, (x > 0).sum().item(), x.t()

    x = torch.randn(3, 2)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        torch.testing.assert_close(torch.compile(function, backend=backend, dynamic=True)(x), function(x))


def test_resizing_has_the_special_cases_of_eagers_kernels(backend):
    def function(x):
        modes = {"mode": "nearest"}, {"mode": "bilinear"}, {"mode": "bicubic", "antialias": True}
        return [functional.interpolate(x, scale_factor=1.25, **mode) for mode in modes]

    x = torch.randn(1, 2, 3, 12)
    torch.testing.assert_close(torch.compile(function, backend=backend, dynamic=True)(x), function(x))


def test_it_takes_small_linear_algebra_with_its_checks(backend):
    def function(a, b):
        solved = torch.inverse(a), torch.linalg.solve(a, b), *torch.linalg.solve_ex(a, b)
        return *solved, torch.linalg.cholesky(a @ a.mT), a.det(), a.logdet()

    a, b = torch.rand(2, 3, 3) + 3 * torch.eye(3), torch.randn(2, 3, 2)
    compiled = torch.compile(function, backend=backend)
    torch.testing.assert_close(compiled(a, b), function(a, b))
    with pytest.raises(doccc.InputError, match=r"check .* failed"):
        compiled(torch.zeros_like(a), b)


def test_tracing_loses_neither_an_assertion_nor_a_write_through_dropout(backend):
    def function(x):
        torch._assert_async((x >= 0).all())
        y = x * 2
        functional.dropout(y, training=False).add_(1)
        return y

    compiled, x = torch.compile(function, backend=backend), torch.arange(3.0)
    torch.testing.assert_close(compiled(x), function(x))
    with pytest.raises(doccc.InputError, match="check"):
        compiled(-x)


@pytest.mark.gpu
def test_a_captured_library_outlives_its_place_in_the_cache(backend, monkeypatch):
    monkeypatch.setattr(libraries, "_LIBRARIES_KEPT", 1)
    compiled = torch.compile(lambda x: (x @ x.t()).softmax(-1) @ x, backend=backend, dynamic=True)
    x, graph = torch.randn(8, 16, device="cuda"), torch.cuda.CUDAGraph()
    compiled(x)
    with torch.cuda.graph(graph):
        y = compiled(x)
    compiled(torch.randn(9, 16, device="cuda"))
    del compiled
    torch.compiler.reset()
    gc.collect()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, (x @ x.t()).softmax(-1) @ x, atol=1e-4, rtol=1e-4)
