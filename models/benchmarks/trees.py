"""Time tree ensembles beside ONNX Runtime, on one row and on many."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

import doccc
from doccc.cores import usable_cores
from models.harness import tables
from models.harness.accuracy import Array, relative_error

FEATURES, SAMPLES, BATCHES = 30, 4000, (1, 10, 100, 1000)
PAUSE_SECONDS = 0.05  # for the other engine's threads to stop spinning


class Forest(NamedTuple):
    """A tree is split until it has `leaves` leaves, none of which lies below the `deepest` level."""

    trees: int
    leaves: int
    deepest: int
    targets: int


FORESTS = {
    "100 trees of 3 levels": Forest(100, 8, 3, 1),
    "300 trees of 6 levels": Forest(300, 64, 6, 1),
    "100 trees of 31 leaves": Forest(100, 31, 30, 1),
    "10 trees of 300 leaves, 3 targets": Forest(10, 300, 64, 3),
    "100 trees of 2,000 leaves, 3 targets": Forest(100, 2000, 64, 3),
}


def grown(forest: Forest, samples: Array, random: np.random.Generator) -> list[list[Any]]:
    """Each node's feature, threshold and first child, which is 0 for a leaf.

    As in trained trees, large leaves are the likeliest to be split, and the splits are uneven.
    """
    nodes: list[list[Any]] = [[0, 0.0, 0]]
    members, levels, odds = [samples], [0], np.zeros(2 * forest.leaves)
    odds[0] = 1
    for _ in range(forest.leaves - 1):
        if not odds.any():
            break
        leaf, feature = random.choice(len(odds), p=odds / odds.sum()), int(random.integers(FEATURES))
        values = members[leaf][:, feature]
        threshold = float(random.choice(np.sort(values)[:-1]))
        nodes[leaf], odds[leaf] = [feature, threshold, len(nodes)], 0
        for side in (values <= threshold, values > threshold):
            odds[len(nodes)] = (side.sum() - 1) * (levels[leaf] + 1 < forest.deepest)
            nodes.append([0, 0.0, 0])
            members.append(members[leaf][side])
            levels.append(levels[leaf] + 1)
    return nodes


def model_of(forest: Forest) -> onnx.ModelProto:
    random = np.random.default_rng(0)
    samples = random.standard_normal((SAMPLES, FEATURES), np.float32)
    nodes, weights = [], []
    for tree in range(forest.trees):
        for number, (feature, threshold, child) in enumerate(grown(forest, samples, random)):
            nodes.append(
                (tree, number, "BRANCH_LEQ" if child else "LEAF", feature, threshold, child, child + 1)
            )
            weights += [(tree, number, n, random.normal()) for n in range(0 if child else forest.targets)]
    names = [f"nodes_{n}" for n in ("treeids", "nodeids", "modes", "featureids", "values")]
    names += ["nodes_truenodeids", "nodes_falsenodeids"]
    names += [f"target_{n}" for n in ("treeids", "nodeids", "ids", "weights")]
    columns = map(list, (*zip(*nodes, strict=True), *zip(*weights, strict=True)))
    attributes: dict[str, Any] = dict(zip(names, columns, strict=True), n_targets=forest.targets)
    node = helper.make_node("TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", **attributes)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", FEATURES])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", forest.targets])
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 3)]
    return helper.make_model(
        helper.make_graph([node], "forest", [x], [y]), opset_imports=opsets, ir_version=10
    )


def seconds_of(call: Callable[[Array], object], batches: list[Array]) -> float:
    """Each call has rows of its own, or a branch predictor would learn their paths."""
    time.sleep(PAUSE_SECONDS)
    call(batches[-1])
    start = time.perf_counter()
    for batch in batches:
        call(batch)
    return (time.perf_counter() - start) / len(batches)


def run_session(session: onnxruntime.InferenceSession, x: Array) -> Any:
    return session.run(None, {"x": x})[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    rows = np.random.default_rng(1).standard_normal((4 * max(BATCHES), FEATURES), np.float32)

    print(tables.header(["Forest", *(f"Batch {size:,}" for size in BATCHES)]), flush=True)
    failures = 0
    for name, forest in FORESTS.items():
        model = model_of(forest)
        built = doccc.compile(model, dims={"rows": (1, len(rows))})
        library = doccc.load(built.path, threads=arguments.threads)
        peer = partial(run_session, onnxruntime.InferenceSession(model.SerializeToString(), options))
        cells = []
        for size in BATCHES:
            batches = np.split(rows, len(rows) // size)[:500]
            ratios = [
                seconds_of(peer, batches) / seconds_of(library, batches) for _ in range(arguments.rounds)
            ]
            cells.append(f"{median(ratios):.2f}x")
        if not relative_error(library(rows), peer(rows)) < 1e-5:
            cells, failures = ["WRONG"] * len(BATCHES), failures + 1
        print(tables.row([name, *cells]), flush=True)
    return 1 if failures else 0
