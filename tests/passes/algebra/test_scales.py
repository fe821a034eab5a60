import numpy as np
import pytest

from doccc.ir.interpreter import run
from tests.support.programs import inputs_for

WEIGHTS = np.random.default_rng(0).uniform(-1, 1, (7, 6))
DIFFERENCES = np.eye(7, 6) - np.eye(7, 6, k=-1)


def after_matmul(epilogue, dtype="f32", more=""):
    return f"""
        dim("n", 1, 5)
        x = input("x", {dtype}[dim("n"), 7])
        r = input("r", f32[dim("n"), 6])
        y = output("y", f32[dim("n"), 6])
        w = constant({dtype}[7, 6])
        s = constant(f32[6])
        b = constant(f32[6])
        m = constant(f32[6])
        by_row = constant(f32[5])
        acc = memory(f32[dim("n"), 6])
        for i, j, k in grid(dim("n"), 6, 7):
            acc[i, j] = sum(x[i, k] * w[k, j], over=[k])
        for i, j in grid(dim("n"), 6):
            y[i, j] = {epilogue}
        {more}
    """


@pytest.mark.parametrize(
    ("epilogue", "left"),
    [
        ("(acc[i, j] - m[j]) * s[j] + b[j]", "t + C"),
        ("b[j] - acc[i, j] / s[j]", "t + C"),
        ("neg(acc[i, j] + f32(2)) * f32(0.5)", "t + f32(-1.0)"),
        ("tanh(s[j] * acc[i, j])", "tanh(t)"),
        ("maximum((acc[i, j] + m[j]) * s[j] + b[j] + r[i, j], f32(0))", "maximum((t + C) + r, f32(0.0))"),
        ("(acc[i, j] * s[j] + b[j]) * by_row[i]", "(t + C) * C"),
        ("acc[i, 5 - j] * s[5 - j] + b[5 - j]", "t + C"),
        ("(acc[i, j] * s[j] + b[j]) + r[i, j] - m[j]", "(t + r) + C"),
    ],
)
def test_an_affine_map_leaves_one_shift(rewritten, epilogue, left):
    result = rewritten(after_matmul(epilogue))
    assert result.values == ["sum(x * C)", left]
    assert result.said("passed", "folded a constant scale")


@pytest.mark.parametrize(
    "epilogue",
    [
        "acc[i, j] + b[j]",
        "acc[i, j] * by_row[i]",
        "acc[i, j] * r[i, j]",
        "s[j] / acc[i, j]",
        "acc[i, j] * s[j] + tanh(acc[i, j])",
        "acc[i, j] * s[j] + acc[i, 5 - j]",
        "acc[i, j // 2] * s[j]",
        "(acc[i, j - 1] if j >= 1 else 1.0) * s[j]",
        "(r[i, j] + b[j]) + m[j] + tanh(acc[i, j])",
    ],
)
def test_anything_else_is_left_alone(rewritten, epilogue):
    assert rewritten(after_matmul(epilogue), tolerance=1e-4).is_unchanged


def test_a_scale_for_only_the_first_columns_is_left_alone(rewritten):
    first = """z = output("z", f32[dim("n"), 5])
        for i, j in grid(dim("n"), 5):
            z[i, j] = acc[i, j] * by_row[j] + by_row[j]"""
    assert rewritten(after_matmul("tanh(acc[i, j])", more=first)).is_unchanged


@pytest.mark.parametrize(("scale", "folds"), [("s[j]", True), ("m[j]", False)])
def test_all_readers_must_scale_alike(rewritten, scale, folds):
    second = f"""z = output("z", f32[dim("n"), 6])
        for i, j in grid(dim("n"), 6):
            z[i, j] = (acc[i, j] + b[j]) * {scale} + y[i, j]"""
    result = rewritten(after_matmul("exp(acc[i, j] * s[j])", more=second))
    assert result.is_unchanged != folds
    assert result.said("analysis", "scale differently") != folds


