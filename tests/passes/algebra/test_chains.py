"""The rules that reorder a chain of linear steps: concatenation, resampling and composition."""

import re

import numpy as np
import pytest

from doccc.ir.addressing import volume
from doccc.ir.index import upper
from doccc.ir.interpreter import run
from doccc.ir.kinds import as_contraction
from tests.support.programs import inputs_for

BLEND = (
    "low[c, i // 4] * (f32(1) - f32(index(i % 4)) / f32(4))"
    " + low[c, min(i // 4 + 1, 2)] * (f32(index(i % 4)) / f32(4))"
)


def contractions(program):
    """(rows, columns, depth) of each."""
    found = filter(None, map(as_contraction, program.nests))
    return sorted(tuple(upper(volume(axes)) for axes in (c.rows, c.columns, c.depth)) for c in found)


def concatenated(filters=4):
    return f"""
        a = input("a", f32[3, 9])
        b = input("b", f32[5, 9])
        y = output("y", f32[{filters}, 9])
        w = constant(f32[{filters}, 8, 3])
        cat = memory(f32[8, 9])
        for c, i in grid(8, 9):
            _a = a[c, i] if c < 3 else 0.0
            cat[c, i] = where(holds(c < 3), _a, b[c - 3, i] if c >= 3 else 0.0)
        for o, i, c, k in grid({filters}, 9, 8, 3):
            y[o, i] = sum((cat[c, i + k - 1] if i + k >= 1 and i + k < 10 else 0.0) * w[o, c, k], over=[c, k])
    """


def test_a_padded_convolution_splits_over_a_concatenation(rewritten):
    result = rewritten(concatenated())
    assert contractions(result.after) == [(9, 4, 9), (9, 4, 15)]
    assert result.values[-1] == "t + t"


def test_partial_sums_larger_than_the_concatenation_are_refused(rewritten):
    result = rewritten(concatenated(filters=16))
    assert result.is_unchanged
    assert result.said("analysis", "partial sums would be larger")


def test_sums_of_raw_values_are_not_stored_early_as_float16(rewritten):
    assert rewritten(concatenated(), allows_fp16=True).refused("fit in float16")
    assert rewritten(resampled(BLEND), allows_fp16=True).refused("fit in float16")


def test_a_concatenation_that_is_needed_anyway_stays(rewritten):
    assert rewritten(concatenated().replace("cat = memory(", 'cat = output("cat", ')).is_unchanged


def resampled(value):
    return f"""
        low = input("low", f32[5, 3])
        y = output("y", f32[4, 12])
        w = constant(f32[4, 5])
        b = constant(f32[5])
        p = constant(f32[12])
        at = constant(i64[12])
        up = memory(f32[5, 12])
        for c, i in grid(5, 12):
            up[c, i] = {value}
        for o, i, c in grid(4, 12, 5):
            y[o, i] = sum(up[c, i] * w[o, c], over=[c])
    """


@pytest.mark.parametrize(
    "value",
    [
        BLEND,
        "low[c, i // 4]",
        "low[4 - c, i // 4] * p[i]",
        "low[c, i // 3 - 1] if i >= 3 else 0.0",
        "where(holds(i < 6), low[c, 0], (low[c, 2] + low[c, 1]) / f32(2))",
        "gather(low[c, 0], at[i], dimension=1, step=1, limit=3)",
    ],
)
def test_a_contraction_runs_at_the_lower_resolution(rewritten, value):
    assert contractions(rewritten(resampled(value)).after) == [(3, 4, 5)]


@pytest.mark.parametrize(
    "value",
    [
        "tanh(low[c, i // 4])",
        "low[c, i // 4] * low[c, 0]",
        "low[c, i // 4] * b[c] + low[c, 0]",
        "low[c, i // 4] + low[4 - c, 0]",
        "low[c, (i + c) % 3]",
        "low[c, i // 4] + p[i]",
        "low[c, i // 3 - 1] if i >= 3 else 1.0",
        "low[c, i // 4] if i + c >= 3 else 0.0",
    ],
)
def test_a_map_that_does_not_commute_stays_first(rewritten, value):
    assert rewritten(resampled(value)).is_unchanged


