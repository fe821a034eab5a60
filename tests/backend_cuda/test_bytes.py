"""Products of bytes on tensor cores, against the interpreter."""

import ml_dtypes
import numpy as np
import pytest

import doccc
from doccc.ir.interpreter import run
from tests.quantization.support import model_of
from tests.support.byte_layers import FED_BY_TMA, LAYERS, OPEN_LAYERS, product, requantized_product
from tests.support.handwritten import any_inputs, compiled, joined, wrong_outputs
from tests.support.side_by_side import recipes_of


@pytest.mark.parametrize(
    ("arch", "layers", "recipe"),
    [
        ("sm_80", LAYERS | OPEN_LAYERS | {"wide stores": requantized_product(70, 64, 128)}, "warp"),
        ("sm_90a", FED_BY_TMA, "warpgroup"),
    ],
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


def test_a_vector_of_4_bit_codes_becomes_floats(cuda_device):
    codes = np.arange(4096) % 16 - 8
    text = "(float[4096] x) => (float[4096] y) { d = DequantizeLinear(w, s)  y = Add(x, d) }"
    model = model_of(text, s=np.float32(0.5), w=codes.astype(ml_dtypes.int4))
    library = doccc.compile(model, target="cuda", arch="sm_90a")

    np.testing.assert_array_equal(library(np.ones(4096, np.float32)), codes / 2 + 1)


def test_products_of_8_bit_floats_are_promoted_at_each_step(cuda_device):
    """Small whole numbers keep a step's sums exact, but the totals have more bits than tensor cores keep."""
    layers = {"weights": (70, 2048, 40), "given transposed": (9, 144, 32, "input", "j, k")}
    texts = {name: product("e4m3", "e4m3", *sizes) for name, sizes in layers.items()}
    program, random = joined(texts), np.random.default_rng(0)

    def whole_numbers(array):
        return random.integers(-1, 9, array.shape).astype(np.float32).astype(array.dtype)

    program.constants.update({name: whole_numbers(array) for name, array in program.constants.items()})
    inputs = [whole_numbers(array) for array in any_inputs(program)]
    library, expected = compiled(program, target="cuda", arch="sm_90a"), run(program, inputs)

    assert set(recipes_of(library)) == {"warpgroup_fp8"}
    assert expected[0].min() > 2**14
    assert not wrong_outputs(program, library(*inputs), expected)
