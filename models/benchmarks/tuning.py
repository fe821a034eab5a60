"""What tuning gains, how much of that transfers to other models, and what asking a server costs.

The teachers share a store, and each other model has its own. Every result is checked against eager PyTorch.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

import doccc
from models.harness.accuracy import TOLERANCES, eager_output, relative_error
from models.harness.export import BUILD
from models.harness.pool import pool_for
from models.harness.tables import header, row
from models.harness.turns import seconds_of
from models.zoo import networks

PARTS = ("gain", "transfer", "server")
PRECISIONS = {"cpu": "fp32", "cuda": "fp16"}
REPEATS = {"cpu": 2, "cuda": 50}
ROUNDS, COPIES = 21, 3
HEADLINES = ("resnet18", "segformer")
TEACHERS, PUPILS = ("resnet18", "bert"), ("resnet50", "vit")
SPARE_SECONDS = 600  # for a build, besides its tuning


@cache
def exported(name: str) -> tuple[Any, list[Any]]:
    """The program, and its inputs followed by their answer."""
    network, inputs = networks.MODELS[name](1)
    return torch.export.export(network, inputs), [*(x.numpy() for x in inputs), eager_output(network, inputs)]


@dataclass(frozen=True)
class Build:
    """A model's library from one store, which has a folder of its own. With `seconds` it is tuned first."""

    folder: Path
    target: str
    name: str
    store: str
    seconds: float | None = None

    @property
    def path(self) -> Path:
        return self.folder / self.store / f"{self.name}.so"

    def compile(self, **options: Any) -> doccc.Model:
        os.environ["DOCCC_CACHE_DIR"] = str(self.path.parent)
        options |= {"target": self.target, "precision": PRECISIONS[self.target], "tune": self.seconds}
        return doccc.compile(exported(self.name)[0], **options)

    def run(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(self.path.with_suffix(".npz"), *exported(self.name)[1])
        self.compile(output=self.path).close()


class Bench:
    def __init__(self, target: str, seconds: float, is_together: bool) -> None:
        self.target, self.seconds, self.is_together = target, seconds, is_together
        self.folder = BUILD / f"tuning-{target}-{seconds:g}"

    def default(self, name: str) -> Build:
        return Build(self.folder, self.target, name, "empty")

    def tuned(self, name: str) -> Build:
        return Build(self.folder, self.target, name, "teachers" if name in TEACHERS else name, self.seconds)

    def taught(self, name: str) -> Build:
        return Build(self.folder, self.target, name, "teachers")

    def make(self, builds: Sequence[Build]) -> None:
        """Those that an earlier run has not left."""
        if missing := [build for build in builds if not build.path.exists()]:
            with pool_for(len(missing), len(missing) if self.is_together else 1) as pool:
                for done in [pool.submit(pool.run, each, self.seconds + SPARE_SECONDS) for each in missing]:
                    done.result()

    def gains(self, *builds: Build) -> list[str]:
        """The default build's milliseconds, then the gain of that build again, and then each of these.

        Where a file's pages lie in memory moves its time by about 1%, so each is timed in several copies.
        """
        default = self.default(builds[0].name)
        *inputs, answer = np.load(default.path.with_suffix(".npz")).values()
        given = [torch.from_numpy(x).to(self.target) for x in inputs]
        with TemporaryDirectory() as folder:
            paths = [build.path for build in (default, default, *builds)] * COPIES
            copies = [doccc.load(shutil.copy(path, Path(folder, f"{n}.so"))) for n, path in enumerate(paths)]
            for model in copies:
                error = relative_error(model(*given).cpu().numpy(), answer)
                if not error < TOLERANCES[PRECISIONS[self.target]]:
                    raise SystemExit(f"{default.name} has an error of {error:.1e}")
            calls = [partial(model, *given) for model in copies]
            rounds = [seconds_of(calls, REPEATS[self.target], self.target, rounds=1) for _ in range(ROUNDS)]
        times = np.reshape(rounds, (ROUNDS * COPIES, -1))
        gains = np.median(times[:, :1] / times[:, 1:], axis=0) - 1
        return [f"{1e3 * np.median(times[:, 0]):.3g}", *(f"{gain:+.1%}" for gain in gains)]


def show_gain(bench: Bench) -> None:
    print(header(["Model", "Default, ms", "Default again", "Tuned", "Measurements"]))
    for tuned in map(bench.tuned, HEADLINES):
        print(row([tuned.name, *bench.gains(tuned), doccc.load(tuned.path).report["tuner"]["measured"]]))


def show_transfer(bench: Bench) -> None:
    bench.make([bench.taught(name) for name in PUPILS])
    print(header(["Model", "Default, ms", "Default again", "By transfer", "By its own tuning", "Regions"]))
    for taught in map(bench.taught, PUPILS):
        regions = doccc.load(taught.path).report["regions"]
        sources = Counter(variant["source"] for region in regions for variant in region["variants"])
        counts = ", ".join(f"{count} {source}" for source, count in sorted(sources.items()))
        print(row([taught.name, *bench.gains(taught, bench.tuned(taught.name)), counts]))


def show_server(bench: Bench) -> None:
    default, tuned = bench.default("segformer"), bench.tuned("segformer")
    serve = ["tuner", "serve", "--port", "0", "--store", str(tuned.path.with_name("tuning.sqlite"))]
    command = [sys.executable, "-c", "from doccc.cli import main; main()", *serve]

    def seconds(**options: Any) -> float:
        start = time.perf_counter()
        model = default.compile(**options)
        if options and any(each["outcome"] != "tuned" for each in model.report["tuner"]["outcomes"]):
            raise SystemExit("the server lacks some of the regions")
        return time.perf_counter() - start

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().split()[-1]
            seconds(), seconds(tuner=url)  # these fill the build cache, and warm the server
            pairs = [(seconds(), seconds(tuner=url)) for _ in range(5)]
        finally:
            server.terminate()
    alone, asking = (median(times) for times in zip(*pairs, strict=True))
    print(f"SegFormer builds in {alone:.2f} s, and in {asking:.2f} s with a warm server")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=PRECISIONS, default="cpu")
    parser.add_argument("--seconds", type=float, default=300, help="of tuning, for each model")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--together", action="store_true", help="tune all at once; they take turns on a GPU")
    parser.add_argument("--resume", action="store_true", help="keep the stores of an earlier run")
    arguments = parser.parse_args()
    if arguments.together and arguments.target == "cpu":
        parser.error("--together is for the cuda target: on a CPU, one search's builds would slow another")
    bench = Bench(arguments.target, arguments.seconds, arguments.together)
    if not arguments.resume:
        shutil.rmtree(bench.folder, ignore_errors=True)
    needs = {"gain": HEADLINES, "transfer": TEACHERS + PUPILS, "server": ("segformer",)}
    names = dict.fromkeys(name for part in arguments.parts for name in needs[part])
    bench.make([*map(bench.tuned, names), *map(bench.default, names)])
    for part in arguments.parts:
        {"gain": show_gain, "transfer": show_transfer, "server": show_server}[part](bench)
        print(flush=True)
