"""Files from ONNX Runtime's quantizers give its answers, and run in bytes."""

import re

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

import doccc
from doccc.errors import InputError
from doccc.ir.addressing import stride
from doccc.ir.expr import Apply
from doccc.ir.interpreter import run
from doccc.ir.operations import Op
from doccc.ir.traversal import postorder
from doccc.ir.types import DType
from tests.frontend.support import onnx_runtime
from tests.quantization.support import (
    convolutional,
    error_of,
    model_of,
    optimized,
    products_in,
    quantized_dynamically,
    quantized_statically,
    samples_for,
    transformer,
    types_between_regions,
)

I8, U8 = QuantType.QInt8, QuantType.QUInt8


def assert_answers_alike(program, model, **sizes):
    """A rounding error may flip a code, and so many after it. That is rare, so most samples have none."""
    samples = samples_for(model, count=3, seed=2, **sizes)
    errors = [error_of(run(program, [x])[0], onnx_runtime(model, [x])[0]) for x in samples]
    assert np.median(errors) < 1e-5
    assert max(errors) < 0.02


@pytest.mark.parametrize(
    ("form", "activations", "weights", "per_channel", "extra"),
    [
        (QuantFormat.QDQ, I8, I8, True, {}),
        (QuantFormat.QDQ, U8, U8, True, {}),
        (QuantFormat.QDQ, I8, I8, False, {"ActivationSymmetric": True}),
        (QuantFormat.QDQ, U8, I8, True, {"AddQDQPairToWeight": True, "DedicatedQDQPair": True}),
        (QuantFormat.QOperator, U8, U8, False, {}),
        (QuantFormat.QOperator, I8, I8, True, {}),
    ],
)
def test_a_convolutional_network_stays_in_bytes(tmp_path, form, activations, weights, per_channel, extra):
    options = {"activation_type": activations, "weight_type": weights, "extra_options": extra}
    model = quantized_statically(
        convolutional(), tmp_path, quant_format=form, per_channel=per_channel, **options
    )
    prefers_unsigned = per_channel  # so that each form meets both kinds of target
    program = optimized(model, prefers_unsigned=prefers_unsigned)
    assert_answers_alike(program, model)
    assert products_in(program) == (7, 0)
    stored = {DType.U8} if prefers_unsigned else {DType.U8, DType.I8}
    assert types_between_regions(program, fewest_elements=150) <= stored


def test_products_of_two_activations_run_in_bytes_too(tmp_path):
    model = quantized_statically(transformer(), tmp_path)
    program = optimized(model)
    assert_answers_alike(program, model)
    assert products_in(program)[1] == 0


def test_attention_that_the_quantizer_left_alone_stays_one_kernel(tmp_path):
    model = transformer()
    for node in model.graph.node:
        node.name = node.output[0]
    model = quantized_statically(model, tmp_path, nodes_to_quantize=["q", "k", "v"])
    program = optimized(model)
    assert_answers_alike(program, model)
    assert sum(region.attention is not None for region in program.regions) == 1


@pytest.mark.parametrize("opset", [17, 21])
def test_sixteen_bit_activations_are_stored_so_and_multiplied_as_floats(tmp_path, opset):
    source = convolutional()
    source.opset_import[0].version = opset
    options = {"activation_type": QuantType.QUInt16, "extra_options": {"UseQDQContribOps": opset < 21}}
    model = quantized_statically(source, tmp_path, **options)
    (x,) = samples_for(model, count=1)
    assert error_of(run(optimized(model), [x])[0], onnx_runtime(model, [x])[0]) < 1e-4


@pytest.mark.parametrize("network", [convolutional, transformer])
@pytest.mark.parametrize(("weights", "per_channel"), [(U8, False), (I8, True)])
def test_dynamic_quantization(tmp_path, network, weights, per_channel):
    model = quantized_dynamically(network(), tmp_path, weight_type=weights, per_channel=per_channel)
    program = optimized(model)
    assert_answers_alike(program, model)
    assert products_in(program)[1] == (2 if network is transformer else 0)  # which are its attention


def test_dynamic_quantization_at_open_sizes(tmp_path):
    model = quantized_dynamically(transformer("n"), tmp_path, extra_options={"MatMulConstBOnly": False})
    program = optimized(model, dims={"n": (1, 40)})
    for rows in (1, 7, 40):
        assert_answers_alike(program, model, n=rows)


