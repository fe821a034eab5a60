"""Recipes whose time is that of their loads and stores: transposes, reductions down columns, and GEMV."""

from functools import partial

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import doccc
from doccc.backend_cuda.emit.kernel import emit_kernel
from doccc.codegen.launches import launches_of
from doccc.ir.addressing import volume
from tests.directives.support import directed, drawn, error_of, named_model, planned
from tests.support.side_by_side import SideBySide, recipes_of

HOPPER = {"target": "cuda", "arch": "sm_90a"}


def compiled(cases, recipe, **parameters):
    schedule = directed({"match": "*", "recipe": recipe, "parameters": parameters})
    return doccc.compile(cases, cases.inputs, schedule=schedule, **HOPPER)


def test_transposes_of_any_shape(cuda_device):
    image = torch.randint(256, (2, 21, 20, 3), dtype=torch.uint8)
    cases = SideBySide(
        {
            "with tails": (lambda x: x.T.contiguous(), (70, 133)),
            "few channels": (lambda x: x.permute(0, 3, 1, 2) / 255, image),
            "a load that crosses": (lambda x, y, z: x * y + z.T, (40, 72), (40, 72), (72, 40)),
            "three axes": (lambda x: x.permute(2, 1, 0).exp(), (5, 7, 37)),
        }
    )

    assert not cases.errors_over(1e-6, compiled(cases, "transposes"))


def test_a_transpose_of_open_sizes(cuda_device):
    model = named_model("(float16[a, b] x) => (y)", "y = Transpose(x)")
    library = doccc.compile(model, dims={"a": (1, 900), "b": (1, 900)}, **HOPPER)

    assert library.report["regions"][0]["variants"][-1]["recipe"] == "transposes"
    for shape in ((1, 1), (67, 130), (900, 811)):
        x = drawn(shape).astype("f2")
        assert (library(x) == x.T).all()


@pytest.mark.parametrize(
    "parameters",
    [
        {"across": 4, "down": 32, "vector": 4, "turns": 5, "parts": 1},
        {"across": 8, "down": 4, "vector": 2, "turns": 2, "parts": 1},
        {"across": 32, "down": 2, "vector": 1, "turns": 3, "parts": 7},
    ],
    ids=["held", "streamed", "in parts"],
)
def test_reductions_down_columns(cuda_device, parameters):
    cases = SideBySide(
        {
            "stages": (partial(torch.softmax, dim=0), (150, 44)),
            "positions": (partial(torch.argmax, dim=1), (2, 131, 20)),
            "siblings": (lambda x: x.amax(0) - x.sum(0), (149, 37)),
        }
    )

    assert not cases.errors_over(1e-6, compiled(cases, "columns", **parameters))


def test_long_columns_are_read_once_by_the_whole_chip():
    model = named_model(
        "(float[100000, 64] x) => (y)",
        "a = ReduceMax(x, axes) b = ReduceSum(x, axes) y = Sub(a, b)",
        axes=[0],
    )
    launches = launches_of(planned(model, target="cuda"))
    (first,) = (launch for launch in launches if any(b.size == 6400000 for b in launch.arguments))

    assert first.kernel.schedule.recipe == "columns"
    assert first.kernel.loop.axis.extent >= 4 * 132


def test_both_moments_of_a_map_are_taken_together():
    model = named_model(
        "(float[1, 8, 160, 160] x) => (y)",
        "a = Tanh(x) y = InstanceNormalization(a, scale, bias)",
        scale=(8,),
        bias=(8,),
    )
    regions = planned(model, target="cuda", scheduled=False).regions
    passes = [
        [n for n in region.nests if n.over and volume(n.all_axes) >= 8 * 160 * 160] for region in regions
    ]

    assert [len(sums) for sums in passes if sums] == [2]


def test_long_moments_take_one_pass_and_keep_their_digits(cuda_device):
    raw = torch.randn(3000, 24) + 1e5
    raw[0, :8] = -1e7  # the element that the squares are taken about
    cases = SideBySide(
        {
            "variance": (lambda x: x.var(0)[8:], raw),
            "outlier": (lambda x: x.var(0)[:8], raw.clone()),
            "rows": (lambda x: x.var(1), torch.randn(3, 20003) - 1e4),
            "groups": (lambda x: functional.group_norm(x, 2), torch.randn(1, 6, 24, 24) + 1e4),
        }
    )
    library = doccc.compile(cases, cases.inputs, **HOPPER)

    assert not cases.errors_over(3e-7, library)


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-6), ("fp16", 1e-3)])
def test_a_row_times_weights(cuda_device, precision, tolerance):
    model = named_model(
        "(float[1, 328] x) => (y)",
        "a = MatMul(x, first) b = Add(a, bias) c = Relu(b) y = MatMul(c, last)",
        first=(328, 301),
        bias=(301,),
        last=(301, 40),
    )
    library, x = doccc.compile(model, precision=precision, **HOPPER), drawn((1, 328))

    assert recipes_of(library) == ["gemv"] * 2
    assert error_of(library(x), model, x) < tolerance


