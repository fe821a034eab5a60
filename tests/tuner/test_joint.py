"""Joint tuning, on a simulated GPU whose regions' times do not add up."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from doccc.executors.interface import TaskFailed
from doccc.tuner import search, service, task
from doccc.tuner.joint import JointTuner
from doccc.tuner.space import record_of
from doccc.tuner.store import Measurement, TuningKey
from doccc.tuner.workload import workload_of
from tests.tuner.support import ARCH, Simulated, product, request_of, space_of
from tests.tuner.test_search import ENOUGH_SECONDS, products_request, results


@pytest.fixture(scope="module")
def two_products():
    return products_request(target="cuda", arch="sm_90a")


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(task, "_PATIENCE_FOR_ALL", 80)


class Crowded(Simulated):
    """Each region gains alone, the second more; but the two winners together are slower than the default."""

    def __init__(self, **options):
        super().__init__(None, **options)

    def costs(self, records):
        first, second = (record.parameters.get("columns") == 64 for record in records)
        return [5, 5] if first and second else [4 - 0.4 * first, 4 - 0.8 * second]


def columns(answer):
    return [result.schedule and result.schedule.parameters["columns"] for result in results(answer)]


def test_winners_that_hinder_each_other_give_way_to_the_fastest_whole(two_products, store):
    answer = service.tune(two_products, ENOUGH_SECONDS, store, Crowded())
    assert columns(answer) == [None, 64]
    assert not answer.warnings


def test_what_an_earlier_search_chose_races_again_however_little_it_gains_alone():
    workload = workload_of(request_of(product()).regions[0])
    own = task.TuningTask(TuningKey(workload, (), ARCH, "a chip"), space := space_of(workload), [0], [0])
    chosen = space.varied(own.default, random.Random(0))
    own.recall([Measurement(record_of(own.default), record_of(chosen), 1.05)], [record_of(chosen)])
    own.learn(fastest := replace(own.default, block_rows=101), 0.9)
    assert JointTuner([own]).propose(8) == [(fastest,), (chosen,)]


def test_interrupted_joint_tuning_leaves_its_leader(two_products, store):
    chip, races = Crowded(), []
    race = chip._race
    chip._race = lambda *arguments: races.append(race(*arguments)) or races[-1]

    def interrupt(_):
        if any(ratio == pytest.approx(0.9) for ratios in races for ratio in ratios):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        service.tune(two_products, ENOUGH_SECONDS, store, chip, report=interrupt)
    assert columns(service.answer(two_products, store)) == [None, 64]


def test_the_next_search_goes_on_from_the_races_of_an_interrupted_one(two_products, store):
    chip, raced = Crowded(), []
    race = chip._race

    def noting(seconds, baseline, *trials):
        raced.extend(str(trial.records) for trial in trials)
        return race(seconds, baseline, *trials)

    def interrupt(_):
        if raced:
            raise KeyboardInterrupt

    chip._race = noting
    with pytest.raises(KeyboardInterrupt):
        service.tune(two_products, ENOUGH_SECONDS, store, chip, report=interrupt)
    before = len(raced)
    assert columns(service.tune(two_products, ENOUGH_SECONDS, store, chip)) == [None, 64]
    assert len(set(raced)) == len(raced) > before


def test_a_crash_in_a_race_costs_only_the_configuration_at_fault(two_products, store):
    chip = Crowded()
    chip.width, race = 8, chip._race

    def crashing(seconds, baseline, *trials):
        if any(chip.costs(trial.records) == [5, 5] for trial in trials):
            raise TaskFailed("its process ended (Segmentation fault)")
        return race(seconds, baseline, *trials)

    chip._race = crashing
    answer = service.tune(two_products, ENOUGH_SECONDS, store, chip)
    assert columns(answer) == [None, 64]
    assert "Segmentation fault" in answer.warnings[0]


def test_a_race_that_fails_leaves_each_region_its_own_winner_and_warns(two_products, store):
    def failing(*_):
        raise TaskFailed("no device memory is left")

    chip = Simulated(lambda instance, record: 3 if instance and record.parameters.get("columns") == 64 else 4)
    chip._race = failing
    answer = service.tune(two_products, ENOUGH_SECONDS, store, chip)
    assert columns(answer) == [None, 64]
    assert "no device memory is left" in answer.warnings[0]


def test_a_leader_whose_result_is_wrong_in_the_end_is_dropped(two_products, store):
    chip = Crowded()
    race = chip._race

    def spoiling(*arguments):
        chip.is_wrong = lambda _, record: record.parameters.get("columns") == 64
        return race(*arguments)

    chip._race = spoiling
    assert columns(service.tune(two_products, ENOUGH_SECONDS, store, chip)) == [None, None]


def test_joint_tuning_has_its_part_of_the_budget(two_products, store, monkeypatch):
    clock, races = [0.0], []
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(task, "_PATIENCE_FOR_ALL", 10_000)

    def slow(instance, record):
        clock[0] += 1
        return 3 if record.parameters.get("columns") == 64 else 4

    chip = Simulated(slow)
    race = chip._race
    chip._race = lambda *arguments: races.append(clock[0]) or race(*arguments)
    service.tune(two_products, 300, store, chip)
    assert 180 < races[0] < 225
    assert clock[0] <= 300


def test_noisy_races_find_most_of_the_gain_that_regions_alone_do_not_show():
    workload, chance = workload_of(request_of(product()).regions[0]), np.random.default_rng(1)
    tasks = [
        task.TuningTask(TuningKey(workload, (), ARCH, "a chip"), space_of(workload), [n], [0])
        for n in range(20)
    ]
    effects = {}
    for each in tasks:
        each.share = 1 / len(tasks)
        for rows in (101, 102):
            each.learn(schedule := replace(each.default, block_rows=rows), 0.98)
            effects[each, schedule] = chance.normal(0, 0.004)

    def log_ratio(configuration):
        return sum(effects.get(entry, 0) for entry in zip(tasks, configuration, strict=True))

    joint = JointTuner(tasks)
    for _ in range(12):
        configurations = joint.propose(8)
        noise = chance.normal(0, 0.002, len(configurations)) + chance.normal(0, 0.002)
        joint.learn(
            configurations, np.exp([log_ratio(configuration) for configuration in configurations] + noise)
        )
    best = sum(min(effects.get((each, schedule), 0) for schedule in each.shortlist) for each in tasks)
    assert log_ratio(joint.leader) < 0.9 * best < 0
