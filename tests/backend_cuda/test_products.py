"""Products whose factors both arrive with the call, in every transposition."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import doccc
from doccc.backend_cuda.emit.specialized import tma_copies
from doccc.codegen.launches import launches_of
from doccc.ir.program import Loop, LoopKind, statements_in
from tests.directives.support import drawn, error_of, named_model, planned
from tests.support.accuracy import error_between
from tests.support.side_by_side import SideBySide, recipes_of

# A function, and the shapes of its arguments.
IN_PLACE = {
    "plain": (torch.matmul, (70, 200), (200, 104)),
    "left transposed": (lambda a, b: a.T @ b, (77, 136), (77, 40)),
    "right transposed": (lambda a, b: a @ b.T, (33, 96), (72, 96)),
    "both transposed": (lambda a, b: a.T @ b.T, (24, 200), (45, 24)),
    "batched": (lambda a, b: a.mT @ b, (3, 21, 72), (3, 21, 48)),
    "heads": (lambda a, b: torch.einsum("bkhm,bkhn->bhmn", a, b), (2, 19, 2, 40), (2, 19, 2, 64)),
    "split by a cluster": (lambda a, b, c: (a @ b + c).relu(), (40, 2048), (2048, 64), (40, 64)),
}
PREPARED = {
    "filters": (lambda x, w: functional.conv2d(x, w, padding=1), (1, 40, 50, 45), (72, 40, 3, 3)),
    "unaligned rows": (torch.matmul, (390, 331), (331, 397)),
}


def test_halves_are_read_where_they_lie(cuda_device):
    cases = SideBySide(IN_PLACE, torch.float16)
    library = doccc.compile(cases, cases.inputs, target="cuda", arch="sm_90a")

    assert recipes_of(library) == ["warpgroup"] * len(IN_PLACE)
    assert not cases.errors_over(1e-3, library)
    # The tensor maps must follow the addresses of each call.
    cases.draw(seed=1)
    assert not cases.errors_over(1e-3, library)


@pytest.mark.parametrize(
    ("name", "dtype", "precision"),
    [("filters", torch.bfloat16, None), ("unaligned rows", torch.float32, "tf32")],
)
def test_other_factors_are_packed_by_a_kernel(cuda_device, name, dtype, precision):
    cases = SideBySide({name: PREPARED[name]}, dtype)
    library = doccc.compile(cases, cases.inputs, target="cuda", arch="sm_90a", precision=precision)

    assert recipes_of(library) == ["warpgroup"]
    assert not cases.errors_over(5e-3, library)


def test_a_depthwise_filter_that_arrives_with_the_call_is_reordered_first(cuda_device):
    model = named_model(
        "(float[1, 30, 30, 96] x, float[96, 1, 5, 5] w) => (y)",
        "image = Transpose<perm=[0, 3, 1, 2]>(x) y = Conv<group=96, pads=[2, 2, 2, 2]>(image, w)",
    )
    copy, _ = launches_of(planned(model, target="cuda"))
    inputs = drawn((1, 30, 30, 96)), drawn((96, 1, 5, 5))

    assert [buffer.size for buffer in copy.arguments] == [96 * 25] * 2
    assert error_of(doccc.compile(model, target="cuda", arch="sm_90a")(*inputs), model, *inputs) < 1e-6


def test_few_rows_of_float32_read_large_weights_once():
    model = named_model("(float[4, 4096] x, float[4096, 4096] w) => (y)", "y = Gemm<transB=1>(x, w)")
    product, total = launches_of(planned(model, target="cuda"))

    assert product.kernel.loop.axis.extent >= 2 * 132
    assert max(buffer.size for buffer in total.arguments) < 1 << 17


def transposed(depth, rows, columns):
    return named_model(
        f"(float16[{depth}, {rows}] a, float16[{depth}, {columns}] b) => (y)", "y = Gemm<transA=1>(a, b)"
    )


@pytest.mark.parametrize(
    "tile",
    [
        {"groups": 2, "slabs": 2, "columns": 96, "vector": 8},
        {"groups": 3, "slabs": 1, "columns": 128, "vector": 2},
    ],
)
def test_a_transposed_tile_may_have_several_panels(cuda_device, tile):
    schedule = {"region": [{"match": "y", "recipe": "warpgroup", "parameters": {"split": 1, **tile}}]}
    model, dims = transposed("depth", 264, 200), {"depth": (1, 300)}
    library = doccc.compile(model, target="cuda", arch="sm_90a", dims=dims, schedule=schedule)

    for depth in (1, 135):
        a, b = drawn((depth, 264), 1).astype("f2"), drawn((depth, 200), 2).astype("f2")
        assert error_between(library(a, b), a.T.astype("f8") @ b) < 1e-3


def test_a_large_transposed_product_is_one_kernel():
    (launch,) = launches_of(planned(transposed(4096, 4096, 4096), target="cuda"))

    assert [copy.nest.buffer.shape for copy in tma_copies(launch.kernel.loop.body)] == [(64, 128), (64, 256)]


def test_a_deep_product_fills_the_chip():
    first, *_, last = launches_of(planned(transposed(1 << 18, 64, 64), target="cuda"))

    assert tma_copies(first.kernel.loop.body)
    assert first.kernel.loop.axis.extent >= 120
    assert not any(nest.sums_products for nest in last.kernel.region.nests)


def steps_of(plan):
    loops = (s for s in statements_in([launches_of(plan)[-1].kernel.loop]) if isinstance(s, Loop))
    return next(loop.axis.extent for loop in loops if loop.kind is LoopKind.PIPELINED)


def convolution_of_48_channels(groups):
    return named_model(
        f"(float16[1, 9, 9, {48 * groups}] x) => (y)",
        f"image = Transpose<perm=[0, 3, 1, 2]>(x) y = Conv<group={groups}, pads=[1, 1, 1, 1]>(image, w)",
        w=np.float16(drawn((64 * groups, 48, 3, 3)) / 16),
    )


def test_channels_are_padded_to_wide_steps_unless_a_schedule_has_no_room_for_them():
    def with_stages(stages):
        tile = {"groups": 2, "slabs": 1, "columns": 64, "stages": stages, "split": 1, "resident": 1}
        entry = {"match": "y", "recipe": "warpgroup", "parameters": tile}
        return planned(convolution_of_48_channels(1), entry, target="cuda")

    assert [steps_of(with_stages(stages)) for stages in (4, 12)] == [9, 27]


def test_padded_channels_take_nothing_from_the_next_group(cuda_device):
    model, x = convolution_of_48_channels(2), drawn((1, 9, 9, 96)).astype("f2")
    library = doccc.compile(model, target="cuda", arch="sm_90a")
    clean = library(x)
    assert recipes_of(library) == ["warpgroup"]
    assert error_of(clean, model, x) < 2e-3

    x[..., 48] = np.nan
    np.testing.assert_allclose(library(x)[:, :64], clean[:, :64], atol=4e-3)
