"""Schedules that defaults choose only for large models, forced onto small ones; and the other types."""

import numpy as np
import onnx
import pytest

import doccc
from tests.directives.support import directed
from tests.support.cases import ATTENTION, CONTRACTIONS, OTHERS, combined, convolution, errors_over, linear

WIDE = {
    "matmul": linear(301, 384, 256),
    "convolution": convolution((2, 64, 9, 11), 256, (3, 3), "pads=[1, 1, 1, 1]"),
    "normalized": CONTRACTIONS["rows normalized in the epilogue"],
}


def check(cases, *entries):
    """Checks the cases' answers, and that each of the entries has steered one region as it asks."""
    model, inputs, answers = combined(cases)
    library = doccc.compile(
        model, target="cuda", arch="sm_90a", precision="fp16", schedule=directed(*entries)
    )
    outputs = library(*inputs)
    assert not errors_over(2e-3, outputs, answers)
    for first, second in zip(outputs, library(*inputs), strict=True):
        np.testing.assert_array_equal(first, second)
    variants = [region["variants"][0] for region in library.report["regions"]]
    steered = [variant for variant in variants if variant["source"] == "directive"]
    for entry, variant in zip(entries, steered, strict=True):
        assert variant["recipe"] == entry["recipe"]
        assert entry["parameters"].items() <= variant["parameters"].items()


def entry_for(number, node, recipe, parameters):
    return {"match": f"case{number}_{node}", "recipe": recipe, "parameters": parameters}


def check_warpgroup_tile(names, parameters):
    entries = [entry_for(list(WIDE).index(name), "c", "warpgroup", parameters) for name in names]
    check(WIDE, *entries)


@pytest.mark.parametrize(
    ("names", "parameters"),
    [
        (list(WIDE), {"groups": 2, "slabs": 1, "columns": 256, "split": 1}),
        (["matmul", "convolution"], {"groups": 1, "slabs": 2, "columns": 128, "resident": 2}),
        (["matmul", "convolution"], {"groups": 3, "columns": 96, "split": 3, "stages": 2}),
        (["matmul"], {"groups": 1, "columns": 32, "split": 6}),
    ],
    ids=["wide", "two slabs", "three groups", "a deep split"],
)
def test_every_kind_of_warpgroup_tile_gives_the_right_answer(cuda_device, names, parameters):
    check_warpgroup_tile(names, parameters)


def test_a_block_goes_on_from_tile_to_tile(emulator):
    parameters = {"groups": 1, "slabs": 1, "columns": 64, "split": 1, "resident": 4}

    with emulator.configured(multiprocessors=1):
        check_warpgroup_tile(["matmul", "convolution"], parameters)


@pytest.mark.parametrize(
    "parameters",
    [{"warps": 4, "slabs": 2, "keys": 32, "warpgroups": False}, {"warps": 8, "keys": 32, "warpgroups": True}],
    ids=["warps", "warpgroups"],
)
def test_large_attention_tiles_give_the_right_answer(cuda_device, parameters):
    # Warpgroups need a head whose rows can be copied 16 bytes at a time.
    unaligned = {"a head that is copied eight bytes at a time", "causal, with an odd head"}
    skipped = unaligned if parameters["warpgroups"] else set()
    cases = {name: case for name, case in ATTENTION.items() if name not in skipped}

    check(cases, *(entry_for(number, "s", "attention", parameters) for number in range(len(cases))))


def test_jammed_windows_give_the_right_answer(cuda_device):
    cases = {name: case for name, case in OTHERS.items() if "depthwise" in name}
    parameters = {"vector": 4, "jam": 4}

    check(cases, *(entry_for(number, "c", "elements", parameters) for number in range(len(cases))))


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
