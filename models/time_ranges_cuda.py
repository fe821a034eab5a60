"""Time fp16 CUDA libraries that serve a range of sizes, beside libraries built for one size."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tables
from accuracy import TOLERANCES, relative_error
from export import BUILD

import doccc

# For each model: the open axes of its inputs, their dimensions' ranges, and the sizes to time.
SUBJECTS: dict[str, tuple[tuple[int, ...], list[tuple[int, int]], list[tuple[int, ...]]]] = {
    "bert": ((0, 1), [(1, 32), (1, 512)], [(1, 128), (8, 64), (32, 128)]),
    "resnet18": ((0, 2, 3), [(1, 8), (64, 512), (64, 512)], [(1, 224, 224), (4, 160, 288)]),
}
CALLS = 100
ROUNDS = 5


def build(name: str, sizes: tuple[int, ...] | None) -> Path:
    """The library for `sizes`, or for the whole range."""
    import torch
    import zoo

    axes, ranges, _ = SUBJECTS[name]
    network, examples = zoo.MODELS[name](2)
    open_axes = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    program = torch.export.export(network, examples, dynamic_shapes=[open_axes] * len(examples))
    first, *others = program.graph_signature.user_inputs
    dims = {f"{first}_{axis}": size for axis, size in zip(axes, sizes or ranges, strict=True)}
    dims |= {f"{other}_0": dims[f"{first}_0"] for other in others}  # the export ties only their lengths
    path = BUILD / f"{name}-cuda-{'x'.join(map(str, sizes)) if sizes else 'ranged'}.so"
    return doccc.compile(program, target="cuda", precision="fp16", dims=dims, output=path).path


def draw(name: str, sizes: tuple[int, ...]) -> list[Any]:
    import torch

    if name == "bert":
        return [torch.randint(30_000, sizes).cuda(), torch.ones(sizes, dtype=torch.int64).cuda()]
    return [torch.randn(sizes[0], 3, *sizes[1:]).cuda()]


def milliseconds(model: doccc.Model, inputs: list[Any]) -> float:
    import torch

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(CALLS):
        model(*inputs)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / CALLS


def main() -> None:
    BUILD.mkdir(exist_ok=True)
    jobs = [(name, sizes) for name, (_, _, timed) in SUBJECTS.items() for sizes in (None, *timed)]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        paths = dict(zip(jobs, pool.map(build, *zip(*jobs, strict=True)), strict=True))
    print(tables.header(["Case", "Static, ms", "Ranged, ms", "Ratio"]), flush=True)
    for name, sizes in jobs:
        if sizes is None:
            continue
        models, inputs = [doccc.load(paths[name, each]) for each in (sizes, None)], draw(name, sizes)
        expected, actual = (model(*inputs).cpu().numpy() for model in models)
        if not (error := relative_error(actual, expected)) < TOLERANCES["fp16"]:
            raise SystemExit(f"the two builds of {name} differ by {error:.1e} at {sizes}")
        rounds = [[milliseconds(model, inputs) for model in models] for _ in range(ROUNDS)]
        static, ranged = map(min, zip(*rounds, strict=True))
        title = f"{name} at {'x'.join(map(str, sizes))}"
        print(tables.row([title, f"{static:.3f}", f"{ranged:.3f}", f"{ranged / static:.2f}"]), flush=True)


if __name__ == "__main__":
    main()
