"""doccc behind torch.compile."""

import contextlib
import copy
import gc
import tomllib
import weakref
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import doccc
from doccc.torch_backend import libraries


@pytest.fixture
def backend():
    """What the package's entry point names, whether or not the package is installed."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    yield EntryPoint("doccc", project["entry-points"]["torch_dynamo_backends"]["doccc"], "").load()
    torch.compiler.reset()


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


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 3), nn.BatchNorm1d(3)
        self.norm.running_mean.normal_()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.norm(self.layer(x)) * self.calls


@torch.no_grad()
def test_frozen_weights_are_constants_of_their_own_module_and_values(backend, monkeypatch):
    built = []

    def counted(*arguments, **options):
        model = doccc.compile(*arguments, **options)
        built.append((len(model.inputs), weakref.ref(model)))
        return model

    def check(module, fast):
        x, twin = torch.randn(2, 4), copy.deepcopy(module)
        torch.testing.assert_close((fast(x), module.calls), (twin(x), twin.calls))

    monkeypatch.setattr(libraries, "compile", counted)
    modules = [Counting().eval() for _ in range(2)]
    compiled = [torch.compile(each, backend=backend, options={"freeze": True}) for each in modules]
    for turn in (0, 1, 0, 1):
        check(modules[turn], compiled[turn])
    assert [inputs for inputs, _ in built] == [3, 3]  # the anchor, x and the written buffer

    modules[0].load_state_dict(Counting().state_dict())
    check(modules[0], compiled[0])
    del modules[1], compiled[1]
    gc.collect()
    gc.collect()  # The first frees the weights, and so discards the library.
    assert [model() is not None for _, model in built] == [False, False, True]


def test_frozen_weights_follow_each_way_of_changing_them(backend):
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    compiled = torch.compile(module, backend=backend, options={"freeze": True})

    def check():
        for _ in range(2):  # The second call takes a shorter path.
            torch.testing.assert_close(compiled(x), module(x))

    def step_a_fused_optimizer():
        module.weight.grad = torch.ones(3, 4)
        torch.optim.SGD(module.parameters(), lr=1, fused=True).step()

    def move():
        module.weight.data = module.weight.data * 2

    with torch.no_grad():
        check()
        for change in (module.weight[0].neg_, step_a_fused_optimizer, move):
            change()
            check()
    with torch.inference_mode():
        module.bias = nn.Parameter(torch.randn(3))  # It has no version counter.
        with pytest.warns(UserWarning, match="made in inference mode"):
            check()
        module.bias += 1
        check()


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
    with pytest.raises(doccc.InputError, match=rf"test_torch_backend\.py:{line}: .* call eval"):
        torch.compile(function, backend=backend)(torch.ones(3))


def test_it_passes_numbers_through_a_graph_break(backend):
    def function(x, scale):
        y, rows = x.sin() * scale, x.shape[0] * 2
        torch._dynamo.graph_break()
        return y + rows, rows

    compiled = torch.compile(function, backend=backend, dynamic=True)
    for x, scale in ((torch.randn(3), 0.3), (torch.randn(3), 0.7)):
        torch.testing.assert_close(compiled(x, scale), function(x, scale))


def test_it_keeps_strides_views_and_writes_to_inputs(backend):
    def function(x):
        turned, row = (x.mul_(2) + 1).t(), x[0]
        torch._dynamo.graph_break()
        return turned.t().view(-1), row.neg_()

    ours, theirs = (torch.arange(6.0).reshape(3, 2) for _ in range(2))
    torch.testing.assert_close(torch.compile(function, backend=backend)(ours), function(theirs))
    torch.testing.assert_close(ours, theirs)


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


@torch.no_grad()
def test_frozen_attention_in_16_bits_has_the_regions_that_doccc_compile_gives(backend, monkeypatch):
    built = []

    def recorded(*arguments, **options):
        built.append(doccc.compile(*arguments, **options))
        return built[-1]

    monkeypatch.setattr(libraries, "compile", recorded)
    layer, x = nn.TransformerEncoderLayer(32, 2, 48).eval().half(), torch.randn(24, 2, 32).half()
    frozen = torch.compile(layer, backend=backend, options={"freeze": True})

    torch.testing.assert_close(frozen(x), recorded(layer, (x,))(x))
    ours, theirs = ([(r["kind"], r["precision"], r["bytes"]) for r in m.report["regions"]] for m in built)
    assert ours == theirs


def assert_same_memory(ours, theirs):
    """The tensors have eager's values and strides, and share memory with each other as eager's do."""

    def sharing(tensors):
        storages = [x.untyped_storage().data_ptr() for x in tensors]
        return [
            (storages.index(storage), x.storage_offset())
            for storage, x in zip(storages, tensors, strict=True)
        ]

    torch.testing.assert_close(ours, theirs, check_stride=True)
    assert sharing(ours) == sharing(theirs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_share_memory_with_each_other_and_with_inputs(backend, dynamic):
    def function(x, written):
        boxes, turned = x.sigmoid(), x.t() * 2
        written.add_(1)
        views = boxes[:, 1:3], *turned.unbind(1), x.cos()[1:, ::2], x.sum(0).expand(2, -1), boxes.detach()
        return boxes, *views, x[1], written[1:], boxes.clone()

    ours, theirs = ([torch.arange(20.0).view(5, 4)[2:], torch.arange(9.0)[2:]] for _ in range(2))
    compiled = torch.compile(function, backend=backend, dynamic=dynamic)
    assert_same_memory([*ours, *compiled(*ours)], [*theirs, *function(*theirs)])


def test_a_write_reaches_the_inputs_that_overlap_it(backend):
    def function(a, b):
        a.mul_(2)
        return b + 1

    compiled = torch.compile(function, backend=backend)
    for a, b in ((slice(0, 4), slice(4, 8)), (slice(0, 4), slice(2, 6)), (slice(1, 5), slice(2, 6))):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        torch.testing.assert_close(compiled(ours[a], ours[b]), function(theirs[a], theirs[b]))
        torch.testing.assert_close(ours, theirs)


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


def test_views_hold_for_the_strides_that_eager_has(backend):
    def function(tokens, weight):
        heads = tokens.view(2, 6, 2, 4).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).view(2, 6, 8)
        image = functional.conv2d(mixed.transpose(1, 2).view(2, 8, 2, 3), weight)
        image = functional.interpolate(functional.group_norm(image, 2), scale_factor=2.0, mode="bilinear")
        return image.flatten(2).transpose(1, 2).reshape(48, 8).roll(1, 0), image

    inputs = torch.randn(2, 6, 8), torch.randn(8, 8, 1, 1)
    assert_same_memory(torch.compile(function, backend=backend)(*inputs), function(*inputs))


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


def test_a_head_is_trained_on_a_frozen_backbone(backend):
    backbone, head = nn.Linear(4, 3), nn.Linear(3, 2)

    def function(x):
        with torch.no_grad():
            frozen = backbone(x).relu()
        learning = backbone(x).sigmoid().mul_(2)
        return frozen, learning.detach(), learning.argmax(-1), learning

    x = torch.randn(2, 5, 4)
    ours, theirs = torch.compile(function, backend=backend)(x), function(x)
    torch.testing.assert_close(ours, theirs)
    assert [y.requires_grad for y in ours] == [y.requires_grad for y in theirs]
    gradients = [
        torch.autograd.grad(head(frozen.add_(head.weight[0]) + detached).sum(), head.weight)
        for frozen, detached, *_ in (ours, theirs)
    ]
    torch.testing.assert_close(*gradients)
    with pytest.raises(doccc.InputError, match="no gradients"):
        torch.autograd.grad(ours[-1].sum(), backbone.weight)


def test_a_gradient_through_a_written_input_is_an_error(backend):
    def function(hidden, buffer, untouched):
        buffer[1:].copy_(hidden.mul_(10)[1:])
        return hidden, untouched[1:]

    weight = torch.ones(3, requires_grad=True)
    hidden, buffer, untouched = weight * 2, torch.zeros(3), weight.clone().mul_(3)
    same, view = torch.compile(function, backend=backend)(hidden, buffer, untouched)
    assert same is hidden
    assert buffer.tolist() == [0, 20, 20]
    for tensor in (hidden, buffer, view):
        with pytest.raises(doccc.InputError, match="no gradients"):
            torch.autograd.grad(tensor.sum(), weight)
    view.mul_(2)
    assert torch.autograd.grad(untouched.sum(), weight)[0].tolist() == [3, 6, 6]


def test_autocast_gives_eagers_types(backend):
    layer, x = nn.Linear(4, 3), torch.randn(2, 4)

    def function(x):
        with torch.autocast("cpu", enabled=False):
            exact = layer(x)
        return layer(x), exact

    compiled = torch.compile(function, backend=backend)
    for enabled in (True, False):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled):
            torch.testing.assert_close(compiled(x), function(x))


@contextlib.contextmanager
def flags(**settings):
    """Sets PyTorch's flags for tf32, and then puts back its defaults."""
    backends = torch.backends
    owners = {"matmul": backends.cuda.matmul, "cudnn": backends.cudnn, "conv": backends.cudnn.conv}
    try:
        for owner, value in settings.items():
            if owner == "level":
                torch.set_float32_matmul_precision(value)
            else:
                setattr(owners[owner], "allow_tf32" if isinstance(value, bool) else "fp32_precision", value)
        yield
    finally:
        backends.cudnn.fp32_precision = "none"
        backends.cudnn.allow_tf32 = True
        torch.set_float32_matmul_precision("highest")


