"""Compiles seeded random graphs with awkward values, and judges them against float64.

With no GPU, CUDA is emulated. The exit status is 1 if a graph gave a wrong answer or crashed.
"""

import argparse
import math
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext

import torch

from doccc.cores import usable_cores
from tests.backend_cuda.host import cuda_device
from tests.fuzz.generator import GRAPHS_IN_A_LIBRARY, kind_of, random_graph
from tests.fuzz.trial import FAILURES, Verdict, verdicts


def _in_worker(seeds, target):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)  # PyTorch warns of its own code at each export
    with cuda_device() if target == "cuda" else nullcontext():
        return verdicts(seeds, target, jobs=1)


class _Run:
    def __init__(self, batches, arguments):
        self.seeds_by_outcome = {}
        self._batches, self._arguments = iter(batches), arguments
        self._kinds, self._lock, self._start = Counter(), threading.Lock(), time.monotonic()

    def work(self):
        """Each job has a process of its own, so a kernel that kills it costs only its own batch."""
        while batch := self._next_batch():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                try:
                    while batch:
                        self._record(process.submit(_in_worker, batch, self._arguments.target).result())
                        batch = self._next_batch()
                except BrokenProcessPool:
                    self._record([Verdict(seed, "crashed", "its library's process died") for seed in batch])

    def _next_batch(self):
        with self._lock:
            return next(self._batches, None) if self._seconds() < self._arguments.seconds else None

    def _seconds(self):
        return time.monotonic() - self._start

    def _record(self, found):
        with self._lock:
            for verdict in found:
                self.seeds_by_outcome.setdefault(verdict.outcome, []).append(verdict.seed)
                self._kinds[kind_of(verdict.seed)] += 1
                if verdict.outcome != "right":
                    print(verdict)
                if self._arguments.show:
                    print(random_graph(verdict.seed), end="\n\n")
            counts = ", ".join(f"{len(seeds)} {outcome}" for outcome, seeds in self.seeds_by_outcome.items())
            progress = f"{self._seconds():.0f} s, seed {found[-1].seed}: {self._kinds.total()} graphs"
            print(f"{progress}, {counts}", flush=True)

    def summarize(self):
        print("; ".join(f"{count} {kind}" for kind, count in self._kinds.items()))
        for outcome, seeds in self.seeds_by_outcome.items():
            if outcome != "right":
                print(f"{outcome}:", *sorted(seeds))


def _batches(seeds):
    """Seeds of one kind share a library."""
    waiting = defaultdict(list)
    for seed in seeds:
        kind = kind_of(seed)
        waiting[kind].append(seed)
        if len(waiting[kind]) == GRAPHS_IN_A_LIBRARY:
            yield waiting.pop(kind)
    yield from waiting.values()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.long_run", description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, in place of a range")
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", type=int, default=usable_cores())
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no library after this time")
    parser.add_argument("--show", action="store_true", help="print each graph as lines of PyTorch")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    seeds = arguments.seeds or range(arguments.first, arguments.first + arguments.count)
    run = _Run(_batches(seeds), arguments)
    with (
        tempfile.TemporaryDirectory(prefix="doccc-fuzz-") as cache,
        ThreadPoolExecutor(arguments.jobs) as jobs,
    ):
        os.environ["DOCCC_CACHE_DIR"] = cache
        for job in [jobs.submit(run.work) for _ in range(arguments.jobs)]:
            job.result()
    run.summarize()
    return any(outcome in run.seeds_by_outcome for outcome in FAILURES)


if __name__ == "__main__":
    sys.exit(main())
