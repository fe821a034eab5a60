"""Random graphs against ONNX Runtime. `python -m tests.compiled.test_random_graphs --help` runs more."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest

from doccc.cores import usable_cores
from doccc.errors import InputError
from doccc.frontend import import_model
from doccc.options import ImportOptions
from tests.backend_cuda.host import cuda_device
from tests.support.merged import ranges_of, run_merged
from tests.support.random_graphs import assert_matches, random_graph

GRAPHS_IN_A_LIBRARY = 25
TOLERANCES = {"fp32": 1e-4, "tf32": 5e-3, "fp16": 1e-2}


def open_sizes(model):
    """Turns each size of the inputs into a range around it, if the model is valid for that."""
    sizes = [size for value in model.graph.input for size in value.type.tensor_type.shape.dim]
    for number in sorted({size.dim_value for size in sizes} - {1}):
        alike = [size for size in sizes if size.dim_value == number]
        for size in alike:
            size.dim_param = f"upto{2 * number + 3}"
        if not _takes_every_size(model):
            for size in alike:
                size.dim_value = number


def _takes_every_size(model):
    ranges = ranges_of(model)
    try:
        return len(import_model(model, None, ImportOptions(ranges)).signature.dims) == len(ranges)
    except InputError:
        return False


def faults(seeds, target, precision="fp32", ranged=False):
    graphs = [random_graph(seed) for seed in seeds]
    for graph in graphs if ranged else ():
        open_sizes(graph.model)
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


@pytest.mark.parametrize("ranged", [False, True])
def test_compiled_graphs_agree_with_onnx_runtime(target, ranged):
    first = 1000 + 100 * ranged
    assert list(faults(range(first, first + 6), target, ranged=ranged)) == []


def test_a_concatenation_of_padded_rows_builds():
    """Its conditions are the same in every lane, which once crashed the C++ compiler."""
    assert list(faults([2313], "cpu")) == []


def _faults_on_device(seeds, arguments):
    with cuda_device() if arguments.target == "cuda" else nullcontext():
        return list(faults(seeds, arguments.target, arguments.precision, arguments.ranged))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--precision", choices=TOLERANCES, default="fp32")
    parser.add_argument("--ranged", action="store_true", help="leave sizes open where that is valid")
    parser.add_argument("--jobs", type=int, default=usable_cores())
    arguments = parser.parse_args()
    seeds, wrong = range(arguments.first, arguments.first + arguments.count), 0
    batches = [
        seeds[start : start + GRAPHS_IN_A_LIBRARY] for start in range(0, len(seeds), GRAPHS_IN_A_LIBRARY)
    ]
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for batch, found in zip(
            batches, pool.map(partial(_faults_on_device, arguments=arguments), batches), strict=True
        ):
            wrong += len(found)
            print(*found, f"{batch.stop - seeds.start} graphs, {wrong} wrong", sep="\n", flush=True)
    return wrong > 0


if __name__ == "__main__":
    sys.exit(main())
