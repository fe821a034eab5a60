"""Time the CPU libraries that checks/pretrained.py built, beside ONNX Runtime on the same ONNX files."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime

import doccc
from doccc.cores import usable_cores
from models.checks.pretrained import FOLDER, NAMES
from models.harness import tables

PAUSE_SECONDS = 0.3  # for the threads of the last contender to stop spinning


def least_seconds(runs: list[Callable[[], object]], rounds: int, repeats: int = 3) -> list[float]:
    """The best time of each. They take turns, so that a slow spell of the machine falls on all alike."""
    best = [float("inf")] * len(runs)
    for _ in range(rounds):
        for position, run in enumerate(runs):
            time.sleep(PAUSE_SECONDS)
            for _ in range(repeats):
                start = time.perf_counter()
                run()
                best[position] = min(best[position], time.perf_counter() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    print(tables.header(["Model", "Front end", "doccc, ms", "ONNX Runtime, ms", "Speed-up"]), flush=True)
    for name in arguments.models:
        inputs = list(np.load(FOLDER / f"{name}.npz").values())
        session = onnxruntime.InferenceSession(FOLDER / f"{name}.onnx", options)
        feed = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
        paths = sorted(FOLDER.glob(f"{name}-*-cpu.so"))
        ours = [partial(doccc.load(path, threads=arguments.threads), *inputs) for path in paths]
        peer, *times = least_seconds([partial(session.run, None, feed), *ours], arguments.rounds)
        for path, own in zip(paths, times, strict=True):
            cells = [
                name,
                path.stem.split("-")[1],
                f"{own * 1e3:.1f}",
                f"{peer * 1e3:.1f}",
                f"{peer / own:.2f}x",
            ]
            print(tables.row(cells), flush=True)
