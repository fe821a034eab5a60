"""Time cold builds of one network at two depths, and measure the compiler's peak memory."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from models.harness import tables

WIDTH = 128
LAYER = """
    n{n} = LayerNormalization(x{n}, gain, shift)  q{n} = MatMul(n{n}, wq{n})  k{n} = MatMul(n{n}, wk{n})
    t{n} = Transpose(k{n})  s{n} = MatMul(q{n}, t{n})  p{n} = Softmax(s{n})  a{n} = MatMul(p{n}, n{n})
    r{n} = Add(a{n}, x{n})  h{n} = MatMul(r{n}, wh{n})  g{n} = Gelu(h{n})  x{next} = Add(g{n}, r{n})"""


def transformer(layers: int) -> onnx.ModelProto:
    nodes = "".join(LAYER.format(n=n, next=n + 1) for n in range(layers))
    graph = f"deep (float[64, {WIDTH}] x0) => (float[64, {WIDTH}] x{layers}) {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph}')
    shapes: dict[str, tuple[int, ...]] = {"gain": (WIDTH,), "shift": (WIDTH,)}
    shapes |= {f"w{role}{n}": (WIDTH, WIDTH) for n in range(layers) for role in "qkh"}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = random.standard_normal(shape, np.float32) / WIDTH
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def cold_build(model: Path, options: list[str]) -> tuple[float, float]:
    """Seconds, and the peak megabytes of the largest process."""
    command = [sys.executable, "-m", "doccc", "compile", str(model), "--no-cache", *options]
    start = time.perf_counter()
    process = subprocess.Popen([*command, "-o", str(model.with_suffix(".so"))], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"the build of {model.name} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30, help="of the shallower network")
    layers = parser.parse_args().layers
    print(tables.header(["Target", "Layers", "Seconds", "Peak MB"]), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for target, options in {"cpu": [], "sm_90a": ["--target", "cuda", "--arch", "sm_90a"]}.items():
            for depth in (layers, 10 * layers):
                path = Path(folder, f"deep{depth}.onnx")
                onnx.save(transformer(depth), path)
                seconds, megabytes = cold_build(path, options)
                print(tables.row([target, depth, f"{seconds:.1f}", f"{megabytes:.0f}"]), flush=True)
