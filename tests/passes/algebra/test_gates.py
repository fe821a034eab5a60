"""A contraction whose two chunks gate each other."""

import pytest

from doccc.ir.kinds import Kind
from tests.passes.models import model_of, optimized


@pytest.mark.parametrize(
    ("product", "axis", "kinds"),
    [
        ("MatMul(x, w)", 1, [Kind.CONTRACTION] * 2),
        ("Gemm(x, w, c)", 1, [Kind.CONTRACTION] * 2),
        ("Gemm(x, w, c)", 0, [Kind.CONTRACTION, Kind.MAP]),
    ],
    ids=["plain", "with a bias", "chunks of rows"],
)
def test_chunks_of_columns_are_gated_in_an_epilogue(product, axis, kinds):
    text = f"""(float[1024, 4] x) => (y) {{
        h = {product} a, b = Split<axis = {axis}, num_outputs = 2>(h) gate = Tanh(b) y = Mul(a, gate) }}"""
    program = optimized(model_of(text, w=(4, 1024), c=(1024,)))

    assert [region.kind for region in program.regions] == kinds
