"""The vector forms of the scalar operations, against NumPy in double precision."""

import math

import ml_dtypes
import numpy as np
import onnx
import pytest

import doccc
from tests.backend_cpu.support import require_chip

_EDGES = [
    0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    1e-30,
    1e-42,
    3e38,
    -3e38,
    88.7,
    88.8,
    -103,
    -105,
    65520,
    2.5,
    -3.5,
    1 + 2**-8,
]
X = np.float32([*_EDGES, *np.linspace(-9, 9, 20001), *np.linspace(-110, 95, 20001), *np.logspace(-9, 0, 99)])
Y = np.float32(
    np.random.default_rng(1).choice([*_EDGES, *range(-30, 30), *np.linspace(-40, 40, 999)], X.size)
)
ROWS = np.float32(np.random.default_rng(0).standard_normal((37, 37)))
ROWS[np.diag_indices(36)] = np.nan  # in every lane, and in the tail

_TEXT = f"""<ir_version: 10, opset_import: ["": 20]>
    functions (float[{X.size}] x, float[{X.size}] y, float[37, 37] rows) => (
        float[?] expm1, float[?] log, float[?] log1p,
        float[?] exp, float[?] erf, float[?] tanh, float[?] relu, float[?] larger, float[?] smaller,
        float16[?] half, bfloat16[?] brain, float[?] along, float[?] down,
        float[?] sin, float[?] cos, float[?] far, float[?] fraction, float[?] power,
        float[?] rint, float[?] floor, float[?] ceil, int8[?] signed, uint8[?] unsigned
    ) <int64[1] first = {{0}}, int64[1] last = {{1}}, float scale = {{16384}}, float rate = {{0.3}}> {{
        sin = Sin(x) cos = Cos(x) wide = Mul(x, scale) far = Sin(wide)
        fraction = Pow(x, rate) power = Pow(x, y)
        rint = Round(x) floor = Floor(x) ceil = Ceil(x) signed = Cast<to=3>(x) unsigned = Cast<to=2>(wide)
        exp = Exp(x) erf = Erf(x) tanh = Tanh(x) relu = Relu(x)
        expm1 = Elu(x) log = Log(x) log1p = Softplus(x)
        root = Sqrt(x) larger = Max(x, root) smaller = Min(root, x)
        half = Cast<to=10>(x) brain = Cast<to=16>(x)
        along = ReduceMax<keepdims=0>(rows, last) down = ReduceMin<keepdims=0>(rows, first)
    }}"""


@pytest.fixture(scope="module", params=["x86-64-v4+bf16", "x86-64-v3"])
def results(request):
    require_chip(request.param)
    return doccc.compile(onnx.parser.parse_model(_TEXT), arch=request.param).run(
        {"x": X, "y": Y, "rows": ROWS}
    )


@pytest.mark.parametrize(
    ("name", "exact"), [("exp", np.exp), ("erf", np.vectorize(math.erf)), ("tanh", np.tanh)]
)
def test_approximations_are_within_a_few_roundings(results, name, exact):
    with np.errstate(all="ignore"):
        expected = np.float32(exact(np.float64(X)))
    np.testing.assert_allclose(results[name], expected, rtol=5e-7, atol=2e-45)


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("expm1", lambda x: np.where(x > 0, x, np.expm1(x))),
        ("log", np.log),
        ("sin", np.sin),
        ("cos", np.cos),
        ("far", lambda x: np.sin(np.float64(np.float32(x * 16384)))),
        ("fraction", lambda x: x ** np.float64(np.float32(0.3))),
        ("power", lambda x: x ** np.float64(Y)),
        ("log1p", lambda x: np.logaddexp(0, x)),
    ],
)
def test_logarithms_and_their_kin_keep_small_results_accurate(results, name, exact):
    with np.errstate(all="ignore"):
        expected = np.float32(exact(np.float64(X)))
    np.testing.assert_allclose(results[name], expected, rtol=1e-6, atol=2e-45)


@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_saturating_functions_reach_one_exactly(results, name):
    far = np.abs(X) > 9
    np.testing.assert_array_equal(results[name][far], np.sign(X[far]))


@pytest.mark.parametrize("name", ["rint", "floor", "ceil"])
def test_roundings_are_exact(results, name):
    np.testing.assert_array_equal(results[name], getattr(np, name)(X))


def test_bytes_wrap_around(results):
    for name, scale in (("signed", 1), ("unsigned", 16384)):
        whole = np.where(np.abs(X) < 1e9, X, 0).astype(float) * scale
        np.testing.assert_array_equal(results[name], whole.astype(np.int64).astype(results[name].dtype))


def test_extremes_propagate_nan_from_either_side(results):
    with np.errstate(invalid="ignore"):
        root = np.sqrt(X)
    np.testing.assert_array_equal(results["relu"], np.maximum(X, 0))
    np.testing.assert_array_equal(results["larger"], np.maximum(X, root))
    np.testing.assert_array_equal(results["smaller"], np.minimum(X, root))
    np.testing.assert_array_equal(results["along"], ROWS.max(1))
    np.testing.assert_array_equal(results["down"], ROWS.min(0))


@pytest.mark.parametrize(("name", "dtype"), [("half", np.float16), ("brain", ml_dtypes.bfloat16)])
def test_narrow_stores_round_to_nearest_even(results, name, dtype):
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(np.float32(results[name]), np.float32(X.astype(dtype)))


def doubles(x, y):
    return np.exp(x), np.log(x), np.sin(x), np.cos(x), np.arctan2(y, x), x[::-1] + 0


def test_functions_of_float64_are_within_two_roundings():
    draw = np.random.default_rng(0)
    edges = [*_EDGES, 1e-310, 1e308, 709.7, 710, -745, -747, 1e6, 1 + 1e-12, *(np.pi / 2 * np.arange(999))]
    scales = np.repeat([1e-8, 1, 3, 700, 1e6], 4000)
    x = np.concatenate([edges, draw.uniform(-1, 1, len(scales)) * scales])
    y = draw.permutation(x)
    y[: len(_EDGES)] = _EDGES[::-1]

    with np.errstate(all="ignore"):
        expected = doubles(x.astype(np.longdouble), y.astype(np.longdouble))
        for actual, exact in zip(doccc.jit(doubles)(x, y), expected, strict=True):
            rounded = exact.astype(np.float64)
            is_finite = np.isfinite(rounded)
            np.testing.assert_array_equal(actual[~is_finite], rounded[~is_finite])
            assert (np.abs(actual - exact) / np.spacing(np.abs(rounded)))[is_finite].max() <= 2
