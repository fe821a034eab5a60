"""What ONNX Runtime's optimizer leaves in a file, and what it accepts beyond the standard."""

import numpy as np
import onnx
import pytest

import doccc
from doccc.errors import InputError
from doccc.ir.interpreter import run
from doccc.passes.pipeline import optimize
from tests.frontend.support import assert_same, draw, imported, onnx_runtime, parse
from tests.passes.models import Limits

RANDOM = np.random.default_rng(0)


def model_of(inputs, outputs, body, opset=21):
    graph = f"({inputs}) => ({outputs}) {{ {body} }}"
    return parse(graph.replace("ms.", "com.microsoft."), opset, domain="com.microsoft")


def check(inputs, outputs, body, opset=21, **given):
    model = model_of(inputs, outputs, body, opset)
    pairs = zip(model.graph.input, draw(model), strict=True)
    arrays = [np.array(given.get(port.name, x / 6), x.dtype) for port, x in pairs]
    assert_same(run(imported(model), arrays), onnx_runtime(model, arrays))


ROWS = "float[2,3,8] x, float[2,3,8] s, float[8] g, float[8] b, float[8] c"
IMAGE = "float[1,2,5,5] x, float[3,2,3,3] w, float[3] b, float[1,3,3,3] z"
PATTERNS = [
    (ROWS, "y, z, u, v", "y = ms.Gelu(x)  z = ms.BiasGelu(x, b)  u = ms.FastGelu(x, b)  v = ms.QuickGelu(x)"),
    (ROWS, "y, t", "y, , , t = ms.SkipLayerNormalization<epsilon=0.1>(x, s, g, b, c)"),
    (ROWS, "y, t", "y, , , t = ms.SkipSimplifiedLayerNormalization(x, s, g, c)"),
    (ROWS, "y, i", "y, i = SimplifiedLayerNormalization<epsilon=0.1>(x, g)"),
    (ROWS, "y, z", "y = ms.FusedMatMul<transB=1, alpha=0.5>(x, s)  z = ms.FusedMatMul<transA=1>(x, s)"),
    (ROWS, "y", "y = ms.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, s)"),
    (
        "float[3,4] a, float[5,4] w, float[5] c",
        "y",
        'y = ms.FusedGemm<transB=1, activation="LeakyRelu", activation_alpha=0.3>(a, w, c)',
    ),
    (IMAGE, "y", 'y = ms.FusedConv<activation="Clip", activation_params=[0.0, 0.6]>(x, w, b, z)'),
    (
        IMAGE,
        "y",
        'y = ms.FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, w)',
    ),
]


@pytest.mark.parametrize(("inputs", "outputs", "body"), PATTERNS, ids=[body[-50:] for *_, body in PATTERNS])
def test_fused_patterns(inputs, outputs, body):
    check(inputs, outputs, body)


@pytest.mark.parametrize("positions", ["", ", at"])
def test_embeddings_with_their_norm_and_lengths(positions):
    check(
        """int32[2,3] ids, int32[2,3] kinds, float[7,8] w, float[5,8] p, float[2,8] s, float[8] g, float[8] b,
        int32[2,3] mask, int32[1,3] at""",
        "y, lengths, total",
        f"y, lengths, total = ms.EmbedLayerNormalization(ids, kinds, w, p, s, g, b, mask{positions})",
        ids=[[6, 0, 2], [1, 1, 3]],
        kinds=[[0, 0, 1], [0, 1, 1]],
        mask=[[1, 1, 0], [1, 1, 1]],
        at=[[4, 2, 3]],
    )


MASKS = {"2": [3, 2], "4": [3, 3, 1, 0], "2,3": [[1, 0, 1], [1, 1, 1]], "2,3,3": [np.tri(3), np.ones((3, 3))]}


@pytest.mark.parametrize("shape", MASKS)
def test_attention_with_its_projection(shape):
    check(
        f"float[2,3,6] x, float[6,20] w, float[20] b, int32[{shape}] mask, float[1,2,3,3] bias",
        "y",
        "y = ms.Attention<num_heads=2, qkv_hidden_sizes=[8,8,4], scale=0.3>(x, w, b, mask, , bias)",
        mask=MASKS[shape],
    )


