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
from statistics import median
from typing import Any

import torch
import zoo
from accuracy import TOLERANCES, eager_output, relative_error
from export import BUILD
from tables import header, row
from turns import seconds_of

import doccc

PARTS = ("gain", "transfer", "server")
PRECISIONS = {"cpu": "fp32", "cuda": "fp16"}
REPEATS = {"cpu": 4, "cuda": 50}
ROUNDS = 41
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

    def milliseconds(self, name: str, *models: doccc.Model) -> list[float]:
        _, inputs, answer = exported(name)
        given = [x.to(self.target) for x in inputs]
        for model in models:
            error = relative_error(model(*given).cpu().numpy(), answer)
            if not error < TOLERANCES[PRECISIONS[self.target]]:
                raise SystemExit(f"{name} has an error of {error:.1e}")
        calls = [partial(model, *given) for model in models]
        return [1e3 * seconds for seconds in seconds_of(calls, REPEATS[self.target], self.target, ROUNDS)]


def show_gain(bench: Bench) -> None:
    print(header(["Model", "Default, ms", "Tuned, ms", "Gain", "Measurements"]))
    for name in HEADLINES:
        tuned = bench.tuned(name, name)
        before, after = bench.milliseconds(name, bench.build(name, "empty"), tuned)
        print(row([name, f"{before:.3f}", f"{after:.3f}", f"{before / after - 1:.1%}", bench.measured(name)]))


def show_transfer(bench: Bench) -> None:
    first, *others = TEACHERS
    if not (bench.folder / "teachers").exists():
        bench.tuned(first, first)
        shutil.copytree(bench.folder / first, bench.folder / "teachers")
    for name in others:
        bench.tuned(name, "teachers")
    print(header(["Model", "Default, ms", "Gain by transfer", "Gain by its own tuning", "Regions"]))
    for name in PUPILS:
        own, taught = bench.tuned(name, name), bench.build(name, "teachers")
        before, *after = bench.milliseconds(name, bench.build(name, "empty"), taught, own)
        sources = Counter(v["source"] for region in taught.report["regions"] for v in region["variants"])
        regions = ", ".join(f"{count} {source}" for source, count in sorted(sources.items()))
        print(row([name, f"{before:.3f}", *(f"{before / each - 1:.1%}" for each in after), regions]))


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
