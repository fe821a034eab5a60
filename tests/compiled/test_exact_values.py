"""Where the true result is a whole number, it is that number, so that a cast does not cut it down by one."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import doccc
from tests.frontend.support import assert_matches_onnx_runtime, parse
from tests.frontend.torch_support import Function, assert_matches_eager, normal

EXPONENTS = torch.arange(-120.0, 121)
BASES = torch.arange(1.0, 256)
DIGITS = torch.arange(11.0)

# Each case has its operands and its true result.
POINTS = {
    "log2": (torch.log2, 2 ** EXPONENTS.double(), EXPONENTS),
    "log2 just below": (lambda x: x.log2().floor(), 2 ** (DIGITS + 9) - 1, DIGITS + 8),
    "log10": (torch.log10, 10 ** DIGITS.double(), DIGITS),
    "exp2": (torch.exp2, EXPONENTS, 2 ** EXPONENTS.double()),
    "powers of ten": (lambda x: 10**x, DIGITS, 10 ** DIGITS.double()),
    "cubes": (lambda x: x ** x.clamp(3, 3), BASES, BASES**3),
    "roots": (lambda x: x**1.5, BASES**2, BASES**3),
    "hypot": (lambda x: torch.hypot(x * 5, x * 12), BASES, BASES * 13),
    "hundreds": (lambda x: x.round(decimals=-2), BASES * 100 + 7, BASES * 100),
}

LEVELS = torch.tensor([1.0, 3, 7, 41, 255, 1000]).view(1, 6, 1, 1).expand(1, 6, 10, 14).contiguous()
GRID = normal(1, 20, 20, 2).tanh()

# These keep a flat image of any whole number flat.
BLENDS = {
    "bilinear": partial(functional.interpolate, size=(100, 97), mode="bilinear"),
    "corners": partial(functional.interpolate, size=(33, 47), mode="bilinear", align_corners=True),
    "irregular scale": partial(functional.interpolate, scale_factor=1.7, mode="bilinear"),
    "trilinear": lambda x: functional.interpolate(x.view(1, 6, 5, 2, 14), (11, 7, 15), mode="trilinear"),
    "grid": lambda x: functional.grid_sample(x, GRID, align_corners=True),
    "pool": partial(functional.avg_pool2d, kernel_size=7, stride=1, padding=3, count_include_pad=False),
    "window": partial(functional.avg_pool2d, kernel_size=(7, 11), stride=1),
    "adaptive pool": partial(functional.adaptive_avg_pool2d, output_size=(3, 3)),
    "mean": lambda x: x[..., :7, :7].mean((2, 3)),
}
# These have more taps, and keep a mask of ones.
FILTERS = {
    "bicubic": partial(functional.interpolate, size=(37, 45), mode="bicubic"),
    "antialiased": partial(functional.interpolate, size=(7, 3), mode="bilinear", antialias=True),
    "antialiased bicubic": partial(functional.interpolate, size=(3, 9), mode="bicubic", antialias=True),
}

CASES = {
    **{name: (function, x.float(), true.float()) for name, (function, x, true) in POINTS.items()},
    **{name: (function, LEVELS, function(LEVELS).round()) for name, function in BLENDS.items()},
    **{
        name: (function, LEVELS[:, :1], function(LEVELS[:, :1]).round()) for name, function in FILTERS.items()
    },
}


@pytest.fixture(scope="module")
def results(target):
    functions, inputs, _ = zip(*CASES.values(), strict=True)
    module = Function(lambda *xs: [function(x) for function, x in zip(functions, xs, strict=True)])
    return dict(zip(CASES, doccc.compile(module, inputs, target=target)(*inputs), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_exact(results, name):
    torch.testing.assert_close(results[name], CASES[name][2], rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_keeps_a_nan_to_the_outputs_that_weigh_it(mode):
    images = normal(23, 1, 4, 23)
    images[range(23), ..., range(23)] = torch.nan
    assert_matches_eager(partial(functional.interpolate, size=(3, 10), mode=mode, antialias=True), images)


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        (np.float32, (0, 0.3, 0.1)),
        (np.float32, (0.1, 0.4, 0.1)),
        (np.float32, (1, 0.7, -0.1)),
        (np.int32, (-2000000000, 2000000000, 1000000000)),
    ],
)
def test_a_range_has_the_length_that_onnx_runtime_gives_it(dtype, bounds):
    name, (start, limit, delta) = "float" if dtype is np.float32 else "int32", bounds
    constants = f"{name} start = {{{start}}}, {name} limit = {{{limit}}}, {name} delta = {{{delta}}}"
    model = parse(
        f"({name} x) => ({name}[n] y) <{constants}> {{ r = Range(start, limit, delta) y = Add(r, x) }}"
    )
    assert_matches_onnx_runtime(model, [np.array(1, dtype)])
