"""Runs a table of cases beside their peers, with the options that all such benchmarks share.

Cases are built in parallel, each in its own process. Then they are timed one at a time, while the other
processes sleep.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from models.harness import regions, tables
from models.harness.cases import Case
from models.harness.export import BUILD
from models.harness.pool import Pool, Worker, WorkerError, pool_for
from models.harness.trial import DOCCC, Outcome, Settings, Timing, Trial

Record = dict[str, Any]

# Each case that waits to be timed holds a process and its model in memory.
CASES_AT_ONCE = {"cpu": 4, "cuda": 48}
TIMING_TIMEOUT = 120


class Benchmark:
    """One run over some cases. `records` is what the JSON file holds."""

    def __init__(
        self, trial: type[Trial], peers: tuple[str, ...], arguments: argparse.Namespace, pool: Pool
    ) -> None:
        self.trial = trial
        self.arguments = arguments
        self.pool = pool
        self.on_gpu = arguments.target == "cuda"
        self.settings = Settings(
            front_end=arguments.front_end,
            archs=tuple(arguments.arch),
            peers=peers,
            rounds=arguments.rounds,
            threads=arguments.threads,
            build_threads=pool.share,
        )
        self.records: list[Record] = []
        self.profiles: list[str] = []
        self.titles = ["Model", "Precision", "Batch"]
        self.titles += [f"{name}, ms (error)" for name in (DOCCC, *self.settings.peers)]
        self.titles += ["Ratio"] * bool(self.settings.peers) + ["Host, µs"] * self.on_gpu

    def run(self, cases: Sequence[Case]) -> list[Record]:
        at_once = CASES_AT_ONCE[self.arguments.target]
        for first in range(0, len(cases), at_once):
            group = cases[first : first + at_once]
            pending = [self.pool.submit(self._prepare, case) for case in group]
            prepared = [future.result() for future in pending]
            if first == 0:
                print(tables.header(self.titles), flush=True)
            for case, worker in zip(group, prepared, strict=True):
                self._finish(case, worker)
        devices = {record["device"] for record in self.records if "device" in record}
        print(f"\nMedians of {self.settings.rounds} rounds on {', '.join(devices) or 'no device'}.")
        print(f"Ratio is the fastest peer's time over doccc's. Every round is in {self.arguments.json}.")
        print(*self.profiles, sep="\n", end="", flush=True)
        return self.records

    def _finish(self, case: Case, worker: Worker | WorkerError) -> None:
        record: Record = {**asdict(case), "failure": None}
        self.records.append(record)
        if isinstance(worker, WorkerError):
            self._fail(case, record, worker)
        else:
            self._measure(case, record, worker)
            worker.close()
        self._save()

    def _prepare(self, case: Case) -> Worker | WorkerError:
        worker = self.pool.start(self.trial, case, self.settings)
        try:
            ours: Timing = worker.call("prepare_doccc", self.arguments.timeout)
            _say(f"{case}: doccc built in {ours.prepare_seconds:.1f} s, error {ours.error:.1e}")
            if self.settings.peers:
                worker.call("prepare_peers", self.arguments.timeout)
                _say(f"{case}: peers prepared")
        except WorkerError as error:
            _say(f"{case}: {error}")
            worker.close()
            return error
        return worker

    def _measure(self, case: Case, record: Record, worker: Worker) -> None:
        try:
            outcome: Outcome = worker.call("measure", TIMING_TIMEOUT + 15 * self.settings.rounds)
        except WorkerError as error:
            _say(f"{case}: {error}")
            self._fail(case, record, error)
            return
        ratio = outcome.ratio()
        record.update(asdict(outcome), ratio=ratio)
        if _is_wrong(outcome.engines[DOCCC], outcome.tolerance):
            record["failure"] = "over the tolerance"
        cells = [_cell(outcome.engines[name], outcome.tolerance) for name in (DOCCC, *self.settings.peers)]
        if self.settings.peers:
            cells.append(f"{ratio:.2f}x" if ratio else "no peer")
        if self.on_gpu:
            cells.append(f"{outcome.host_seconds * 1e6:.1f}" if outcome.host_seconds else "")
        print(tables.row([case.model, case.precision, case.batch, *cells]), flush=True)
        if self.arguments.regions:
            self._profile(case, record, worker)

    def _profile(self, case: Case, record: Record, worker: Worker) -> None:
        try:
            times, ceilings = worker.call("profile", TIMING_TIMEOUT)
        except WorkerError as error:
            _say(f"{case}, timing its regions: {error}")
            record["failure"] = error.summary
            return
        record.update(regions=[asdict(time) for time in times], ceilings=asdict(ceilings))
        heading = f"\n{case}: {regions.summary(times, ceilings)}\n\n"
        worst = sorted(times, key=lambda time: -time.gap)[: self.arguments.top]
        self.profiles.append(f"{heading}{regions.table(worst)}\n")
        with self.arguments.regions_file.open("a", encoding="utf-8") as file:
            file.write(f"{heading}{regions.table(times)}\n")

    def _fail(self, case: Case, record: Record, error: WorkerError) -> None:
        record["failure"] = error.summary
        cells = [case.model, case.precision, case.batch, f"FAILED: {error.summary}"]
        print(tables.row(cells + [""] * (len(self.titles) - len(cells))), flush=True)

    def _save(self) -> None:
        """Called after each case, so that a run that is cut short keeps what it measured."""
        document = {"version": 1, "settings": asdict(self.settings), "cases": self.records}
        self.arguments.json.write_text(json.dumps(document, indent=1), encoding="utf-8")


def _is_wrong(timing: Timing, tolerance: float) -> bool:
    return timing.error is None or timing.error >= tolerance


def _cell(timing: Timing, tolerance: float) -> str:
    if timing.note:
        return timing.note
    warning = ", OVER THE TOLERANCE" if _is_wrong(timing, tolerance) else ""
    spelling = ", joined" if timing.spelling == "joined" else ""
    return f"{median(timing.seconds) * 1e3:#.4g} ({timing.error:.1e}{warning}){spelling}"


def _say(message: str) -> None:
    print(f"{message}\n", end="", file=sys.stderr, flush=True)  # One write, as several threads call this.


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parser(description: str, case_syntax: str) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.set_defaults(front_end="torch")
    add = result.add_argument
    add("cases", nargs="*", metavar=case_syntax, help="default: the target's whole table")
    add("--target", choices=("cpu", "cuda"), default="cpu")
    add("--arch", action="append", default=[], help="passed to doccc")
    add("--threads", type=_positive, help="cpu: threads for each engine (default: its own choice)")
    add("--no-peers", action="store_true", help="time and check doccc alone")
    add("--rounds", type=_positive, default=7)
    add("--regions", action="store_true", help="print each region's time beside its floor")
    add("--top", type=_positive, help="print only this many regions of a case; the file has all")
    add("--json", type=Path, help="default: in build/; regions go beside it, in *-regions.md")
    add("--jobs", type=_positive, help="cases to build at a time (default: one for each core)")
    add("--timeout", type=_positive, default=300, help="seconds to build a case; as many more for its peers")
    return result


def run(
    name: str, cases: Sequence[Case], trial: type[Trial], peers: Sequence[str], arguments: argparse.Namespace
) -> list[Record]:
    """Prints the table, and returns a record for each case. `name` is that of the default JSON file."""
    if arguments.threads and arguments.target != "cpu":
        sys.exit("--threads is for the cpu target")
    arguments.json = arguments.json or BUILD / f"{name}-{arguments.target}.json"
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.regions_file = arguments.json.with_name(f"{arguments.json.stem}-regions.md")
    if arguments.regions:
        arguments.regions_file.write_text("# Regions in program order\n", encoding="utf-8")
    with pool_for(len(cases), arguments.jobs) as pool:
        return Benchmark(trial, () if arguments.no_peers else tuple(peers), arguments, pool).run(cases)


def exit_status(records: Sequence[Record]) -> int:
    """1 if doccc failed a case or missed its tolerance."""
    return int(any(record["failure"] for record in records))
