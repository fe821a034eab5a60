"""Searches that build and run real kernels."""

import json
import random
from dataclasses import replace

import numpy as np
import onnx
import pytest

import doccc
from doccc.backend_cpu import chip as chips
from doccc.backend_cpu.emit import prefetch
from doccc.backend_cpu.recipes.contraction import Panels
from doccc.ir.transform import map_nests
from doccc.schedule.constraints import choose
from doccc.tuner import service
from doccc.tuner.noise import noise, sketch
from doccc.tuner.store import TuningKey
from doccc.tuner.trials import Setting
from doccc.tuner.workload import workload_of
from tests.directives.support import drawn, error_of, layers, named_model
from tests.tuner.support import ARCH, Inline, product, request_of, space_of, variants

ONE_ROUND = 0.001


def mixed():
    """A convolution, a pool, attention and a normalization."""
    return named_model(
        "(float[1, 16, 12, 12] x) => (float[1, 36, 32] y)",
        """c = Conv<pads=[1, 1, 1, 1]>(x, w) p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(c)
        k = Reshape(p, shape) q = Transpose<perm=[0, 2, 1]>(k) s = MatMul(q, k) a = Softmax(s)
        o = MatMul(a, q) m = Softmax<axis=1>(o) y = Tanh(m)""",
        w=drawn((32, 16, 3, 3)) / 32,
        shape=[1, 32, 36],
    )


def failures(store, request, device):
    keys = [TuningKey(workload_of(text), (), request.chips[0].arch, device) for text in request.regions]
    return [each.failure for key in keys for each in store.measurements(key)]


def test_tuning_keeps_the_result_and_later_builds_use_it_with_no_search(cli, store):
    onnx.save(mixed(), "m.onnx")
    untuned = doccc.compile("m.onnx", output="m.so")
    done = cli("compile", "m.onnx", "--tune", ONE_ROUND)
    assert (done.status, done.err) == (0, "")
    tuned, later = json.loads(cli("explain", "m.so", "--json").out), doccc.compile("m.onnx", output="m.so")

    assert untuned.report["tuner"] == {"requests": 0, "measured": 0}
    assert tuned["tuner"]["measured"] == len(tuned["regions"]) >= 4
    assert later.report["tuner"]["measured"] == 0
    assert later.report["regions"] == tuned["regions"]
    assert {variant["source"] for variant in variants(later)} == {"tuned"}
    x = drawn((1, 16, 12, 12))
    assert error_of(later(x), mixed(), x) < 1e-5


def test_a_kernel_that_is_wrong_in_one_region_is_caught_there_alone(store, tmp_path, monkeypatch):
    request, honest = request_of(layers()), Panels.apply
    first = workload_of(request.regions[0])
    # Where ARCH is this machine's own, the search starts from the default for its real cores and caches.
    arch = service._architecture(request, ARCH)
    default = choose(first.region, arch.recipes, arch.chip)
    default = default.plainest(default.match(first.region, arch.chip))

    def faulty(self, problem):
        body, region = honest(self, problem), problem.region
        if region != first.region or self == default:
            return body
        return map_nests(
            body, lambda n: replace(n, value=n.value * 1.001) if n.buffer in region.outputs else n
        )

    monkeypatch.setattr(Panels, "apply", faulty)
    answer = service.tune(request, ONE_ROUND, store, Inline(tmp_path))
    found = failures(store, request, answer.chips[0].device)
    assert found == ["its result differs from the default's by 1.0e-03", None, None]


def test_trials_are_emitted_for_the_caches_that_the_build_will_have(store, tmp_path, monkeypatch):
    monkeypatch.setattr(chips, "_cache_bytes", lambda level: 48 << (10 + 2 * level))
    own, seen = chips.host_chip(), set()
    monkeypatch.setattr(prefetch, "_is_large", lambda buffer, chip: seen.add(chip))
    service.tune(request_of(layers(), arch=own.name), ONE_ROUND, store, Inline(tmp_path))
    assert seen == {own}


def test_ranges_loops_and_gathers(store):
    model = named_model(
        "(int64[length, batch] tokens) => (float[length, 1, batch, 16] y)",
        "x = Gather(table, tokens) y = RNN<hidden_size=16>(x, w, r)",
        table=(11, 24),
        w=(1, 16, 24),
        r=(1, 16, 16),
    )
    tuned = doccc.compile(model, dims={"length": (1, 6), "batch": (1, 40)}, tune=ONE_ROUND)
    outcomes = tuned.report["tuner"]["outcomes"]
    (cause,) = (each["cause"] for each in outcomes if each["outcome"] == "refused")
    assert "it gathers" in cause
    assert [each["outcome"] for each in outcomes[-2:]] == ["tuned"] * 2  # the loop's body, and what follows
    for shape in [(1, 1), (6, 40)]:
        tokens = np.random.default_rng(0).integers(0, 11, shape)
        assert error_of(tuned(tokens), model, tokens) < 1e-5