def test_one_row_and_many_share_their_weights():
    model = named_model(
        "(float[1, 512] x, float[200, 512] z) => (y, v)", "y = MatMul(x, w) v = MatMul(z, w)", w=(512, 256)
    )
    plan = planned(model, target="cuda", precision="fp16")

    assert [variants[0].schedule.recipe for variants in plan.variants] == ["gemv", "warp"]
    assert len(plan.program.constants) == 1


def test_a_large_map_with_a_tail_gives_each_thread_two_vectors(cuda_device, tmp_path):
    model = named_model(
        "(int32[2200004] x) => (y)", "seven = Constant<value = int32 {7}>()\ny = Mod(x, seven)"
    )
    library = doccc.compile(model, dump=tmp_path, **HOPPER)
    x = np.arange(-1_100_000, 1_100_004, dtype=np.int32)

    (source,) = (path.read_text() for path in tmp_path.glob("*.cu"))
    assert "c < 2" in source
    assert "faults.cuh" not in source, "a division by a constant cannot fault"
    assert (library(x) == x % 7).all()


def test_a_residual_of_halves_keeps_a_padding_that_only_float32_holds(cuda_device):
    weights, x, residual = (torch.randint(-3, 3, size).half() for size in ((64, 136), (200, 64), (200, 120)))

    def padded(x, residual):
        return (x @ weights).float() + torch.nn.functional.pad(residual.float(), (8, 8), value=1e5)

    cases = SideBySide({"padded": (padded, x, residual)})
    library = doccc.compile(cases, cases.inputs, **HOPPER)

    assert torch.equal(library(x, residual), padded(x, residual))


@pytest.mark.parametrize(("axis", "recipe"), [(1, "rows"), (0, "columns")])
def test_a_reduction_leaves_a_large_transposed_result_to_a_second_kernel(cuda_device, axis, recipe):
    model = named_model("(float[700, 760] x) => (y)", f"s = Softmax<axis={axis}>(x) y = Transpose(s)")
    launches, x = launches_of(planned(model, target="cuda")), drawn((700, 760))

    assert [launch.kernel.schedule.recipe for launch in launches] == [recipe] * 2
    assert error_of(doccc.compile(model, **HOPPER)(x), model, x) < 1e-6


def test_a_gemv_loads_its_weights_once_and_before_its_wait():
    model = named_model("(float[1, 2048] x) => (y)", "y = MatMul(x, w)", w=(2048, 64))
    (launch,) = launches_of(planned(model, target="cuda", precision="fp16"))
    before, _, after = emit_kernel(launch.kernel).source.partition("wait_for_inputs")

    assert "load_once<8>" in before
    assert "load_once" not in after


def test_a_model_without_state_has_one_row_read_the_float32_weights_of_many():
    model = named_model("(float[n, 256] x) => (y)", "y = MatMul(x, w)", w=(256, 512))
    launches = launches_of(planned(model, target="cuda", dims={"n": (1, 40)}))
    recipes = {launch.kernel.schedule.recipe for launch in launches}

    assert "warpgroup_fp32" in recipes
    assert "gemv" not in recipes


def test_a_model_with_state_stores_float32_weights_once_for_one_row_and_many(cuda_device):
    model = named_model(
        "(float[n, 256] x, float[1] calls) => (y, float[1] more)",
        "y = MatMul(x, w) more = Add(calls, one)",
        w=(256, 512),
        one=np.float32(1),
    )
    library = doccc.compile(model, dims={"n": (1, 40)}, state={"more": "calls"}, **HOPPER)
    (product,) = (region for region in library.report["regions"] if region["kind"] == "contraction")
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0]).astype(np.float64)

    assert {"gemv", "warpgroup_fp32"} <= {variant["recipe"] for variant in product["variants"]}
    assert all(variant["parameters"].get("splits_late", True) for variant in product["variants"])
    for x in (drawn((1, 256)), drawn((40, 256))):
        np.testing.assert_allclose(library(x), x @ weights, atol=1e-5)
