"""Three layers and a table look-up, over small integers that tensor cores multiply exactly."""

import numpy as np
import onnx

import doccc

WIDTH, ENTRIES, LARGEST_BATCH = 64, 5, 200
DIMS = {"batch": (0, LARGEST_BATCH)}

_random = np.random.default_rng(0)
_WEIGHTS = {
    name: _random.choice(np.float32([-1, 0, 1]), (WIDTH, WIDTH), p=[0.05, 0.9, 0.05])
    for name in ("u", "v", "w")
}
_TABLE = np.arange(ENTRIES, dtype=np.float32) * 10
_TEXT = f"""<ir_version: 10, opset_import: ["": 20]>
    layers (float[batch, {WIDTH}] x, int64[batch] at) => (float[batch, {WIDTH}] y, float[batch] picked) {{
        a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) d = Relu(c) y = MatMul(d, w)
        picked = Gather(table, at)
    }}"""


def layers_model():
    model = onnx.parser.parse_model(_TEXT)
    constants = _WEIGHTS | {"table": _TABLE}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in constants.items())
    return model


def compile_layers(output, **options):
    doccc.compile(layers_model(), output=output, dims=DIMS, **options).close()
    return output


def layer_inputs(batch=70, seed=0):
    random = np.random.default_rng(seed)
    return random.integers(-2, 3, (batch, WIDTH)).astype(np.float32), random.integers(0, ENTRIES, batch)


def layer_outputs(x, at):
    u, v, w = _WEIGHTS.values()
    return np.maximum(np.maximum(x @ u, 0) @ v, 0) @ w, _TABLE[at]


def check_layers(outputs, x, at):
    for actual, expected in zip(outputs, layer_outputs(x, at), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
