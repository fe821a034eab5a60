"""The kernels of a call with one row are merged, and give the same answers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import doccc
from tests.directives.support import directed, planned
from tests.passes.models import model_of
from tests.support.accuracy import error_between

HOPPER = {"target": "cuda", "arch": "sm_90a"}
WIDTH = 328  # no multiple of a tile, so that every kernel has a tail


class Layer(nn.Module):
    """A normalization before three products of different widths, and another before a gated pair."""

    def __init__(self, norm, width=WIDTH):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = norm(width), norm(width)
        nn.init.normal_(self.first.weight, 1, 0.3)
        self.parts = nn.ModuleList(nn.Linear(width, n) for n in (width, 70, 36))
        self.gate, self.up, self.down = nn.Linear(width, 522), nn.Linear(width, 522), nn.Linear(522, width)

    def forward(self, x):
        normal = self.first(x)
        wide, narrow, narrowest = (part(normal) for part in self.parts)
        x = x + wide
        normal = self.second(x)
        return x + self.down(functional.silu(self.gate(normal)) * self.up(normal)), narrow.exp(), -narrowest


def hosts(library):
    """For each region with a variant that is merged, the region whose kernel runs it."""
    variants = ((region, variant) for region in library.report["regions"] for variant in region["variants"])
    return {region["id"]: variant["merged_into"] for region, variant in variants if "merged_into" in variant}


def kernel_count(library):
    return len(library.report["regions"]) - len(hosts(library))


def assert_agrees(library, layer, x, tolerance):
    expected = copy.deepcopy(layer).double()(x.double())
    for result, wanted in zip(library(x), expected, strict=True):
        assert error_between(result, wanted.detach()) < tolerance


def test_normalizations_siblings_and_gates_share_kernels(cuda_device):
    layer, x = Layer(nn.LayerNorm), 3 + torch.randn(1, WIDTH)
    library = doccc.compile(layer, (x,), **HOPPER)

    assert kernel_count(library) == 3
    assert_agrees(library, layer, x, 1e-6)


def test_only_the_variants_for_one_row_are_merged(cuda_device):
    layer, x = Layer(nn.RMSNorm), torch.randn(3, WIDTH)
    shapes = ({0: torch.export.Dim("rows", min=1, max=3)},)
    library = doccc.compile(layer, (x,), dynamic_shapes=shapes, precision="fp16", **HOPPER)

    assert kernel_count(library) == 3
    for rows in (1, 3, 1, 2):
        assert_agrees(library, layer, x[:rows], 2e-3)


def test_quantized_weights_give_the_same_results_merged_and_apart(cuda_device):
    layer, x = Layer(nn.RMSNorm), torch.randn(1, WIDTH)
    merged = doccc.compile(layer, (x,), weights="int4", **HOPPER)
    schedule = directed({"match": "*", "max_registers": {"cuda": 255}})
    apart = doccc.compile(layer, (x,), weights="int4", schedule=schedule, **HOPPER)

    assert kernel_count(merged) == 3
    assert not hosts(apart)
    for result, wanted in zip(merged(x), apart(x), strict=True):
        assert error_between(result, wanted) < 1e-6


class Rotated(nn.Module):
    """Two products whose heads are rotated, and a third, whose pairs are neighbours and so stay apart."""

    def __init__(self, width=256):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.parts = nn.RMSNorm(width), nn.ModuleList(nn.Linear(width, n) for n in (256, 128, 64))

    def forward(self, x):
        queries, keys, other = (part(self.norm(x)) for part in self.parts)
        cos, sin = x[:, None, :64], x[:, None, 64:128]

        def rotated(heads):
            heads = heads.unflatten(1, (-1, 64))
            return heads * cos + torch.cat((-heads[..., 32:], heads[..., :32]), -1) * sin

        return rotated(queries), rotated(keys), other * other.unflatten(1, (-1, 2)).flip(-1).flatten(1)


def test_rotations_join_their_products(cuda_device):
    layer, x = Rotated(), torch.randn(2, 256)
    shapes = ({0: torch.export.Dim("rows", min=1, max=2)},)
    library = doccc.compile(layer, (x,), dynamic_shapes=shapes, **HOPPER)

    assert kernel_count(library) == 2
    for rows in (1, 2):
        assert_agrees(library, layer, x[:rows], 1e-6)


def test_rotations_join_products_with_quantized_weights(cuda_device):
    layer, x = Rotated(), torch.randn(1, 256)
    merged, on_cpu = (
        doccc.compile(layer, (x,), weights="int4", precision="fp32", **own) for own in (HOPPER, {})
    )

    assert kernel_count(merged) == 2
    for result, wanted in zip(merged(x), on_cpu(x), strict=True):
        assert error_between(result, wanted) < 1e-6


def test_a_row_that_is_also_an_output_is_still_stored(cuda_device):
    class Kept(Layer):
        def forward(self, x):
            normal = self.first(x)
            gate = self.gate(normal)
            return normal, gate, gate * self.up(normal)

    layer, x = Kept(nn.RMSNorm), torch.randn(1, WIDTH)

    assert_agrees(doccc.compile(layer, (x,), **HOPPER), layer, x, 1e-6)


def test_check_names_a_wrong_region_among_merged_ones(cuda_device, cli):
    layer, x = Layer(nn.RMSNorm), torch.randn(1, WIDTH)
    library = doccc.compile(layer, (x,), **HOPPER)
    nn.init.normal_(layer.down.weight)
    torch.export.save(torch.export.export(layer, (x,)), "changed.pt2")

    result = cli("check", library.path, "changed.pt2")

    assert result.status == 1
    assert f"the first wrong region is {len(library.report['regions']) - 1}" in result.out + result.err


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_the_variants_for_one_row_and_for_many_share_their_weights(arch, precision):
    model = model_of("(float[n, 512] x) => (y) { y = MatMul(x, w) }", w=(512, 256))
    plan = planned(model, dims={"n": (1, 64)}, precision=precision, target="cuda", arch=arch)

    assert len(plan.program.constants) == 1
