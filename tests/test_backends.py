"""doccc behind ONNX's backend interface."""

import numpy as np
import onnx
import pytest

import doccc
from tests.frontend.support import parse

X = np.arange(-3, 3, dtype=np.float32)


def test_a_shape_that_is_an_input_is_followed_from_call_to_call():
    graph = "(float[n] x, int64[2] shape) => (float[a,b] y) { r = Relu(x)  y = Reshape(r, shape) }"
    prepared = doccc.onnx_backend.prepare(parse(graph))
    for x, shape in ((X, [2, 3]), (X, [3, 2]), (X[:4], [2, 2]), (-X, [2, 3])):
        np.testing.assert_array_equal(prepared.run([x, np.array(shape)])["y"], x.clip(0).reshape(shape))
    with pytest.raises(doccc.InputError, match="has the inputs"):
        prepared.run({"x": X})


def test_one_node_runs_alone():
    (y,) = doccc.onnx_backend.run_node(onnx.helper.make_node("Mul", ["a", "a"], ["y"]), [X, X])
    np.testing.assert_array_equal(y, X * X)
    assert doccc.onnx_backend.supports_device("CPU")
    assert not doccc.onnx_backend.supports_device("TPU")


def test_a_model_is_refused_when_it_is_prepared():
    with pytest.raises(doccc.InputError, match="MaxRoiPool"):
        doccc.onnx_backend.prepare(parse("(float[2] x) => (float[2] y) { y = MaxRoiPool(x, x) }"))
