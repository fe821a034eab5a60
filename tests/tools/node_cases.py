"""Runs ONNX's own operator tests through compiled libraries, and fails if any gives a wrong answer.

Inputs that decide a shape are made constant, as in doccc.onnx_backend. With no GPU, CUDA is emulated.
"""

import argparse
import multiprocessing
import re
import sys
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx

from doccc.cores import usable_cores
from doccc.errors import InputError
from doccc.frontend import import_model
from doccc.frontend.onnx.node import NeedsValuesError
from doccc.frontend.onnx.specializing import with_values
from doccc.ir.types import DType
from doccc.options import ImportOptions
from tests.support.merged import run_merged

PASSED, REFUSED, EXACT, WRONG = "passed", "refused", "exact", "wrong"
ONNX_RELEASE = tuple(map(int, onnx.__version__.split(".")[:2]))
_CASES_IN_A_LIBRARY = 48

# The first counted its indices in the inferred shape. The others aligned corners to a fractional size.
_CORRECTED_IN_1_24 = {
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}
_MISTAKEN = _CORRECTED_IN_1_24 if ONNX_RELEASE < (1, 24) else set()


@dataclass(frozen=True)
class Case:
    name: str
    operator: str
    model: onnx.ModelProto
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]
    rtol: float
    atol: float

    def specialized(self):
        """The model and the inputs that it still takes, and its program. Raises if it is refused."""
        model, feed = (
            self.model,
            dict(zip((v.name for v in self.model.graph.input), self.inputs, strict=True)),
        )
        while True:
            try:
                shapes = {name: array.shape for name, array in feed.items()}
                return model, list(feed.values()), import_model(model, None, ImportOptions(shapes=shapes))
            except NeedsValuesError as error:
                model = with_values(
                    model, [onnx.numpy_helper.from_array(feed.pop(n), n) for n in error.inputs]
                )

    def fault(self, results):
        """What is wrong with the results, by the rules of ONNX's own runner; None if nothing is."""
        if isinstance(results, Exception):
            return f"{type(results).__name__}: {results}"
        for number, (result, wanted) in enumerate(zip(results, self.outputs, strict=True)):
            if (result.dtype, result.shape) != (wanted.dtype, wanted.shape):
                return f"output {number} is {result.dtype}{result.shape}, not {wanted.dtype}{wanted.shape}"
            close = result == wanted
            if DType.of(wanted.dtype).is_float:
                rtol = max(self.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else self.rtol
                close = np.isclose(
                    result.astype(float), wanted.astype(float), rtol, self.atol, equal_nan=True
                )
            if not close.all():
                return f"output {number} has {result[~close][:3]} for {wanted[~close][:3]}"
        return None

    def verdict(self, results):
        if (fault := self.fault(results)) is None:
            return PASSED, ""
        if self.name.startswith("test_dft_inverse") and not self._with_exact_inverse().fault(results):
            return EXACT, "doccc gives the exact 0 where the case expects its own rounding error, 1.9e-7"
        return WRONG, fault

    def _with_exact_inverse(self):
        """These cases were worked out in single precision, and miss their own tolerance."""
        exact = np.fft.ifft(self.inputs[0].astype(float).view(complex), axis=1)
        return replace(self, outputs=[np.ascontiguousarray(exact).view(float).astype(np.float32)])


@cache
def cases():
    """The cases of the standard domain whose inputs and outputs are all tensors of doccc's types.

    Those of random operators are left out, since they expect the draws of NumPy's generator.
    """
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    last_nodes = {case.name: case.model.graph.node[-1].op_type for case in collected}
    found = {}
    for case in collected:
        graph = case.model.graph
        inputs, outputs = ([_plain_array(value) for value in values] for values in case.data_sets[0])
        are_tensors = all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output))
        is_plain = are_tensors and all(x is not None for x in inputs + outputs)
        is_random = any(node.op_type.startswith(("Random", "Bernoulli")) for node in graph.node)
        is_standard = not any(node.domain for node in graph.node)
        if is_plain and is_standard and not is_random and case.name not in _MISTAKEN:
            operator = last_nodes.get(case.name.partition("_expanded")[0], last_nodes[case.name])
            found[case.name] = Case(case.name, operator, case.model, inputs, outputs, case.rtol, case.atol)
    return found


