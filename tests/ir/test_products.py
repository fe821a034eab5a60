"""Sums of bytes' products: what they mean, and that the passes see a contraction in them."""

import numpy as np
import pytest

from doccc.backend_cpu.backend import CpuBackend
from doccc.ir.interpreter import run
from doccc.ir.kinds import Kind
from doccc.ir.types import DType
from doccc.options import Options
from doccc.passes.pipeline import optimize
from tests.support.programs import program_of

LAYER = """
    x = input("x", {left}[5, 3001])
    y = output("y", f32[5, 4])
    w = constant({right}[4, 3, 3001])
    sums = memory(i32[5, 4])
    for i, j, r, k in grid(5, 4, 3, 3001):
        sums[i, j] = sum(i32(w[j, r, k]) * i32(x[i + r, k] if i + r < 5 else 7), over=[r, k])
    for i, j in grid(5, 4):
        y[i, j] = f32(sums[i, j] - sums[i, j] / i32(1000) * i32(1000))
"""


@pytest.mark.parametrize("left", [DType.U8, DType.I8])
@pytest.mark.parametrize("right", [DType.U8, DType.I8])
def test_a_layer_of_bytes_is_one_exact_contraction(left, right):
    random = np.random.default_rng(0)
    x, w = (
        random.integers(dtype.highest - 3, dtype.highest, shape, dtype.numpy, endpoint=True)
        for dtype, shape in ((left, (5, 3001)), (right, (4, 3, 3001)))
    )
    backend = CpuBackend(Options(archs=("x86-64-v3",)))
    program = optimize(program_of(LAYER.format(left=left, right=right), w=w), backend.limits, DType.BF16)

    # Unsigned weights are stored signed, and the sums of the input's windows make up the difference.
    *window_sums, region = program.regions
    assert len(window_sums) == (right is DType.U8)
    assert region.kind is Kind.CONTRACTION
    assert (region.contraction.left.dtype, region.contraction.right.dtype) == (left, DType.I8)
    assert [array.dtype for array in program.constants.values()] == [np.int8]
    padded = np.pad(x.astype(np.int64), [(0, 2), (0, 0)], constant_values=7)
    expected = sum(padded[r : r + 5] @ w[:, r].T for r in range(3))
    np.testing.assert_array_equal(run(program, [x])[0], expected % 1000)
