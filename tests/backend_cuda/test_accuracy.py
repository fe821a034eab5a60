"""Products on the GPU are as accurate as PyTorch's, and keep what is not finite where it belongs."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import doccc
from tests.directives.support import drawn, named_model, planned
from tests.frontend.torch_support import Function, normal

HOPPER = {"target": "cuda", "arch": "sm_90a"}


def recipes_of(library):
    return [region["variants"][0]["recipe"] for region in library.report["regions"]]


def worst_error(result, exact):
    return np.abs(np.asarray(result) - np.asarray(exact)).max() / np.abs(np.asarray(exact)).max()


@pytest.mark.parametrize(
    ("precision", "wanted"),
    [(None, ["tf32", None, None]), ("tf32", ["tf32"] * 3), ("fp32", [None] * 3)],
)
def test_only_convolutions_round_their_factors_by_default(precision, wanted):
    model = named_model(
        "(float[1,32,8,8] x) => (y)",
        """pointwise = Conv(x, a) scaled = Mul(pointwise, scale) r = Relu(scaled)
        depthwise = Conv<group=32, pads=[1,1,1,1]>(r, b) t = Tanh(depthwise) y = MatMul(t, c)""",
        a=(32, 32, 1, 1),
        scale=(32, 1, 1),
        b=(32, 1, 3, 3),
        c=(8, 40),
    )
    program = planned(model, target="cuda", precision=precision, scheduled=False)

    assert [nest.multiply and str(nest.multiply) for nest in program.nests if nest.over] == wanted


def test_split_factors_keep_every_bit_and_every_infinity(cuda_device):
    depth = 128
    differences = np.float32(np.eye(depth) - np.roll(np.eye(depth), 1, 0))
    model = named_model(
        f"(float[160,{depth}] x, float[160,{depth}] a, float[{depth},130] b) => (steps, y)",
        "steps = MatMul(x, differences) y = MatMul(a, b)",
        differences=differences,
    )
    x, a, b = 1e6 + drawn((160, depth)), drawn((160, depth), 1), drawn((depth, 130), 2).clip(-0.9, 0.9)
    a[0, 3], a[1, 4], a[2, 5], a[3, 6] = np.inf, -np.inf, np.nan, np.finfo(np.float32).min
    b[3, 0], b[3, 1], b[3, 2], b[7, 9] = 0, 0.5, -np.inf, np.inf
    a[4] *= 1e-25
    library = doccc.compile(model, **HOPPER)
    steps, y = library(x, a, b)

    assert recipes_of(library) == ["warpgroup_fp32"] * 2
    np.testing.assert_array_equal(steps, x - np.roll(x, -1, 1))
    with np.errstate(invalid="ignore"):
        exact = (a.astype(float)[:, :, None] * b).sum(1)
    sizes = np.abs(np.nan_to_num(a, posinf=0, neginf=0)).max(1, keepdims=True).astype(float)
    np.testing.assert_allclose(y / sizes, exact / sizes, rtol=0, atol=4e-6)


def test_the_nearest_of_points_far_from_the_origin_is_found(cuda_device):
    points, queries = 50 + normal(256, 3), 50 + normal(128, 3)
    distances = Function(lambda a, b: a.square().sum(1, True) - 2 * a @ b.T + b.square().sum(1))
    exact = distances(queries.double(), points.double())
    library = doccc.compile(distances, (queries, points), **HOPPER)

    assert worst_error(library(queries, points), exact) < 2 * worst_error(distances(queries, points), exact)


def deep_products(narrow, wide, q, k):
    return narrow.T @ narrow, wide @ wide.T, functional.scaled_dot_product_attention(q, k, k + 288.15)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_deep_products_do_not_drift(cuda_device, arch):
    flat = torch.full((9000, 1), 288.15)
    inputs = flat.repeat(7, 8), flat.T.repeat(32, 1), normal(1, 3, 16), normal(1, 1, 16).repeat(1, 20000, 1)
    library = doccc.compile(Function(deep_products), inputs, target="cuda", arch=arch)

    for result, exact in zip(library(*inputs), deep_products(*(x.double() for x in inputs)), strict=True):
        assert worst_error(result, exact) < 2e-6


def test_a_deep_product_of_halves_does_not_drift(cuda_device):
    model = named_model(
        "(float16[8,140032] a, float16[32,140032] b) => (y)",
        "wide_a = Cast<to=1>(a) wide_b = Cast<to=1>(b) y = Gemm<transB=1>(wide_a, wide_b)",
    )
    a, b = (np.full((rows, 140032), 1.1, np.float16) for rows in (8, 32))
    b[0, 5] = np.inf
    library = doccc.compile(
        model, schedule={"region": [{"match": "y", "recipe": "warpgroup_deep"}]}, **HOPPER
    )

    assert recipes_of(library) == ["warpgroup_deep"]
    np.testing.assert_allclose(library(a, b), a.astype(float) @ b.T, rtol=1e-6)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_missing_value_stays_in_its_group(cuda_device, precision):
    joined, ragged = (nn.Conv2d(48, 48, 3, padding=1, groups=groups).eval() for groups in (12, 4))
    wide = nn.Conv2d(56, 64, 3, groups=2).eval()

    def convolve(x, y):
        x, y = (image.permute(0, 3, 1, 2).relu() for image in (x, y))
        return joined(x), joined(x).relu(), ragged(x), wide(y)

    inputs = normal(1, 7, 9, 48), normal(1, 7, 9, 56)
    library = doccc.compile(Function(convolve), inputs, precision=precision, **HOPPER)
    assert "warpgroup" in recipes_of(library)
    for value in (torch.nan, torch.inf):
        inputs[0][0, 3, 4, 12] = inputs[1][0, 3, 4, 28] = value
        with torch.no_grad():
            torch.testing.assert_close(library(*inputs), convolve(*inputs), rtol=0, atol=4e-3, equal_nan=True)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_exact_multiples_divide_exactly_after_a_product(cuda_device, precision):
    def quotients(x, w, divisors):
        product = x @ w
        return (product / divisors).floor(), (product / 41).floor()

    divisors = torch.arange(1.0, 65)
    inputs = torch.arange(64.0)[:, None].repeat(1, 32) * torch.eye(32)[0], divisors.repeat(32, 1), divisors
    library = doccc.compile(Function(quotients), inputs, precision=precision, **HOPPER)

    torch.testing.assert_close(library(*inputs), quotients(*inputs), rtol=0, atol=0)


def test_a_function_of_another_input_is_not_approximated_beside_a_convolution(cuda_device):
    layer = nn.Conv2d(32, 32, 1).eval()
    module = Function(lambda x, y: layer(x) + 1000 * y.tanh())
    inputs = normal(1, 32, 8, 8), normal(1, 32, 8, 8)

    with torch.no_grad():
        result = doccc.compile(module, inputs, **HOPPER)(*inputs)
        torch.testing.assert_close(result, module(*inputs), rtol=0, atol=3e-3)
