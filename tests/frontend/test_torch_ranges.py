"""A program that is imported for a range agrees with eager PyTorch at each size, special cases included."""

import itertools
from functools import partial

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from doccc.errors import InputError
from doccc.ir.interpreter import run
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, assert_gives, assert_matches_eager, normal


def resized(mode, scale=None, **options):
    return partial(functional.interpolate, scale_factor=scale, mode=mode, **options)


def ranged(function, height, width):
    """The function of an image [1, 2, h, w], imported for these ranges."""
    sizes = (({2: Dim("h"), 3: Dim("w")},),)
    example = (normal(1, 2, 23, 29),)
    program = torch.export.export(
        Function(function), example, dynamic_shapes=sizes, prefer_deferred_runtime_asserts_over_guards=True
    )
    return imported(program, dims={"inputs_0_2": height, "inputs_0_3": width})


def assert_agrees(functions, sizes):
    def together(x):
        return [function(x) for function in functions]

    heights, widths = zip(*sizes, strict=True)
    program = ranged(together, (min(heights), max(heights)), (min(widths), max(widths)))
    for size in sizes:
        x = normal(1, 2, *size)
        assert_gives(program, x, together(x))


KEEPING_SIZES = [
    *(resized("bilinear", scale) for scale in (1.1, 1.25, (1.125, 2))),
    resized("bilinear", 1.25, align_corners=True),
    resized("bilinear", (1.25, 1.1), antialias=True),
    resized("bicubic", (1.25, 1.1), antialias=True),
    resized("bicubic", 1.25),
    *(resized(mode, (1.125, 2.125)) for mode in ("nearest", "nearest-exact")),
    *(resized(mode, size=(3, 4)) for mode in ("nearest", "bilinear", "bicubic")),
]


def test_resizing_over_a_range():
    assert_agrees(KEEPING_SIZES, [*itertools.product((1, 2, 3, 4, 7, 8), (2, 4, 9, 11)), (7, 70), (130, 7)])


def test_resizing_a_fixed_axis_that_keeps_its_size():
    assert_matches_eager(lambda x: [function(x) for function in KEEPING_SIZES], normal(1, 2, 3, 12))


def test_pools_pads_and_statistics_down_to_one_element():
    functions = [
        partial(functional.adaptive_avg_pool2d, output_size=(3, 2)),
        partial(functional.adaptive_max_pool2d, output_size=(2, 4), return_indices=True),
        partial(functional.max_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True),
        partial(functional.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True),
        partial(functional.pad, pad=(2, 1, 0, 3), mode="replicate"),
        lambda x: (x.var(2), x.std((2, 3), correction=3), *x.median(3), x.roll(3, 2)),
    ]
    assert_agrees(functions, list(itertools.product(range(1, 6), range(1, 5))))


def test_an_empty_axis_has_what_eager_gives_it():
    assert_agrees(
        [lambda x: (x.mean(2), x.var(2), x.logsumexp(2), x.roll(3, 2), x.cumsum(2))], [(0, 2), (2, 3)]
    )


@pytest.mark.parametrize(
    "function",
    [torch.max, partial(torch.amin, dim=2), partial(torch.median, dim=2), lambda x: x.norm(torch.inf)],
)
def test_an_empty_axis_has_no_extreme_element(function):
    with pytest.raises(InputError, match="outside its table"):
        run(ranged(function, (0, 3), (2, 3)), [normal(1, 2, 0, 2).numpy()])
