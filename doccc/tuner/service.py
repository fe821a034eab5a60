"""Answers a request from a store, after a search if one is wanted. A build and the server both call this."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from doccc.errors import Error, InputError
from doccc.executors.interface import Device, Executor, device_here
from doccc.ir.buckets import lies_within
from doccc.schedule.architecture import Architecture
from doccc.schedule.bucket_defaults import defaults_by_bucket
from doccc.tuner.building import backend_of
from doccc.tuner.messages import Answer, Chip, ChipAnswer, RegionAnswer, Request, Result
from doccc.tuner.proxy_benchmark import benchmark_points, instances_of
from doccc.tuner.search import Search
from doccc.tuner.space import Space
from doccc.tuner.store import Best, Store, StoreError, TuningKey
from doccc.tuner.task import TuningTask
from doccc.tuner.transfer import transferred
from doccc.tuner.trials import Setting, Trials
from doccc.tuner.workload import Workload, part_of, points_of, workload_of


def answer(request: Request, store: Store, devices: Sequence[Device] = ()) -> Answer:
    """`devices` are those that have just been searched on."""
    searched = {device.arch: device.name for device in devices}
    chips = []
    for chip in request.chips:
        device = searched.get(chip.arch) or chip.device or _likeliest_device(request, chip, store)
        known = store.results(chip.arch, device) if device else []
        arch = _architecture(request, chip.arch)
        regions = (
            _region_answer(workload_of(text), known, arch, chip.arch in searched) for text in request.regions
        )
        chips.append(ChipAnswer(device, tuple(regions)))
    return Answer(tuple(chips))


def devices_for(request: Request, executor: Executor) -> list[Device]:
    """A device for each of the request's chips that can be measured. Raises InputError if none can."""
    devices = []
    for chip in request.chips:
        at_hand = executor.devices(request.target, chip.arch)
        devices += [device for device in at_hand if chip.device in (None, device.name)][:1]
    if not devices:
        wanted = " or ".join(chip.device or chip.arch for chip in request.chips)
        raise InputError(f"tuning needs a machine with {wanted} to measure on, and there is none")
    return devices


def tune(
    request: Request,
    seconds: float,
    store: Store,
    executor: Executor,
    uses_cache: bool = True,
    report: Callable[[float], None] = lambda _: None,
) -> Answer:
    """The chips share the seconds. `report` is told those spent after each round, and may raise to end it."""
    start, devices = time.monotonic(), devices_for(request, executor)
    store.prepare()
    lacking = {chip.arch for chip in request.chips} - {device.arch for device in devices}
    warnings = [f"{arch} was not tuned: no machine at hand can run its code" for arch in sorted(lacking)]
    measured = 0
    for position, device in enumerate(devices):
        setting = Setting(device, executor, store, uses_cache, lambda: report(time.monotonic() - start))
        search = _search(request, setting)
        try:
            search.run((start + seconds - time.monotonic()) / (len(devices) - position))
        except StoreError:
            raise
        except Error as error:
            warnings.append(f"tuning for {device.arch} ended early: {str(error).splitlines()[0]}")
        measured += search.measured
        warnings += (f"tuning for {device.arch}: {trouble}" for trouble in search.troubles())
    return Answer(answer(request, store, devices).chips, measured, tuple(warnings))


def _architecture(request: Request, name: str) -> Architecture[Any]:
    return backend_of(request.target, name).architectures[0]


def _likeliest_device(request: Request, chip: Chip, store: Store) -> str | None:
    names, own = store.devices(chip.arch), device_here(request.target, chip.arch)
    return own.name if own and own.name in names else next(iter(names), None)


def _region_answer(
    workload: Workload, known: Sequence[Best], arch: Architecture[Any], was_searched: bool
) -> RegionAnswer:
    own = [Result("tuned", b.schedule, round(b.gain, 3), b.sizes) for b in known if b.hash == workload.hash]
    results = own or filter(None, [transferred(workload, known, arch)])
    return RegionAnswer(workload.hash, tuple(results), workload.refusal if was_searched else None)


def _search(request: Request, setting: Setting) -> Search:
    workloads = [workload_of(text) for text in request.regions]
    instances = instances_of(request, workloads)
    places: defaultdict[str, list[int]] = defaultdict(list)
    for position, instance in enumerate(instances):
        places[instance.text].append(position)
    runs: Counter[str] = Counter()
    for use in request.program:
        runs[workloads[use.region].text] += use.runs
    weights = [max(runs[instance.text], 1) / len(places[instance.text]) for instance in instances]

    device, store = setting.device, setting.store
    arch, known = _architecture(request, device.arch), store.results(device.arch, device.name)
    count = len(benchmark_points(instances))
    tasks = []
    for workload in {workload.text: workload for workload in workloads if workload.text in places}.values():
        hints = [r.schedule for r in _region_answer(workload, known, arch, False).results if r.schedule]
        for task in _tasks(workload, places[workload.text], count, arch, device):
            task.recall(store.measurements(task.key), hints)
            tasks.append(task)
    return Search(setting, Trials(setting, instances, weights, tasks), tasks)


def _tasks(
    workload: Workload, instances: Sequence[int], count: int, arch: Architecture[Any], device: Device
) -> Iterator[TuningTask]:
    """A task for each part of the workload's sizes that has a default of its own.

    The benchmark is run at `count` points.
    """
    dims = workload.signature.all_dims
    points = points_of(workload.signature) if dims else [{}] * count
    for sizes, default in defaults_by_bucket(workload.region, workload.signature.dims, arch):
        inside = [n for n, at in enumerate(points) if lies_within(at, sizes)]
        key = TuningKey(workload, part_of(sizes, dims), device.arch, device.name)
        yield TuningTask(key, Space(workload.region, arch, default), instances, inside)
