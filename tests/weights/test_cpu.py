"""The CPU's kernels for packed weights, against the interpreter."""

import numpy as np
import pytest

import doccc
from doccc.ir.interpreter import run
from tests.backend_cpu.support import require_or_emulate, run_on_arm
from tests.quantization.support import model_of
from tests.support.handwritten import compiled, joined
from tests.weights.layers import (
    FLOAT_ROWS,
    INT8_ROWS,
    OTHERS,
    assert_right,
    embedding,
    product,
    signed_inputs,
)
from tests.weights.support import scheduled, stored_bytes


def test_scheduled_layers_keep_their_meaning():
    program = joined(FLOAT_ROWS | INT8_ROWS | OTHERS)
    inputs = signed_inputs(program)
    assert_right(program, run(scheduled(program), inputs), inputs)


@pytest.mark.parametrize(
    ("layer", "bits"),
    [
        (product("u4", range(1, 65), 256, 224, zeros="u4", scales="f16"), 4.75),
        (product("i8", 1, 256, 224, scales="f16"), 8.5),
        (embedding("i4", 224, 256), 4.5),
        (embedding("i4", 224, 256, has_head=True), 4.5),
        (embedding("i8", 224, 256, has_head=True), 8.5),
    ],
    ids=["int4", "int8", "table", "tied int4", "tied int8"],
)
def test_weights_are_stored_once_and_packed(layer, bits):
    stored = stored_bytes(scheduled(joined({"": layer})))
    assert stored <= 1.06 * 224 * 256 * bits / 8


@pytest.mark.parametrize(
    ("arch", "layers"),
    [
        ("x86-64-v4+vnni", FLOAT_ROWS | INT8_ROWS | OTHERS),
        ("x86-64-v3+vnni", INT8_ROWS),
        ("x86-64-v3", FLOAT_ROWS | INT8_ROWS),
    ],
    ids=["avx512-vnni", "avx-vnni", "avx2"],
)
def test_kernels_are_right(arch, layers, monkeypatch):
    require_or_emulate(arch, monkeypatch)
    program = joined(layers)
    library = compiled(program, arch=arch)

    assert "unpacks 4-bit weights" in str(library.report)
    for size in (lambda dim: dim.high, lambda dim: 7, lambda dim: dim.low):
        inputs = signed_inputs(program, size)
        assert_right(program, library(*inputs), inputs)


def test_neon_kernels_are_right_under_emulation(tmp_path):
    program = joined(FLOAT_ROWS | INT8_ROWS)
    inputs = signed_inputs(program)
    outputs = run_on_arm(tmp_path, program, "aarch64+dotprod", inputs, run(program, inputs))
    assert_right(program, outputs, inputs)


def test_a_nan_or_an_infinity_spoils_only_its_own_row():
    program = joined({"": product("i4", 4, 64, 32, int8=True)})
    library, (x,) = compiled(program), signed_inputs(program)
    clean = library(x)
    x[1, 5], x[2, 40] = np.nan, np.inf
    spoiled = library(x)
    np.testing.assert_array_equal(spoiled[[0, 3]], clean[[0, 3]])
    assert not np.isfinite(spoiled[[1, 2]]).any()


def test_weights_that_cannot_stay_packed_leave_a_remark():
    program = joined({"": product("i4", 4, 64, 32, block=4)})
    library, inputs = compiled(program), signed_inputs(program)
    assert "not kept packed: its scales must each serve a multiple of 8" in str(library.report)
    assert_right(program, [library(*inputs)], inputs)


def test_weights_of_another_form_leave_a_remark_too():
    model = model_of(
        """(float[2,32] x) => (float[2,16] y) {
        levels = Cast<to=1>(codes)  scaled = Mul(levels, step)  w = Add(scaled, lowest)
        y = MatMul(x, w) }""",
        codes=np.eye(32, 16, dtype=np.uint8),
        step=(16,),
        lowest=(16,),
    )
    assert "not kept packed: they are not of the form" in str(doccc.compile(model).report)
