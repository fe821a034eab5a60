"""Schedules that defaults choose only for large models, forced onto small ones; and the other types."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import doccc
from doccc.backend_cuda.recipes.attention import FlashAttention
from doccc.backend_cuda.recipes.elements import Elements
from doccc.backend_cuda.recipes.warpgroup import WarpgroupTiles
from tests.support.cases import ATTENTION, CONTRACTIONS, OTHERS, combined, convolution, errors_over, linear

WIDE = {
    "matmul": linear(301, 384, 256),
    "convolution": convolution((2, 64, 9, 11), 256, (3, 3), "pads=[1, 1, 1, 1]"),
    "normalized": CONTRACTIONS["rows normalized in the epilogue"],
}


def check(cases, precision="fp16"):
    model, inputs, answers = combined(cases)
    library = doccc.compile(model, target="cuda", arch="sm_90a", precision=precision)
    outputs = library(*inputs)
    assert not errors_over(2e-3, outputs, answers)
    for first, second in zip(outputs, library(*inputs), strict=True):
        np.testing.assert_array_equal(first, second)
    return [region["variants"][0]["parameters"] for region in library.report["regions"]]


def force(monkeypatch, **wanted):
    def default(region, chip):
        legal = WarpgroupTiles.candidates(region, chip)
        matching = (s for s in legal if all(getattr(s, name) == value for name, value in wanted.items()))
        return next(matching, legal[0] if legal else None)

    monkeypatch.setattr(WarpgroupTiles, "default", default)


@pytest.mark.parametrize(
    "wanted",
    [
        {"groups": 2, "slabs": 1, "columns": 256, "split": 1},
        {"groups": 1, "slabs": 2, "columns": 128, "resident": 2},
        {"groups": 3, "columns": 96, "split": 3},
        {"groups": 1, "columns": 32, "split": 6},
    ],
    ids=str,
)
def test_every_kind_of_warpgroup_tile_gives_the_right_answer(cuda_device, monkeypatch, wanted):
    force(monkeypatch, **wanted)

    assert any(wanted.items() <= parameters.items() for parameters in check(WIDE))


def test_a_block_goes_on_from_tile_to_tile(emulator, monkeypatch):
    force(monkeypatch, groups=1, slabs=1, columns=64, split=1, resident=4)

    with emulator.configured(multiprocessors=1):
        assert any(parameters.get("resident") == 4 for parameters in check(WIDE))


@pytest.mark.parametrize("warpgroups", [False, True])
def test_large_attention_tiles_and_jammed_windows_give_the_right_answer(cuda_device, monkeypatch, warpgroups):
    streaming, elements = FlashAttention.default, Elements.default

    def large(region, chip):
        schedule = streaming(region, chip)
        if schedule and schedule.warpgroups and warpgroups:
            return replace(schedule, warps=8, keys=32)
        return schedule and replace(schedule, warps=4, slabs=2, keys=32, warpgroups=False)

    def jammed(region, chip):
        schedule = elements(region, chip)
        wanted = replace(schedule, vector=4, jam=4)
        return schedule if wanted.why_illegal(region, chip) else wanted

    monkeypatch.setattr(FlashAttention, "default", large)
    monkeypatch.setattr(Elements, "default", jammed)
    windows = {name: case for name, case in OTHERS.items() if "depthwise" in name}
    parameters = check(ATTENTION | windows)

    assert sum(chosen.get("jam") == 4 for chosen in parameters) >= len(windows)


@pytest.mark.parametrize(
    ("name", "arch", "tolerance"),
    [("double", "sm_90a", 1e-13), ("double", "sm_80", 1e-13), ("float16", "sm_90a", 3e-3)],
)
def test_a_model_keeps_its_own_type(cuda_device, name, arch, tolerance):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20]>
        model ({name}[37, 24] q, {name}[45, 24] k, {name}[45, 40] v, {name}[40, 19] w)
        => ({name}[37, 19] y) {{
            s = Gemm<transB=1>(q, k) p = Softmax(s) o = MatMul(p, v) y = MatMul(o, w) }}""")
    random = np.random.default_rng(0)
    q, k, v, w = inputs = [
        random.standard_normal(s).astype(name) for s in ((37, 24), (45, 24), (45, 40), (40, 19))
    ]
    weights = np.exp(q.astype(np.float64) @ k.T.astype(np.float64))
    answer = weights / weights.sum(1, keepdims=True) @ v @ w

    output = doccc.compile(model, target="cuda", arch=arch)(*inputs)

    assert output.dtype == name
    assert not errors_over(tolerance, [output], {"y": answer})
