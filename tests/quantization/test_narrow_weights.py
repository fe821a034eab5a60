"""Weights of four bits that meet bytes stay in four bits, and their sums stay exact."""

import ml_dtypes
import numpy as np
import pytest
from onnxruntime.quantization import QuantType

import doccc
from doccc.backends import backend_for
from doccc.ir.interpreter import run
from doccc.ir.verifier import verify
from doccc.options import Options
from doccc.schedule.narrow_weights import narrow_weights
from doccc.schedule.packing import pack_constants
from tests.frontend.support import imported, onnx_runtime
from tests.quantization.support import error_of, model_of, quantized_statically, samples_for
from tests.support.byte_layers import convolution, product
from tests.support.handwritten import any_inputs, joined, wrong_outputs
from tests.support.planning import plan_for

LAYERS = {
    "open rows, and a partial panel": product("u8", "i8", range(1, 41), 251, 250),
    "a depth of several chunks": product("i8", "u8", 5, 9000, 64),
    "filters": convolution("u8", "i8", 8, 64, 64, 3, zero=0),
}


def narrowed(program, target, arch):
    """The scheduled program, and the share of its constants' bytes that is left."""
    options = Options(target, archs=(arch,))
    plan = plan_for(program, options)
    result = narrow_weights(plan, *backend_for(options).architectures)
    verify(result.program)
    programs = (plan.program, pack_constants(result).program)
    before, after = (sum(array.nbytes for array in each.constants.values()) for each in programs)
    return programs[1], after / before


@pytest.mark.parametrize(
    ("target", "arch"), [("cpu", "x86-64-v3"), ("cpu", "x86-64-v4+vnni"), ("cuda", "sm_80")]
)
def test_scheduled_layers_are_exact(target, arch):
    program = joined(LAYERS)
    for name in (name for name in program.constants if name.startswith("w_")):
        weights = program.constants[name]
        program.constants[name] = weights >> 4
    (scheduled, share), inputs = narrowed(program, target, arch), any_inputs(program)

    assert share < 0.52
    assert not wrong_outputs(program, run(scheduled, inputs), run(program, inputs))


@pytest.mark.parametrize(("levels", "is_halved"), [(16, True), (17, False)])
def test_only_sixteen_levels_fit(levels, is_halved):
    program = joined({"": product("u8", "i8", 3, 128, 192)})
    program.constants["w_0"] = np.int8(np.arange(128 * 192) % levels - 5).reshape(128, 192)
    assert narrowed(program, "cpu", "x86-64-v3")[1] == (0.5 if is_halved else 1)


def test_codes_with_a_zero_point_for_each_channel_fit_beside_their_padding():
    random = np.random.default_rng(0)
    model = model_of(
        """(uint8[3,255] x) => (y) { a = DequantizeLinear(x, s)
        b = DequantizeLinear<axis=0>(w, ws, wz)  y = Gemm<transB=1>(a, b) }""",
        s=np.float32(0.05),
        w=random.integers(0, 16, (99, 255)).astype(ml_dtypes.uint4),
        ws=np.float32(random.uniform(0.1, 1, 99)),
        wz=random.integers(0, 16, 99).astype(ml_dtypes.uint4),
    )
    (scheduled, share), x = narrowed(imported(model), "cpu", "x86-64-v3"), random.integers(0, 256, (3, 255))

    assert share < 0.55
    assert error_of(run(scheduled, [np.uint8(x)])[0], onnx_runtime(model, [np.uint8(x)])[0]) < 1e-6


def test_a_library_is_about_as_large_as_its_file(tmp_path, target):
    source = model_of(
        """(float[1,64,6,6] x) => (float[1,8000] y) {
        c = Conv<pads=[1,1,1,1]>(x, w0)  r = Relu(c)  g = GlobalAveragePool(r)  f = Flatten(g)
        y = MatMul(f, w1) }""",
        w0=(256, 64, 3, 3),
        w1=(256, 8000),
    )
    model = quantized_statically(source, tmp_path, weight_type=QuantType.QInt4)
    library, (x,) = doccc.compile(model, target=target), samples_for(model, count=1)

    assert error_of(library(x), onnx_runtime(model, [x])[0]) < 1e-5
    assert library.path.stat().st_size < 1.3 * model.ByteSize()
