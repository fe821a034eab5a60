"""The index algebra against enumeration: random indices are built beside their values at every point."""

import operator
import random

import numpy as np
import pytest

from doccc.ir.addressing import evaluate, guard_of, is_multiple, ravel, stride, unravel, within
from doccc.ir.index import Axis, Dim, bounds, is_nonnegative, maximum, minimum, split_multiples, substitute

N, M = Dim("n", 1, 4), Dim("m", 2, 3)
I, J, K = Axis("i", 6), Axis("j", N), Axis("k", M * 2)
POINTS = dict(
    zip(
        (N, M, I, J, K),
        np.array(
            [
                (n, m, i, j, k)
                for n in range(1, 5)
                for m in range(2, 4)
                for i in range(6)
                for j in range(n)
                for k in range(2 * m)
            ]
        ).T,
        strict=True,
    )
)
DIVISORS = [1, 2, 3, 4, 6, 8, 12, N, M, M * 2, N * 6, N * M, N * M * 2, N + 1, M // 2]
SEEDS = range(8)


def values(index, points=POINTS):
    return np.broadcast_to(evaluate(index, points), POINTS[I].shape)


def drawn(draw, depth):
    """An index, and its values worked out with NumPy alone."""
    if depth == 0:
        leaf = draw.choice([I, I, J, J, K, K, N, M, draw.randint(-7, 12)])
        return leaf, values(leaf)
    (a, x), (b, y) = drawn(draw, depth - 1), drawn(draw, draw.randrange(depth))
    divisor = draw.choice(DIVISORS)
    d = values(divisor)
    choices = [
        lambda: (a + b, x + y),
        lambda: (a - b, x - y),
        lambda: (a * divisor + b, x * d + y),
        lambda: (a * divisor + b % divisor, x * d + y % d),
        lambda: (a // divisor, x // d),
        lambda: (a % divisor, x % d),
        lambda: (a // divisor * divisor + a % divisor, x),
        lambda: (a // divisor % 3 * divisor + a % divisor, x // d % 3 * d + x % d),
        lambda: (minimum(a, b), np.minimum(x, y)),
        lambda: (maximum(a, b), np.maximum(x, y)),
        lambda: (a * b, x * y),
    ]
    return draw.choices(choices, [2, 2, 4, 2, 5, 5, 1, 1, 1, 1, 0.5])[0]()


def samples(seed, count=100):
    draw = random.Random(seed)
    return [drawn(draw, draw.randint(1, 4)) for _ in range(count)]


@pytest.mark.parametrize("seed", SEEDS)
def test_simplifying_keeps_values_and_what_is_proved_is_true(seed):
    for index, expected in samples(seed):
        np.testing.assert_array_equal(values(index), expected, str(index))
        low, high = bounds(index)
        assert low <= expected.min(), index
        assert expected.max() <= high, index
        assert not is_nonnegative(index - int(expected.min()) - 1), index
        assert not is_nonnegative(int(expected.max()) - 1 - index), index
        assert not is_multiple(index, 4) or not (expected % 4).any(), index


@pytest.mark.parametrize("seed", SEEDS)
def test_substitution_is_composition(seed):
    for (index, _), (inner, at) in zip(samples(seed, 30), samples(seed + 100, 30), strict=True):
        expected = values(index, {**POINTS, I: at % 6, K: POINTS[I] % 4})
        np.testing.assert_array_equal(
            values(substitute(index, {I: inner % 6, K: I % 4})), expected, str(index)
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_guard_holds_where_its_conditions_do(seed):
    pairs = samples(seed, 30)
    for (a, x), (b, y) in zip(pairs[::2], pairs[1::2], strict=True):
        held = np.all([values(0) == 0, *(values(condition) >= 0 for condition in guard_of([a, b]))], axis=0)
        np.testing.assert_array_equal(held, (x >= 0) & (y >= 0))


@pytest.mark.parametrize("seed", SEEDS)
def test_strides_and_multiples_rebuild_the_index(seed):
    for index, expected in samples(seed, 30):
        if (step := stride(index, I)) is not None:
            at_zero = values(index, {**POINTS, I: 0})
            np.testing.assert_array_equal(at_zero + values(step) * POINTS[I], expected, str(index))
        for divisor in DIVISORS:
            whole, rest = split_multiples(index, divisor)
            np.testing.assert_array_equal(values(whole) * values(divisor) + values(rest), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_reshaping_there_and_back_leaves_no_division(seed):
    draw = random.Random(seed)
    for _ in range(20):
        shape = [draw.choice([2, 3, 4, 7, 16, N, M]) for _ in range(draw.randint(1, 4))]
        axes = tuple(Axis(f"a{n}", size) for n, size in enumerate(shape))
        assert unravel(ravel(axes, shape), shape) == axes
        flat = Axis("flat", ravel([size - 1 for size in shape], shape) + 1)
        assert ravel(unravel(flat, shape), shape) is flat


@pytest.mark.parametrize("op", [operator.add, operator.mul, minimum, maximum])
def test_the_order_of_operands_does_not_matter(op):
    assert op(I // 2 + N, K - J) is op(K - J, N + I // 2)


def test_an_axis_lies_below_its_own_named_extent():
    assert within([J, K], [N, M * 2]) == ()
    assert within([J + 1], [N]) == (N - 2 - J,)
    assert (J * 6 + I) // (N * 6) == 0
