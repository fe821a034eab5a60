"""Fused attention as compiled kernels: its masks, its split keys, and NaNs in the values that it hides."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import doccc
from tests.directives.support import directed
from tests.frontend.support import draw, parse
from tests.support.accuracy import error_between
from tests.support.attention import Together


def check_spellings(records, length, width, dtype, **options):
    """`records` has parameters for each spelling. A NaN in a value must reach only the rows that see it."""
    module = Together(records, length, width).eval()
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in module.inputs]
    numbered = ("scaled_dot_product_attention" + f"_{n}" * (n > 0) for n in range(len(records)))
    nodes = ["softmax" if "sinks" in name else next(numbered) for name in records]
    entries = ({"match": node, "parameters": own} for node, own in zip(nodes, records.values(), strict=True))
    library = doccc.compile(module, tuple(inputs), schedule=directed(*entries), **options)

    def with_value(number):
        changed = [x.clone() for x in inputs]
        for first in np.cumsum([0, *module.counts[:-1]]):
            changed[first + 2][:, :, -30, 1] = number
        return changed

    plain, spoiled = (library(*(x.numpy() for x in with_value(number))) for number in (0, np.nan))
    answers, moved = module.answers(with_value(0)), module.answers(with_value(1e4))
    for name, y, y_spoiled, answer, other in zip(records, plain, spoiled, answers, moved, strict=True):
        tolerance = 1e-5 if dtype is torch.float32 else 2e-3
        assert error_between(y, answer) < tolerance, name
        np.testing.assert_array_equal(np.isnan(y_spoiled), answer != other, name)
        assert error_between(np.where(answer != other, answer, y_spoiled), answer) < tolerance, name


def test_the_cpu_skips_and_splits_keys():
    blocks = {"score_rows": 4, "score_vectors": 2}
    records = {
        "causal and grouped": {"keys": 64, **blocks},
        "window": {"keys": 32, "splits": 2, **blocks},
        "causal with padding": {"keys": 320, **blocks},
        "one query in a window": {"in_place": True, "splits": 2},
        "one query with a bias": {"in_place": True, "keys": 64, **blocks},
        "one query with sinks": {"in_place": True, "splits": 2},
    }
    check_spellings(records, 300, 24, torch.float32)


def test_cuda_skips_and_splits_keys(cuda_device):
    with_producer = {"producer": True, "warpgroups": True, "slabs": 1, "resident": 1}
    records = {
        "causal": {"warps": 8, "keys": 64, **with_producer},
        "boolean input": {"warps": 12, "keys": 64, **with_producer},
        "sinks": {"warps": 8, "keys": 64, **with_producer},
        "window": {"warps": 4, "keys": 32, "splits": 2},
        "one query, grouped": {"splits": 2},
    }
    # One multiprocessor, so that a persistent block goes from tile to tile.
    with cuda_device.configured(multiprocessors=1) if cuda_device else nullcontext():
        check_spellings(records, 270, 40, torch.float16, target="cuda", arch="sm_90a")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_warps_of_a_block_share_out_the_keys(cuda_device, dtype):
    shared = {"shares_keys": True, "warpgroups": False, "slabs": 1}
    records = {
        "one query in a window": {"warps": 8, "keys": 16, "splits": 2, **shared},
        "one query with a bias": {"warps": 3, "keys": 32, "splits": 3, **shared},
        "causal with fewer queries": {"warps": 4, "keys": 16, "splits": 1, **shared},
    }
    check_spellings(records, 270, 40, dtype, target="cuda", arch="sm_90a")


def test_a_mask_is_streamed_and_a_row_with_no_key_gives_zeros(target):
    graph = """(float[1,2,32,16] q, float[1,2,48,16] k, float[1,2,48,16] v, bool[32,48] m) => (y) {
        y = Attention(q, k, v, m) }"""
    model = parse(graph, opset=23)
    q, k, v = (x / 3 for x in draw(model)[:3])
    mask = np.tri(32, 48, -1, bool)
    library = doccc.compile(model, target=target)
    assert "attention" in [region["kind"] for region in library.report["regions"]]
    weights = np.exp(q @ k.swapaxes(2, 3) / 4) * mask
    wanted = weights @ v / weights.sum(-1, keepdims=True).clip(1e-30)
    assert error_between(library(q, k, v, mask), wanted) < 5e-3


def test_fp32_does_not_round_the_weights_of_fp16_values(target):
    graph = """(float16[1,8,4] q, float16[1,4,9] k, float16[1,9,4] v) => (y) {
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"""
    model = parse(graph)
    # Small whole numbers, so that the scores are exact in 16 bits.
    q, k, v = draw(model)
    q, k = (q / 3).round(), (k / 3).round()
    weights = np.exp(q.astype(float) @ k)
    wanted = weights @ v / weights.sum(-1, keepdims=True)
    result = doccc.compile(model, target=target, precision="fp32")(q, k, v)
    np.testing.assert_array_equal(result, wanted.astype(np.float16))
