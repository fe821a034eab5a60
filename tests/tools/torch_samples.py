"""Runs PyTorch's own samples of its operators beside eager PyTorch, and fails if any gives a wrong answer.

A sample counts if eager runs it to the same plain tensors twice, and torch.export takes it. One that
doccc takes and that is random does not, since the two draw other numbers.
"""

import argparse
import logging
import multiprocessing
import re
import sys
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import doccc
from doccc.cores import usable_cores
from doccc.frontend.torch.call import array_of
from doccc.ir.accuracy import error_of
from doccc.ir.interpreter import run
from tests.backend_cuda.host import cuda_device
from tests.frontend.support import imported
from tests.frontend.torch_support import Function

PASSED, REFUSED, WRONG = "passed", "refused", "wrong"
TOLERANCE = 1e-3
BOUND = 1 << 12
_UNSET = re.compile(r"(new_)?empty|resize_")  # They give memory that nothing has written.
_FREE_TIES = (torch.kthvalue, torch.topk)  # PyTorch leaves open which of equal values' indices they give.


def _outputs(function, inputs):
    leaves = pytree.tree_leaves(function(*(x.clone() for x in inputs)))
    return [array_of(y.resolve_neg()) if torch.is_tensor(y) else np.array(y) for y in leaves if y is not None]


def _as_function(operator, sample):
    """The sample as a function of its tensors, and those."""
    leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(*tensors):
        given = iter(tensors)
        first, args, kwargs = spec.unflatten(next(given) if torch.is_tensor(x) else x for x in leaves)
        return operator(first, *args, **kwargs)

    return function, tuple(x.detach().contiguous() for x in leaves if torch.is_tensor(x))


def _results(program, arrays, target):
    """None if they are random."""

    def attempt(bounds):
        if (own := imported(program, bounds=bounds)).signature.is_random:
            return None
        if target == "interpreter":
            return run(own, arrays)
        with doccc.compile(program, target=target, precision="fp32", bounds=bounds, jobs=1) as library:
            return list(
                library.run({port.name: x for port, x in zip(library.inputs, arrays, strict=True)}).values()
            )

    try:
        return attempt({})
    except doccc.InputError as error:
        if "--bound" not in str(error):
            raise
        return attempt({"*": BOUND})


def _verdict(operator, sample, target):
    """None for a sample that does not count."""
    try:
        function, inputs = _as_function(operator, sample)
        arrays, expected, again = (
            list(map(array_of, inputs)),
            _outputs(function, inputs),
            _outputs(function, inputs),
        )
        program = torch.export.export(Function(function), tuple(x.clone() for x in inputs))
    except Exception:
        return None
    if not expected or any(map(error_of, again, expected)):
        return None
    try:
        results = _results(program, arrays, target)
    except doccc.InputError as error:
        return REFUSED, " ".join(
            re.sub(r"node '.*?' | at \S+:\d+|the model uses.*support:", "", str(error)).split()
        )
    except Exception as error:
        return WRONG, repr(error)
    if results is None:
        return None
    if [(y.shape, y.dtype) for y in results] != [(y.shape, y.dtype) for y in expected]:
        return WRONG, "other shapes or types"
    pairs = list(zip(results, expected, strict=True))
    if operator in _FREE_TIES and not inputs[0].is_floating_point():
        del pairs[1:]
    error = max(error_of(*pair, least_size=1e-2) for pair in pairs)
    return (PASSED, "") if error <= TOLERANCE else (WRONG, f"an error of {error:.1e} for {sample.summary()}")


def judge(position, most, target):
    operator, verdicts = op_db[position], []
    with cuda_device() if target == "cuda" else nullcontext():
        for dtype in (torch.float32, torch.int64):
            if operator.supports_dtype(dtype, "cpu"):
                samples = islice(operator.sample_inputs("cpu", dtype), most)
                verdicts += filter(None, [_verdict(operator.op, sample, target) for sample in samples])
    return operator.full_name, verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=("cpu", "cuda", "interpreter"), default="cpu")
    parser.add_argument(
        "--match", default="", help="run only the operators whose names match this expression"
    )
    parser.add_argument("--samples", type=int, default=5, help="the most for each operator and type")
    parser.add_argument("--jobs", type=int, default=usable_cores())
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    names = enumerate(operator.full_name for operator in op_db)
    positions = [n for n, name in names if re.search(arguments.match, name) and not _UNSET.match(name)]
    if not positions:
        parser.error("no operator matches")
    counts = Counter()
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
        for name, verdicts in pool.map(
            partial(judge, most=arguments.samples, target=arguments.target), positions
        ):
            reasons = defaultdict(list)
            for verdict, reason in verdicts:
                counts[verdict] += 1
                reasons[verdict].append(reason)
            for verdict in reasons.keys() - {PASSED}:
                print(f"{name}: {len(reasons[verdict])} {verdict}: {reasons[verdict][0][:200]}", flush=True)
    share = counts[REFUSED] / max(counts.total(), 1)
    print(
        f"{counts[PASSED]:,} pass, {counts[REFUSED]:,} are refused ({share:.1%}), {counts[WRONG]} are wrong."
    )
    return int(counts[WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
