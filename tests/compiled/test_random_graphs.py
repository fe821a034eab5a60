"""Random graphs against ONNX Runtime. `python -m tests.compiled.test_random_graphs --help` runs more."""

import argparse
import sys
from contextlib import nullcontext

from tests.backend_cuda.host import cuda_device
from tests.merged import run_merged
from tests.random_graphs import assert_matches, random_graph

GRAPHS_IN_A_LIBRARY = 25
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2}


def faults(seeds, target, precision="fp32"):
    graphs = [random_graph(seed) for seed in seeds]
    results = run_merged(
        [(graph.model, graph.inputs) for graph in graphs], target=target, precision=precision
    )
    for seed, graph, outputs in zip(seeds, graphs, results, strict=True):
        if isinstance(outputs, Exception):
            yield f"seed {seed}: {type(outputs).__name__}: {outputs}"
            continue
        try:
            assert_matches(graph, outputs, TOLERANCES[precision])
        except AssertionError as error:
            yield f"seed {seed}: {error}"


def test_compiled_graphs_agree_with_onnx_runtime(target):
    assert list(faults(range(1000, 1010), target)) == []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--precision", choices=TOLERANCES, default="fp32")
    arguments = parser.parse_args()
    seeds, count = range(arguments.first, arguments.first + arguments.count), 0
    with cuda_device() if arguments.target == "cuda" else nullcontext():
        for start in range(0, len(seeds), GRAPHS_IN_A_LIBRARY):
            batch = seeds[start : start + GRAPHS_IN_A_LIBRARY]
            for fault in faults(batch, arguments.target, arguments.precision):
                count += 1
                print(fault)
            print(f"{start + len(batch)} graphs, {count} wrong", flush=True)
    return count > 0


if __name__ == "__main__":
    sys.exit(main())
