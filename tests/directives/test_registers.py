"""`max_registers`, against the counts that ptxas gives."""

import pytest

import doccc
from doccc.report.appendix import read_appendix
from doccc.runtime.metadata import read_metadata
from tests.directives.support import directed, layers, named_model, planned

NETWORK = named_model(
    "(float[8, 64, 64, 64] x) => (float[8, 64, 64, 256] y)",
    """t = Transpose<perm=[0, 3, 1, 2]>(x)
    a = Conv<group=64, pads=[1, 1, 1, 1]>(t, f) b = Conv<group=64, pads=[1, 1, 1, 1]>(a, f)
    u = Transpose<perm=[0, 2, 3, 1]>(b) wide = MatMul(u, w) bent = Relu(wide) y = MatMul(bent, v)""",
    f=(64, 1, 3, 3),
    w=(64, 256),
    v=(256, 256),
)
TF32 = {"target": "cuda", "arch": "sm_90a", "precision": "tf32"}


def limited(match, **limits):
    return {"match": match, "max_registers": limits}


@pytest.mark.nvcc
def test_ptxas_keeps_each_limited_region_under_its_limit_and_no_other(tmp_path):
    entries = limited("a", cuda=29), limited("a", metal=200), limited("wide", cuda=32), limited("y", cuda=96)
    with pytest.warns(UserWarning, match="metal has no control") as warnings:
        library = doccc.compile(NETWORK, schedule=directed(*entries), output=tmp_path / "m.so", **TF32)
    first, free, wide, last = (region["variants"][0] for region in library.report["regions"])

    assert len(warnings) == 1
    assert first["registers"] <= 29 < free["registers"]
    assert (wide["recipe"], wide["registers"]) == ("warp", 32)
    assert last["recipe"] == "warpgroup"
    assert last["registers"] <= 96
    assert first["parameters"]["jam"] < free["parameters"]["jam"]
    usages = {r["region"]: r["message"] for r in library.report["remarks"] if r["pass"] == "resources"}
    assert "no spills" in usages[3]
    assert not any(
        "grow_registers" in k.code for k in read_appendix(read_metadata(tmp_path / "m.so")).kernels
    )


def test_a_limit_too_low_for_the_tensor_cores_gets_a_plain_recipe():
    ((variant,), *_) = planned(layers(), limited("first", cuda=24), **TF32).variants

    assert (variant.schedule.recipe, variant.schedule.max_registers) == ("elements", 24)


def test_a_limited_kernel_hands_no_registers_over():
    tile = {"match": "y", "parameters": {"groups": 1, "slabs": 1, "columns": 256, "split": 1, "resident": 1}}
    free, held = (
        planned(NETWORK, tile, limited("y", cuda=limit), **TF32).variants[3][0] for limit in (0, 200)
    )

    assert (free.schedule.layout.producers, held.schedule.layout.producers) == (128, 32)


@pytest.mark.parametrize(
    ("target", "entries"),
    [("cpu", [limited("*", cuda=32)]), ("cuda", [limited("*", cuda=32), limited("*", cuda=0, cpu=32)])],
)
def test_another_apis_limit_and_zero_change_nothing(target, entries):
    assert planned(layers(), *entries, target=target) == planned(layers(), target=target)
