"""How far a kernel may start ahead of those before it, and what they leave free for it."""

import pytest

import doccc
from doccc.backend_cuda.dependent_launch import LaunchRole, concurrent_groups, unchanged_inputs, with_roles
from doccc.codegen.launches import launches_of
from tests.directives.support import directed, drawn, error_of, named_model, planned


def roles_in(plan):
    return [
        (each.region, each.kernel.schedule.recipe, role)
        for group in with_roles(concurrent_groups(launches_of(plan), unchanged_inputs(plan.program)))
        for each, role in group
    ]


def test_independent_regions_run_side_by_side_in_all_their_variants():
    model = named_model(
        "(float[n, 16, h, 8] x) => (y)",
        """a = Conv(x, first) t = Tanh(a) b = Conv<pads=[1, 1, 1, 1]>(t, deep) u = Tanh(b)
        c = Conv<pads=[2, 2, 2, 2]>(t, deeper) v = Tanh(c)
        d = Conv(u, last) e = Conv(v, last) y = Mul(d, e)""",
        first=(64, 16, 1, 1),
        deep=(64, 64, 3, 3),
        deeper=(64, 64, 5, 5),
        last=(64, 64, 1, 1),
    )
    plan = planned(model, target="cuda", precision="fp16", dims={"n": (1, 64), "h": (8, 64)})
    roles = {(region, role) for region, _, role in roles_in(plan) if region < 3}

    assert len(plan.variants[1]) > 1
    assert roles == {(0, LaunchRole.ALONE), (1, LaunchRole.LEADS), (2, LaunchRole.FOLLOWS)}


def test_every_third_kernel_that_stages_its_weights_holds_the_next_back():
    nodes = " ".join(f"p{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(p{n})" for n in range(5))
    model = named_model("(float[1, 256] x0) => (x5)", nodes, **{f"w{n}": (256, 256) for n in range(5)})
    roles = roles_in(planned(model, {"match": "*", "weights": "int8"}, target="cuda"))

    assert {recipe for _, recipe, _ in roles} == {"packed_gemv"}
    assert [region for region, _, role in roles if role is LaunchRole.LEADS] == [2]


def test_a_contraction_holds_the_next_kernel_back_and_a_normalization_does_not():
    model = named_model(
        "(float[128, 512] x) => (y)",
        "a = Softmax(x) b = MatMul(a, first) c = Softmax(b) y = MatMul(c, last)",
        first=(512, 512),
        last=(512, 512),
    )
    roles = [(recipe, role) for _, recipe, role in roles_in(planned(model, target="cuda", precision="fp16"))]

    assert roles == [("rows", LaunchRole.ALONE), ("warpgroup", LaunchRole.LEADS)] * 2


def test_weights_that_arrive_with_the_call_are_packed_beside_the_layer_before(cuda_device):
    model = named_model(
        "(float16[1, 64, 12, 12] x, float16[96, 64, 1, 1] u, float16[64, 96, 3, 3] v, float16[64] s) => (y)",
        "a = Conv(x, u) b = Relu(a) scale = Exp(s) y = Conv<pads=[1, 1, 1, 1]>(b, v, scale)",
    )
    roles = [role for _, _, role in roles_in(planned(model, target="cuda"))]
    inputs = [
        drawn(shape).astype("f2") / 4 for shape in ((1, 64, 12, 12), (96, 64, 1, 1), (64, 96, 3, 3), (64,))
    ]

    assert roles == [LaunchRole.LEADS, LaunchRole.FOLLOWS, LaunchRole.FOLLOWS, LaunchRole.LEADS]
    assert error_of(doccc.compile(model, target="cuda", arch="sm_90a")(*inputs), model, *inputs) < 2e-3


PRODUCT = named_model("(float[n, 192] x) => (y)", "y = MatMul(x, w)", w=(192, 64))
SMALL = "warp", {"warps": 4, "slabs": 1, "columns": 64, "depth": 32, "stages": 2}
LARGE = "warpgroup", {"groups": 1, "slabs": 1, "columns": 64, "split": 1, "stages": 6, "resident": 2}


def placed(emulator, path, tiles, **gpu):
    """On two multiprocessors: the KiB that each block claims, and whether it gives up L1."""
    counters, x = ("shared bytes", "launches that leave room"), drawn((64 * tiles, 192))
    before = [emulator.calls(name) for name in counters]
    with emulator.configured(multiprocessors=2, **gpu), doccc.load(path) as model:
        assert error_of(model(x), PRODUCT, x) < 2e-3
    claimed, left = (emulator.calls(name) - count for name, count in zip(counters, before, strict=True))
    return claimed >> 10, bool(left)


def product(tmp_path, schedule, arch="sm_90a"):
    recipe, parameters = schedule
    entry = {"match": "y", "recipe": recipe, "parameters": parameters}
    options = {"dims": {"n": (1, 1024)}, "schedule": directed(entry), "precision": "tf32"}
    doccc.compile(PRODUCT, target="cuda", arch=arch, output=tmp_path / "product.so", **options).close()
    return tmp_path / "product.so"


@pytest.mark.parametrize(
    ("schedule", "placements"),
    [
        (SMALL, {2: (32, True), 3: (76, True), 4: (76, True), 8: (32, True), 9: (32, False)}),
        (LARGE, {2: (114, True), 4: (96, True)}),
    ],
)
def test_a_launch_is_placed_by_the_blocks_that_it_has_at_its_sizes(emulator, tmp_path, schedule, placements):
    path = product(tmp_path, schedule)

    assert {tiles: placed(emulator, path, tiles) for tiles in placements} == placements


def test_a_call_that_streams_its_weights_keeps_l1(emulator):
    model = named_model("(float[n, 256] x) => (y)", "y = MatMul(x, w)", w=(256, 8))
    library = doccc.compile(model, target="cuda", arch="sm_90a", precision="tf32", dims={"n": (1, 2)})

    counters = ("launches that keep some L1", "launches that leave room")
    for rows, expected in ((1, [1, 0]), (2, [0, 1])):
        before = [emulator.calls(name) for name in counters]
        library(drawn((rows, 256)))
        assert [emulator.calls(name) - n for name, n in zip(counters, before, strict=True)] == expected


@pytest.mark.parametrize(("arch", "capability"), [("sm_80", 80), ("sm_80", 90), ("sm_90", 100)])
def test_only_hoppers_own_code_on_hopper_is_placed(emulator, tmp_path, arch, capability):
    assert placed(emulator, product(tmp_path, SMALL, arch), 4, capability=capability) == (32, False)
