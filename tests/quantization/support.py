"""Small float networks, and what ONNX Runtime's own quantizers make of them."""

import numpy as np
import onnx
from onnxruntime import quantization

from doccc.ir.expr import Space
from doccc.ir.operations import Op
from doccc.ir.traversal import axes_in
from doccc.ir.types import DType
from doccc.ir.verifier import verify
from doccc.passes.pipeline import optimize
from tests.frontend.support import imported, parse
from tests.passes.models import Limits


def model_of(text, opset=21, **weights):
    """`weights` gives each constant as an array, or as the shape of a float one to draw."""
    model = parse(text, opset, domain="com.microsoft")
    random = np.random.default_rng(0)
    for name, given in weights.items():
        if isinstance(given, tuple):
            fan_in = max(np.prod(given) / max(given[0], given[-1]), 4)
            given = (random.standard_normal(given) / np.sqrt(fan_in)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(given), name))
    return model


def convolutional():
    """Padding, strides, a depthwise layer, pools, a residual, a concatenation and a classifier."""
    return model_of(
        """(float[1,3,13,11] x) => (float[1,7] y) {
        a = Conv<pads=[1,1,1,1]>(x, w0, b0)  r = Relu(a)
        p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)
        d = Conv<pads=[1,1,1,1], group=12>(p, w1)  e = Conv(d, w2, b2)  short = Conv(p, w3)
        sum = Add(e, short)  s = Relu(sum)  t = Conv<pads=[1,1,1,1], group=2>(s, w4)
        both = Concat<axis=1>(s, t)  u = Conv<strides=[2,2]>(both, w5)
        g = GlobalAveragePool(u)  f = Flatten(g)  y = Gemm<transB=1>(f, w6, b6) }""",
        w0=(12, 3, 3, 3),
        b0=(12,),
        w1=(12, 1, 3, 3),
        w2=(10, 12, 1, 1),
        b2=(10,),
        w3=(10, 12, 1, 1),
        w4=(6, 5, 3, 3),
        w5=(9, 16, 2, 2),
        w6=(7, 9),
        b6=(7,),
    )


def transformer(rows=9):
    return model_of(
        f"""(float[2,{rows},16] x) => (float[2,{rows},16] y) {{
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  turned = Transpose<perm=[0,2,1]>(k)
        scores = MatMul(q, turned)  p = Softmax(scores)  mixed = MatMul(p, v)  sum = Add(mixed, x)
        n = LayerNormalization(sum, gain)  up = MatMul(n, w1)  shifted = Add(up, b1)  gate = Sigmoid(shifted)
        h = Mul(shifted, gate)  y = MatMul(h, w2) }}""",
        **dict.fromkeys(("wq", "wk", "wv"), (16, 16)),
        gain=np.ones(16, np.float32),
        w1=(16, 37),
        b1=(37,),
        w2=(37, 16),
    )


def samples_for(model, count=4, seed=1, **sizes):
    random, (port,) = np.random.default_rng(seed), model.graph.input
    shape = [sizes.get(d.dim_param, d.dim_value) for d in port.type.tensor_type.shape.dim]
    return [random.standard_normal(shape).astype(np.float32) for _ in range(count)]


def quantized_statically(model, folder, samples=None, **options):
    class Samples(quantization.CalibrationDataReader):
        feeds = iter({"x": x} for x in samples or samples_for(model))

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(model, folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "static.onnx", Samples(), **options)
    return onnx.load(folder / "static.onnx")


def quantized_dynamically(model, folder, **options):
    onnx.save(model, folder / "float.onnx")
    quantization.quantize_dynamic(folder / "float.onnx", folder / "dynamic.onnx", **options)
    return onnx.load(folder / "dynamic.onnx")


def optimized(model, examples=None, prefers_unsigned=True, **options):
    program = imported(model, examples, **options)
    program = optimize(program, Limits(prefers_unsigned=prefers_unsigned), DType.F32)
    verify(program)
    return program


def products_in(program):
    """How many contractions and filters multiply integers, and how many multiply floats."""
    terms = [nest.value for nest in program.nests if nest.combiner and getattr(nest.value, "op", 0) is Op.MUL]
    terms = [
        term
        for term in terms
        if term.operands[0] is not term.operands[1] and all(map(axes_in, term.operands))
    ]
    in_integers = sum(term.dtype.is_integer for term in terms)
    return in_integers, len(terms) - in_integers


def types_between_regions(program, fewest_elements=64):
    ports = program.signature.storages
    buffers = (buffer for region in program.regions for buffer in region.outputs if buffer.name not in ports)
    return {b.dtype for b in buffers if b.space is Space.GLOBAL and b.size >= fewest_elements}


def error_of(result, wanted):
    return np.linalg.norm(result.astype(np.float64) - wanted) / np.linalg.norm(wanted)