def test_a_quantized_image_stays_in_planes(tmp_path):
    """Its taps then fill the dot products, which three channels do not."""
    program = optimized(quantized_statically(convolutional(), tmp_path))
    stem = next(region.contraction for region in program.regions if region.contraction)
    assert [axis.extent for axis in stem.depth] == [3, 3, 3]
    assert [stride(stem.left.address, axis) for axis in stem.depth] == [13 * 11, 11, 1]


@pytest.mark.parametrize(("depth", "is_joined"), [(16, True), (400, False)])
def test_only_a_small_correction_for_a_zero_point_joins_the_bias(depth, is_joined):
    """Weights of one sign make it grow with the depth, until its rounding would show in sums near zero."""
    model = model_of(
        f"""(uint8[4,{depth}] x) => (float[4,40] y) {{
        a = DequantizeLinear(x, step, zero)  b = DequantizeLinear(w, step)
        p = MatMul(a, b)  y = Add(p, bias) }}""",
        step=np.float32(0.03),
        zero=np.uint8(130),
        w=np.random.default_rng(0).integers(60, 128, (depth, 40), np.int8),
        bias=(40,),
    )
    program, x = optimized(model), np.full((4, depth), 130, np.uint8)
    operations = {node.op for node in postorder(program.nests[-1].value) if isinstance(node, Apply)}

    assert (Op.SUB not in operations) is is_joined
    np.testing.assert_allclose(run(program, [x])[0], onnx_runtime(model, [x])[0], atol=0.25 * 0.03**2)


def test_a_file_in_halves_runs_in_bytes(tmp_path):
    source = convolutional()
    for tensor in source.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    for port in (*source.graph.input, *source.graph.output):
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    samples = [x.astype(np.float16) for x in samples_for(source)]
    model = quantized_statically(source, tmp_path, samples)
    program = optimized(model)
    assert products_in(program) == (7, 0)
    assert max(error_of(run(program, [x])[0], onnx_runtime(model, [x])[0]) for x in samples) < 0.02


@pytest.mark.parametrize(("opset", "code"), [(21, 99), (23, 100)])
def test_halves_are_divided_in_float32_until_the_opset_says_otherwise(opset, code):
    """The quotient is 99.48, whose nearest half is a tie."""
    model = model_of(
        "(float16[1] x) => (uint8[1] y) { y = QuantizeLinear(x, step) }", opset, step=np.float16(0.1)
    )
    assert run(optimized(model), [np.float16([9.945])])[0].item() == code


@pytest.mark.parametrize(("block", "shape", "wanted"), [(0, (5,), "[8]"), (4, (4, 5), "[2, 5]")])
def test_scales_of_another_shape_are_refused(block, shape, wanted):
    text = f"(int8[8,5] x) => (float[8,5] y) {{ y = DequantizeLinear<axis=0, block_size={block}>(x, s) }}"
    with pytest.raises(InputError, match=re.escape(f"need the shape {wanted}, not {list(shape)}")):
        optimized(model_of(text, s=shape))


@pytest.mark.parametrize("codes", [I8, U8])
def test_weights_that_are_quantized_again_stay_codes_and_a_tied_table_is_stored_once(tmp_path, target, codes):
    """The quantizer transposes the dequantized table, and quantizes it again."""
    source = model_of(
        """(int64[3] x) => (float[3,8200] y) {
        rows = Gather(table, x)  t = Tanh(rows)  head = Transpose(table)  y = MatMul(t, head) }""",
        table=(8200, 128),
    )
    x = np.array([0, 77, 8199])
    model = quantized_statically(source, tmp_path, [x], activation_type=codes)
    library = doccc.compile(model, target=target)
    assert error_of(library(x), onnx_runtime(model, [x])[0]) < 1e-3
    assert library.path.stat().st_size < 1.3 * model.ByteSize()


def test_a_table_of_16_bit_codes_stays_so(tmp_path):
    source = model_of(
        "(int64[3] x) => (float[3,8] y) { rows = Gather(t, x)  y = MatMul(rows, w) }", t=(900, 16), w=(16, 8)
    )
    x = np.array([0, 77, 899])
    model = quantized_statically(source, tmp_path, [x], activation_type=QuantType.QUInt16)
    program = optimized(model)
    assert error_of(run(program, [x])[0], onnx_runtime(model, [x])[0]) < 1e-4
    assert sum(array.nbytes for array in program.constants.values()) < model.ByteSize()
