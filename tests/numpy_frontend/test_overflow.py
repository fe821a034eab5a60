"""A Python int that 64 bits cannot hold is an error, and never another number."""

import math
import sys

import numpy as np
import pytest

import doccc
from doccc import InputError
from tests.numpy_frontend.support import assert_like_numpy, interpreted


def factorial(n):
    product = 1
    for i in range(1, n + 1):
        product *= i
    return product


def fibonacci(n):
    a, b = 0, 1
    for _ in range(n):
        a, b = b, a + b
    return a


def total(x):
    rising, falling = 0, -1
    for value in x:
        if value:
            rising += int(value)
        falling, _ = falling - int(value) if value else falling, 0
    return rising, falling


def counts_on(n):
    count = sys.maxsize - 3
    for _ in range(n):
        count = 1 + count
    return count


def fills(x, step):
    for i in range(len(x)):
        x[i] = i * step


def counts_bins(x):
    bins = np.zeros(4)
    for value in x:
        bins[int(value)] += 1
    return bins


def one(value, dtype=None):
    return (np.array([value], dtype),)


# A function, the last arguments for which it is right, and the first for which it fails.
CASES = {
    "product": (factorial, (20,), (21,)),
    "sum": (fibonacci, (91,), (93,)),
    "total": (total, (np.array([2**62, 2**62, -1]),), (np.array([2**62, 2**62, 0]),)),
    "count": (counts_on, (3,), (4,)),
    "generator": (lambda x: sum(int(v) ** 3 for v in x), (np.full(7, 2**20),), (np.full(8, 2**20),)),
    "difference": (lambda x: -2 - int(x[0]), one(2**63 - 2), one(2**63 - 1)),
    "negation": (lambda x: -int(x[0]), one(1 - 2**63), one(-(2**63))),
    "power": (lambda x: 3 ** int(x[0]), one(39), one(40)),
    "shift": (lambda x: 3 << int(x[0]), one(61), one(62)),
    "long shift": (lambda x: int(x[0]) << 70, one(0), one(1)),
    "float": (lambda x: math.floor(x[0]), one(-9e18), one(1e19)),
    "nan": (lambda x: int(x[0]), one(2.5), one(np.nan)),
    "nan index": (counts_bins, (np.array([0.5, -1.5]),), (np.array([0.5, np.nan]),)),
    "unsigned": (lambda x: int(x[0]), one(2**63 - 1, np.uint64), one(2**63, np.uint64)),
    "store": (fills, (np.zeros(3, np.int8), 63), (np.zeros(3, np.int8), 64)),
    "operand": (lambda x: np.ones(2, np.uint8) + int(x[0]), one(255), one(-1)),
}


@pytest.mark.parametrize(("function", "fitting", "too_large"), CASES.values(), ids=CASES)
def test_an_int_is_right_or_an_error(function, fitting, too_large):
    assert_like_numpy(function, *fitting)
    with pytest.raises(InputError):
        interpreted(function, *too_large)


def test_a_check_in_a_branch_neither_keeps_the_loop_nor_fails_where_it_is_skipped():
    @doccc.jit
    def whole_parts(x, y):
        for i in range(len(x)):
            if x[i] > 0:
                y[i] = int(x[i])

    x, y = np.tile([2.5, np.nan, -np.inf], 100), np.zeros(300)
    whole_parts(x, y)
    assert y.tolist() == [2, 0, 0] * 100
    assert "loops" not in {region["kind"] for region in whole_parts.models[0].report["regions"]}
    with pytest.raises(InputError, match="becomes an int"):
        whole_parts(-x, y)


def test_a_watched_total_is_still_a_reduction():
    compiled = doccc.jit(total)
    assert compiled(np.full(5000, 2**50)) == (5000 * 2**50, -1 - 5000 * 2**50)
    assert "loops" not in {region["kind"] for region in compiled.models[0].report["regions"]}
    with pytest.raises(InputError, match=r"needs more than 64 bits.*test_overflow\.py"):
        compiled(np.full(5000, 2**51))