def test_attention_with_a_past():
    body = "y, present = ms.Attention<num_heads=2, unidirectional=1>(x, w, b, , past)"
    check("float[2,3,6] x, float[6,24] w, float[24] b, float[2,2,2,4,4] past", "y, present", body)


def test_multi_head_attention():
    check(
        """float[2,3,8] q, float[2,3,8] k, float[2,3,8] v, float[24] b, int32[2,5] mask, float[2,2,2,4] pk,
        float[2,2,2,4] pv""",
        "y, keys, values, z",
        """y, keys, values = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, b, mask, , pk, pv)
        z = ms.MultiHeadAttention<num_heads=2>(q, pk, pv, b)""",
        mask=[[1, 0, 1, 1, 1], [1, 1, 1, 1, 1]],
    )


@pytest.mark.parametrize(
    ("x", "at", "attributes"),
    [
        ("2,3,16", [[5, 0, 2], [1, 1, 4]], "interleaved=0"),
        ("2,2,3,8", [2], "interleaved=1"),
        ("2,3,24", [1], "num_heads=2, rotary_embedding_dim=8"),
    ],
)
def test_rotary_embeddings(x, at, attributes):
    inputs = f"float[{x}] x, int64{list(np.shape(at))} at, float[6,4] c, float[6,4] s"
    check(inputs, "y", f"y = ms.RotaryEmbedding<{attributes}>(x, at, c, s)", at=at)


@pytest.mark.parametrize("attributes", ["softcap=0.5", "do_rotary=1, local_window_size=2"])
@pytest.mark.parametrize(
    ("new", "held", "lengths"), [(3, 0, [3, 3]), (1, 4, [5, 3]), (2, 3, [5]), (1, 9, [4, 2])]
)
def test_grouped_queries_over_a_cache(attributes, new, held, lengths):
    """The cache grows, or has room. What lies past a sequence's end in it has no meaning."""
    batch, tables = len(lengths), ", c, s" * ("rotary" in attributes)
    model = model_of(
        f"""float[{batch},{new},128] x, float[{batch},2,{held},16] pk, float[{batch},2,{held},16] pv,
        int32[{batch}] last, int32 longest, float[9,8] c, float[9,8] s""",
        "y, keys, values",
        f"""y, keys, values = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, {attributes}>
        (x, , , pk, pv, last, longest{tables})""",
    )
    arrays = [x / 6 for x in draw(model)]
    arrays[3:5] = np.array(lengths, np.int32) - 1, np.array(max(lengths), np.int32)
    ours, theirs = run(imported(model), arrays), onnx_runtime(model, arrays)
    assert [y.shape for y in ours] == [y.shape for y in theirs]
    for n, length in enumerate(lengths):
        assert_same(
            *([y[n], keys[n, :, :length], values[n, :, :length]] for y, keys, values in (ours, theirs))
        )


@pytest.mark.parametrize(("smooth", "sinks"), [(1, ""), (-1, ", , , , , sinks")])
def test_grouped_queries_with_sinks(smooth, sinks):
    inputs = """float[1,2,128] x, float[1,2,3,16] pk, float[1,2,3,16] pv, int32[1] last, int32 longest,
        float[4] sinks"""
    body = f"""y, keys, values = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, smooth_softmax={smooth}>
        (x, , , pk, pv, last, longest{sinks})"""
    model = model_of(inputs, "y, keys, values", body)
    arrays = [x / 6 for x in draw(model)]
    arrays[3:5] = np.array([4], np.int32), np.array(5, np.int32)
    program = optimize(imported(model), Limits(), None)

    assert sum(bool(region.attention) for region in program.regions) == 1
    assert_same(run(program, arrays), onnx_runtime(model, arrays))


