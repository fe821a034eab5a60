"""Time libraries that serve a range of sizes, beside libraries built for one size."""

import argparse
import contextlib
import operator
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import doccc
from doccc.options import Precision, TargetName
from doccc.runtime.metadata import read_metadata
from doccc.runtime.timing import prepared_calls
from models.harness import tables
from models.harness.accuracy import TOLERANCES, Array, relative_error
from models.harness.export import BUILD
from models.harness.pool import WorkerError, describe, pool_for

Sizes = tuple[int, ...]

LARGEST_BATCH = 32


@dataclass(frozen=True)
class Subject:
    """`ranges` has the names of each open dimension. Each of `sizes` has a value for each of those."""

    load: Callable[[], Any]
    ranges: dict[tuple[str, ...], tuple[int, int]]
    sizes: list[Sizes]
    draw: Callable[[Sizes], list[Array]]


def published_minilm() -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def exported(name: str, open_axes: Sequence[int]) -> Any:
    import torch

    from models.zoo import networks

    network, examples = networks.MODELS[name](2)
    batch = torch.export.Dim("batch", min=1, max=LARGEST_BATCH)  # Only a named Dim can go below 2.
    shapes = [{axis: torch.export.Dim.DYNAMIC if axis else batch for axis in open_axes}] * len(examples)
    # To find a pool's size, PyTorch 2.11 branches on a remainder, and then holds the program to that branch.
    with mock.patch("torch._meta_registrations.div_rtn", operator.floordiv):
        return torch.export.export(network, examples, dynamic_shapes=shapes)


def draw_tokens(sizes: Sizes) -> list[Array]:
    return [np.random.default_rng(0).integers(30_000, size=sizes), np.ones(sizes, np.int64)]


def draw_images(sizes: Sizes) -> list[Array]:
    return [np.random.default_rng(0).standard_normal((sizes[0], 3, *sizes[1:]), np.float32)]


SUBJECTS = {
    "minilm": Subject(
        published_minilm,
        {("batch_size",): (1, 32), ("sequence_length",): (1, 512)},
        [(1, 16), (1, 128), (8, 64), (1, 512)],
        lambda sizes: [*draw_tokens(sizes), np.zeros(sizes, np.int64)],
    ),
    "bert": Subject(
        partial(exported, "bert", (0, 1)),
        {("input_ids_0",): (1, LARGEST_BATCH), ("input_ids_1",): (1, 512)},
        [(1, 128), (8, 64), (32, 128)],
        draw_tokens,
    ),
    "resnet18": Subject(
        partial(exported, "resnet18", (0, 2, 3)),
        {("image_0",): (1, 8), ("image_2",): (64, 512), ("image_3",): (64, 512)},
        [(1, 224, 224), (4, 160, 288)],
        draw_images,
    ),
}
DEFAULT_SUBJECTS = {"cpu": ("minilm", "resnet18"), "cuda": ("bert", "resnet18")}
PRECISIONS: dict[TargetName, Precision] = {"cpu": "fp32", "cuda": "fp16"}
CALLS_IN_A_ROW = {"cpu": 1, "cuda": 200}  # so that a GPU's time is not that of waiting for it
PAUSE_SECONDS = 0.002  # for the other library's threads to stop spinning


@dataclass(frozen=True)
class Build:
    """The library for `sizes`, or with none for the whole range."""

    target: TargetName
    name: str
    sizes: Sizes = ()

    @property
    def label(self) -> str:
        return "x".join(map(str, self.sizes)) or "ranged"

    def run(self) -> Path:
        subject = SUBJECTS[self.name]
        values = zip(subject.ranges, self.sizes or subject.ranges.values(), strict=True)
        dims: dict[str, Any] = {name: value for names, value in values for name in names}
        path = BUILD / f"{self.name}-{self.target}-{self.label}.so"
        precision = PRECISIONS[self.target]
        doccc.compile(subject.load(), target=self.target, precision=precision, dims=dims, output=path).close()
        return path


def contest(build: Build, libraries: Sequence[Path], rounds: int) -> Array:
    """Each round's seconds for a call of the static library and of the ranged one, which must agree."""
    inputs, count = SUBJECTS[build.name].draw(build.sizes), CALLS_IN_A_ROW[build.target]
    static, ranged = (doccc.load(path)(*inputs) for path in libraries)
    if not (error := relative_error(ranged, static)) < TOLERANCES[PRECISIONS[build.target]]:
        raise ValueError(f"the two builds differ by {error:.1e}")
    with contextlib.ExitStack() as stack:
        prepared = [stack.enter_context(prepared_calls(read_metadata(path), inputs)) for path in libraries]
        return np.array([[turn(time_calls, count) for _, time_calls in prepared] for _ in range(rounds)])


def turn(time_calls: Callable[[int], float], count: int) -> float:
    time.sleep(PAUSE_SECONDS)
    time_calls(1)  # Wakes threads, fills caches.
    return time_calls(count) / count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=PRECISIONS, default="cpu")
    parser.add_argument("--models", nargs="+", choices=SUBJECTS)
    parser.add_argument("--rounds", type=int, default=101)
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one build")
    arguments = parser.parse_args()
    target, names = arguments.target, arguments.models or DEFAULT_SUBJECTS[arguments.target]
    BUILD.mkdir(exist_ok=True)
    statics = [Build(target, name, sizes) for name in names for sizes in SUBJECTS[name].sizes]
    builds = [*(Build(target, name) for name in names), *statics]
    with pool_for(len(builds), None) as pool:
        pending = {build: pool.submit(pool.run, build, arguments.timeout) for build in builds}
        wait(pending.values())  # Nothing is timed while a compiler runs.

    print(tables.header(["Case", "Static, ms", "Ranged, ms", "Ratio"]), flush=True)
    failures = 0
    for build in statics:
        try:
            libraries = [pending[each].result() for each in (build, Build(target, build.name))]
            static, ranged = contest(build, libraries, arguments.rounds).T
            cells = [f"{np.median(each) * 1e3:.3f}" for each in (static, ranged)]
            cells.append(f"{np.median(ranged / static):.2f}")
        except (WorkerError, doccc.Error, ValueError) as error:
            print(error, file=sys.stderr)
            cells, failures = ["", "", f"FAILED: {describe(error)}"], failures + 1
        print(tables.row([f"{build.name} at {build.label}", *cells]), flush=True)
    return 1 if failures else 0