PRECISIONS = [
    ({}, None),
    ({"matmul": True}, "tf32"),
    ({"matmul": "tf32"}, "tf32"),
    ({"level": "high"}, "tf32"),
    ({"level": "medium"}, "tf32"),
    ({"cudnn": False}, "fp32"),
    ({"conv": "ieee"}, "fp32"),
    ({"matmul": True, "cudnn": False}, "fp32"),
]


class Recorded:
    """Stands for the compiler: it notes each build's precision, and runs the graph in PyTorch."""

    def __init__(self):
        self.precisions = []

    def __call__(self, module, examples, *, target, precision):
        self.precisions.append(precision)
        return module


def test_cuda_follows_pytorchs_flags_at_each_call(backend, monkeypatch):
    x = torch.randn(1, 4, 4)
    monkeypatch.setattr(libraries, "compile", builds := Recorded())
    monkeypatch.setattr(libraries, "Caller", lambda model, anchor: lambda tensors: model(anchor, *tensors))
    for settings, precision in PRECISIONS:
        with flags(**settings):
            assert libraries.allowed_precision(convolves=True) == precision, settings
    for function, options, wanted in (
        (lambda x: functional.conv1d(x, x), {}, [None, "fp32"]),
        (lambda x: functional.conv1d(x, x), {"precision": "fp16"}, ["fp16"]),
        (lambda x: functional.conv1d(x.half(), (x @ x).half()), {}, [None]),
    ):
        compiled = torch.compile(function, backend=backend, options={"target": "cuda", **options})
        builds.precisions.clear()
        for settings in ({}, {"conv": "ieee"}, {}):
            with flags(**settings):
                compiled(x)
        assert builds.precisions == wanted