@pytest.mark.parametrize("scale", [1e6, 1e-6, np.inf, np.nan])
def test_narrow_weights_neither_overflow_nor_vanish(rewritten, scale):
    result = rewritten(after_matmul("acc[i, j] * s[j]", "f16"), s=scale)
    assert result.refused("safe range")


@pytest.mark.parametrize("allows_fp16", [False, True])
@pytest.mark.parametrize(
    "constants",
    [
        {"s": [1, 1, 1, 1, 1, 1e-7]},
        {"s": [1, 1, 1, 1, 1, 1e6]},
        {"s": 1e-3, "w": WEIGHTS * np.array([1, 1, 1, 1, 1, 1, 1e-3])[:, None]},
        {"s": 100, "b": 1000},
    ],
    ids=["small column", "large column", "small row", "large shift"],
)
def test_wide_weights_must_fit_where_they_may_be_narrowed(rewritten, constants, allows_fp16):
    result = rewritten(after_matmul("(acc[i, j] + b[j]) * s[j]"), allows_fp16=allows_fp16, **constants)
    assert result.refused("safe range of float16") == allows_fp16
    assert result.is_unchanged == allows_fp16


def test_dead_channels_and_zero_scales_do_not_stop_a_fold(rewritten):
    constants = {"w": WEIGHTS * [1, 1, 1, 1, 1e-12, 0], "s": [1, 0, -3, 0.1, 90, 2]}
    assert rewritten(after_matmul("acc[i, j] * s[j]"), allows_fp16=True, **constants).values[-1] == "t"


@pytest.mark.parametrize(
    ("epilogue", "dtype", "w", "folds"),
    [
        ("acc[i, j] * f32(0.3)", "f32", DIFFERENCES, False),
        ("acc[i, j] * f32(0.3)", "f32", DIFFERENCES + WEIGHTS * (DIFFERENCES == 0) * 1e-4, False),
        ("acc[i, j] * f32(0.25)", "f32", DIFFERENCES, True),
        ("(acc[i, j] - m[j]) * f32(0.25) + b[j]", "f32", DIFFERENCES, False),
        ("acc[i, j] * f32(0.3)", "f16", WEIGHTS, False),
        ("acc[i, j] * f32(0.3)", "bf16", WEIGHTS, False),
        ("acc[i, j] * f32(0.25) + b[j]", "f16", WEIGHTS, True),
    ],
)
def test_sums_of_raw_values_that_may_be_exact_take_only_exact_scales(rewritten, epilogue, dtype, w, folds):
    result = rewritten(after_matmul(epilogue, dtype), w=w)
    assert result.said("passed", "folded") == folds
    assert result.said("missed", "may be exact") != folds


def test_an_addend_that_rounds_stays_in_its_place(rewritten):
    result = rewritten(after_matmul("((acc[i, j] + b[j]) * s[j] + f32(12582912)) - f32(12582912)"))
    assert result.values[-1] == "((t + C) + f32(12582912.0)) - f32(12582912.0)"


@pytest.mark.parametrize(
    ("epilogue", "left"),
    [
        ("(acc[i, j] + b[j]) + (r[i, j] - m[j])", None),
        ("(acc[i, j] + b[j]) + (r[i, j] * f32(1e9) - f32(1e9))", None),
        ("((acc[i, j] + b[j]) + (r[i, j] - r[i, 0])) + m[j]", "(t + (r - r)) + C"),
        ("(m[j] - (acc[i, j] + r[i, j]) + b[j]) + (r[i, 0] - s[j])", "(neg(t + r) + (r - C)) + C"),
    ],
)
def test_merged_shifts_leave_the_other_brackets(rewritten, epilogue, left):
    result = rewritten(after_matmul(epilogue))
    assert result.values[-1] == left if left else result.refused("constant terms")


