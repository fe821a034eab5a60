"""Sorting, running totals and scatters, at the lengths where each changes its method."""

import numpy as np
import pytest

from doccc.frontend.ops import prefix, sorting
from doccc.frontend.ops.updates import scatter
from doccc.ir.index import Dim, minimum
from doccc.ir.interpreter import run
from doccc.ir.operations import Op
from doccc.ir.primitives import RowFunction
from doccc.ir.types import DType
from doccc.ir.verifier import verify
from tests.support.programs import traced

LENGTHS = (0, 1, 31, 64, 65, 129, 700, 1025)
N = Dim("n", 0, max(LENGTHS))


def with_ties(length):
    """Three columns: ordinary numbers, a mix with those that are not finite, and hardly anything but NaN."""
    random = np.random.default_rng(length)
    odd = random.choice([np.nan, np.inf, -np.inf, 0, 1], length)
    sparse = random.choice([np.nan, np.inf], length, p=[0.995, 0.005])
    return np.stack([random.integers(-50, 50, length), odd, sparse], 1).astype(np.float32)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("most", [1, 7, 200, N.high])
def test_sorting_is_stable_and_puts_nan_highest(descending, most):
    program = traced(lambda x: sorting.sort(x, 0, descending, minimum(N, most)), ((N, 3), DType.F32))
    verify(program)
    for length in LENGTHS:
        x = with_ties(length)
        ranks = np.nan_to_num(x, nan=2e3, posinf=1e3, neginf=-1e3)
        places = np.argsort(-ranks if descending else ranks, 0, stable=True)[:most]
        np.testing.assert_equal(run(program, [x]), [np.take_along_axis(x, places, 0), places])


@pytest.mark.parametrize("dtype", [DType.BOOL, DType.U8, DType.I64])
def test_the_extremes_of_a_type_are_not_taken_for_padding(dtype):
    def both_ends(x):
        return [sorting.sort(x, 0, descending, 5)[1] for descending in (False, True)]

    program = traced(both_ends, ((1001,), dtype))
    for value in (dtype.lowest, dtype.highest):
        np.testing.assert_equal(run(program, [np.full(1001, value, dtype.numpy)]), [np.arange(5)] * 2)


def test_running_totals_equal_numpys():
    def totals(x):
        return (
            prefix.cumulative(Op.ADD, x, 0),
            prefix.cumulative(Op.ADD, x, 0, exclusive=True, reverse=True),
            prefix.cumulative(Op.MAX, x, 0),
            prefix.scan(RowFunction.LOGCUMSUMEXP, x, 0),
        )

    program = traced(totals, ((N, 2), DType.F64))
    verify(program)
    for length in LENGTHS:
        x = np.random.default_rng(length).integers(-900, 900, (length, 2)).astype(float)
        expected = x.cumsum(0), x.sum(0) - x.cumsum(0), np.maximum.accumulate(x), np.logaddexp.accumulate(x)
        for result, wanted in zip(run(program, [x]), expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("combiner", "function"), [(None, lambda old, new: new), (Op.ADD, np.add), (Op.MIN, np.minimum)]
)
def test_a_scatter_of_rows_takes_its_updates_in_order(combiner, function):
    ports = ((90, 2), DType.I64), ((N, 1), DType.I64), ((N, 2), DType.I64)
    program = traced(lambda x, at, new: [scatter(x, at, new, 0, combiner)], *ports)
    verify(program)
    for length in LENGTHS:
        random = np.random.default_rng(length)
        x, updates = random.integers(-99, 99, (90, 2)), random.integers(-99, 99, (length, 2))
        at = random.integers(0, 200, (length, 1)).clip(max=89)
        expected = x.copy()
        for (row,), update in zip(at, updates, strict=True):
            expected[row] = function(expected[row], update)
        np.testing.assert_equal(run(program, [x, at, updates]), [expected])