@pytest.mark.gpu
def test_products_on_a_gpu_are_as_accurate_as_the_flags_ask(backend):
    x, image = torch.randn(256, 256, device="cuda"), torch.randn(1, 64, 32, 32, device="cuda")
    weight = torch.randn(64, 64, 3, 3, device="cuda")

    def function(x, image, weight):
        return x @ x, functional.conv2d(image, weight)

    compiled = torch.compile(function, backend=backend)
    exact = function(x.double(), image.double(), weight.double())
    for settings, precision in PRECISIONS:
        with flags(**settings):
            results = compiled(x, image, weight)
        rounded = [bool((y - z).norm() > 2e-5 * z.norm()) for y, z in zip(results, exact, strict=True)]
        assert rounded == [precision == "tf32", precision != "fp32"], settings


@pytest.mark.gpu
def test_results_are_on_eagers_devices(backend):
    def mixed(x, scale, rows):
        y = x * scale
        return y.cpu(), y[rows], rows + 1, (rows * 2).cuda(), y.t().cpu()[1:]

    def upward(rows):
        return rows.cuda() * 2, torch.ones(3, device="cuda")

    x, scale, rows = torch.randn(4, 3, device="cuda"), torch.tensor(2.0), torch.tensor([2, 0])
    for function, inputs in ((mixed, (x, scale, rows)), (upward, (rows,))):
        compiled = torch.compile(function, backend=backend)
        for _ in range(2):  # The second call takes a shorter path.
            assert_same_memory(compiled(*inputs), function(*inputs))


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


@pytest.mark.gpu
def test_segformer_runs_on_a_batch(backend):
    transformers = pytest.importorskip("transformers")
    config = transformers.SegformerConfig(depths=[1, 1, 1, 1])
    module = transformers.SegformerForSemanticSegmentation(config).eval().cuda()
    images = torch.randn(8, 3, 64, 64, device="cuda")
    with torch.no_grad(), flags(cudnn=False):
        ours, theirs = torch.compile(module, backend=backend)(images).logits, module(images).logits
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
