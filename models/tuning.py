"""What tuning gains, how much of that transfers to other models, and what asking a server costs.

Each model is tuned from an empty store. Every library's result is checked against eager PyTorch.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from functools import cache, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import zoo
from accuracy import TOLERANCES, eager_output, relative_error
from export import BUILD
from tables import header, row
from turns import seconds_of

import doccc

PARTS = ("gain", "transfer", "server")
PRECISIONS = {"cpu": "fp32", "cuda": "fp16"}
REPEATS = {"cpu": 2, "cuda": 50}
ROUNDS, COPIES = 21, 3
HEADLINES = ("resnet18", "segformer")
TEACHERS, PUPILS = ("resnet18", "bert"), ("resnet50", "vit")


@cache
def exported(name: str) -> tuple[Any, tuple[torch.Tensor, ...], Any]:
    network, inputs = zoo.MODELS[name](1)
    return torch.export.export(network, inputs), inputs, eager_output(network, inputs)


class Bench:
    """Each store has a folder under build/, and a model is tuned only if its store is not there yet."""

    def __init__(self, target: str, seconds: float) -> None:
        self.target, self.seconds = target, seconds
        self.folder = BUILD / f"tuning-{target}-{seconds:g}"

    def build(self, name: str, store: str, **options: Any) -> doccc.Model:
        os.environ["DOCCC_CACHE_DIR"] = str(self.folder / store)
        options |= {"target": self.target, "precision": PRECISIONS[self.target]}
        return doccc.compile(exported(name)[0], **options)

    def tuned(self, name: str, store: str) -> doccc.Model:
        done = self.folder / store / f"{name}.done"
        if not done.exists():
            model = self.build(name, store, tune=self.seconds)
            done.write_text(str(model.report["tuner"]["measured"]))
        return self.build(name, store)

    def measured(self, name: str) -> str:
        return (self.folder / name / f"{name}.done").read_text()

    def gains(self, name: str, *models: doccc.Model) -> list[str]:
        """The default build's milliseconds, then the gain of that build again, and then each model's.

        Where a file's pages lie in memory moves its time by about 1%, so each is timed in several copies.
        """
        _, inputs, answer = exported(name)
        given, default = [x.to(self.target) for x in inputs], self.build(name, "empty")
        with TemporaryDirectory() as folder:
            paths = [model.path for model in (default, default, *models)] * COPIES
            copies = [doccc.load(shutil.copy(path, Path(folder, f"{n}.so"))) for n, path in enumerate(paths)]
            for model in copies:
                error = relative_error(model(*given).cpu().numpy(), answer)
                if not error < TOLERANCES[PRECISIONS[self.target]]:
                    raise SystemExit(f"{name} has an error of {error:.1e}")
            calls = [partial(model, *given) for model in copies]
            rounds = [seconds_of(calls, REPEATS[self.target], self.target, rounds=1) for _ in range(ROUNDS)]
        times = np.reshape(rounds, (ROUNDS * COPIES, -1))
        gains = np.median(times[:, :1] / times[:, 1:], axis=0) - 1
        return [f"{1e3 * np.median(times[:, 0]):.3g}", *(f"{gain:+.1%}" for gain in gains)]


def show_gain(bench: Bench) -> None:
    print(header(["Model", "Default, ms", "Default again", "Tuned", "Measurements"]))
    for name in HEADLINES:
        print(row([name, *bench.gains(name, bench.tuned(name, name)), bench.measured(name)]))


def show_transfer(bench: Bench) -> None:
    first, *others = TEACHERS
    if not (bench.folder / "teachers").exists():
        bench.tuned(first, first)
        shutil.copytree(bench.folder / first, bench.folder / "teachers")
    for name in others:
        bench.tuned(name, "teachers")
    print(header(["Model", "Default, ms", "Default again", "By transfer", "By its own tuning", "Regions"]))
    for name in PUPILS:
        own, taught = bench.tuned(name, name), bench.build(name, "teachers")
        sources = Counter(v["source"] for region in taught.report["regions"] for v in region["variants"])
        regions = ", ".join(f"{count} {source}" for source, count in sorted(sources.items()))
        print(row([name, *bench.gains(name, taught, own), regions]))


def show_server(bench: Bench) -> None:
    name = "segformer"
    bench.tuned(name, name)
    serve = ["tuner", "serve", "--port", "0", "--store", str(bench.folder / name / "tuning.sqlite")]
    command = [sys.executable, "-c", "from doccc.cli import main; main()", *serve]

    def seconds(**options: Any) -> float:
        start = time.perf_counter()
        model = bench.build(name, "empty", **options)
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
    parser.add_argument("--resume", action="store_true", help="keep the stores of an earlier run")
    arguments = parser.parse_args()
    bench = Bench(arguments.target, arguments.seconds)
    if not arguments.resume:
        shutil.rmtree(bench.folder, ignore_errors=True)
    for part in arguments.parts:
        {"gain": show_gain, "transfer": show_transfer, "server": show_server}[part](bench)
        print(flush=True)


if __name__ == "__main__":
    main()