@pytest.mark.parametrize(
    ("value", "constants", "reason"),
    [
        (f"{BLEND} - b[c]", {}, "adds a constant"),
        ("low[c, i // 4] - low[c, 0]", {}, "no average"),
        ("low[c, i // 4] * p[i] + low[c, 0]", {"p": [1] * 11 + [-1]}, "no average"),
        ("low[c, i // 4] * p[i]", {"p": 1e-6}, "no average"),
        ("low[c, i // 4] * p[i]", {"p": 1e6}, "no average"),
        ("low[c, i // 3 - 1] if i >= 3 else 0.0", {"w": [np.inf, 1, 1, 1, 1]}, "finite"),
    ],
    ids=["centring", "difference", "difference at one point", "shrinking", "growing", "infinite weight"],
)
def test_only_an_average_is_passed(rewritten, value, constants, reason):
    assert rewritten(resampled(value), **constants).refused(reason)


@pytest.mark.parametrize(("factor", "moves"), [("f32(1)", True), ('f32(index(dim("n")))', False)])
def test_a_blend_of_open_size_is_judged_at_both_ends(rewritten, factor, moves):
    result = rewritten(f"""
        dim("n", 2, 400)
        low = input("low", f32[5, dim("n")])
        y = output("y", f32[4, dim("n") * 4])
        w = constant(f32[4, 5])
        up = memory(f32[5, dim("n") * 4])
        for c, i in grid(5, dim("n") * 4):
            _f = f32(index(i)) / f32(index(dim("n") * 4))
            up[c, i] = (low[c, i // 4] * _f + low[c, 0] * (f32(1) - _f)) * {factor}
        for o, i, c in grid(4, dim("n") * 4, 5):
            y[o, i] = sum(up[c, i] * w[o, c], over=[c])
    """)
    assert result.said("passed", "before a resampling") == moves
    assert result.said("missed", "no average") != moves


def test_a_gather_is_not_made_in_the_padding(rewritten):
    text = resampled("gather(low[c, 0], at[i], dimension=1, step=1, limit=3)")
    assert rewritten(text.replace("sum(up[c, i]", "sum((up[c, i - 1] if i >= 1 else 0.0)")).is_unchanged


def test_a_contraction_moves_before_a_filter_with_a_loop_of_taps(rewritten):
    text = resampled("sum(low[c, (i + k) // 5] * p[(i + k) % 12], over=[k])")
    result = rewritten(text.replace("for c, i in grid(5, 12)", "for c, i, k in grid(5, 12, 3)"), p=1 / 3)
    assert contractions(result.after) == [(3, 4, 5)]


def test_two_contractions_with_a_broadcast_between_do_not_trade_places(rewritten):
    result = rewritten("""
        x = input("x", f32[4, 4])
        y = output("y", f32[4, 4, 8])
        v = constant(f32[4, 4])
        w = constant(f32[4, 4])
        h = memory(f32[4, 4])
        for c, i, k in grid(4, 4, 4):
            h[c, i] = sum(x[c, k] * v[k, i], over=[k])
        for o, i, j, c in grid(4, 4, 8, 4):
            y[o, i, j] = sum(h[c, (i + j) // 3] * w[o, c], over=[c])
    """)
    assert contractions(result.after) == [(4, 4, 4)] * 2


