"""Runs a model through a front end and the interpreter, and through its own framework."""

import copy

import numpy as np
import onnx
import onnxruntime

from doccc.check.unsigned_weights import make_weights_unsigned
from doccc.frontend import import_model
from doccc.ir.interpreter import run
from doccc.ir.phases import Phase
from doccc.ir.verifier import verify, verify_phase
from doccc.options import ImportOptions


def parse(graph, opset=21, functions="", domain="local"):
    imports = f'["" : {opset}, "{domain}" : 1]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> case {graph} {functions}")


def imported(model, examples=None, **options):
    program = import_model(model, examples, ImportOptions(**options))
    verify(program)
    verify_phase(program, Phase.IMPORTED)
    return program


def onnx_runtime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    model = copy.deepcopy(model)
    make_weights_unsigned(model.graph)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {v.name: x for v, x in zip(session.get_inputs(), inputs, strict=True)})


def draw(model, **sizes):
    """Seeded inputs for an ONNX model, at the given sizes of its named dimensions."""
    generator = np.random.default_rng(0)
    types = [value.type.tensor_type for value in model.graph.input]
    return [
        np.asarray(
            3 * generator.standard_normal([sizes.get(d.dim_param, d.dim_value) for d in t.shape.dim]),
        ).astype(onnx.helper.tensor_dtype_to_np_dtype(t.elem_type))
        for t in types
    ]


def assert_same(results, expected):
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        tolerance = 2e-5 if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(
            result, wanted, tolerance, tolerance, strict=True, err_msg=f"output {number}"
        )


def assert_matches_onnx_runtime(model, inputs=None):
    inputs = draw(model) if inputs is None else inputs
    assert_same(run(imported(model), inputs), onnx_runtime(model, inputs))
