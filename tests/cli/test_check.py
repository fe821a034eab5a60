"""`doccc check`, on libraries that are right and on libraries that are wrong in one known place."""

import numpy as np
import onnx
import pytest
import torch

import doccc
import doccc.frontend.onnx.operators  # which fills the translations, before a test replaces one
from doccc.frontend.graph import combine
from doccc.frontend.onnx.node import TRANSLATIONS
from doccc.ir.operations import Op
from tests.frontend.support import parse
from tests.passes.models import model_of
from tests.support.commands import cli

LAYERS = """(float[n,8] x) => (y) {
    a = MatMul(x, u)  b = Sin(a)  c = MatMul(b, v)  d = Tanh(c)  e = MatMul(d, w)  y = Cos(e) }"""


@pytest.fixture
def check(tmp_path):
    def run(library, model, *options):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, tmp_path / "model.onnx")
            model = tmp_path / "model.onnx"
        result = cli("check", library.path, model, *options)
        return result.status, result.out + result.err

    return run


def layers(text=LAYERS):
    return model_of(text, u=(8, 9), v=(9, 7), w=(7, 5))


def compiled(target="cpu", **options):
    return doccc.compile(layers(), target=target, dims={"n": (1, 9)}, **options)


def nodes(text):
    return [line.split()[1] for line in text.splitlines() if line.startswith("  node")]


def test_the_region_with_another_weight_is_named(check, target):
    library, model = compiled(target, arch=["sm_90a", "sm_80"] if target == "cuda" else None), layers()
    status, text = check(library, model)
    assert (status, "WRONG" in text) == (0, False)
    model.graph.initializer[1].raw_data = np.full((9, 7), 0.01, np.float32).tobytes()
    status, text = check(library, model, "--dim", "n=5")
    assert (status, nodes(text)) == (1, ["c", "d"])
    assert "the first wrong region is 1" in text


def test_the_region_with_another_operator_is_named(check):
    status, text = check(compiled(), layers(LAYERS.replace("Cos", "Sin")))
    assert (status, nodes(text)) == (1, ["e", "y"])


def test_a_node_that_the_front_end_misreads_is_named(check, monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, "Tanh", lambda node, x: x * 0.5)
    status, text = check(compiled(), layers())
    assert (status, nodes(text)) == (1, ["d"])
    assert "the first wrong region is 1" in text


@pytest.mark.parametrize(
    "rounding",
    [
        "q{n}, s{n}, z{n} = DynamicQuantizeLinear(t{n})  d{n} = DequantizeLinear(q{n}, s{n}, z{n})",
        "q{n} = QuantizeLinear<output_dtype=5>(t{n}, fine)  d{n} = DequantizeLinear(q{n}, fine)",
        "q{n} = QuantizeLinear<output_dtype=22>(t{n}, coarse)  d{n} = DequantizeLinear(q{n}, coarse)",
    ],
    ids=["dynamic", "int16", "int4"],
)
def test_codes_that_round_the_other_way_are_no_mismatch(check, monkeypatch, rounding):
    """A harmless error in each layer flips some codes, and the later layers magnify that."""
    layer = rounding + "  p{n} = MatMul(d{n}, w)  m{n} = Mul(p{n}, gain)  t{next} = Sin(m{n})  "
    body = "".join(layer.format(n=n, next=n + 1) for n in range(4))
    constants = "fine = Constant<value=float {1e-4}>()  coarse = Constant<value=float {0.2}>()"
    constants += "  gain = Constant<value=float {20}>()"
    model = parse(f"(float[64,32] t0) => (float[64,32] t4) {{ {constants} {body} }}")
    weights = np.random.default_rng(0).standard_normal((32, 32), np.float32) / 4
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    nudge = 1.00005 if "fine" in rounding else 1.01
    monkeypatch.setitem(TRANSLATIONS, "Sin", lambda node, x: combine(Op.SIN, x) * nudge)
    status, text = check(doccc.compile(model), model)
    assert (status, "quantized" in text) == (0, True), text


def test_a_library_need_not_round_where_its_model_only_allows_that(check):
    text = """(float[3,32] x) => (float[3,16] y) {
        y = com.microsoft.MatMulNBits<K=32, N=16, block_size=32, accuracy_level=4>(x, codes, scales) }"""
    model = parse(text, domain="com.microsoft")
    weights = {"codes": np.arange(256, dtype=np.uint8).reshape(16, 1, 16), "scales": np.ones(16, np.float32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    assert check(doccc.compile(model, precision="fp32"), model)[0] == 0


def test_a_model_with_other_ports_is_an_input_error(check):
    status, text = check(compiled(), layers(LAYERS.replace("(y)", "(y, a)")))
    assert status == 2
    assert "another model's" in text


def test_a_pytorch_model_is_compared_with_eager(check, tmp_path):
    module, path = (
        torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2)),
        tmp_path / "m.pt2",
    )
    torch.export.save(torch.export.export(module, (torch.ones(3, 4),)), path)
    library = doccc.compile(path)
    assert check(library, path)[0] == 0
    module[2].bias.data += 1
    torch.export.save(torch.export.export(module, (torch.ones(3, 4),)), path)
    status, text = check(library, path)
    assert (status, nodes(text)) == (1, ["linear_1"])


def test_made_up_bytes_show_a_wrong_scale(check):
    """All ones would equal the zero point, and so give zeros at any scale."""
    text = """(uint8[64] x) => (y) <float scale = {0.1}, uint8 zero = {1}> {
        y = DequantizeLinear(x, scale, zero) }"""
    library = doccc.compile(model_of(text))
    assert check(library, model_of(text))[0] == 0
    assert check(library, model_of(text.replace("0.1", "0.105")))[0] == 1


def test_made_up_indices_reach_the_rows_that_a_table_has_at_the_checked_size(check):
    text = """(float[n] table, int64[40] at) => (y) <int64 last = {6}> {
        near = Min(at, last)  picked = Gather(table, at)  also = Gather(table, near)
        y = Add(picked, also) }"""
    library, other = doccc.compile(model_of(text), dims={"n": (1, 9)}), model_of(text.replace("{6}", "{5}"))
    assert [check(library, other, "--dim", f"n={n}")[0] for n in (6, 7)] == [0, 1]
