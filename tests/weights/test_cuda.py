"""The GPU's kernels for packed weights, against the interpreter."""

import pytest

from tests.support.handwritten import compiled, joined
from tests.support.side_by_side import recipes_of
from tests.weights.layers import FLOAT_ROWS, OTHERS, assert_right, product, signed_inputs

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
HALVES = {
    "one row": product("i4", 1, 1024, 70, scales="f16", x="f16"),
    "one row of int8": product("i8", 1, 352, 32, scales="f16", x="f16"),
    "a panel in two slices": product("i4", 1, 4096, 40, scales="f16", x="f16"),
    "a panel in four": product("u8", 1, 8192, 21, block=16, zeros="u8", scales="f16", x="f16"),
    "one row, in slices of an uneven depth": product("u4", 1, 4200, 45, block=64, zeros="u4", x="f16"),
    "one row by a scale for each channel": product("u8", 1, 96, 9, block=96, zeros="u8", x="f16"),
    "one row by a codebook": product("u4", 1, 288, 32, zeros=None, x="f16"),
    "one row by two panels in a block": product("i4", 1, 32, 4250, scales="f16", x="f16"),
    "zero points": product("u4", 19, 256, 64, block=128, zeros="u4", scales="f16", x="f16"),
    "a deep sum of many warps": product("i4", 33, 1024, 32, scales="f16", x="f16"),
    "a codebook": product("u4", 3, 64, 32, zeros=None, x="f16"),
    "many rows": product("u4", 130, 128, 40, zeros="u4", scales="f16", x="f16"),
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
