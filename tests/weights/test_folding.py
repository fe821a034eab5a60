"""Quantized constants stay small through the passes."""

import numpy as np
import pytest

from doccc.ir.expr import Gather
from doccc.ir.quantized import as_quantized
from doccc.passes.pipeline import normalize
from tests.support.programs import assert_equivalent, program_of

DEQUANTIZED = """
    q = constant({codes}[8, 64])
    z = constant({codes}[8, 2])
    s = constant(f32[8, 2])
    wide = memory(f32[8, 64])
    w = memory(f32[8, 64])
    for i, k in grid(8, 64):
        wide[i, k] = f32(q[i, k])
    for i, k in grid(8, 64):
        w[i, k] = (wide[i, k] - f32(z[{block}])) * s[{block}]
"""


def with_reader(ports, reader, codes="u4", block="i, k // 32"):
    random = np.random.default_rng(0)
    text = ports + DEQUANTIZED.format(codes=codes, block=block) + reader
    return program_of(text, q=random.integers(0, 8, (8, 64)), z=random.integers(0, 8, (8, 2)))


@pytest.mark.parametrize("codes", ["u4", "i4", "u8", "i8"])
def test_a_product_dequantizes_its_own_weights(codes):
    before = with_reader(
        """
    x = input("x", f32[3, 64])
    y = output("y", f32[3, 8])""",
        """
    for i, j, k in grid(3, 8, 64):
        y[i, j] = sum(x[i, k] * w[j, k], over=[k])""",
        codes,
    )
    after = normalize(before)
    (region,) = after.regions
    weights = as_quantized(region.contraction.right)
    assert str(weights.codes.buffer.dtype) == codes
    assert weights.centre == {"i4": 8, "i8": 128}.get(codes, 0)
    assert weights.zero is not None
    assert sum(array.nbytes for array in after.constants.values()) == 8 * 64 + 16 + 64
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    ("block", "gathers"), [("i, k // 32", 3), ("i // 4, k // 32", 3), ("0, 1", 1), ("i % 4, i // 4", 1)]
)
def test_only_the_gathered_rows_are_dequantized(block, gathers):
    before = with_reader(
        """
    ids = input("ids", i64[5])
    y = output("y", f32[5, 64])""",
        """
    for i, k in grid(5, 64):
        y[i, k] = gather(w[0, k], ids[i] * i64(7), dimension=0, step=1, limit=8)""",
        block=block,
    )
    after = normalize(before)
    (nest,) = after.nests
    assert sum(isinstance(read, Gather) for read in nest.reads) == gathers
    assert_equivalent(before, after)


def test_a_small_slice_of_weights_stays_in_codes():
    before = with_reader(
        """
    x = input("x", f32[3, 64])
    y = output("y", f32[3, 2])
    part = memory(f32[2, 64])""",
        """
    for i, k in grid(2, 64):
        part[i, k] = w[i + 5, k]
    for i, j, k in grid(3, 2, 64):
        y[i, j] = sum(x[i, k] * part[j, k], over=[k])""",
        "i8",
    )
    after = normalize(before)
    assert as_quantized(after.regions[-1].contraction.right)
    assert_equivalent(before, after)