def chained(inner, between="acc[i, j] + b[j]", dtype="f32"):
    return f"""
        dim("n", 1, 9)
        x = input("x", {dtype}[dim("n"), 6])
        y = output("y", f32[dim("n"), 5])
        v = constant({dtype}[6, {inner}])
        w = constant({dtype}[{inner}, 5])
        b = constant(f32[{inner}])
        p = constant(f32[9])
        acc = memory(f32[dim("n"), {inner}])
        h = memory(f32[dim("n"), {inner}])
        for i, j, k in grid(dim("n"), {inner}, 6):
            acc[i, j] = sum(x[i, k] * v[k, j], over=[k])
        for i, j in grid(dim("n"), {inner}):
            h[i, j] = {between}
        for i, j, k in grid(dim("n"), 5, {inner}):
            y[i, j] = sum(h[i, k] * w[k, j], over=[k])
    """


@pytest.mark.parametrize(
    ("between", "values"),
    [
        ("acc[i, j]", ["sum(x * C)", "t"]),
        ("acc[i, 7 - j] * f32(2) + b[7 - j]", ["sum(x * C)", "t + C"]),
        ("acc[i, j] + f32(2)", ["sum(x * C)", "t + C"]),
    ],
)
def test_two_contractions_become_one(rewritten, between, values):
    result = rewritten(chained(8, between))
    assert result.values == values
    assert contractions(result.after) == [(9, 5, 6)]


def test_a_low_rank_pair_stays_apart(rewritten):
    result = rewritten(chained(2))
    assert result.is_unchanged
    assert result.said("analysis", "more work")


@pytest.mark.parametrize("between", ["tanh(acc[i, j])", "acc[i, j] + p[i]", "acc[i, j] + acc[0, j]"])
def test_only_a_shift_by_column_may_lie_between(rewritten, between):
    assert rewritten(chained(8, between)).is_unchanged


def test_a_product_of_narrow_weights_must_fit(rewritten):
    result = rewritten(chained(8, dtype="f16"), v=200, w=200)
    assert result.refused("safe range")


@pytest.mark.parametrize("allows_fp16", [False, True])
def test_a_small_column_is_composed_only_where_it_stays_wide(rewritten, allows_fp16):
    w = np.random.default_rng(0).uniform(-1, 1, (8, 5)) * [1, 1, 1, 1, 1e-3]
    v = np.random.default_rng(1).uniform(-1e-3, 1e-3, (6, 8))
    assert rewritten(chained(8), allows_fp16=allows_fp16, v=v, w=w).refused("safe range") == allows_fp16


def after_normalization(normalized, first="", second=""):
    return f"""
        x = input("x", f32[9, 40])
        y = output("y", f32[9, 5])
        v = constant(f32[40, 40])
        w = constant(f32[40, 5])
        b = constant(f32[40])
        total = memory(f32[9])
        centred = memory(f32[9, 40])
        squares = memory(f32[9])
        n = memory(f32[9, 40])
        h = memory(f32[9, 40])
        for i, k in grid(9, 40):
            total[i] = sum(x[i, k], over=[k])
        for i, k in grid(9, 40):
            centred[i, k] = x[i, k] - total[i] / f32(40)
        for i, k in grid(9, 40):
            squares[i] = sum(centred[i, k] * centred[i, k], over=[k])
        for i, k in grid(9, 40):
            n[i, k] = {normalized}
        for i, j, k in grid(9, 40, 40):
            h[i, j] = sum(n[i, k] * v[k, j], over=[k]{first})
        for i, j, k in grid(9, 5, 40):
            y[i, j] = sum(h[i, k] * w[k, j], over=[k]{second})
    """


NORMALIZED = "centred[i, k] / sqrt(squares[i] / f32(40)) * b[k] + b[k]"
DIFFERENCES = np.eye(40) - np.eye(40, k=1)
TF32 = ", allows_tf32=True"


