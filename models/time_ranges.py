"""Time CPU libraries that serve a range of sizes, beside libraries built for one size."""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tables
from accuracy import TOLERANCES, Array, relative_error
from time_pretrained import least_seconds

import doccc


class Ranged(NamedTuple):
    """`sizes` has one value for each of the `ranges`, and `draw` makes the inputs for those."""

    name: str
    model: Any
    ranges: dict[str, tuple[int, int]]
    sizes: list[tuple[int, ...]]
    draw: Callable[..., list[Array]]


def subjects() -> Iterator[Ranged]:
    import torch
    import zoo
    from huggingface_hub import hf_hub_download

    random = np.random.default_rng(0)
    yield Ranged(
        "minilm",
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        {"batch_size": (1, 32), "sequence_length": (1, 512)},
        [(1, 16), (1, 128), (8, 64), (1, 512)],
        lambda *shape: [random.integers(30_000, size=shape), np.ones(shape, int), np.zeros(shape, int)],
    )
    open_axes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    yield Ranged(
        "resnet18",
        torch.export.export(*zoo.resnet18(batch=2), dynamic_shapes=[open_axes]),
        {"image_0": (1, 8), "image_2": (64, 512), "image_3": (64, 512)},
        [(1, 224, 224), (4, 160, 288)],
        lambda batch, height, width: [random.standard_normal((batch, 3, height, width), np.float32)],
    )


def contests(threads: int) -> Iterator[tuple[str, list[Callable[[], Any]]]]:
    """A title, and calls of the static and the ranged library that give the same answer."""

    def build(model: Any, dims: Any) -> doccc.Model:
        built = doccc.compile(model, dims=dims)
        return doccc.load(built.path, threads=threads)

    for subject in subjects():
        ranged = build(subject.model, subject.ranges)
        for sizes in subject.sizes:
            static = build(subject.model, dict(zip(subject.ranges, sizes, strict=True)))
            inputs = subject.draw(*sizes)
            if (error := relative_error(ranged(*inputs), static(*inputs))) >= TOLERANCES["fp32"]:
                raise SystemExit(f"the two builds of {subject.name} differ by {error:.1e} at {sizes}")
            yield (
                f"{subject.name} at {'x'.join(map(str, sizes))}",
                [partial(m, *inputs) for m in (static, ranged)],
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(tables.header(["Case", "Static, ms", "Ranged, ms", "Ratio"]), flush=True)
    for title, runs in contests(arguments.threads):
        static, ranged = least_seconds(runs, arguments.rounds)
        print(
            tables.row([title, f"{static * 1e3:.2f}", f"{ranged * 1e3:.2f}", f"{ranged / static:.2f}"]),
            flush=True,
        )


if __name__ == "__main__":
    main()
