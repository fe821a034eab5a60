"""The model checks and the benchmark must not pass a wrong answer or flatter doccc."""

import contextlib
import os
import threading

import numpy as np
import pytest

from models.checks.networks import judge
from models.harness.accuracy import Sample, relative_error
from models.harness.cases import Case
from models.harness.pool import Worker, WorkerError
from models.harness.regions import Ceilings, region_times
from models.harness.trial import DOCCC, Outcome, Timing

SAMPLES = tuple(Sample((x,), 2 * x) for x in (np.float32([3, 4]), np.float32([-1, 7])))


def test_error_is_the_ratio_of_norms():
    assert relative_error(np.float32([3, 5]), np.float32([3, 4])) == pytest.approx(0.2)


def test_one_zeroed_element_of_a_large_output_fails():
    sample = Sample((), np.ones(100_000, np.float32))
    output = np.append(sample.output[:-1], np.float32(0))
    assert judge(lambda _: output, (sample, sample), 4e-2).faults == ("over the tolerance",)


def test_an_output_that_only_broadcasts_to_the_reference_is_refused():
    with pytest.raises(ValueError, match="shape"):
        relative_error(np.ones(3), np.ones((1, 3)))


def test_a_right_model_passes():
    assert judge(lambda sample: 2 * sample.inputs[0], SAMPLES, 1e-4).faults == ()


@pytest.mark.parametrize("output", [SAMPLES[0].output, np.float32([np.nan, 8])], ids=["constant", "nan"])
def test_a_wrong_model_fails(output):
    assert judge(lambda sample: output, SAMPLES, 1e-4).faults == ("over the tolerance",)


def test_bits_that_change_between_calls_fail():
    drifts = iter([0, 0, 1e-5])
    verdict = judge(lambda sample: sample.output + next(drifts), SAMPLES, 1e-4)
    assert verdict.faults == ("a second call gave other bits",)


def test_the_ratio_is_over_the_fastest_peer_that_ran():
    engines = {DOCCC: Timing([1, 2, 9]), "a": Timing([8]), "b": Timing([3, 5, 6]), "c": Timing(note="absent")}
    assert Outcome("chip", "seeded", engines, 1e-4).ratio() == 2.5


def test_a_floor_is_the_slower_of_arithmetic_and_traffic():
    region = {"id": 0, "kind": "map", "nodes": [], "variants": [{"recipe": "map", "parameters": {}}]}
    regions = [{**region, "flops": 600, "bytes": 10}, {**region, "flops": 100, "bytes": 40}]
    times = region_times(regions, [7, 9], Ceilings(flops_per_second=100, bytes_per_second=10))
    assert [(time.floor, time.gap, time.bound_by) for time in times] == [(6, 1, "flops"), (4, 5, "bytes")]


def test_a_case_takes_its_targets_defaults():
    assert Case.parse("cuda", "bert") == Case("cuda", "bert", "default", 1)
    assert Case.parse("cpu", "vit:default:8") == Case("cpu", "vit", "fp32", 8)


@pytest.mark.parametrize("text", ["alexnet", "bert:fp16", "bert:fp32:0", "bert:fp32:1:1"])
def test_a_bad_case_is_named(text):
    with pytest.raises(ValueError, match=text):
        Case.parse("cpu", text)


def test_a_worker_keeps_its_state_through_an_exception():
    with contextlib.closing(Worker(list, [1, 2])) as worker:
        assert worker.call("pop", timeout=60) == 2
        with pytest.raises(WorkerError, match="TypeError"):
            worker.call("append", timeout=60)
        assert worker.call("pop", timeout=60) == 1


def test_a_worker_that_dies_is_reported():
    with contextlib.closing(Worker(os._exit, 3)) as worker, pytest.raises(WorkerError, match="exit status 3"):
        worker.call("anything", timeout=60)


def test_a_worker_that_hangs_is_reported():
    with (
        contextlib.closing(Worker(threading.Event)) as worker,
        pytest.raises(WorkerError, match="more than"),
    ):
        worker.call("wait", timeout=0.2)
