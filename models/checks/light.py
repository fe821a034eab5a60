"""Compile the `light` models of the onnx package, and compare each with ONNX Runtime.

Their weights are all one constant, which would hide nearly any fault, so seeded ones are put in.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import doccc
from models.harness import tables
from models.harness.accuracy import PRECISIONS, TOLERANCES, Array, movement_of, relative_error

FILES = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
MODELS = {path.stem.removeprefix("light_"): path for path in FILES}


def seeded(path: Path) -> onnx.ModelProto:
    """The model with drawn weights. It ends before its softmax, which would hide the smaller logits."""
    model = onnx.load(path)
    graph, random = model.graph, np.random.default_rng(0)
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    uses = {name: (node, position) for node in graph.node for position, name in enumerate(node.input)}
    fills = [node for node in graph.node if node.op_type == "ConstantOfShape"]
    for fill in fills:
        (name,), shape = fill.output, arrays[fill.input[0]].tolist()
        node, position = uses[name]
        while node.op_type in ("Reshape", "Unsqueeze"):
            node, position = uses[node.output[0]]
        graph.initializer.append(
            onnx.numpy_helper.from_array(_draw(random, node.op_type, position, shape), name)
        )
        graph.node.remove(fill)
    if (last := graph.node[-1]).op_type == "Softmax":
        last.op_type = "Identity"
        del last.attribute[:]
    model.ir_version = max(model.ir_version, 4)  # from which on a weight need not be an input too
    return model


def _draw(random: np.random.Generator, operator: str, position: int, shape: list[int]) -> Array:
    if operator == "Mul" or (operator == "BatchNormalization" and position in (1, 4)):
        return random.uniform(0.7, 1.1, shape).astype(np.float32)
    is_matrix = operator in ("Conv", "Gemm") and position == 1
    depth = math.prod(shape[1:]) if shape[0] > 1 else shape[-1]
    return random.standard_normal(shape, np.float32) * np.float32(math.sqrt(2 / depth) if is_matrix else 0.05)


def check(name: str, target: str) -> bool:
    """Prints one row, and says whether it passed."""
    model, options = seeded(MODELS[name]), onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (port,), random = session.get_inputs(), np.random.default_rng(1)
    images = [
        random.standard_normal(port.shape, np.float32) * scale + shift for scale, shift in ((1, 0), (2, 1))
    ]
    wanted = [session.run(None, {port.name: image})[0] for image in images]
    start = time.perf_counter()
    with doccc.compile(model, target=target) as library:  # type: ignore[arg-type]
        seconds = time.perf_counter() - start
        error = max(map(relative_error, map(library, images), wanted))
    movement, tolerance = movement_of(*wanted), TOLERANCES[PRECISIONS[target][0]]
    passed = error < tolerance < movement / 3
    cells = [name, f"{seconds:.1f}", f"{error:.1e}", f"{movement:.1e}", "ok" if passed else "FAILED"]
    print(tables.row(cells), flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=PRECISIONS, default="cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    print(tables.header(["Model", "Build, s", "Error", "Change with another input", "Result"]), flush=True)
    results = [check(name, arguments.target) for name in arguments.models]
    return 0 if results and all(results) else 1
