"""The search's decisions, against a simulated chip whose best schedule is known."""

import math
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from doccc.executors.interface import TaskFailed, WorkersLost
from doccc.tuner import search, service, task
from doccc.tuner.store import TuningKey
from doccc.tuner.workload import workload_of
from tests.directives.support import named_model
from tests.tuner.support import ARCH, Simulated, request_of, space_of

BEST_ROWS = 3
ENOUGH_SECONDS = 3600  # the search ends when it stops making progress


def products_request(**options):
    nodes = "a = MatMul(x, u) b = Tanh(a) y = MatMul(b, v)"
    model = named_model("(float[96, 64] x) => (float[96, 48] y)", nodes, u=(64, 128), v=(128, 48))
    return request_of(model, **options)


@pytest.fixture(scope="module")
def two_products():
    return products_request()


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(task, "_PATIENCE_FOR_ALL", 80)


def cost(instance, record):
    return 1 + abs(math.log2(record.parameters.get("block_rows", 1) / BEST_ROWS))


def results(answer):
    return [region.results[0] for region in answer.chips[0].regions]


def history(store, request, region):
    return store.measurements(TuningKey(workload_of(request.regions[region]), (), ARCH, "a simulated chip"))


def test_it_finds_the_best_schedule_and_stores_its_gain(two_products, store):
    answer = service.tune(two_products, ENOUGH_SECONDS, store, Simulated(cost))
    for region, result in enumerate(results(answer)):
        default = history(store, two_products, region)[0].baseline
        assert result.schedule.parameters["block_rows"] == BEST_ROWS != default.parameters["block_rows"]
        assert result.gain == pytest.approx(cost(region, default), abs=1e-3)
    assert answer.measured == sum(len(history(store, two_products, n)) for n in (0, 1))
    assert results(service.answer(two_products, store)) == results(answer)


def test_the_budget_goes_to_the_region_that_takes_the_time(two_products, store):
    service.tune(two_products, ENOUGH_SECONDS, store, Simulated(lambda instance, _: 1000 if instance else 1))
    assert len(history(store, two_products, 1)) > 5 * len(history(store, two_products, 0))


def test_a_spent_budget_allows_one_round(two_products, store):
    chip = Simulated(lambda *_: 1)
    assert service.tune(two_products, 1e-6, store, chip).measured == 2
    assert len(chip.specs) == 2


def test_on_a_gpu_a_schedule_answers_for_what_it_costs_the_next_region(store):
    def costs(records):
        """The widest tile is the fastest, but holds up the second region by more than it saves."""
        return {96: [3, 4], 128: [2, 7]}.get(records[0].parameters["columns"], [4, 4])

    request, chip = products_request(target="cuda", arch="sm_90a", precision="tf32"), Simulated(None)
    chip.costs = costs
    assert service.tune(request, 1e-6, store, chip).measured == 2
    first, second = results(service.tune(request, ENOUGH_SECONDS, store, chip))
    assert (first.schedule.parameters["columns"], first.gain) == (96, round(8 / 7, 3))
    assert second.schedule is None


def test_a_crash_costs_only_the_candidate_at_fault(two_products, store):
    def crashing(instance, record):
        if instance == 0 and record.parameters["block_rows"] == BEST_ROWS:
            raise TaskFailed("its process ended (Segmentation fault)")
        return cost(instance, record)

    first, second = results(service.tune(two_products, ENOUGH_SECONDS, store, Simulated(crashing)))
    assert first.schedule.parameters["block_rows"] != BEST_ROWS == second.schedule.parameters["block_rows"]
    failed = [each for each in history(store, two_products, 0) if each.failure]
    assert {(each.schedule.parameters["block_rows"], each.failure[-8:]) for each in failed} == {
        (3, "n fault)")
    }
    assert not any(each.failure for each in history(store, two_products, 1))


def test_a_fast_schedule_with_a_wrong_result_is_never_taken(two_products, store):
    chip = Simulated(cost, is_wrong=lambda _, record: record.parameters.get("block_rows") == BEST_ROWS)
    for result in results(service.tune(two_products, ENOUGH_SECONDS, store, chip)):
        assert result.schedule.parameters["block_rows"] != BEST_ROWS
    assert any("differs from the default" in (each.failure or "") for each in history(store, two_products, 0))


def test_the_untuned_model_is_kept_if_it_is_faster_as_a_whole(two_products, store):
    answer = service.tune(two_products, ENOUGH_SECONDS, store, Simulated(cost, whole_ratio=1.02))
    assert [(result.schedule, result.gain) for result in results(answer)] == [(None, 1)] * 2

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        service.tune(two_products, ENOUGH_SECONDS, store, Simulated(cost), report=interrupt)
    assert results(service.answer(two_products, store)) == results(answer)


