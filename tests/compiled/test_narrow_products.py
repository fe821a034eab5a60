"""Products of run-time operands that are deep and narrow, or have few rows."""

from functools import partial

import torch
from torch.nn import functional

import doccc
from doccc.passes.algebra import tile_reductions
from tests.directives.support import directed, drawn, named_model
from tests.support.accuracy import error_between
from tests.support.side_by_side import SideBySide, recipes_of

DEEP = {
    "with a remainder": (lambda a, b: a.T @ b, (16411, 24), (16411, 64)),
    "over two axes": (lambda a, b: torch.einsum("bcp,bdp->cd", a, b), (3, 8, 5504), (3, 16, 5504)),
    "normalized": (lambda a, b: functional.layer_norm(a @ b, [32]), (5, 16384), (16384, 32)),
}


def options_for(target):
    return {"target": "cuda", "arch": "sm_90a"} if target == "cuda" else {}


def test_deep_narrow_products_are_split(target):
    cases = SideBySide(DEEP, torch.float16 if target == "cuda" else torch.float32)
    library = doccc.compile(cases, cases.inputs, **options_for(target))

    assert recipes_of(library).count("split_k") == len(DEEP)
    assert not cases.errors_over(2e-3 if target == "cuda" else 2e-6, library)


def test_an_open_depth_may_be_shorter_than_a_part(target):
    model = named_model("(float[depth, 8] a, float[depth, 32] b) => (y)", "y = Gemm<transA=1>(a, b)")
    schedule = directed({"match": "y", "recipe": "split_k", "parameters": {"depth": 128}})
    library = doccc.compile(model, dims={"depth": (1, 400)}, schedule=schedule, **options_for(target))

    for depth in (1, 128, 391):
        a, b = drawn((depth, 8), 1), drawn((depth, 32), 2)
        assert error_between(library(a, b), a.T.astype("f8") @ b) < 1e-6


def test_few_rows_are_packed_in_place_of_weights_that_are_inputs():
    cases = SideBySide(
        {
            "linear": (lambda x, w, b: functional.linear(x, w, b).relu(), (2, 9, 250), (301, 250), (301,)),
            "convolution": (partial(functional.conv2d, padding=1), (1, 70, 5, 7), (110, 70, 3, 3)),
        }
    )
    library = doccc.compile(cases, cases.inputs)

    assert recipes_of(library) == ["panels_swapped"] * 2
    assert not cases.errors_over(2e-6, library)


def test_few_rows_pack_a_large_factor_as_they_go():
    cases = SideBySide(
        {
            "with tails": (lambda x, w, b: (x @ w + b).relu(), (37, 1009), (1009, 1061), (1061,)),
            "batched": (torch.matmul, (2, 5, 1030), (2, 1030, 1024)),
            "shallow": (torch.matmul, (8, 3), (3, 30000)),
            "deep": (torch.matmul, (6, 16390), (16390, 512)),
        }
    )
    library = doccc.compile(cases, cases.inputs)

    assert recipes_of(library) == ["panels"] * 4
    assert library.report["workspace_bytes"] < 1 << 20
    assert not cases.errors_over(2e-6, library)


def test_a_wide_product_is_reduced_within_its_tiles(target, monkeypatch):
    monkeypatch.setattr(tile_reductions, "_FEWEST_RESULTS", 1)
    weights = torch.randn(24, 384).half().float()
    cases = SideBySide(
        {
            "nearest": (lambda a, b: torch.cdist(a, b).amin(1), (30, 14), (300, 14)),
            "down the rows": (lambda a, b: (a @ b).square().sum(1), (2, 320, 16), (2, 16, 72)),
            "weights": (lambda x, bias: (x @ weights.to(x.dtype) + bias).amax(1), (70, 24), (384,)),
        }
    )
    precision = "fp16" if target == "cuda" else None
    library = doccc.compile(cases, cases.inputs, precision=precision, **options_for(target))

    assert sum("within the product" in remark["message"] for remark in library.report["remarks"]) == 3
    assert not cases.errors_over(5e-3 if precision else 2e-6, library)
