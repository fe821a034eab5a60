"""Compile models through both front ends, and compare each library with eager PyTorch."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, as_completed
from dataclasses import dataclass
from typing import Any

from models.harness import tables
from models.harness.accuracy import PRECISIONS, TOLERANCES, Array, Sample, relative_error
from models.harness.cases import FRONT_ENDS, Case
from models.harness.export import Export, export
from models.harness.pool import WorkerError, pool_for


@dataclass(frozen=True)
class Verdict:
    error: float
    faults: tuple[str, ...]


def judge(run: Callable[[Sample], Array], samples: tuple[Sample, Sample], tolerance: float) -> Verdict:
    """Run both samples and then the first again, which exposes anything left over from a previous call."""
    first, second, again = (run(sample) for sample in (*samples, samples[0]))
    error = max(relative_error(first, samples[0].output), relative_error(second, samples[1].output))
    faults = {
        "over the tolerance": error >= tolerance,
        "a second call gave other bits": first.tobytes() != again.tobytes(),
        f"the output's type is {first.dtype}": first.dtype != samples[0].output.dtype,
    }
    return Verdict(error, tuple(fault for fault, found in faults.items() if found))


@dataclass(frozen=True)
class ExportJob:
    model: str

    def run(self) -> Export:
        return export(self.model)


@dataclass(frozen=True)
class CheckJob:
    case: Case
    front_end: str
    exported: Export
    archs: tuple[str, ...]
    threads: int

    def run(self) -> tuple[Verdict, float]:
        """The verdict, and the seconds that the build took."""
        start = time.perf_counter()
        source, library = self.exported.path(self.front_end), self.case.file(f"{self.front_end}.so")
        with self.case.compile(source, library=library, jobs=self.threads, archs=self.archs) as model:
            seconds = time.perf_counter() - start
            tolerance = TOLERANCES[self.case.precision]
            return judge(lambda sample: self._call(model, sample), self.exported.samples, tolerance), seconds

    def _call(self, model: Any, sample: Sample) -> Any:
        if self.case.target == "cpu":
            return model(*sample.inputs)
        import torch

        return model(*(torch.from_numpy(x).cuda() for x in sample.inputs)).cpu().numpy()


def check(cases: list[Case], arguments: argparse.Namespace) -> int:
    """Print one row for each case and front end. Returns how many failed."""
    rows = [(case, front_end) for case in cases for front_end in arguments.front_ends]
    titles = ["Model", "Front end", "Precision", "Weights", "Build, s", "Error", "Tolerance", "Result"]
    print(tables.header(titles), flush=True)
    with pool_for(len(rows), arguments.jobs) as pool:

        def run(job: Callable[..., object], *job_arguments: object) -> Any:
            with contextlib.closing(pool.start(job, *job_arguments)) as worker:
                return worker.call("run", arguments.timeout)

        def check_row(case: Case, front_end: str, pending: Future[Export]) -> tuple[bool, list[object]]:
            cells: list[object] = [case.model, front_end, case.precision]
            tolerance = f"{TOLERANCES[case.precision]:.0e}"
            try:
                exported = pending.result()
                verdict, seconds = run(CheckJob, case, front_end, exported, tuple(arguments.arch), pool.share)
            except WorkerError as error:
                print(f"{case} through {front_end}: {error}", file=sys.stderr, flush=True)
                return False, [*cells, "", "", "", tolerance, f"FAILED: {error.summary}"]
            result = f"FAILED: {'; '.join(verdict.faults)}" if verdict.faults else "ok"
            cells += [exported.weights, f"{seconds:.1f}", f"{verdict.error:.1e}", tolerance, result]
            return not verdict.faults, cells

        # The exports are queued first, so a row that waits for one never keeps it from starting.
        exports = {name: pool.submit(run, ExportJob, name) for name in dict.fromkeys(c.model for c in cases)}
        failures = 0
        for done in as_completed([pool.submit(check_row, c, f, exports[c.model]) for c, f in rows]):
            passed, cells = done.result()
            failures += not passed
            print(tables.row(cells), flush=True)
    print(f"\n{len(rows) - failures} of {len(rows)} passed on {arguments.target}", flush=True)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=PRECISIONS, default="cpu")
    parser.add_argument("--models", nargs="+", default=["resnet18", "segformer"])
    parser.add_argument("--precisions", nargs="+", help="default: all of the target's")
    parser.add_argument("--front-ends", nargs="+", choices=FRONT_ENDS, default=FRONT_ENDS)
    parser.add_argument("--arch", action="append", default=[], help="passed to doccc")
    parser.add_argument("--jobs", type=int, help="processes at a time (default: one for each core)")
    parser.add_argument("--timeout", type=float, default=400, help="seconds for one export or one row")
    arguments = parser.parse_args()
    precisions = arguments.precisions or PRECISIONS[arguments.target]
    try:
        cases = [Case.parse(arguments.target, f"{m}:{p}") for m in arguments.models for p in precisions]
    except ValueError as error:
        parser.error(str(error))
    return 1 if check(list(dict.fromkeys(cases)), arguments) else 0
