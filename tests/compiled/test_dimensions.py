"""One library serves every size in its ranges."""

import numpy as np
import pytest

import doccc
from tests.frontend.support import draw, onnx_runtime
from tests.passes.models import model_of
from tests.support.accuracy import error_between


def assert_serves(library, model, **sizes):
    inputs = [x / 3 for x in draw(model, **sizes)]
    outputs = library.run({port.name: x for port, x in zip(library.inputs, inputs, strict=True)})
    for result, wanted in zip(outputs.values(), onnx_runtime(model, inputs), strict=True):
        assert result.shape == wanted.shape
        assert error_between(result, wanted) <= 1e-4, sizes


def test_batch_height_and_width(target):
    model = model_of(
        """(float[n,3,h,w] x) => (y, z) {
        a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, first)  b = Relu(a)  c = Conv<pads=[1,1,1,1]>(b, second)
        d = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)
        e = Conv<group=16, pads=[1,1,1,1]>(d, each)  z = GlobalAveragePool(e)
        s = Shape(b)  f = Resize<mode="linear">(e, , , s)  y = Add(f, b) }""",
        first=(16, 3, 3, 3),
        second=(16, 16, 3, 3),
        each=(16, 1, 3, 3),
    )
    library = doccc.compile(
        model, target=target, precision="fp32", dims={"n": (0, 3), "h": (1, 40), "w": (2, 40)}
    )
    for n, h, w in [(1, 1, 2), (2, 13, 18), (3, 40, 40), (1, 32, 7)]:
        assert_serves(library, model, n=n, h=h, w=w)
    assert [y.shape for y in library(np.zeros((0, 3, 8, 8), np.float32))] == [(0, 16, 4, 4), (0, 16, 1, 1)]
    with pytest.raises(doccc.InputError, match=r"built for h in 1\.\.40"):
        library(np.zeros((1, 3, 41, 8), np.float32))


def test_attention_over_a_cache_that_may_be_empty(target):
    model = model_of(
        """(float[n,new,32] x, float[n,2,past,16] keys, float[n,2,past,16] values,
        float[n,1,1,"past + new"] mask) => (y, k, v) <float s = {0.01}> {
        l = LayerNormalization(x, gain)  p = MatMul(l, w)  r = Reshape(p, heads)
        q = Transpose<perm=[0,2,1,3]>(r)  k = Concat<axis=2>(keys, q)  u = Tanh(q)
        v = Concat<axis=2>(values, u)  t = Transpose<perm=[0,1,3,2]>(k)
        a = MatMul(q, t)  b = Mul(a, s)  c = Add(b, mask)  d = Softmax<axis=-1>(c)  y = MatMul(d, v) }""",
        gain=(32,),
        w=(32, 32),
        heads=[0, 0, 2, 16],
    )
    dims = {"n": (1, 3), "new": (1, 70), "past": (0, 200)}
    library = doccc.compile(model, target=target, precision="fp32", dims=dims)
    for n, new, past in [(1, 5, 0), (2, 1, 5), (1, 70, 200), (3, 17, 64)]:
        assert_serves(library, model, n=n, new=new, past=past, **{"past + new": past + new})
    with pytest.raises(doccc.InputError, match=r"'mask' has shape \(1, 1, 1, 6\), but .* is 5"):
        library(*draw(model, n=1, new=2, past=3, **{"past + new": 6}))


def test_a_dimension_that_only_a_formula_names_is_solved_for():
    model = model_of('(float["2 * half + 1"] x) => (y) { y = Softmax(x) }')
    library = doccc.compile(model, dims={"half": (0, 9)})
    assert_serves(library, model, **{"2 * half + 1": 7})
    with pytest.raises(doccc.InputError, match="is never 8 for half"):
        library(np.zeros(8, np.float32))


def test_the_workspace_follows_the_sizes_that_are_called(target):
    """At the largest sizes it would take terabytes. Its buffers grow at different rates, or not at all."""
    model = model_of(
        """(float[n,m,16] x) => (y) <int64[1] second = {1}> {
        a = MatMul(x, wide)  b = Tanh(a)  c = ReduceMean<keepdims=0>(b, second)
        d = MatMul(c, narrow)  e = MatMul(b, narrow)  f = Unsqueeze(d, second)  y = Add(e, f) }""",
        wide=(16, 512),
        narrow=(512, 16),
    )
    library = doccc.compile(model, target=target, dims={"n": (1, 1 << 15), "m": (1, 1 << 15)})
    assert library.report["workspace_bytes"] > 1 << 40
    for n, m in [(1, 3), (9, 1), (2, 70), (1, 3), (2, 71)]:
        assert_serves(library, model, n=n, m=m)