def test_narrow_weights_stay_narrow_and_their_shift_is_wide(rewritten):
    text = after_matmul("(acc[i, j] + b[j]) * s[j]", "f16").replace("sum(x[i, k]", "sum(h[i, k]")
    activation = """h = memory(f16[dim("n"), 7])
        for i, k in grid(dim("n"), 7):
            h[i, k] = tanh(x[i, k])
        acc = memory"""
    result = rewritten(text.replace("acc = memory", activation), tolerance=1e-3, b=1e3)
    assert sorted(str(array.dtype) for array in result.after.constants.values()) == ["float16", "float32"]


def test_a_zero_scale_does_not_hide_an_infinity(rewritten):
    result = rewritten(after_matmul("acc[i, j] * s[j]"), s=[0, 1, 0, 1, 0, 1])
    x, r = inputs_for(result.before)
    x[2, 3] = np.inf
    (y,) = run(result.after, [x, r])
    assert not result.is_unchanged
    assert np.isfinite(y).sum(axis=1).tolist() == [6, 6, 0, 6, 6]


@pytest.mark.parametrize(
    ("loops", "shape", "column", "row"),
    [
        ("h, i, d", "2, 5, 3", "h * 3 + d", "i"),
        ("p", "30", "p // 5", "p % 5"),
    ],
)
def test_a_scale_is_seen_through_a_view(rewritten, loops, shape, column, row):
    result = rewritten(f"""
        x = input("x", f32[5, 7])
        y = output("y", f32[{shape}])
        w = constant(f32[7, 6])
        b = constant(f32[6])
        s = constant(f32[6])
        acc = memory(f32[5, 6])
        for i, j, k in grid(5, 6, 7):
            acc[i, j] = sum(x[i, k] * w[k, j], over=[k])
        for {loops} in grid({shape}):
            y[{loops}] = (acc[{row}, {column}] + b[{column}]) * s[{column}]
    """)
    assert result.values == ["sum(x * C)", "t + C"]


def test_a_depthwise_filter_takes_its_scale(rewritten):
    result = rewritten("""
        x = input("x", f32[4, 9])
        y = output("y", f32[4, 9])
        w = constant(f32[4, 3])
        s = constant(f32[4])
        acc = memory(f32[4, 9])
        for c, i, k in grid(4, 9, 3):
            acc[c, i] = sum((x[c, i + k - 1] if i + k >= 1 and i + k < 10 else 0.0) * w[c, k], over=[k])
        for c, i in grid(4, 9):
            y[c, i] = abs(acc[c, i] * s[c])
    """)
    assert result.values[1] == "abs(t)"


def scaled_operand(operand):
    return f"""
        x = input("x", f32[5, 7])
        v = input("v", f32[6, 7])
        mask = input("mask", f32[7])
        y = output("y", f32[5, 6])
        s = constant(f32[5])
        norm = memory(f32[5])
        a = memory(f32[5, 7])
        for i, k in grid(5, 7):
            norm[i] = sum(abs(x[i, k]), over=[k])
        for i, k in grid(5, 7):
            a[i, k] = {operand}
        for i, j, k in grid(5, 6, 7):
            y[i, j] = sum(a[i, k] * v[j, k], over=[k])
    """


@pytest.mark.parametrize(
    ("operand", "left"),
    [
        ("x[i, k] * f32(0.25)", "t * f32(0.25)"),
        ("s[i] * x[i, k]", "t * C"),
        ("x[i, k] / s[i]", "t / C"),
    ],
)
def test_a_factor_that_ignores_the_depth_moves_to_the_epilogue(rewritten, operand, left):
    assert rewritten(scaled_operand(operand), s=[1, -2, 3, 0.1, 9]).values == ["sum(x * v)", left]


