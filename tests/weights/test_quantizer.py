"""`--weights`, its keyword and its directive."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import doccc
from doccc.directives.matching import Directives
from doccc.directives.reading import read_directives
from doccc.errors import InputError
from doccc.ir.accuracy import error_of
from doccc.ir.interpreter import run
from doccc.ir.types import DType
from doccc.passes.pipeline import optimize
from doccc.passes.precision import precision_of, weights_of
from doccc.passes.quantizer import Quantizer
from doccc.passes.weights.blocks import quantize_blocks
from tests.frontend.support import draw, imported, parse
from tests.passes.models import Limits
from tests.weights.support import instructions_of, scheduled, stored_bytes

WORDS, WIDTH = 1024, 96
IDS = np.array([3, 0, 1023, 500, 77])


def with_weights(graph, **shapes):
    model, random = parse(graph), np.random.default_rng(0)
    for name, shape in shapes.items():
        array = random.standard_normal(shape) / np.sqrt(shape[-1])
        model.graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def language_model():
    """Its head is tied to its table."""
    graph = f"""(int64[5] ids) => (float[5, {WORDS}] head) {{
        embed = Gather(table, ids)  first = MatMul(embed, w0)  a = Tanh(first)
        second = MatMul(a, w1)  b = Tanh(second)
        scaled = Mul(b, gain)  head = Gemm<transB=1>(scaled, table) }}"""
    return with_weights(graph, table=(WORDS, WIDTH), w0=(WIDTH, WIDTH), w1=(WIDTH, WIDTH), gain=(WIDTH,))


def optimized(model, weights, entries=(), precision=None):
    directives = Directives(read_directives({"region": list(entries)}))
    options = {"directives": directives, "quantizer": Quantizer(precision), "weights": weights}
    return optimize(imported(model), Limits(rounds_rows=True), None, **options)


def weights_in(program):
    return [weights for region in program.regions if (weights := weights_of(region))]


def dequantized(weights, dtype):
    codes, scales = quantize_blocks(weights, dtype)
    return codes.astype(np.float64) * np.repeat(scales.astype(np.float64), 32, -1)[..., : weights.shape[-1]]


@pytest.mark.parametrize(("dtype", "aim"), [(DType.I4, -8), (DType.I8, -127)])
def test_searched_scales_fit_the_large_weights_better_than_plain_ones(dtype, aim):
    weights = np.random.default_rng(0).standard_t(6, (500, 32)).astype(np.float32)
    steps = np.take_along_axis(weights, np.abs(weights).argmax(1)[:, None], 1) / aim
    plain = np.clip(np.rint(weights / steps), dtype.lowest, dtype.highest) * steps
    searched = dequantized(weights, dtype)
    assert np.linalg.norm(searched - weights) < 1.02 * np.linalg.norm(plain - weights)
    if dtype is DType.I4:
        assert np.linalg.norm((searched - weights) * weights) < 0.95 * np.linalg.norm(
            (plain - weights) * weights
        )


def test_blocks_of_any_size_keep_their_relative_error():
    weights = np.random.default_rng(0).uniform(-1, 1, (4, 45)) * np.array([[0], [1e-30], [1], [3e38]])
    errors = np.abs(dequantized(weights.astype(np.float32), DType.I8) - weights)
    assert (errors <= np.abs(weights).max(1, keepdims=True) / 100).all()


@pytest.mark.parametrize(("weights", "bits", "error"), [("int8", [8, 8, 8], 0.02), ("int4", [4, 4, 8], 0.15)])
def test_a_language_model_keeps_its_head_wide_and_its_tied_weights_once(weights, bits, error):
    before = imported(language_model())
    after = scheduled(before, weights=weights)

    assert [instruction.right.bits for instruction in instructions_of(after)] == bits
    assert stored_bytes(after) < 1.1 * WIDTH * (WORDS + 2 * WIDTH * bits[0] / 8)
    assert error / 10 < error_of(*run(after, [IDS]), *run(before, [IDS])) < error


def test_a_head_after_a_loop_stays_wide_and_check_lists_it(cli):
    graph = f"""(int64[5, 1] ids) => (float[5, 1, 1, 128] head) {{
        embed = Gather(table, ids)  first = MatMul(embed, w0)  a = Tanh(first)
        states = RNN<hidden_size={WIDTH}>(a, w, r)  head = MatMul(states, w1) }}"""
    square = (1, WIDTH, WIDTH)
    model = with_weights(graph, table=(WORDS, WIDTH), w0=square[1:], w=square, r=square, w1=(WIDTH, 128))
    onnx.save(model, "model.onnx")
    assert cli("compile", "model.onnx", "--weights", "int4").status == 0
    weights = [region["weights"] for region in doccc.load("model.so").report["regions"]]

    assert list(filter(None, weights)) == ["int4"] * 4 + ["int8"]
    assert cli("check", "model.so", "model.onnx").out.split()[-1] == "head"


def test_directives_choose_each_regions_weights():
    entries = [{"match": "a", "weights": "float"}, {"match": "head", "weights": "int4"}]
    assert weights_in(optimized(language_model(), "int8", entries)) == ["int4", "fp32", "int8", "int4"]
    entries = [{"match": "second", "weights": "int4"}]
    assert weights_in(optimized(language_model(), None, entries)) == ["fp32", "fp32", "int4", "fp32"]


def test_fp32_keeps_the_rows_in_floating_point():
    def precisions(**options):
        regions = optimized(language_model(), "int4", **options).regions
        return [precision_of(region) for region in regions if region.contraction]

    assert precisions() == ["int8"] * 3
    assert precisions(precision="fp32") == ["fp32"] * 3
    assert precisions(entries=[{"match": "second", "precision": "fp32"}]) == ["int8", "fp32", "int8"]


def test_a_convolution_has_its_blocks_along_its_channels():
    graph = "(float[1, 64, 5, 5] x) => (y) { y = Conv<pads=[1, 1, 1, 1]>(x, w) }"
    model = with_weights(graph, w=(32, 64, 3, 3))
    before, inputs = imported(model), draw(model)
    after = scheduled(before, weights="int8")
    assert stored_bytes(after) < 1.1 * 32 * 64 * 9
    assert error_of(*run(after, inputs), *run(before, inputs)) < 0.02


def test_siblings_of_one_type_are_merged_and_stay_quantized():
    graph = """(float[5, 96] x) => (y) {
        q = Gemm(x, wq, bq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        s = Gemm<transB=1>(q, k)  y = MatMul(s, v) }"""
    model = with_weights(graph, wq=(96, 64), bq=(64,), wk=(96, 64), wv=(96, 48))
    inputs = draw(model)
    merged = optimized(model, "int4")
    apart = optimized(model, "int4", [{"match": "*", "fuse": False}])

    assert (weights_in(merged), weights_in(apart)) == (["int4"], ["int4"] * 3)
    assert error_of(*run(merged, inputs), *run(apart, inputs)) < 1e-5
    mixed = optimized(model, "int4", [{"match": "v", "weights": "int8"}])
    assert sorted(weights_in(mixed)) == ["int4", "int8"]


def test_uneven_channels_are_balanced_by_the_kernel_that_makes_the_rows():
    graph = f"""(float[5, {WIDTH}] x) => (float[5, 256] first, float[5, 256] second) {{
        rows = Tanh(x)  first = MatMul(rows, w0)  second = MatMul(rows, w1) }}"""
    model = with_weights(graph, w0=(WIDTH, 256), w1=(WIDTH, 256))
    (x,) = draw(model)
    for tensor in model.graph.initializer:
        uneven = numpy_helper.to_array(tensor) * np.where(np.arange(WIDTH) % 32, 1, 4)[:, None]
        tensor.CopyFrom(numpy_helper.from_array(uneven.astype(np.float32), tensor.name))
    x[:, ::32] = 0  # The other channels' errors then show.
    program, weights = optimized(model, "int4"), numpy_helper.to_array(model.graph.initializer[0])

    exact, unbalanced = np.tanh(x) @ weights, np.tanh(x) @ dequantized(weights.T, DType.I4).T
    assert np.linalg.norm(run(program, [x])[0] - exact) < 0.75 * np.linalg.norm(unbalanced - exact)
    assert [region.kind.value for region in program.regions].count("map") == 1


def test_weights_that_cannot_be_quantized_leave_a_remark():
    graph = "(float[1, 40, 5, 5] x, float[2, 64] u) => (y, v) { y = Conv(x, w)  v = MatMul(u, masked) }"
    model = with_weights(graph, w=(32, 40, 3, 3), masked=(64, 64))
    model.graph.initializer[1].raw_data = np.full((64, 64), np.inf, np.float32).tobytes()
    program = optimized(model, "int4")

    assert weights_in(program) == ["fp32", "fp32"]
    assert [remark.message for remark in program.remarks if remark.origin == "precision"] == [
        "keeps its float weights: its 40 channels are no multiple of 32",
        "keeps its float weights: some of them are not finite",
        "quantized no weights to int4: no large product or table has float ones that it can take",
    ]


def test_an_unknown_type_is_refused():
    with pytest.raises(InputError, match="weights must be one of int8, int4, not 'int2'"):
        doccc.compile(language_model(), weights="int2")
    with pytest.raises(InputError, match="weights must be one of int8, int4, float, not 4"):
        doccc.compile(language_model(), schedule={"region": [{"match": "*", "weights": 4}]})


def test_the_commands_build_explain_and_check_a_library(cli):
    onnx.save(language_model(), "model.onnx")
    assert cli("compile", "model.onnx", "--weights", "int4").status == 0
    report = doccc.load("model.so").report
    assert [region["weights"] for region in report["regions"] if region["weights"]] == [
        "int8",
        "int4",
        "int4",
        "int8",
    ]
    assert "int4" in cli("explain", "model.so").out
    checked = cli("check", "model.so", "model.onnx")
    assert (checked.status, checked.out.split()[-1]) == (0, "head")  # the layer with the least error