def _plain_array(value):
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    is_plain = isinstance(array, np.ndarray | np.generic | int | float) and DType.of(np.asarray(array).dtype)
    return np.asarray(array) if is_plain else None


def judge(names, target):
    """Each case's verdict and its reason, by name. The cases share a library."""
    verdicts, jobs = {}, {}
    for name in names:
        try:
            jobs[name] = cases()[name].specialized()[:2]
        except InputError as error:
            verdicts[name] = REFUSED, str(error)
    results = run_merged(list(jobs.values()), target=target, precision="fp32", jobs=1)
    for name, outputs in zip(jobs, results, strict=True):
        verdicts[name] = cases()[name].verdict(outputs)
    return verdicts


def _judge_on_device(names, target):
    from tests.backend_cuda.host import cuda_device

    with cuda_device() if target == "cuda" else nullcontext():
        return judge(names, target)


def table(verdicts):
    """The page of the docs that lists the operators."""
    counts, reasons = defaultdict(Counter), defaultdict(dict)
    for name, (verdict, reason) in verdicts.items():
        counts[cases()[name].operator][verdict] += 1
        if verdict != PASSED:
            reasons[cases()[name].operator].update(dict.fromkeys(_short_reasons(reason)))
    lines = [
        "# ONNX's operator tests\n",
        f"`make test-onnx` writes this page. onnx {onnx.__version__} has {_summary(verdicts)}.",
        "Each runs in a compiled library, with the inputs that decide a shape made constant. A case whose",
        "function is written out counts for its operator. [operators.md](operators.md) has the rules.\n",
        "| Operator | Passed | Cases | Why the others do not pass |",
        "|---|---|---|---|",
    ]
    for operator, count in sorted(counts.items()):
        lines.append(f"| {operator} | {count[PASSED]} | {count.total()} | {'; '.join(reasons[operator])} |")
    return "\n".join(lines) + "\n"


def _short_reasons(message):
    """The reasons in an error, without the names of nodes."""
    if listed := re.findall(r"^  (\w+)(?: \((.*)\))?: ", message, re.MULTILINE):
        return [reason or f"{operator} is not implemented" for operator, reason in listed]
    return [re.sub(r"node '.*?' \(\w+\): ", "", message)]


def _summary(verdicts):
    counts = Counter(verdict for verdict, _ in verdicts.values())
    return (
        f"{len(verdicts):,} node cases on plain tensors: {counts[PASSED]:,} pass "
        f"({counts[PASSED] / len(verdicts):.1%}), {counts[REFUSED]} are refused, "
        f"{counts[EXACT]} are more exact than their expected values, and {counts[WRONG]} are wrong"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--match", default="", help="run only the cases whose names match this expression")
    parser.add_argument("--jobs", type=int, default=usable_cores())
    parser.add_argument("--table", type=Path, help="write the table of operators here, if all cases are run")
    arguments = parser.parse_args()
    names = [name for name in sorted(cases()) if re.search(arguments.match, name)]
    if not names:
        parser.error("no case matches")
    # Neighbours share many kernels, so they stay together.
    batches = [
        names[start : start + _CASES_IN_A_LIBRARY] for start in range(0, len(names), _CASES_IN_A_LIBRARY)
    ]
    verdicts = {}
    # Forked workers inherit the cases, which take long to collect.
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
        for batch in pool.map(partial(_judge_on_device, target=arguments.target), batches):
            verdicts |= batch
            for name, (verdict, reason) in batch.items():
                if verdict == WRONG:
                    print(f"WRONG {name}: {reason[:400]}", flush=True)
    print(f"{arguments.target}: {_summary(verdicts)}")
    if arguments.table and not arguments.match:
        arguments.table.write_text(table(verdicts), encoding="utf-8")
    return any(verdict == WRONG for verdict, _ in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
