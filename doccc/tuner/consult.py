"""The tuner's part in a build: one request for the whole program, and a check of every answer."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import msgspec

from doccc.codegen.backend import Backend
from doccc.codegen.cache import digest
from doccc.executors import executor_for
from doccc.ir.index import Dim
from doccc.ir.program import Program, Region
from doccc.ir.transform import anonymous
from doccc.options import Options, Progress
from doccc.schedule.architecture import Architecture
from doccc.schedule.legality import Illegal, require
from doccc.schedule.selection import TunedSchedule
from doccc.tuner import service
from doccc.tuner.client import Client, Unanswered, printable
from doccc.tuner.messages import Answer, Chip, RegionAnswer, Request, Result
from doccc.tuner.request import ordered_dims, request_for
from doccc.tuner.space import schedule_of
from doccc.tuner.store import Store, StoreError
from doccc.tuner.workload import sizes_of


@dataclass
class Consultation:
    """The tuned schedules for the scheduler, and the rest for the report."""

    schedules: dict[tuple[str, int], list[TunedSchedule]] = field(default_factory=dict)
    account: dict[str, Any] = field(default_factory=lambda: {"requests": 0, "measured": 0})
    warnings: list[str] = field(default_factory=list)


def store_state(options: Options, backend: Backend) -> str | None:
    """What the answers for a build depend on besides its program; None if they cannot be foreseen."""
    if options.tune or options.tuner:
        return None
    store = Store(options.store)
    try:
        if not _has_results(store, backend):
            return "untuned"
        return digest(
            store.digest(), repr(_chips(options, backend)), repr(list(map(backend.device, backend.archs)))
        )
    except StoreError:
        return None


def consult(program: Program, backend: Backend, options: Options, progress: Progress | None) -> Consultation:
    """`program` holds canonical regions. With no tuner named, the local store answers."""
    result, store = Consultation(), Store(options.store)

    @cache
    def request() -> Request:
        return request_for(program, options.target, _chips(options, backend))

    def report(spent: float) -> None:
        if progress and options.tune:
            progress("tune", round(min(spent, options.tune)), round(options.tune))

    report(0)
    answer = None
    if options.tuner:
        answer = _ask_server(request(), options.tuner, options.tune, report, result)
    elif options.tune:
        with executor_for(options.cluster, options.jobs) as executor:
            answer = service.tune(request(), options.tune, store, executor, options.cache, report)
    else:
        try:
            answer = service.answer(request(), store) if _has_results(store, backend) else None
        except StoreError as error:
            result.warnings.append(f"{error}. The build uses default schedules")
    if answer:
        _adopt(answer, request(), program, backend, options, result)
    return result


def _has_results(store: Store, backend: Backend) -> bool:
    return any(map(store.devices, backend.archs))


def _chips(options: Options, backend: Backend) -> list[Chip]:
    return [Chip(arch, None if options.archs else backend.device(arch)) for arch in backend.archs]


def _ask_server(
    request: Request, url: str, seconds: float | None, report: Callable[[float], None], result: Consultation
) -> Answer | None:
    body, client = msgspec.json.encode(request), Client(url)
    exchange = {
        "url": client.url,
        "sha256": hashlib.sha256(body).hexdigest(),
        "bytes": len(body),
        "regions": len(request.regions),
        "seconds": seconds,
        "error": None,
    }
    result.account |= {"requests": 1, "exchanges": [exchange]}
    try:
        answer = client.tune(body, seconds, report) if seconds else client.look_up(body)
        if [len(chip.regions) for chip in answer.chips] != [len(request.regions)] * len(request.chips):
            raise Unanswered("its answer is for another program")
    except Unanswered as error:
        exchange["error"] = str(error)
        result.warnings.append(
            f"the tuner at {client.url} gave no schedules: {error}. The build uses defaults"
        )
        return None
    return answer


def _adopt(
    answer: Answer,
    request: Request,
    program: Program,
    backend: Backend,
    options: Options,
    result: Consultation,
) -> None:
    """Turns the records that are legal into tuned schedules, and notes each region's outcome."""
    teller = f"the tuner at {options.tuner}" if options.tuner else "the tuning store"
    regions = [Region(anonymous(region.body)[0]) for region in program.regions]
    outcomes, illegal = [], []
    for arch, chip in zip(backend.architectures, answer.chips, strict=True):
        checked: dict[Region, list[TunedSchedule] | str] = {}
        for position, (region, use) in enumerate(zip(regions, request.program, strict=True)):
            told = chip.regions[use.region]
            if region not in checked:
                checked[region] = _tuned_schedules(
                    told, region, ordered_dims(region, program.signature), arch
                )
            tuned, cause = checked[region], told.refusal
            if isinstance(tuned, str):
                outcome, cause = "illegal", tuned
                illegal.append(f"{program.regions[position].title(position)}: {cause}")
            else:
                outcome = tuned[0].source if tuned else "refused" if cause else "unknown"
                result.schedules[arch.name, position] = tuned
            place = {"region": position, "arch": arch.name, "device": chip.device, "hash": told.hash}
            outcomes.append({**place, "outcome": outcome, "cause": cause and printable(cause)})

    result.warnings += [
        f"{teller}: {printable(text)}" if options.tuner else text for text in answer.warnings[:16]
    ]
    if illegal:
        result.warnings.append(
            f"{teller} gave illegal schedules for {len(illegal)} regions, which keep their defaults. "
            f"The first is {printable(illegal[0])}"
        )
    # A store that knows nothing of use leaves the library as it would be with no store.
    if options.tune or options.tuner or illegal or any(result.schedules.values()):
        result.account |= {"measured": answer.measured, "outcomes": outcomes}


def _tuned_schedules(
    told: RegionAnswer, region: Region, dims: Sequence[Dim], arch: Architecture[Any]
) -> list[TunedSchedule] | str:
    """The region's tuned schedules, or why one is illegal."""
    try:
        return [_tuned_schedule(each, region, dims, arch) for each in told.results]
    except Illegal as refusal:
        return str(refusal)


def _tuned_schedule(
    told: Result, region: Region, dims: Sequence[Dim], arch: Architecture[Any]
) -> TunedSchedule:
    positions = (position for factors, _, _ in told.sizes for position in factors)
    require(all(position < len(dims) for position in positions), "it is for a dimension that is not there")
    evidence: dict[str, object] = {"gain": told.gain}
    if told.source == "transferred":
        evidence |= {"neighbour": told.neighbour, "distance": told.distance}
    schedule = schedule_of(told.schedule, region, arch) if told.schedule else None
    return TunedSchedule(sizes_of(told.sizes, dims), schedule, told.source, evidence)
