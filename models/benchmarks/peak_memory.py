"""The peak resident memory of a process that loads a model and calls it, under doccc and ONNX Runtime."""

import argparse
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from models.harness import tables
from models.harness.accuracy import Array
from models.harness.export import HEADLINES, MODEL_NAMES, export

CALLS = 5


def peak_megabytes(path: Path, inputs: tuple[Array, ...]) -> float:
    """Runs in a new process, which imports only the engine that `path` is for."""
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        feeds = {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}
        for _ in range(CALLS):
            session.run(None, feeds)
    else:
        import doccc

        model = doccc.load(path)
        for _ in range(CALLS):
            model(*inputs)
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def main() -> None:
    import doccc

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODEL_NAMES, default=HEADLINES)
    arguments = parser.parse_args()
    print(tables.header(["Model", "doccc, MB", "ONNX Runtime, MB"]), flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in arguments.models:
            exported = export(name)
            source, inputs = exported.path("onnx"), tuple(exported.samples[0].inputs)
            library = doccc.compile(source, output=source.with_name(f"{name}-memory.so")).path
            peaks = (pool.submit(peak_megabytes, path, inputs).result() for path in (library, source))
            print(tables.row([name, *(f"{peak:.0f}" for peak in peaks)]), flush=True)
