"""Small models whose nodes have names, and ways to ask what became of them."""

import numpy as np
import onnx
import onnxruntime

from doccc.directives.reading import read_directives
from doccc.frontend import import_model
from doccc.options import ImportOptions, Options
from tests.support.accuracy import error_between
from tests.support.planning import canonical, plan_for


def named_model(signature, nodes, **weights):
    """Each node is named after its first result. A weight is a shape, or else its values."""
    text = f'<ir_version: 10, opset_import: ["": 20]> model {signature} {{ {nodes} }}'
    model = onnx.parser.parse_model(text)
    for node in model.graph.node:
        node.name = node.output[0]
    for seed, (name, given) in enumerate(weights.items()):
        array = drawn(given, seed) / 4 if isinstance(given, tuple) else np.asarray(given)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def drawn(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def layers(batch=7, length=5):
    """Three regions: `first` with `squashed`, `second` with `norm`, and `third` with `y`."""
    return named_model(
        f"(float[{batch}, {length}, 32] x) => (float[{batch}, {length}, 24] y)",
        """first = MatMul(x, a) squashed = Tanh(first) second = MatMul(squashed, b)
        norm = LayerNormalization(second, scale) third = MatMul(norm, c) y = Sigmoid(third)""",
        a=(32, 64),
        b=(64, 64),
        c=(64, 24),
        scale=(64,),
    )


def error_of(outputs, model, *inputs):
    """The largest, against ONNX Runtime."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    answers = session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})
    pairs = zip(outputs if isinstance(outputs, tuple | list) else [outputs], answers, strict=True)
    return max(error_between(y, answer) for y, answer in pairs)


def directed(*entries):
    return {"region": list(entries)}


def planned(model, *entries, target="cpu", arch=None, precision=None, dims=None, scheduled=True):
    """The plan for one architecture, or else the canonical program, with no compiler run."""
    archs = (arch or {"cpu": "x86-64-v4", "cuda": "sm_90a"}[target],)
    directives = read_directives(directed(*entries))
    options = Options(target, precision, archs, ImportOptions(dims or {}), directives=directives)
    imported = import_model(model, None, options.importing)
    return plan_for(imported, options) if scheduled else canonical(imported, options)
