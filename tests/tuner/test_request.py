"""What leaves a client, and what the tuner makes of it."""

import msgspec
import numpy as np
import pytest

from doccc.tuner.workload import workload_of
from tests.directives.support import layers, named_model
from tests.tuner.support import product, request_of

PRODUCT = """
{x} = memory(f32[{x_shape}])
w = constant(f32[{w_shape}])
y = memory(f32[8, 32])
with region():
    for {i}, j, k in grid(8, 32, 16):
        y[{i}, j] = sum({value}, over=[k])
"""
PLAIN = PRODUCT.format(x="x", i="i", x_shape="8, 16", w_shape="16, 32", value="x[i, k] * w[k, j]")


def scaled(name, rows, columns, factor, seed):
    signature = f"(float[{rows}, {columns}, 16] {name}) => (float[{rows}, {columns}, 8] y)"
    nodes = f"{name}_product = MatMul({name}, w) t = Tanh({name}_product) y = Mul(t, factor)"
    weights = np.random.default_rng(seed).standard_normal((16, 8), np.float32)
    model = named_model(signature, nodes, w=weights, factor=np.float32(factor))
    return msgspec.json.encode(request_of(model, dims={rows: (1, 9), columns: (2, 30)}))


def test_equal_programs_give_equal_bytes_whatever_their_names_and_weights():
    first = scaled("secret", "batch", "length", 0.318359375, seed=0)
    assert first == scaled("other", "zebra", "aardvark", 7.25, seed=1)
    assert not any(word in first for word in (b"secret", b"batch", b"length", b"0.318"))


def test_integers_and_huge_floats_stay_behind_too():
    nodes = "a = Add(x, offset) b = Cast<to=1>(a) y = Min(b, most)"
    model = named_model(
        "(int32[9] x) => (float[9] y)", nodes, offset=np.int32(123456), most=np.float32(1.25e35)
    )
    (text,) = request_of(model).regions
    assert not any(word in text for word in ("123456", "e+3"))


def test_a_request_holds_each_distinct_region_once_and_how_they_are_joined():
    nodes = "a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) y = Tanh(c)"
    request = request_of(named_model("(float[9, 32] x) => (float[9, 32] y)", nodes, u=(32, 32), v=(32, 32)))
    first, second = request.program
    assert len(request.regions) == 1
    assert first.buffers[-1] == second.buffers[0]
    assert len(request_of(layers()).regions) == 3


def test_the_tuner_finds_the_canonical_form_itself_and_keeps_no_name():
    value = "w[j, k] * exit[k + 16 * system]"
    other = workload_of(PRODUCT.format(x="exit", i="system", x_shape="128", w_shape="32, 16", value=value))
    assert other.hash == workload_of(PLAIN).hash
    assert "exit" not in other.text
    assert "system" not in other.text


def test_a_dimension_is_renamed_whatever_its_name_holds():
    name = "n'); */ dim('d0"
    text = f"dim({name!r}, 1, 4)\n" + PLAIN.replace("8, ", f"dim({name!r}), ")
    assert workload_of(text).text == workload_of(text.replace(repr(name), "'n'")).text


def test_ranges_and_layouts_are_part_of_the_hash():
    ranged = [request_of(product("n"), dims={"n": (1, high)}).regions[0] for high in (8, 64)]
    transposed = PRODUCT.format(x="x", i="i", x_shape="16, 8", w_shape="16, 32", value="x[k, i] * w[k, j]")
    assert len({workload_of(text).hash for text in (*ranged, PLAIN, transposed)}) == 4


@pytest.mark.parametrize(
    ("size", "extents", "value", "cause"),
    [
        (4096, "64, 64", "x[i * 64 + j]", None),
        (4095, "64, 64", "x[i * 64 + j]", "goes outside"),
        (1 << 24, "4096, 4096", "(x[i * 4096 + j - 4097] if i >= 1 and j >= 1 else 0.0)", None),
        # One point of sixteen million is outside, which no sample would find.
        (
            1 << 24,
            "4096, 4096",
            "(x[i * 4096 + j - 4097001] if i >= 1000 and j >= 1000 else 0.0)",
            "goes outside",
        ),
        (1 << 24, "4096, 4096", "(x[i * j - 5] if i * j >= 1 else 0.0)", "goes outside"),
        (4096, "64, 64", f"x[i * {1 << 64}]", "too large"),
        (4096, "64, 64", "gather(x[0], index(i * j), dimension=0, step=1, limit=9999)", "it gathers"),
    ],
)
def test_only_a_region_that_is_shown_to_stay_in_bounds_may_be_built(size, extents, value, cause):
    loop = f"with region():\n    for i, j in grid({extents}):\n        y[i, j] = {value}"
    refusal = workload_of(f"x = memory(f32[{size}])\ny = memory(f32[{extents}])\n{loop}").refusal
    assert cause in refusal if cause else refusal is None
