"""Fusion, precision and layouts, from small models to their regions."""

import pytest

from doccc.frontend import import_model
from doccc.ir.addressing import stride
from doccc.ir.expr import Space
from doccc.ir.kinds import Kind, as_contraction
from doccc.ir.parser import parse
from doccc.ir.printer import program_text
from doccc.ir.types import DType
from doccc.options import ImportOptions
from doccc.passes.pipeline import optimize
from tests.passes.models import Limits, model_of, optimized

CONVOLUTIONS = model_of(
    """(float[2, 3, 9, 9] x) => (float[2, 4, 5, 5] y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w, b)
        h = Relu(a)
        c = Conv<pads = [1, 1, 1, 1]>(h, v)
        s = Add(c, h)
        y = Relu(s)
    }""",
    w=(4, 3, 3, 3),
    b=(4,),
    v=(4, 4, 3, 3),
)
NORMALIZED = model_of(
    """(float[5, 8] x) => (float[5, 8] s, float[5, 8] y) {
        a = Gemm(x, w, b)
        s = Add(a, x)
        y = LayerNormalization(s, b, b)
    }""",
    w=(8, 8),
    b=(8,),
)


def attention(batch=2, length=7, weights="p = Softmax(logits)", heads=3):
    projections = "".join(
        f"{n}0 = MatMul(x, {n}w) {n}1 = Add({n}0, b) {n}2 = Reshape({n}1, split) "
        f"{n} = Transpose<perm = {order}>({n}2) "
        for n, order in [("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])]
    )
    width = heads * 4
    return model_of(
        f"""(float[{batch}, {length}, 6] x, float[{batch}, 1, 1, {length}] mask)
            => (float[{batch}, {length}, 6] y) {{
            {projections}
            scores = MatMul(q, k)
            scaled = Mul(scores, scale)
            logits = Add(scaled, mask)
            {weights}
            mixed = MatMul(p, v)
            turned = Transpose<perm = [0, 2, 1, 3]>(mixed)
            joined = Reshape(turned, join)
            y = MatMul(joined, ow)
        }}""",
        **dict.fromkeys(["qw", "kw", "vw"], (6, width)),
        b=(width,),
        ow=(width, 6),
        scale=(),
        split=[0, 0, heads, 4],
        join=[0, 0, width],
    )


def kinds(program):
    return [region.kind for region in program.regions]


def said(program, words, kind="missed"):
    return any(remark.kind == kind and words in remark.message for remark in program.remarks)


def test_bias_residual_and_activation_are_epilogues():
    assert kinds(optimized(CONVOLUTIONS)) == [Kind.CONTRACTION] * 2


def test_channels_are_innermost_between_convolutions():
    second = as_contraction(optimized(CONVOLUTIONS).regions[1].nests[0])
    assert (second.depth[-1].extent, stride(second.left.address, second.depth[-1])) == (4, 1)


def test_a_normalization_joins_its_contraction_where_a_row_fits():
    (region,) = optimized(NORMALIZED).regions
    assert len(region.outputs) == 2


def test_a_refusal_says_why():
    program = optimized(NORMALIZED, widest_row=4)
    assert len(program.regions) > 1
    assert said(program, "rows of 8 elements do not fit", "analysis")


@pytest.mark.parametrize(
    ("model", "dims"),
    [
        (attention(), None),
        (attention(batch=1, heads=1), None),
        (attention("n", "t"), {"n": (1, 3), "t": (1, 9)}),
        (
            attention(
                weights="r = Softmax(logits) z = Constant<value_float = 0.0>() "
                "bad = IsNaN(r) p = Where(bad, z, r)"
            ),
            None,
        ),
    ],
    ids=["static", "one head", "named", "NaN to zero"],
)
def test_attention_is_one_region_between_two_contractions(model, dims):
    program = optimized(model, dims=dims)
    assert kinds(program) == [Kind.CONTRACTION, Kind.ATTENTION, Kind.CONTRACTION]
    found = program.regions[1].attention
    assert found.scores.nest.axes[-1:] == found.row_max.over
    assert len({nest.buffer for nest in program.regions[1].nests}) == len(program.regions[1].nests)


@pytest.mark.parametrize(
    ("model", "limits", "reason"),
    [
        (attention(), {"has_attention": False}, "no recipe"),
        (attention(weights="r = Softmax(logits) p = Tanh(r)"), {}, "changed before they are applied"),
        (attention(weights="p = Softmax<axis = 2>(logits)"), {}, "not streamed"),
    ],
    ids=["no recipe", "changed weights", "over the queries"],
)
def test_what_cannot_stream_is_computed_plainly(model, limits, reason):
    program = optimized(model, **limits)
    assert Kind.ATTENTION not in kinds(program)
    assert said(program, reason)


def test_partial_sums_keep_a_kernel_of_their_own():
    program = optimized(model_of("(float[2, 65536] x) => (float[1, 1] y) { a = Abs(x) y = ReduceMean(a) }"))
    assert kinds(program) == [Kind.REDUCTION] * 2


@pytest.mark.parametrize(("multiply", "tolerance"), [(DType.F16, 1e-2), (DType.BF16, 4e-2)])
def test_only_what_lies_between_regions_is_stored_narrow(multiply, tolerance):
    program = optimized(attention(), multiply, tolerance)
    buffers = {buffer for region in program.regions for buffer in region.buffers}
    between = {b for b in buffers if b.space is Space.GLOBAL and b.name not in program.signature.storages}
    assert {buffer.dtype for buffer in between} == {multiply}
    assert {buffer.dtype for buffer in buffers - between} == {DType.F32}
    assert [nest.multiply for nest in program.nests if nest.multiply] == [multiply] * 4


def test_tf32_changes_no_storage():
    program = optimized(CONVOLUTIONS, DType.TF32, 5e-3)
    assert {buffer.dtype for region in program.regions for buffer in region.buffers} == {DType.F32}
    assert [region.nests[0].multiply for region in program.regions] == [DType.TF32] * 2


def test_what_a_pool_with_no_overlap_reads_is_stored_narrow():
    model = model_of(
        """(float[1,4,8,8] x) => (y) {
        a = Conv(x, w)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)
        b = Conv(p, w)  y = Sigmoid(b) }""",
        w=(4, 4, 1, 1),
    )
    program = optimized(model, DType.F16, 2e-3)
    assert [buffer.dtype for region in program.regions[:2] for buffer in region.outputs] == [DType.F16] * 2


def test_a_window_reads_a_strided_deconvolution_with_no_division():
    model = model_of(
        """(float[1,8,5,6] x) => (y) {
        a = ConvTranspose<strides=[2,2]>(x, up)  b = Relu(a)  y = Conv<pads=[1,1,1,1]>(b, w) }""",
        up=(8, 4, 2, 2),
        w=(4, 4, 3, 3),
    )
    window = as_contraction(optimized(model).regions[-1].nests[0])
    assert sorted(stride(window.left.address, axis) for axis in window.depth) == [1, 4, 48]


def test_a_region_that_is_read_from_its_text_has_the_same_kind_and_roles():
    for model in (CONVOLUTIONS, attention()):
        program = optimized(model)
        for region, read in zip(program.regions, parse(program_text(program)).regions, strict=True):
            assert read.kind is region.kind
            assert (read.attention, read.contraction) == (region.attention, region.contraction)


def test_fusion_is_told_the_multiply_type_of_an_anchor():
    asked = []

    class Noting(Limits):
        def holds_rows(self, anchor, width):
            asked.append(anchor.nest.multiply)
            return True

    model = model_of("(float[5, 8] x) => (float[5, 6] y) { p = MatMul(x, w) y = Softmax(p) }", w=(8, 6))
    optimize(import_model(model, None, ImportOptions()), Noting(), DType.BF16)
    assert set(asked) == {DType.BF16}


def test_a_gate_of_halves_is_stored_as_halves():
    text = """(float16[4, 8] x, float16[8, 6] a, float16[6] c, float16[8, 6] b) => (float16[4, 6] y) {
        s = Gemm(x, a, c) gate = Sigmoid(s) up = Gemm(x, b, c) y = Mul(gate, up) }"""
    program = optimized(model_of(text), tolerance=2e-3)

    assert [buffer.dtype for region in program.regions for buffer in region.outputs] == [DType.F16] * 2
