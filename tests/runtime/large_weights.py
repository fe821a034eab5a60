"""Compiles and runs models with over 2 GB of weights, and holds the compiler to 2.5 times their size.

    make test-large [TARGET=cuda] [ARGS="matrix --gigabytes 3"]

The peak is that of the compiler together with the tools that it starts. A CUDA library is run only on a GPU.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx

import doccc
from doccc.runtime.gpu import list_gpus
from tests.support.accuracy import error_between

LIMIT = 2.5
TOLERANCES = {"cpu": 1e-4, "cuda": 5e-3}
BATCH, WIDTH = 8, 4096


def layers(elements):
    count = math.ceil(elements / WIDTH**2)
    nodes = " ".join(f"m{n} = MatMul(x{n}, w{n}) x{n + 1} = Add(x{n}, m{n})" for n in range(count))

    def reference(x, *weights):
        for weight in weights:
            x = x + x @ weight
        return x

    graph = f"(float[{BATCH}, {WIDTH}] x0) => (float[{BATCH}, {WIDTH}] x{count}) {{ {nodes} }}"
    return graph, [(WIDTH, WIDTH)] * count, _drawn((BATCH, WIDTH), 1), reference


def matrix(elements):
    """One tensor, in ragged sizes, with a scale that is folded into it."""
    depth, columns = WIDTH + 3, math.ceil(elements / WIDTH) | 1
    graph = f"""(float[{BATCH}, {depth}] x) => (float[{BATCH}, {columns}] y) {{
        m = Gemm<transB=1>(x, w0) y = Mul(m, w1) }}"""
    return graph, [(columns, depth), (columns,)], _drawn((BATCH, depth), 1), lambda x, w, s: x @ w.T * s


def table(elements):
    rows = math.ceil(elements / WIDTH)
    graph = f"(int64[{BATCH}] at) => (float[{BATCH}, {WIDTH}] y) {{ y = Gather(w0, at) }}"
    return graph, [(rows, WIDTH)], np.linspace(0, rows - 1, BATCH).astype(np.int64), lambda at, w: w[at]


MODELS = {model.__name__: model for model in (layers, matrix, table)}


def _drawn(shape, seed):
    values = np.random.default_rng(seed).random(shape, np.float32)
    values -= 0.5
    values *= 0.02 if len(shape) > 1 else 2
    return values


def write_model(path, graph, shapes):
    """Gives the weights, which lie in a file beside the model."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> large {graph}')
    data, weights = path.with_suffix(".data"), []
    with data.open("wb") as file:
        for n, shape in enumerate(shapes):
            offset = file.tell()
            _drawn(shape, 2 + n).tofile(file)
            weights.append(np.memmap(data, np.float32, "r", offset, shape))
            tensor = model.graph.initializer.add(name=f"w{n}", dims=shape, data_type=onnx.TensorProto.FLOAT)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=data.name)
            tensor.external_data.add(key="offset", value=str(offset))
    onnx.save(model, path)
    return weights


def resident_bytes(process, parents_command=None):
    """Of a process and all its descendants."""
    total, folder = 0, Path(f"/proc/{process}")
    with suppress(OSError):  # it has just ended
        command = (folder / "cmdline").read_bytes()
        if command != parents_command:  # until it starts a program, a child has its parent's memory
            total += int((folder / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        for children in folder.glob("task/*/children"):
            total += sum(resident_bytes(child, command) for child in children.read_text().split())
    return total


def peak_bytes_of(command, cache):
    peak = 0
    with subprocess.Popen(command, env=os.environ | {"DOCCC_CACHE_DIR": str(cache)}) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process.pid))
            time.sleep(0.005)
    if process.returncode:
        sys.exit(f"the compiler failed with status {process.returncode}")
    return peak


def holds(name, gigabytes, target, folder):
    graph, shapes, x, reference = MODELS[name](gigabytes * 1e9 / 4)
    source, library = folder / "large.onnx", folder / "large.so"
    weights = write_model(source, graph, shapes)
    size = sum(weight.nbytes for weight in weights)
    command = [sys.executable, "-m", "doccc", "compile", source, "--target", target, "-o", library]
    can_run = target == "cpu" or list_gpus()
    ratio = peak_bytes_of(command, folder / "cache") / size
    print(f"{name}: {size / 1e9:.2f} GB of weights, and the compiler peaks at {ratio:.2f} times that")
    if not can_run:
        print(f"{name}: not run, since there is no GPU")
        return ratio < LIMIT
    with doccc.load(library) as model:
        expected = reference(x, *weights)
        error = error_between(model(x), expected)
    print(f"{name}: the output's error is {error:.1e}")
    return ratio < LIMIT and error < TOLERANCES[target]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="|".join(MODELS), default=list(MODELS))
    parser.add_argument("--target", choices=TOLERANCES, default="cpu")
    parser.add_argument("--gigabytes", type=float, default=2.3)
    arguments = parser.parse_args()
    failed = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory(prefix="doccc-large-") as folder:
            if not holds(name, arguments.gigabytes, arguments.target, Path(folder)):
                failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