@pytest.mark.nvcc
@pytest.mark.parametrize("rows", [40, "n"])
def test_cuda_kernels_are_tuned_and_used(cuda_device, store, tmp_path, rows):
    options = {"target": "cuda", "arch": "sm_90a", "precision": "fp16"}
    options |= {"dims": {"n": (1, 200)}} if rows == "n" else {}
    answer = service.tune(request_of(product(rows), **options), ONE_ROUND, store, Inline(tmp_path))
    assert answer.measured > 0
    assert not answer.warnings

    model, x = doccc.compile(product(rows), **options), drawn((40, 48))
    assert "tuned" in {variant["source"] for variant in variants(model)}
    assert error_of(model(x), product(rows), x) < 1e-2


@pytest.mark.nvcc
@pytest.mark.parametrize("rows", [40, "n"])
def test_a_race_times_each_of_its_cuda_libraries_and_leaves_no_files(cuda_device, store, tmp_path, rows):
    options = {"precision": "fp16"} | ({"dims": {"n": (1, 200)}} if rows == "n" else {})
    request, executor = request_of(product(rows), "cuda", "sm_90a", **options), Inline(tmp_path)
    (device,) = executor.devices("cuda", "sm_90a")
    search = service._search(request, Setting(device, executor, store, True, lambda: None))
    trials = [search._next_trial() for _ in range(3)]
    list(search._trials.compared(trials[:1], is_final=False))
    libraries = set(executor.folder.rglob("joined.so"))

    ((positions, ratios),) = search._trials.raced(trials)
    assert positions == [0, 1, 2]
    assert len(ratios) == 3
    assert np.isfinite(np.log(ratios)).all()
    assert set(executor.folder.rglob("joined.so")) == libraries


@pytest.mark.parametrize(("target", "arch"), [("cpu", ARCH), ("cuda", "sm_90a"), ("cuda", "sm_80")])
def test_every_region_has_legal_schedules_to_try_and_none_is_less_exact(target, arch):
    for text in request_of(mixed(), target, arch).regions:
        space, chance = space_of(workload_of(text), target, arch), random.Random(0)
        found = {space.varied(space.default, chance) for _ in range(40)} - {None, space.default}
        assert len(found) >= 2
        assert {each.parameters.get("quick") for each in found} == {space.default.parameters.get("quick")}


@pytest.mark.parametrize(
    ("node", "recipes"),
    [
        ("MaxPool<kernel_shape=[3, 3]>(x)", {"elements"}),
        ("Softmax(x)", {"rows"}),
        ("ReduceMax(x, last)", {"rows", "elements"}),
    ],
)
def test_a_recipe_that_declines_a_region_is_not_tried_on_it(node, recipes):
    model = named_model("(float[1, 64, 64, 64] x) => (y)", f"y = {node}", last=[3])
    (text,) = request_of(model, "cuda", "sm_90a").regions
    space, chance = space_of(workload_of(text), "cuda", "sm_90a"), random.Random(0)

    assert {each.recipe for _ in range(200) if (each := space.favoured(chance))} == recipes


def test_a_sketch_shows_a_fault_in_any_one_element():
    values = noise("x", 2_500_000, np.dtype(np.float32))
    for position, value in [(0, 9), (1_234_567, 9), (2_499_999, np.nan)]:
        wrong = values.copy()
        wrong[position] = value
        assert np.abs(sketch(wrong) - sketch(values)).max() >= 1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--tune", "0"], "positive number of seconds"),
        (["--tune", "nan"], "positive number of seconds"),
        (["--tune", "1", "--arch", "aarch64"], "needs a machine with aarch64"),
        (["--tuner", "ftp://127.0.0.1"], "must be like http://host:port"),
        (["--tuner", "http://me:secret@127.0.0.1"], "put the token in DOCCC_TUNER_TOKEN"),
        (["--tuner", "http://127.0.0.1:1", "--cluster", "127.0.0.1:1"], "doccc tuner serve"),
    ],
)
def test_bad_options_are_refused(cli, store, words, cause):
    onnx.save(product(), "m.onnx")
    done = cli("compile", "m.onnx", *words)
    assert done.status == 2
    assert cause in done.err
