"""The interpreter against NumPy written out directly."""

import tracemalloc

import numpy as np
import pytest

from doccc.errors import InputError
from doccc.ir import interpreter
from doccc.ir.interpreter import fold, run
from doccc.ir.types import DType
from tests.support.programs import program_of

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
PADDED = np.pad(X, [(0, 0), (1, 1)])


def with_ports(shape, body, x, dtype, x_shape=None):
    source = f'x = input("x", {DType.of(x.dtype)}{x_shape or list(x.shape)})'
    return program_of(f'{source}\ny = output("y", {dtype}[{shape}])\n{body}')


def computed(shape, body, x=X, dtype="f32"):
    return run(with_ports(shape, body, x, dtype), [x])[0]


def folded(shape, body, x, dtype="f32", x_shape=None):
    (nest,) = with_ports(shape, body, x, dtype, x_shape).nests
    return fold(nest, {"x": x})


@pytest.mark.parametrize(
    ("loops", "value", "expected"),
    [
        ("i, j in grid(6, 4)", "x[j, 5 - i]", X[:, ::-1].T),
        ("i, j in grid(3, 8)", "x[(i * 8 + j) // 6, (i * 8 + j) % 6]", X.reshape(3, 8)),
        ("i, j in grid(4, 8)", "x[i, j - 1] if j >= 1 and j < 7 else 0.0", PADDED),
        ("i, j in grid(4, 6)", "where(holds(j >= i), x[i, j], f32(0))", np.triu(X)),
        ("i, j in grid(4, 6)", "f32(index(i * 6 + j))", np.arange(24).reshape(4, 6)),
        ("i, j, k in grid(4, 4, 6)", "sum(x[i, k] * x[j, k], over=[k])", X @ X.T),
        ("i, j, k in grid(4, 6, 3)", "sum(x[i, j] * x[0, j], over=[k])", 3 * X * X[0]),
        ("i, j, k in grid(4, 2, 6)", "sum(x[i, k] * f32(2), over=[k])", np.tile(2 * X.sum(1)[:, None], 2)),
        ("i, j, k in grid(4, 3, 2)", "largest(x[i, j * 2 + k], over=[k])", X.reshape(4, 3, 2).max(2)),
        ("i, j, k in grid(4, 3, 2)", "smallest(x[i, j * 2 + k], over=[k])", X.reshape(4, 3, 2).min(2)),
        ("i, j, k in grid(4, 3, 2)", "product(x[i, j * 2 + k], over=[k])", X.reshape(4, 3, 2).prod(2)),
        ("i, j, k in grid(4, 6, 0)", "largest(x[i, j], over=[k])", np.full((4, 6), -np.inf)),
        ("i, j, k in grid(4, 6, 6)", "sum(x[i, k] if j >= k else 0.0, over=[k])", X.cumsum(1)),
        (
            "i, j in grid(4, 6)",
            "gather(x[0, j], i64(less(x[i, j], f32(0))), dimension=0, step=2, limit=2)",
            np.where(X < 0, X[2], X[0]),
        ),
    ],
)
def test_a_nest_means_what_numpy_computes_whole_and_in_blocks(loops, value, expected, monkeypatch):
    shape, body = ", ".join(map(str, expected.shape)), f"for {loops}:\n  y[i, j] = {value}"
    np.testing.assert_allclose(computed(shape, body), expected, rtol=1e-5, atol=1e-6)
    for points in (1, 5, 18):
        monkeypatch.setattr(interpreter, "_BLOCK_POINTS", points)
        np.testing.assert_allclose(folded(shape, body, X), expected, rtol=1e-5, atol=1e-6)


def test_a_large_fold_takes_little_more_memory_than_its_result(monkeypatch):
    monkeypatch.setattr(interpreter, "_BLOCK_POINTS", 1 << 12)
    x = np.random.default_rng(0).random((1000, 1001), np.float32).T
    body = """for p, k, c in grid(16, 1001, 64):
        y[p, k, c] = x[k * 1000 + p * 64 + c] if p * 64 + c < 1000 else 0.0"""
    tracemalloc.start()
    try:
        packed = folded("16, 1001, 64", body, x, x_shape=[x.size])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(packed, np.pad(x, [(0, 0), (0, 24)]).reshape(1001, 16, 64).swapaxes(0, 1))
    assert peak < 1.2 * packed.nbytes


