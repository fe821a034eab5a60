"""What the mid-end remarks on, and the work that its regions stand for."""

import pytest

from doccc.ir.types import DType
from doccc.report import work
from doccc.runtime.formulas import value_of
from tests.passes.models import model_of, optimized
from tests.support.programs import program_of

IMAGES = "(float[1, 4, 8, 8] x) => (float[1, 6, h, h] y)"
WEIGHTS = {"u": (5, 4, 3, 3), "v": (6, 5, 1, 1)}
POOLED = model_of(
    f"{IMAGES} {{ a = Conv(x, u) b = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a) y = Conv(b, v) }}",
    **WEIGHTS,
)
CONVOLUTIONS = model_of(f"{IMAGES} {{ a = Conv(x, u) b = Relu(a) y = Conv(b, v) }}", **WEIGHTS)


def messages(program, origin):
    return [remark.message for remark in program.remarks if remark.origin == origin]


def test_each_layout_conversion_is_told_with_its_bytes():
    loaded, kept, stored = messages(optimized(CONVOLUTIONS), "layout")
    assert f"4x8x8 operand as it loads it ({4 * 8 * 8 * 4:,} bytes)" in loaded
    assert f"5x6x6 result as 6x6x5, which needs no conversion ({5 * 6 * 6 * 4} bytes)" in kept
    assert f"as it stores it ({6 * 6 * 6 * 4} bytes)" in stored


def test_narrow_storage_is_told_with_its_saving():
    program = optimized(CONVOLUTIONS, DType.F16, 1e-2)
    assert messages(program, "precision") == [f"stores its result as f16, which saves {5 * 6 * 6 * 2} bytes"]


def test_a_pool_between_contractions_is_no_missed_attention():
    assert [remark for remark in optimized(POOLED).remarks if remark.kind == "missed"] == []


def test_attention_that_is_not_streamed_says_what_to_do():
    model = model_of(
        """(float[6, 4] q, float[4, 5] k, float[5, 3] v) => (float[6, 3] y)
        { s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }"""
    )
    (missed,) = (r for r in optimized(model, has_attention=False).remarks if r.kind == "missed")
    assert "Use more heads" in missed.message


@pytest.mark.parametrize(
    ("value", "flops", "size"),
    [
        ("x[i, k] * w[k, j]", 2 * 8 * 4 * 16, 8 * 16 + 16 * 4),
        ("exp(x[i, k]) * w[k, j]", 2 * 8 * 4 * 16 + 8 * 16, 8 * 16 + 16 * 4),
        ("x[i, 2 * k] * x[j, 2 * k + 1]", 2 * 8 * 4 * 16, 8 * 16 + 4 * 16),
    ],
    ids=["plain", "computed operand", "slices"],
)
def test_work_counts_each_value_once(value, flops, size):
    program = program_of(
        f"""
        x = input('x', f32[8, 32])
        w = input('w', f32[16, 4])
        y = output('y', f32[8, 4])
        with region():
            for i, j, k in grid(8, 4, 16):
                y[i, j] = sum({value}, over=[k])
        """
    )
    (region,) = program.regions
    assert value_of(work.operations(region, ()), {}) == flops
    assert value_of(work.traffic(region, region.kind, ()), {}) == 4 * (size + 8 * 4)
