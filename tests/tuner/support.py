"""Requests for small models, and executors that need no other process."""

import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from doccc.backends import backend_for
from doccc.executors.interface import Device, device_here
from doccc.options import Options
from doccc.schedule.constraints import choose
from doccc.tuner.building import build
from doccc.tuner.messages import Chip
from doccc.tuner.request import request_for
from doccc.tuner.space import Space, record_of
from doccc.tuner.store import Finding, Standing, TuningKey
from doccc.tuner.timing import SPANS, Comparison, compare, over_spans, race
from doccc.tuner.workload import workload_of
from tests.directives.support import named_model, planned

ARCH = "x86-64-v3"


def product(rows=40, depth=48, columns=64):
    signature = f"(float[{rows}, {depth}] x) => (float[{rows}, {columns}] y)"
    return named_model(signature, "p = MatMul(x, w) y = Relu(p)", w=(depth, columns))


def request_of(model, target="cpu", arch=ARCH, **options):
    return request_for(
        planned(model, target=target, arch=arch, scheduled=False, **options), target, [Chip(arch)]
    )


def space_of(workload, target="cpu", arch=ARCH):
    (found,) = backend_for(Options(target, archs=(arch,))).architectures
    return Space(workload.region, found, choose(workload.region, found.recipes, found.chip))


def put_result(
    store, model, gain=1.25, device="a test's chip", target="cpu", arch=ARCH, precision=None, **parameters
):
    """Stores the default of the model's first region, with some parameters changed, as its best."""
    workload = workload_of(request_of(model, target, arch, precision=precision).regions[0])
    record = record_of(space_of(workload, target, arch).default)
    record.parameters.update(parameters)
    store.record(findings=[Finding(TuningKey(workload, (), arch, device), Standing.CONFIRMED, record, gain)])
    return workload


def variants(model):
    return [variant for region in model.report["regions"] for variant in region["variants"]]


class Done:
    """A task that has run already."""

    def __init__(self, function, arguments):
        self.value = self.error = None
        try:
            self.value = function(*(a.result() if isinstance(a, Done) else a for a in arguments))
        except Exception as error:
            self.error = error

    def wait(self):
        if self.error:
            raise self.error

    def result(self):
        self.wait()
        return self.value


class Inline:
    """Runs tasks in this process, where a test's patches and the emulator hold."""

    width = 1

    def __init__(self, folder):
        self.folder = Path(tempfile.mkdtemp(dir=folder))

    def devices(self, target, arch):
        return [device_here(target, arch)]

    def start(self, function, *arguments, seconds, device=None):
        with mock.patch.object(tempfile, "tempdir", str(self.folder)):
            return Done(function, arguments)


class Simulated:
    """Builds nothing. `cost(instance, record)` gives a region's time, and may raise as a crash would."""

    width, folder = 2, None

    def __init__(self, cost, is_wrong=lambda instance, record: False, whole_ratio=None):
        self.cost, self.is_wrong, self.whole_ratio = cost, is_wrong, whole_ratio
        self.specs = []

    def devices(self, target, arch):
        return [Device(target, arch, "a simulated chip")]

    def start(self, function, *arguments, seconds, device=None):
        return Done({build: self._build, compare: self._compare, race: self._race}[function], arguments)

    def costs(self, records):
        return [self.cost(instance, record) for instance, record in enumerate(records)]

    def _build(self, spec, *_):
        self.specs.append(spec)
        records = [own[0][1] for own in spec.schedules]
        return SimpleNamespace(records=records, checked=spec.checked, span=SPANS[spec.target])

    def _results(self, built):
        values = {n: 1 + self.is_wrong(n, built.records[n]) for n in built.checked}
        return {(0, f"s{n}_p0"): np.array([[value, 2.0], [0, 0]]) for n, value in values.items()}

    def _race(self, seconds, baseline, *trials):
        return [self._compare(baseline, trial).whole_ratio for trial in trials]

    def _compare(self, baseline, trial, *_):
        before, after = (np.array([self.costs(built.records)], float) for built in (baseline, trial))
        ratios = over_spans(after, trial.span) / over_spans(before, trial.span)
        return Comparison(
            before, ratios, self.whole_ratio or after.sum() / before.sum(), self._results(trial)
        )