def test_a_large_change_of_view_copies_nothing():
    x = np.zeros((1100, 1000), np.float16)
    view = folded("1000, 1100", "for i, j in grid(1000, 1100):\n  y[i, j] = x[j, i]", x, "f16")
    assert np.shares_memory(view, x)


def test_loops_with_guarded_tails_accumulate():
    body = """for block in parallel(2):
    for i in grid(3):
        if block * 3 + i < 4:
            y[block * 3 + i] = f32(1)
    for step in serial(2):
        for i, k in grid(3, 4):
            if block * 3 + i < 4 and step * 4 + k < 6:
                _0 = x[block * 3 + i, step * 4 + k]
                y[block * 3 + i] = sum(_0 * _0, over=[k], accumulates=True)"""
    np.testing.assert_allclose(computed("4", body), 1 + (X * X).sum(1), rtol=1e-6)


def test_factors_are_rounded_but_their_sum_is_not():
    body = "for i, j, k in grid(4, 4, 6):\n  y[i, j] = sum(x[i, k] * x[j, k], over=[k], multiply=f16)"
    narrow = X.astype(np.float16).astype(np.float32)
    np.testing.assert_allclose(computed("4, 4", body), narrow @ narrow.T, atol=1e-6)


def test_a_narrow_store_rounds_once():
    actual = computed("6", "for j, k in grid(6, 4):\n  y[j] = sum(x[k, j], over=[k])", dtype="f16")
    np.testing.assert_array_equal(actual, X.sum(0).astype(np.float16), strict=True)


def test_tf32_rounds_to_nearest_with_ten_bits():
    values = np.array([1 + 2**-12, 1 + 2**-11, -1 - 2**-11, 1 + 2**-10, np.inf, np.nan], np.float32)
    expected = [1, 1 + 2**-10, -1 - 2**-10, 1 + 2**-10, np.inf, np.nan]
    np.testing.assert_array_equal(DType.TF32.round(values), expected)


def test_the_largest_of_values_with_a_nan_is_nan():
    x = np.array([[1, np.nan], [2, -np.inf]], np.float32)
    actual = computed("2", "for i, k in grid(2, 2):\n  y[i] = largest(x[i, k], over=[k])", x)
    np.testing.assert_array_equal(actual, [np.nan, 2])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("x[i] / i32(2)", [3, -3, 0]),
        ("rem(x[i], i32(2))", [1, -1, 0]),
        ("i32(f32(x[i]) / f32(4))", [1, -1, 0]),
        ("shift_right(x[i], i32(40))", [0, -1, 0]),
        ("x[i] * i32(1073741824)", [-(2**30), 2**30, 0]),
    ],
)
def test_integers_truncate_and_wrap(value, expected):
    actual = computed("3", f"for i in grid(3):\n  y[i] = {value}", np.array([7, -7, 0], np.int32), "i32")
    assert actual.tolist() == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [("i64(1) / x[i]", "division by zero"), ("gather(x[0], x[i], dimension=0, step=1, limit=2)", "outside")],
)
def test_bad_data_is_an_error(value, message):
    with pytest.raises(InputError, match=message):
        computed("2", f"for i in grid(2):\n  y[i] = {value}", np.array([0, -1]), "i64")


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_named_dimension_is_read_off_the_input(rows):
    program = program_of("""
        dim("n", 0, 4)
        x = input("x", f32[dim("n"), 6])
        y = output("y", f32[6])
        for j, i in grid(6, dim("n")):
            y[j] = sum(x[i, j] + f32(index(dim("n"))), over=[i])
    """)
    np.testing.assert_allclose(run(program, [X[:rows]])[0], (X[:rows] + rows).sum(0), rtol=1e-6)
