"""Small ONNX models from text, and the mid-end's result for them."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime

from doccc.frontend import import_model
from doccc.ir.interpreter import run
from doccc.ir.types import DType
from doccc.ir.verifier import verify
from doccc.options import ImportOptions
from doccc.passes.pipeline import optimize
from tests.support.programs import assert_close, inputs_for


@dataclass(frozen=True)
class Limits:
    """A target for fusion to ask, with no back end behind it."""

    widest_row: int = 1024
    has_attention: bool = True
    skips_unread: bool = True
    fuses_crops: bool = False
    runs_recurrences: bool = False
    prefers_unsigned: bool = True
    rounds_rows: bool = False
    stacks_vectors: bool = False
    launch_cost: int = 1 << 13

    def holds_rows(self, anchor, width):
        return width <= self.widest_row

    def fuses_attention(self, attention):
        return self.has_attention


def model_of(text, **weights):
    """`weights` gives a shape for each float constant to draw, or a list of integers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> model {text}')
    random = np.random.default_rng(0)
    for name, given in weights.items():
        array = (
            np.array(given) if isinstance(given, list) else random.uniform(0.1, 1, given).astype(np.float32)
        )
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def optimized(model, multiply=DType.F32, tolerance=1e-5, dims=None, **limits):
    """The model's regions, checked against ONNX Runtime at the smallest and the largest sizes."""
    program = optimize(import_model(model, None, ImportOptions(dims or {})), Limits(**limits), multiply)
    verify(program)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    for end in (0, 1) if dims else (0,):
        inputs = inputs_for(program, {name: sizes[end] for name, sizes in (dims or {}).items()})
        feeds = {port.name: array for port, array in zip(program.signature.inputs, inputs, strict=True)}
        for actual, expected in zip(run(program, inputs), session.run(None, feeds), strict=True):
            assert_close(actual, expected, tolerance)
    return program
