"""A large region that is far from its floor gets a `missed` remark with the cause. Others get none."""

import pytest
import torch
from torch import nn

import doccc
from tests.directives.support import directed, named_model

MANY = 1 << 19


class Cliffs(nn.Module):
    def forward(self, row, doubles, flags, table, positions, updates, wide):
        return (
            row.cumprod(0),
            doubles.erf(),
            flags.t().contiguous(),
            table.index_add(0, positions, updates),
            wide[:, ::16].relu(),
        )


def missed(library):
    return [(r["pass"], r["node"], r["message"]) for r in library.report["remarks"] if r["kind"] == "missed"]


def cliffs(size, **options):
    floats = (torch.zeros(shape) for shape in (size, size, size, (size // 64, 1024)))
    row, table, updates, wide = floats
    examples = (row, row.double(), torch.zeros(size // 512, 512) > 0, table, row.long(), updates, wide)
    return missed(doccc.compile(Cliffs(), examples, **options))


def has(remarks, origin, node, words):
    return any(remark[0] == origin and node in remark[1] and words in remark[2] for remark in remarks)


def test_cpu_cliffs():
    remarks = cliffs(MANY, arch="x86-64-v3")
    assert has(remarks, "schedule", "cumprod", "cores busy: its running totals cannot be cut")
    assert has(remarks, "schedule", "index", "cores busy: updates that may meet are made in order")
    assert has(remarks, "storage", "index", "they are an input")
    assert has(remarks, "vectorize", "erf", "erf in f64 one element at a time. In f32 it has vectors")
    assert has(remarks, "layout", "", "transposes one element at a time")


@pytest.mark.nvcc
def test_cuda_cliffs():
    remarks = cliffs(MANY, target="cuda", arch="sm_80")
    assert has(remarks, "schedule", "index", "kernels, so that updates which meet give equal bits")
    assert has(remarks, "layout", "relu", "uses 12% of the memory it touches")
    assert not [remark for remark in remarks if remark[1] in ("cumprod", "erf")]


def test_small_regions_are_no_cliffs():
    assert cliffs(4096, arch="x86-64-v3") == []


@pytest.mark.parametrize(
    ("options", "recipe"),
    [
        ({"arch": "x86-64-v3"}, "blocks"),
        pytest.param({"target": "cuda", "arch": "sm_80"}, "elements", marks=pytest.mark.nvcc),
    ],
)
def test_a_product_without_tiles_says_why(options, recipe):
    model = named_model(
        "(float[128, 64] x, float[128, 64] z) => (plain, tiled)",
        "plain = MatMul(x, v) tiled = MatMul(z, w)",
        v=(64, 64),
        w=(64, 64),
    )
    library = doccc.compile(model, schedule=directed({"match": "plain", "recipe": recipe}), **options)
    message = f"uses no matrix tiles: a directive gives it the recipe `{recipe}`"
    assert missed(library) == [("matrix", "plain", message)]


@pytest.mark.nvcc
def test_many_spills_are_missed():
    model = named_model("(float[512, 256] x) => (y)", "y = MatMul(x, w)", w=(256, 256))
    parameters = {"warps": 4, "slabs": 2, "columns": 128}
    entry = {"match": "y", "recipe": "warp", "parameters": parameters, "max_registers": {"cuda": 64}}
    library = doccc.compile(model, target="cuda", arch="sm_80", precision="fp16", schedule=directed(entry))
    assert has(missed(library), "resources", "y", "bytes of spilled registers. Raise its max_registers")