def test_grouped_queries_with_normalized_heads():
    """ONNX Runtime has those only on a GPU, so it is given the heads after their norms."""
    inputs = """float[1,2,64] q, float[1,2,32] k, float[1,2,32] v, float[1,2,3,16] pk, float[1,2,3,16] pv,
        int32[1] last, int32 longest, float[9,8] c, float[9,8] s, float[16] qw, float[16] kw"""
    body = """y, keys, values = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1,
        qk_norm_epsilon=0.5>(q, k, v, pk, pv, last, longest, c, s{})"""
    fused, plain = (
        model_of(inputs, "y, keys, values", body.format(more)) for more in ("," * 6 + "qw, kw", "")
    )
    arrays = [x / 6 for x in draw(fused)]
    arrays[5:7] = np.array([4], np.int32), np.array(5, np.int32)

    def normalized(x, weight):
        heads = x.reshape(-1, 16)
        return (heads / np.sqrt(np.mean(heads**2, 1, keepdims=True) + 0.5) * weight).reshape(x.shape)

    wanted = onnx_runtime(plain, [*map(normalized, arrays[:2], arrays[-2:]), *arrays[2:]])
    assert_same(run(imported(fused), arrays), wanted)


def test_a_body_may_reuse_outer_names():
    body = """t = Neg(x)  three = Constant<value=int64 {3}>()  y = Loop(three, "", t) <body =
        b (int64 i, bool c, float[4] y) => (bool d, float[4] u) {
        d = Identity(c)  t = Mul(y, x)  u = Add(t, y) }>"""
    model, (x,) = model_of("float[4] x", "y", body), draw(model_of("float[4] x", "x", ""))
    assert_same(run(imported(model), [x]), [-x * (1 + x) ** 3])


def test_a_real_signal_needs_no_last_axis():
    body = "hop = Constant<value=int64 {4}>()  y = STFT(x, hop, window)"
    check("float[2,20] x, float[8] window", "y", body)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_regions_take_as_many_samples_as_their_bins_have_pixels(mode):
    boxes = [[1, 1, 7, 8], [0.5, 2, 1.5, 2.5], [-3, -2, 14, 5], [4, 4, 4, 4]]
    body = f'y = RoiAlign<output_height=3, output_width=2, mode="{mode}">(x, boxes, owners)'
    check(
        "float[2,2,10,10] x, float[4,4] boxes, int64[4] owners", "y", body, boxes=boxes, owners=[0, 1, 1, 0]
    )


def test_an_exported_atan2_is_pytorchs_on_the_real_axis():
    body = """zero = Constant<value_float=0.0>()  pi = Constant<value_float=3.14159265>()
        slope = Div(y, x)  angle = Atan(slope)  up = Add(angle, pi)  down = Sub(angle, pi)
        is_up = Greater(y, zero)  left = Where(is_up, up, down)
        is_left = Less(x, zero)  z = Where(is_left, left, angle)"""
    y, x = np.float32([[0, 0, 0, 1, 2, -2, np.nan], [0, 3, -3, 0, -1, -1, 0]])
    (z,) = run(imported(model_of("float[7] y, float[7] x", "z", body)), [y, x])
    assert_same([z], [np.arctan2(y, x)])


def test_bytes_are_resized():
    body = 'twice = Constant<value=float[4] {1,1,2,2}>()  y = Resize<mode="linear">(x, , twice)'
    check("uint8[1,2,4,5] x", "y", body, x=RANDOM.integers(256, size=(1, 2, 4, 5)))


@pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json"])
def test_text_formats_are_read_as_editors_save_them(tmp_path, suffix):
    model, path = model_of("float[3] x", "float[3] y", "y = Neg(x)"), tmp_path / f"m{suffix}"
    onnx.save(model, path)
    text = path.read_text()
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same(run(imported(path), draw(model)), onnx_runtime(model, draw(model)))
    path.write_text(text[: len(text) // 2])
    with pytest.raises(InputError, match=r"is not an ONNX model in the format|cut off"):
        doccc.compile(path)


@pytest.mark.filterwarnings("error")
def test_a_mistake_in_onnxs_own_text_is_shown_as_text(tmp_path):
    path = tmp_path / "m.onnxtxt"
    path.write_text("g (float[3] x) => (float[3] y) {\n y = Add(x x) }")
    with pytest.raises(InputError, match=r"onnxtxt: \[ParseError at position \(line: 2.*\n.*Add\(x x"):
        doccc.compile(path)