@pytest.mark.parametrize("v", [DIFFERENCES, DIFFERENCES * 0.3], ids=["exact", "sparse"])
@pytest.mark.parametrize(
    ("operand", "composes"),
    [
        (NORMALIZED, True),
        ("centred[i, k] / sqrt(squares[i] / f32(40)) + f32(100)", False),
        ("x[i, k] / sqrt(squares[i] / f32(40))", False),
        ("x[i, k] * squares[i]", False),
    ],
    ids=["normalized", "shifted again", "not centred", "raw"],
)
def test_differences_are_composed_only_where_there_is_no_offset(rewritten, v, operand, composes):
    result = rewritten(after_normalization(operand), v=v)
    assert result.said("passed", "composed") == composes
    assert result.said("missed", "cancel a large offset") != composes


@pytest.mark.parametrize(
    ("operand", "first", "second", "allowed"),
    [
        (NORMALIZED, "", TF32, True),
        (NORMALIZED, TF32, "", False),
        ("x[i, k] * squares[i]", "", TF32, False),
        ("x[i, k] * squares[i]", TF32, TF32, True),
    ],
)
def test_tf32_reaches_a_float32_product_only_after_a_norm(rewritten, operand, first, second, allowed):
    result = rewritten(after_normalization(operand, first, second))
    assert [nest.allows_tf32 for nest in result.after.nests if as_contraction(nest)] == [allowed]


PYRAMID = f"""
    coarse = input("coarse", f32[3, 6])
    fine = input("fine", f32[12, 2])
    y = output("y", f32[8, 12])
    wc = constant(f32[6, 8])
    wf = constant(f32[2, 8])
    bc = constant(f32[8])
    bf = constant(f32[8])
    mix = constant(f32[8, 16])
    s = constant(f32[8])
    b = constant(f32[8])
    pc = memory(f32[3, 8])
    pf = memory(f32[12, 8])
    low = memory(f32[8, 3])
    full = memory(f32[8, 12])
    up = memory(f32[8, 12])
    cat = memory(f32[16, 12])
    acc = memory(f32[8, 12])
    for i, c, k in grid(3, 8, 6):
        pc[i, c] = sum(coarse[i, k] * wc[k, c], over=[k])
    for c, i in grid(8, 3):
        low[c, i] = pc[i, c] + bc[c]
    for i, c, k in grid(12, 8, 2):
        pf[i, c] = sum(fine[i, k] * wf[k, c], over=[k])
    for c, i in grid(8, 12):
        full[c, i] = pf[i, c] + bf[c]
    for c, i in grid(8, 12):
        up[c, i] = {BLEND}
    for c, i in grid(16, 12):
        cat[c, i] = where(holds(c < 8), up[c, i] if c < 8 else 0.0, full[c - 8, i] if c >= 8 else 0.0)
    for o, i, c in grid(8, 12, 16):
        acc[o, i] = sum(cat[c, i] * mix[o, c], over=[c])
    for o, i in grid(8, 12):
        y[o, i] = maximum(acc[o, i] * s[o] + b[o], f32(0))
"""


def test_a_pyramid_is_projected_once_at_each_resolution(rewritten):
    result = rewritten(PYRAMID)
    assert contractions(result.after) == [(3, 8, 6), (12, 8, 2)]
    assert len(result.after.nests) == 4  # those two, the coarse one's shift, and one map
    last = result.after.nests[-1]
    assert [read.indices for read in last.reads if read.buffer.shape == (8, 12)] == [last.axes]


def test_the_parts_of_convolutions_may_still_use_tf32(rewritten):
    result = rewritten(re.sub(r"(over=\[\w\])", rf"\1{TF32}", PYRAMID))
    assert [nest.allows_tf32 for nest in result.after.nests if nest.combiner] == [True, True]


def test_a_pyramid_keeps_what_is_not_a_number(rewritten):
    result = rewritten(PYRAMID)
    coarse, fine = inputs_for(result.before)
    coarse[2, 0] = fine[0, 1] = np.nan
    (before,), (after,) = (run(program, [coarse, fine]) for program in (result.before, result.after))
    assert 0 < np.isnan(before).sum() < before.size
    np.testing.assert_array_equal(np.isnan(after), np.isnan(before))
