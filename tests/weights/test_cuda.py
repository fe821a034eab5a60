"""The GPU's kernels for packed weights, against the interpreter."""

import pytest

from tests.support.handwritten import compiled, joined
from tests.support.side_by_side import recipes_of
from tests.weights.layers import FLOAT_ROWS, HALVES, OTHERS, assert_right, product, signed_inputs

FLOAT32 = {
    **FLOAT_ROWS,
    **{name: layer for name, layer in OTHERS.items() if name != "open rows"},
    "float zero points, in blocks of 16": product("u8", 35, 48, 40, block=16, zeros="f32"),
}
ONE_FLOAT32_ROW = {
    "int4": product("i4", 1, 300, 70, scales="f16"),
    "8-bit floats": product("e4m3", 1, 64, 32),
    "a codebook": product("u4", 1, 128, 40, block=64, zeros=None),
}


@pytest.mark.parametrize(
    ("layers", "arch", "precision", "tolerance", "recipes", "slices"),
    [
        (FLOAT32, "sm_80", None, 2e-6, {"packed", "elements"}, {1}),
        (HALVES, "sm_90a", "fp16", 1e-3, {"packed", "packed_gemv", "warpgroup_unpacked"}, {1, 2, 4}),
        (ONE_FLOAT32_ROW, "sm_90a", None, 2e-6, {"packed_gemv"}, {2}),
    ],
    ids=["float32", "float16", "one float32 row"],
)
def test_kernels_are_right(cuda_device, layers, arch, precision, tolerance, recipes, slices):
    program = joined(layers)
    library, inputs = compiled(program, target="cuda", arch=arch, precision=precision), signed_inputs(program)

    assert set(recipes_of(library)) == recipes
    chosen = {region["variants"][0]["parameters"].get("slices", 1) for region in library.report["regions"]}
    assert chosen == slices
    assert_right(program, library(*inputs), inputs, tolerance)
