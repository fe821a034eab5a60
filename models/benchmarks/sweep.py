"""Build and check one model of each family of timm and of transformers, and list the slowest regions.

A family is left out if PyTorch itself cannot make, run or faithfully export its model, or misses the
tolerance in 16 bits. A mixture of experts is swept in float32, since in 16 bits some near tie in its router
goes the other way and changes a whole token. The exit status is 1 if doccc failed a model or missed its
tolerance.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from models.harness import benchmark, tables
from models.harness.accuracy import TOLERANCES, eager_output, relative_error
from models.harness.cases import Case
from models.harness.pool import describe
from models.harness.regions import RegionTime
from models.harness.trial import Timing
from models.harness.trial_cpu import CpuTrial
from models.harness.trial_cuda import CudaTrial
from models.zoo import families
from models.zoo.networks import SEEDED

PRECISIONS = {"cpu": "fp32", "cuda": "fp16"}
BATCHES = {"cpu": 1, "cuda": 8}
KINDS_LISTED = 30


class LeftOut(Exception):
    """The fault is not doccc's."""


class FamilyOnCpu(CpuTrial):
    round_seconds = 0.05
    pause_seconds = 0.0

    def load(self) -> None:
        module, self.inputs, program = _exported(self.case)
        self.weights, self.source, self.reference = SEEDED, (program,), eager_output(module, self.inputs)

    def to_numpy(self, output: Any) -> Any:
        return output.numpy()


class FamilyOnGpu(CudaTrial):
    round_seconds = 0.005
    profile_seconds = 0.5

    def load(self) -> None:
        module, examples, program = _exported(self.case)
        self.weights, self.source, self.inputs = SEEDED, (program,), tuple(x.cuda() for x in examples)
        self.reference = eager_output(copy.deepcopy(module).cuda(), self.inputs)
        self.eager_error = 0.0
        if self.case.precision == "fp16":
            halves = tuple(x.half() if x.is_floating_point() else x for x in self.inputs)
            self.eager_error = relative_error(eager_output(module.cuda().half(), halves), self.reference)
        # Some seeded networks amplify rounding so much that no engine could meet the tolerance.
        if self.tolerance() <= self.eager_error < math.inf:
            raise LeftOut(f"PyTorch's own error in 16 bits is {self.eager_error:.1e}")

    def prepare_doccc(self) -> Timing:
        """doccc keeps more in float32 than PyTorch does, so it is tried even where PyTorch overflows."""
        timing = super().prepare_doccc()
        if timing.error == self.eager_error == math.inf:
            raise LeftOut("it overflows in 16 bits, in PyTorch too")
        return timing


def _exported(case: Case) -> tuple[nn.Module, tuple[Tensor, ...], Any]:
    """The module is a copy from before these calls, in which some keep tensors that `cuda()` would miss."""
    try:
        module, inputs = families.example(case.model, case.batch)
        unused = copy.deepcopy(module)
        output = module(*inputs)
        if not output.isfinite().all():
            raise ValueError("its own output is not finite")
        program = torch.export.export(module, inputs)
        if relative_error(program.module()(*inputs).numpy(), output.numpy()) >= TOLERANCES["fp32"]:
            raise ValueError("its export computes something else")
        return unused, inputs, program
    except Exception as error:
        raise LeftOut(describe(error)) from error


def _precision(name: str, target: str) -> str:
    return "default" if target == "cuda" and families.has_experts(name) else PRECISIONS[target]


def slowest_kinds(records: Sequence[benchmark.Record]) -> str:
    """The recipes, by how much of a model's time they spend above their floors, summed over the models."""
    losses: dict[tuple[str, str], list[tuple[float, str, RegionTime]]] = defaultdict(list)
    for record in records:
        times = [RegionTime(**fields) for fields in record.get("regions", ())]
        whole = sum(time.seconds for time in times)
        for time in times:
            losses[time.kind, time.recipe].append((time.gap / whole, record["model"], time))
    totals = {key: sum(share for share, _, _ in own) for key, own in losses.items()}
    titles = ["Kind", "Recipe", "Mean share above the floor", "Worst region", "Its share", "µs", "Floor"]
    rows = [tables.header(titles)]
    for key in sorted(totals, key=totals.__getitem__, reverse=True)[:KINDS_LISTED]:
        share, model, time = max(losses[key], key=lambda loss: loss[0])
        worst = [f"{model} {time.id}", f"{share:.0%}", f"{time.seconds * 1e6:.1f}", f"{time.floor * 1e6:.1f}"]
        rows.append(tables.row([*key, f"{totals[key] / len(records):.1%}", *worst]))
    return "\n".join(rows)


def main() -> int:
    parser = benchmark.parser(__doc__, "LIBRARY.FAMILY")
    parser.set_defaults(regions=True, top=3, rounds=1)
    arguments = parser.parse_intermixed_args()
    target, patterns = arguments.target, arguments.cases or ["*"]
    names = [name for name in families.names() if any(fnmatchcase(name, each) for each in patterns)]
    if not names:
        parser.error("no family matches; the names are like timm.resnet and transformers.bert, or globs")
    cases = [Case(target, name, _precision(name, target), BATCHES[target]) for name in names]
    records = benchmark.run("sweep", cases, FamilyOnGpu if target == "cuda" else FamilyOnCpu, (), arguments)
    tried = [each for each in records if not (each["failure"] or "").startswith(LeftOut.__name__)]
    right = [each for each in tried if not each["failure"]]
    print(
        f"\n{len(right)} of {len(tried)} models are right; {len(records) - len(tried)} more are left out.\n"
    )
    print(slowest_kinds(right))
    return benchmark.exit_status(tried)
