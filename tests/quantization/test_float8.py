"""The 8-bit floats: their conversions in compiled code, and the products of files that use them."""

import numpy as np
from onnxruntime.quantization import CalibrationMethod, QuantType

import doccc
from doccc.ir.interpreter import run
from doccc.ir.types import DType
from tests.frontend.support import imported
from tests.quantization.support import (
    error_of,
    model_of,
    optimized,
    quantized_statically,
    samples_for,
    transformer,
)


def test_conversions_are_exact_at_every_code_and_every_tie(target):
    codes = [np.arange(256, dtype=np.uint8).view(dtype.numpy) for dtype in (DType.E4M3, DType.E5M2)]
    levels = [np.unique(each.astype(np.float32)) for each in codes]
    ties = np.concatenate([each[1:] / 2 + each[:-1] / 2 for each in levels] + [[464, 61440, 1e30, 1e-42]])
    x = np.float32(ties)
    x = np.concatenate([x, np.nextafter(x, np.float32(0)), np.nextafter(x, 2 * x), *levels])
    model = model_of(
        f"""(float[{len(x)}] x, float8e4m3fn[256] p, float8e5m2[256] q) => (a, b, c, d, e, f, g) {{
        a = Cast<to=17>(x)  b = Cast<to=19, saturate=0>(x)  c = Cast<to=1>(p)  d = Cast<to=1>(q)
        unsaturated = Cast<to=17, saturate=0>(x)  e = Cast<to=1>(unsaturated)
        saturated = Cast<to=19>(x)  f = Cast<to=1>(saturated)  g = Cast<to=19>(p) }}"""
    )
    e4m3, e5m2 = (each.dtype for each in codes)
    with np.errstate(all="ignore"):
        wanted = [x.clip(-448, 448).astype(e4m3), x.astype(e5m2), *codes, x.astype(e4m3)]
        wanted += [x.clip(-57344, 57344).astype(e5m2), codes[0].astype(np.float32).astype(e5m2)]
    for result, exact in zip(doccc.compile(model, target=target)(x, *codes), wanted, strict=True):
        np.testing.assert_array_equal(result.astype(np.float32), exact.astype(np.float32))


def test_a_file_in_fp8_multiplies_its_codes(tmp_path):
    fp8 = {"activation_type": QuantType.QFLOAT8E4M3FN, "weight_type": QuantType.QFLOAT8E4M3FN}
    options = {"calibrate_method": CalibrationMethod.Distribution, "op_types_to_quantize": ["MatMul"]}
    model = quantized_statically(transformer(), tmp_path, **fp8, **options)
    program, as_written = optimized(model), imported(model)
    products = [region.nests[0] for region in program.regions if region.contraction]
    assert [{read.buffer.dtype for read in nest.reads} for nest in products] == [{DType.E4M3}] * 7

    errors = [error_of(run(program, [x])[0], run(as_written, [x])[0]) for x in samples_for(model, count=3)]
    assert np.median(errors) < 1e-5
