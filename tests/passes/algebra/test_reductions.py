import pytest

from doccc.ir.addressing import volume


def reduction(rows, shape, function="sum", dtype="f32", value="x[i, j, k]"):
    return f"""
        x = input("x", {dtype}[{rows}, {shape}])
        y = output("y", {dtype}[{rows}])
        for i, j, k in grid({rows}, {shape}):
            y[i] = {function}({value}, over=[j, k])
    """


@pytest.mark.parametrize(
    "text",
    [
        reduction(2, "256, 256", value="abs(x[i, j, k])"),
        reduction(2, "3, 30011", value="exp(x[i, j, k])"),
        reduction(1, "1, 65537", "largest", value="neg(exp(x[i, j, k]))"),
        reduction(2, "257, 257", dtype="i32"),
        reduction(65, "130, 129", value="abs(x[i, j, k])"),
    ],
    ids=["even", "odd", "largest", "integers", "channels"],
)
def test_a_long_reduction_gets_partial_results(rewritten, text):
    partial, final = rewritten(text).after.nests
    assert partial.combiner is final.combiner
    assert volume(final.over) >= 8


@pytest.mark.parametrize(("rows", "shape"), [(2, "64, 64"), (65, "64, 256")])
def test_a_short_reduction_or_one_with_many_results_stays_whole(rewritten, rows, shape):
    assert rewritten(reduction(rows, shape, dtype="i8")).is_unchanged


def pooled(value, pad=1, fill="-inf"):
    return f"""
        x = input("x", f32[3, 12])
        y = output("y", f32[3, 6])
        b = constant(f32[3])
        p = constant(f32[12])
        made = memory(f32[3, 12])
        m = memory(f32[3, 12])
        for c, i, k in grid(3, 12, 3):
            made[c, i] = sum(x[k, i] * b[(c + k) % 3], over=[k])
        for c, i in grid(3, 12):
            m[c, i] = {value}
        for c, i, k in grid(3, 6, 3):
            y[c, i] = largest(m[c, 2 * i + k - {pad}] if 2 * i + k >= {pad} else {fill}, over=[k])
    """


@pytest.mark.parametrize(
    ("value", "last"),
    [
        ("maximum(x[c, i] - b[c], f32(0))", "maximum(t - C, f32(0.0))"),
        ("tanh(made[c, i] + b[c])", "tanh(t + C)"),
    ],
)
def test_a_rising_map_moves_after_the_pool(rewritten, value, last):
    assert rewritten(pooled(value)).values[-1] == last


@pytest.mark.parametrize(
    "text",
    [
        pooled("maximum(made[c, i] + b[c], f32(0))"),
        pooled("tanh(x[c, i] * b[c])"),
        pooled("tanh(x[c, i] * f32(-2))"),
        pooled("tanh(x[c, i] + p[i])"),
        pooled("log(x[c, i])"),
        pooled("tanh(x[c, i])", fill="0.0"),
        pooled("tanh(x[c, i])", pad=3),
    ],
    ids=["free epilogue", "any sign", "falling", "by position", "partial", "zero padding", "empty window"],
)
def test_other_maps_stay_before_the_pool(rewritten, text):
    assert rewritten(text).is_unchanged


def test_a_scale_that_may_be_negative_is_a_missed_rewrite(rewritten):
    assert rewritten(pooled("tanh(x[c, i] * b[c])")).refused("may fall")
