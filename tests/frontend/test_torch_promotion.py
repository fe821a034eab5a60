"""Scalars, sizes and in-place operators give eager's very bits."""

import numpy as np
import pytest
import torch

from doccc.frontend.torch.call import array_of
from doccc.ir.interpreter import run
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, normal

LENGTH = 2051  # No 16-bit float holds it.


def assert_same_bits(function, *inputs):
    """The first input's length stays open, so that it is a size and not a number."""
    length = torch.export.Dim("length", max=100000)
    axes = tuple({0: length} if x.shape == inputs[0].shape else None for x in inputs)
    program = imported(torch.export.export(Function(function), inputs, dynamic_shapes=(axes,)))
    results = run(program, [array_of(x) for x in inputs])
    for number, (result, expected) in enumerate(zip(results, function(*inputs), strict=True)):
        assert result.dtype == array_of(expected).dtype
        np.testing.assert_array_equal(result.tolist(), expected.tolist(), err_msg=f"output {number}")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_scalar_is_rounded_to_16_bits_only_where_eager_rounds_it(dtype):
    def forward(x, scalar):
        scalars = (0.1, 70000, x.shape[0], x.shape[0] / 3, scalar, scalar.item())
        operators = (torch.add, torch.sub, torch.mul, torch.div, torch.remainder, torch.lt)
        return [
            *(operator(x, s) for operator in operators for s in scalars),
            *(
                scalar * x,
                x.shape[0] - x,
                x.add(x.sign(), alpha=0.3),
                x[0] < scalar.item(),
                x.add(x.sign(), alpha=x.shape[0]),
            ),
        ]

    assert_same_bits(forward, (normal(LENGTH) * 30).to(dtype), torch.tensor(1.2345678))


def test_an_operator_in_place_computes_in_the_common_type():
    def forward(half, single, byte, whole):
        arithmetic = ("add_", "mul_", "div_", "remainder_", "clamp_min_", "clamp_", "logical_xor_")
        integer = ("floor_divide_", "fmod_", "clamp_max_", "bitwise_right_shift_", "logical_and_", "lt_")
        return [
            *(getattr(half.clone(), name)(single) for name in arithmetic),
            *(getattr(byte.clone(), name)(whole) for name in integer),
            *(x.clone().logical_not_() for x in (half, byte, whole)),
        ]

    steps = torch.arange(LENGTH)
    assert_same_bits(forward, normal(LENGTH).half(), normal(LENGTH).flip(0) * 3e4, steps.byte(), steps + 1)


def test_integers_wrap_around():
    def forward(x, count):
        powers = [base**y for y in (x, x.int(), x.byte()) for base in (2, 3, 4, y)]
        return [*powers, x**70, 2 ** (x - 5), (x % 3 - 1) ** (x - 5), x + (count.item() * 2**50 + 1)]

    assert_same_bits(forward, torch.arange(300), torch.tensor(2051))


def test_a_range_of_integers_truncates_its_bounds_and_not_its_elements():
    def forward(x):
        bounds = [(0.5, 9.5, 1.5), (-2.5, 7.5, 2.5)]
        return [x, *(torch.arange(*b, dtype=dtype) for b in bounds for dtype in (torch.int32, torch.int64))]

    assert_same_bits(forward, normal(3))