@pytest.mark.parametrize(
    ("operand", "options", "reason"),
    [
        ("x[i, k] * mask[i]", {}, "not a constant between"),
        ("x[i, k] * f32(1e-9)", {}, "not a constant between"),
        ("x[i, k] * s[i]", {"s": [1, 1, 1, 1, 0]}, "not a constant between"),
        ("x[i, k] / s[i]", {"s": [1, 1, 1, 1, 1e20]}, "not a constant between"),
        ("x[i, k] / f32(256)", {"allows_fp16": True}, "fit in float16"),
    ],
)
def test_a_factor_that_may_keep_its_operand_in_range_stays(rewritten, operand, options, reason):
    assert rewritten(scaled_operand(operand), **options).refused(reason)


@pytest.mark.parametrize("operand", ["x[i, k] * mask[k]", "x[i, k] / norm[i]", "mask[i] / x[i, k]"])
def test_other_factors_stay_in_the_operand(rewritten, operand):
    assert rewritten(scaled_operand(operand)).is_unchanged


def test_a_mean_keeps_its_division_as_an_epilogue(rewritten):
    result = rewritten("""
        x = input("x", f32[7, 49])
        y = output("y", f32[6])
        w = constant(f32[6, 7])
        total = memory(f32[7])
        mean = memory(f32[7])
        for c, k in grid(7, 49):
            total[c] = sum(x[c, k], over=[k])
        for c in grid(7):
            mean[c] = total[c] / f32(49)
        for j, c in grid(6, 7):
            y[j] = sum(mean[c] * w[j, c], over=[c])
    """)
    assert result.is_unchanged


def test_a_hoisted_constant_ends_in_the_weights(rewritten):
    text = scaled_operand("x[i, k] * f32(0.25)").replace('input("v", ', "constant(")
    assert rewritten(text).values == ["sum(x * C)", "t"]


def scaled_scores(query="acc[i, j] + b[j]", key="v[j, k]", logit="exp(scores[i, j] / f32(8))"):
    return f"""
        x = input("x", f32[5, 7])
        v = input("v", f32[5, 6])
        y = output("y", f32[5, 5])
        w = constant(f32[7, 6])
        b = constant(f32[6])
        acc = memory(f32[5, 6])
        q = memory(f32[5, 6])
        scores = memory(f32[5, 5])
        for i, j, k in grid(5, 6, 7):
            acc[i, j] = sum(x[i, k] * w[k, j], over=[k])
        for i, j in grid(5, 6):
            q[i, j] = {query}
        for i, j, k in grid(5, 5, 6):
            scores[i, j] = sum(q[i, k] * {key}, over=[k])
        for i, j in grid(5, 5):
            y[i, j] = {logit}
    """


@pytest.mark.parametrize(("query", "shift"), [("acc[i, j] + b[j]", ["t + C"]), ("acc[i, j]", [])])
def test_the_scale_of_a_product_ends_in_an_operands_weights(rewritten, query, shift):
    assert rewritten(scaled_scores(query)).values == ["sum(x * C)", *shift, "sum(t * v)", "exp(t)"]


@pytest.mark.parametrize(
    "options",
    [
        {"query": "tanh(acc[i, j])"},
        {"key": "q[j, k]"},
        {"logit": "scores[i, j] * f32(1000)"},
        {"logit": "scores[i, j] * f32(0.5) + scores[j, i]"},
    ],
    ids=["no weights to take it", "both operands", "too large", "one use of two"],
)
def test_otherwise_the_product_keeps_its_scale(rewritten, options):
    assert rewritten(scaled_scores(**options)).is_unchanged


@pytest.mark.parametrize(
    ("divisor", "options", "reason"),
    [(64, {"allows_fp16": True}, "too small for float16"), (3, {"w": DIFFERENCES}, "may be exact")],
)
def test_a_scale_that_would_cost_the_operand_bits_stays(rewritten, divisor, options, reason):
    text = scaled_scores("acc[i, j]", logit=f"exp(scores[i, j] / f32({divisor}))")
    assert rewritten(text, **options).refused(reason)
