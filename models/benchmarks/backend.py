"""Time torch.compile with doccc's backend beside Inductor's default mode, on the GPU, through plain calls.

Weights may change between calls in both. With --freeze they may not, and the peer is doccc.compile. The exit
status is 1 if doccc failed a case or missed its tolerance.
"""

import copy
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

import doccc
from models.harness import benchmark
from models.harness.accuracy import allow_tf32
from models.harness.cases import Case
from models.harness.trial import Engine
from models.harness.trial_cuda import CudaTrial

INDUCTOR = "Inductor"
DOCCC_COMPILE = "doccc.compile"
DEFAULT_CASES = "resnet18:fp16:1 resnet18:fp16:32 resnet50:fp16:32 segformer:fp16:1 bert:fp16:32"


class BackendTrial(CudaTrial):
    """Every engine takes the module as a user has it: in the case's type, and in PyTorch's default layout."""

    options: Mapping[str, Any] = MappingProxyType({})

    def make_doccc(self) -> Engine:
        options = {"freeze": DOCCC_COMPILE in self.settings.peers, "jobs": self.settings.build_threads}
        module, inputs = self._on_gpu(self.network)
        return partial(torch.compile(module, backend="doccc", options={**options, **self.options}), *inputs)

    def make_peer(self, name: str, model: nn.Module) -> Engine:
        module, inputs = self._on_gpu(model)
        if name == INDUCTOR:
            return partial(torch.compile(module), *inputs)
        return partial(
            doccc.compile(module, inputs, target="cuda", jobs=self.settings.build_threads), *inputs
        )

    def load(self) -> None:
        super().load()
        self.spellings = {"zoo": self.network}
        allow_tf32(self.case.precision)
        torch.set_grad_enabled(False)  # Once, so that no engine is timed with a no_grad() around each call.

    def _on_gpu(self, module: nn.Module) -> tuple[nn.Module, tuple[Tensor, ...]]:
        inputs = tuple(x.to(self.dtype) if x.is_floating_point() else x for x in self.inputs)
        return copy.deepcopy(module).to("cuda", self.dtype), inputs


class UnguardedTrial(BackendTrial):
    """Dynamo does not check before each of doccc's calls that the module is as it was traced."""

    options = MappingProxyType({"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe})


def main() -> int:
    parser = benchmark.parser(__doc__, "MODEL[:PRECISION[:BATCH]]")
    parser.add_argument("--freeze", action="store_true", help="freeze the weights; the peer is doccc.compile")
    parser.add_argument("--unguarded", action="store_true", help="skip Dynamo's guards on doccc's module")
    parser.set_defaults(target="cuda")
    arguments = parser.parse_intermixed_args()
    if arguments.target != "cuda" or arguments.regions:
        parser.error("this benchmark is for the cuda target, and has no --regions")
    try:
        cases = [Case.parse("cuda", text) for text in arguments.cases or DEFAULT_CASES.split()]
    except ValueError as error:
        parser.error(str(error))
    name, peer = ("frozen", DOCCC_COMPILE) if arguments.freeze else ("backend", INDUCTOR)
    name, trial = (f"{name}-unguarded", UnguardedTrial) if arguments.unguarded else (name, BackendTrial)
    return benchmark.exit_status(benchmark.run(name, cases, trial, (peer,), arguments))
