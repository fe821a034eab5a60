"""Products of bytes on tensor cores, against the interpreter."""

import pytest

from doccc.ir.interpreter import run
from tests.support.byte_layers import LAYERS, OPEN_LAYERS, convolution, product
from tests.support.handwritten import any_inputs, compiled, joined, wrong_outputs

FED_BY_TMA = {
    "u8 by i8, split by a cluster": product("u8", "i8", 40, 4096, 64),
    "i8 by u8, with a tail": product("i8", "u8", 70, 176, 100),
    "i8 by i8, given transposed": product("i8", "i8", 33, 96, 72, "input", "j, k"),
    "open rows": product("u8", "u8", range(1, 150), 64, 40),
    "windows": convolution("u8", "i8", 9, 48, 40, 3, stride=2, zero=0),
    "joined groups": convolution("u8", "i8", 6, 8, 8, 3, groups=8, zero=0),
}


@pytest.mark.parametrize(
    ("arch", "layers", "recipe"),
    [("sm_80", LAYERS | OPEN_LAYERS, "warp"), ("sm_90a", FED_BY_TMA, "warpgroup")],
    ids=["mma", "wgmma"],
)
def test_kernels_are_exact(cuda_device, arch, layers, recipe):
    program = joined(layers)
    library = compiled(program, target="cuda", arch=arch)

    contractions = [region for region in library.report["regions"] if region["kind"] == "contraction"]
    assert {region["variants"][-1]["recipe"] for region in contractions} == {recipe}
    for size in (lambda dim: dim.high, lambda dim: dim.low):
        inputs = any_inputs(program, size)
        assert not wrong_outputs(program, library(*inputs), run(program, inputs))