def test_a_winner_that_loses_in_the_end_does_not_cost_the_others_theirs(two_products, store):
    chip = Simulated(cost)
    compare = chip._compare

    def turning(baseline, trial, seconds, is_final):
        if is_final:
            chip.cost = lambda n, record: cost(n, record) + 9 * (n == 0 and record != baseline.records[0])
        return compare(baseline, trial)

    chip._compare = turning
    first, second = results(service.tune(two_products, ENOUGH_SECONDS, store, chip))
    assert (first.schedule, second.schedule.parameters["block_rows"]) == (None, BEST_ROWS)


def test_a_lucky_last_measurement_does_not_displace_a_proven_winner(two_products):
    workload = workload_of(two_products.regions[0])
    own = task.TuningTask(
        TuningKey(workload, (), ARCH, "a chip"), space_of(workload), instances=[0], points=[0]
    )
    steady, lucky = (replace(own.default, block_rows=rows) for rows in (101, 102))
    own.learn(lucky, 0.6)
    assert own.finalist == lucky
    for ratio in (0.9, 0.91):
        own.learn(steady, ratio)
    assert own.finalist == steady


def test_the_budget_is_used_and_kept(two_products, store, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(task, "_PATIENCE_FOR_ALL", 10_000)

    def slow(instance, record):
        clock[0] += 2
        return cost(instance, record)

    chip = Simulated(slow)
    chip.width = 8
    service.tune(two_products, 300, store, chip)
    assert 260 < clock[0] <= 300


def test_what_was_confirmed_outlasts_a_later_search_that_is_not(two_products, store):
    confirmed = results(service.tune(two_products, ENOUGH_SECONDS, store, Simulated(cost)))
    assert results(service.tune(two_products, 1e-6, store, Simulated(cost, whole_ratio=1.02))) == confirmed

    def failing_at_last(instance, record):
        if len(chip.specs) == 3:
            raise TaskFailed("no space is left")
        return cost(instance, record)

    answer = service.tune(two_products, 1e-6, store, chip := Simulated(failing_at_last))
    assert results(answer) == confirmed
    assert "could not be confirmed: no space is left" in answer.warnings[0]


def test_waiting_out_a_hang_does_not_end_the_search(two_products, store, monkeypatch):
    clock = [1.0]
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def hanging(instance, record):
        clock[0] += 1
        if instance == 0 and record == chip.specs[1].schedules[0][0][1]:
            clock[0] += 120
            raise TaskFailed("it ran for more than 120 s")
        return 1

    answer = service.tune(two_products, 300, store, chip := Simulated(hanging))
    first, second = (history(store, two_products, region) for region in (0, 1))
    assert [bool(each.failure) for each in first[:2]] == [True, False]
    assert second[0].schedule == chip.specs[1].schedules[1][0][1]  # it shared the trial that hung
    assert "it ran for more than 120 s" in answer.warnings[0]


def test_a_machine_that_can_run_nothing_blames_no_candidate(two_products, store):
    def broken(*_):
        raise TaskFailed("no space is left")

    answer = service.tune(two_products, ENOUGH_SECONDS, store, Simulated(broken))
    assert answer.warnings == (f"tuning for {ARCH} ended early: no space is left",)
    assert not history(store, two_products, 0)


def test_an_interrupted_search_loses_nothing_and_the_next_goes_on(two_products, store):
    chip = Simulated(cost)

    def interrupt(_):
        if len(chip.specs) > 30:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        service.tune(two_products, ENOUGH_SECONDS, store, chip, report=interrupt)
    assert len(history(store, two_products, 0)) == len(chip.specs) - 1
    assert all(result.gain > 1 for result in results(service.answer(two_products, store)))

    service.tune(two_products, ENOUGH_SECONDS, store, Simulated(cost))
    counts = Counter(str(each.schedule) for each in history(store, two_products, 0) if each.ratio >= 1)
    assert set(counts.values()) == {1}


def test_losing_every_worker_ends_the_search_with_a_warning(two_products, store):
    def fragile(instance, record):
        if len(chip.specs) > 4:
            raise WorkersLost("no worker is left")
        return 1

    chip = Simulated(fragile)
    answer = service.tune(two_products, ENOUGH_SECONDS, store, chip)
    assert answer.warnings == (f"tuning for {ARCH} ended early: no worker is left",)
    assert answer.measured == 6
    assert not any(each.failure for each in history(store, two_products, 0))
