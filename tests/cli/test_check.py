"""`doccc check`, on libraries that are right and on libraries that are wrong in one known place."""

import numpy as np
import onnx
import pytest
import torch

import doccc
from doccc.frontend.onnx.node import TRANSLATIONS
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
