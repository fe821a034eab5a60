"""Time doccc beside its peers at equal precision.

All cases are built in parallel, each in its own process. Then they are timed one at a time, while the other
processes sleep. The exit status is 1 if doccc failed a case or missed its tolerance.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from models.harness import regions, tables
from models.harness.accuracy import TOLERANCES
from models.harness.cases import FRONT_ENDS, Case
from models.harness.export import BUILD
from models.harness.pool import Pool, Worker, WorkerError, pool_for
from models.harness.trial import DOCCC, Outcome, Settings, Timing
from models.harness.trial_cpu import ONNX_RUNTIME, OPENVINO, CpuTrial
from models.harness.trial_cuda import MAX_AUTOTUNE, TORCH_COMPILE, CudaTrial

DEFAULT_CASES = {
    "cpu": """
        resnet18:fp32:1   resnet18:bf16:1   resnet18:fp32:32
        segformer:fp32:1  segformer:bf16:1
        resnet50:fp32:1
        bert:fp32:1       bert:bf16:1
        vit:fp32:1
    """,
    "cuda": """
        resnet18:fp16:1   resnet18:fp16:32  resnet18:tf32:1   resnet18:tf32:32
        segformer:fp16:1  segformer:fp16:8  segformer:tf32:1  segformer:tf32:16
        resnet50:fp16:1   resnet50:fp16:32
        bert:fp16:1       bert:fp16:32
        vit:fp16:1        vit:fp16:32
        segformer:default:1  bert:default:1  bert:default:32
    """,
}
TIMING_TIMEOUT = 120


class Benchmark:
    """One run over some cases. `records` is what the JSON file holds."""

    def __init__(self, arguments: argparse.Namespace, pool: Pool) -> None:
        self.arguments = arguments
        self.pool = pool
        self.on_gpu = arguments.target == "cuda"
        self.settings = Settings(
            front_end=arguments.front_end or ("torch" if self.on_gpu else "onnx"),
            archs=tuple(arguments.arch),
            peers=_peers(arguments),
            rounds=arguments.rounds,
            threads=arguments.threads,
            build_threads=pool.share,
        )
        self.records: list[dict[str, Any]] = []
        self.profiles: list[str] = []
        self.titles = ["Model", "Precision", "Batch"]
        self.titles += [f"{name}, ms (error)" for name in (DOCCC, *self.settings.peers)]
        self.titles += ["Ratio"] * bool(self.settings.peers) + ["Host, µs"] * self.on_gpu

    def run(self, cases: list[Case]) -> bool:
        """Print the table, and say whether doccc was right in every case."""
        pending = [self.pool.submit(self._prepare, case) for case in cases]
        prepared = [future.result() for future in pending]
        print(tables.header(self.titles), flush=True)
        for case, worker in zip(cases, prepared, strict=True):
            record: dict[str, Any] = {**asdict(case), "failure": None}
            self.records.append(record)
            if isinstance(worker, WorkerError):
                self._fail(case, record, worker)
            else:
                self._measure(case, record, worker)
                worker.close()
            self._save()
        devices = {record["device"] for record in self.records if "device" in record}
        print(f"\nMedians of {self.settings.rounds} rounds on {', '.join(devices) or 'no device'}.")
        print(f"Ratio is the fastest peer's time over doccc's. Every round is in {self.arguments.json}.")
        print(*self.profiles, sep="\n", end="", flush=True)
        return not any(record["failure"] for record in self.records)

    def _prepare(self, case: Case) -> Worker | WorkerError:
        worker = self.pool.start(CudaTrial if self.on_gpu else CpuTrial, case, self.settings)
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

    def _measure(self, case: Case, record: dict[str, Any], worker: Worker) -> None:
        try:
            outcome: Outcome = worker.call("measure", TIMING_TIMEOUT + 15 * self.settings.rounds)
        except WorkerError as error:
            _say(f"{case}: {error}")
            self._fail(case, record, error)
            return
        ratio = outcome.ratio()
        record.update(asdict(outcome), ratio=ratio)
        if _is_wrong(outcome.engines[DOCCC], case):
            record["failure"] = "over the tolerance"
        cells = [_cell(outcome.engines[name], case) for name in (DOCCC, *self.settings.peers)]
        if self.settings.peers:
            cells.append(f"{ratio:.2f}x" if ratio else "no peer")
        if outcome.host_seconds is not None:
            cells.append(f"{outcome.host_seconds * 1e6:.1f}")
        print(tables.row([case.model, case.precision, case.batch, *cells]), flush=True)
        if self.arguments.regions:
            self._profile(case, record, worker)

    def _profile(self, case: Case, record: dict[str, Any], worker: Worker) -> None:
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

    def _fail(self, case: Case, record: dict[str, Any], error: WorkerError) -> None:
        record["failure"] = error.summary
        cells = [case.model, case.precision, case.batch, f"FAILED: {error.summary}"]
        print(tables.row(cells + [""] * (len(self.titles) - len(cells))), flush=True)

    def _save(self) -> None:
        """Called after each case, so that a run that is cut short keeps what it measured."""
        document = {"version": 1, "settings": asdict(self.settings), "cases": self.records}
        self.arguments.json.write_text(json.dumps(document, indent=1), encoding="utf-8")


def _peers(arguments: argparse.Namespace) -> tuple[str, ...]:
    if arguments.no_peers:
        return ()
    if arguments.target == "cpu":
        return (OPENVINO, ONNX_RUNTIME)
    return (TORCH_COMPILE, MAX_AUTOTUNE) if arguments.max_autotune else (TORCH_COMPILE,)


def _is_wrong(timing: Timing, case: Case) -> bool:
    return timing.error is None or timing.error >= TOLERANCES[case.precision]


def _cell(timing: Timing, case: Case) -> str:
    if timing.note:
        return timing.note
    warning = ", OVER THE TOLERANCE" if _is_wrong(timing, case) else ""
    spelling = ", joined" if timing.spelling == "joined" else ""
    return f"{median(timing.seconds) * 1e3:#.4g} ({timing.error:.1e}{warning}){spelling}"


def _say(message: str) -> None:
    print(f"{message}\n", end="", file=sys.stderr, flush=True)  # One write, as several threads call this.


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="MODEL[:PRECISION[:BATCH]]", help="default: the target's whole table")
    add("--target", choices=DEFAULT_CASES, default="cpu")
    add("--front-end", choices=FRONT_ENDS, help="default: what the peers read (cpu: onnx, cuda: torch)")
    add("--arch", action="append", default=[], help="passed to doccc")
    add("--threads", type=_positive, help="cpu: threads for each engine (default: its own choice)")
    add("--no-peers", action="store_true", help="time and check doccc alone")
    add("--max-autotune", action="store_true", help="cuda: also time that mode, and count the faster")
    add("--rounds", type=_positive, default=7)
    add("--regions", action="store_true", help="print each region's time beside its floor")
    add("--top", type=_positive, help="print only this many regions of a case; the file has all")
    add("--json", type=Path, help="default: build/bench-TARGET.json; regions go beside it, in *-regions.md")
    add("--jobs", type=_positive, help="cases to build at a time (default: one for each core)")
    add("--timeout", type=_positive, default=300, help="seconds to build a case; as many more for its peers")
    return parser


def main() -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args()
    if arguments.threads and arguments.target != "cpu":
        parser.error("--threads is for the cpu target")
    if arguments.max_autotune and arguments.target != "cuda":
        parser.error("--max-autotune is for the cuda target")
    try:
        texts = arguments.cases or DEFAULT_CASES[arguments.target].split()
        cases = list(dict.fromkeys(Case.parse(arguments.target, text) for text in texts))
    except ValueError as error:
        parser.error(str(error))
    arguments.json = arguments.json or BUILD / f"bench-{arguments.target}.json"
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.regions_file = arguments.json.with_name(f"{arguments.json.stem}-regions.md")
    if arguments.regions:
        arguments.regions_file.write_text("# Regions in program order\n", encoding="utf-8")
    with pool_for(len(cases), arguments.jobs) as pool:
        return 0 if Benchmark(arguments, pool).run(cases) else 1
