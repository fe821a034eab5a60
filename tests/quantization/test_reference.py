"""The reference of `doccc check` sums bytes exactly, on every CPU."""

import numpy as np
import onnx
import pytest

from doccc.check.frameworks import run_reference
from tests.quantization.support import model_of

BRANCH = "() => (int32[2,3] {0}) {{ {0} = MatMulInteger(x, w) }}"


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize(
    ("body", "zero"),
    [
        ("y = MatMulInteger(x, w)", 0),
        ('y = MatMulInteger(x, w, "", zero)', -3),
        (f"y = If(yes) <then_branch = a {BRANCH.format('a')}, else_branch = b {BRANCH.format('b')}>", 0),
    ],
)
def test_the_largest_products_do_not_saturate(tmp_path, body, zero, is_external):
    x, w = np.full((2, 512), 255, np.uint8), np.tile(np.int8([127, -128, 5]), (512, 1))
    text = f"(uint8[2,512] x) => (int32[2,3] y) {{ {body} }}"
    model = model_of(text, w=w, zero=np.int8(zero), yes=np.bool_(True))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=is_external)
    (y,) = run_reference(tmp_path / "model.onnx", [x]).outputs
    np.testing.assert_array_equal(y, x.astype(np.int32) @ (w.astype(np.int32) - zero))


def test_signed_activations_keep_signed_weights(tmp_path):
    x, w = np.full((2, 8), -128, np.int8), np.full((8, 3), 127, np.int8)
    model = model_of("(int8[2,8] x) => (int32[2,3] y) { y = MatMulInteger(x, w) }", w=w)
    onnx.save(model, tmp_path / "model.onnx")
    (y,) = run_reference(tmp_path / "model.onnx", [x]).outputs
    np.testing.assert_array_equal(y, np.full((2, 3), -128 * 127 * 8))
