"""torch.compile follows autocast and PyTorch's flags for tf32."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

from doccc.torch_backend import libraries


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
def test_segformer_runs_on_a_batch(backend):
    transformers = pytest.importorskip("transformers")
    config = transformers.SegformerConfig(depths=[1, 1, 1, 1])
    module = transformers.SegformerForSemanticSegmentation(config).eval().cuda()
    images = torch.randn(8, 3, 64, 64, device="cuda")
    with torch.no_grad(), flags(cudnn=False):
        ours, theirs = torch.compile(module, backend=backend)(images).logits, module(images).logits
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
