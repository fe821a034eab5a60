"""Time ordinary operators and blocks beside PyTorch, with no options, to find where doccc is slow.

On the CPU the peer is eager PyTorch. On the GPU it is the faster of eager PyTorch and torch.compile, and all
three are replayed as CUDA graphs. The exit status is 1 if doccc failed a case or missed its tolerance.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor, nn

from models.harness import benchmark
from models.harness.accuracy import allow_tf32
from models.harness.cases import Case
from models.harness.trial import Engine
from models.harness.trial_cpu import CpuTrial
from models.harness.trial_cuda import TORCH_COMPILE, CudaTrial, Replay
from models.zoo.blocks import BLOCKS
from models.zoo.networks import SEEDED
from models.zoo.operators import ARRAY_OPERATIONS, LAYERS, SIZED_BY_DATA, example

EAGER = "eager"
OPERATORS = LAYERS | ARRAY_OPERATIONS
DEFINITIONS = {"cpu": OPERATORS, "cuda": OPERATORS | BLOCKS}


@dataclass(frozen=True)
class OperatorCase(Case):
    """Its precision is the type of its tensors, and no option."""

    @classmethod
    def named(cls, target: str, name: str) -> "OperatorCase":
        if name not in DEFINITIONS[target]:
            raise ValueError(f"{name}: the cases for {target} are {', '.join(DEFINITIONS[target])}")
        is_half = target == "cuda" and name not in ARRAY_OPERATIONS
        return cls(target, name, "fp16" if is_half else "fp32")

    @property
    def precision_option(self) -> None:
        return None

    def example(self) -> tuple[nn.Module, tuple[Tensor, ...]]:
        module, inputs = example(DEFINITIONS[self.target][self.model], on_gpu=self.target == "cuda")
        if self.precision == "fp32":
            return module, inputs
        return module.half(), tuple(x.half() if x.is_floating_point() else x for x in inputs)


class OperatorOnCpu(CpuTrial):
    case: OperatorCase
    round_seconds = 0.1
    pause_seconds = 0.1

    def load(self) -> None:
        module, self.inputs = self.source = self.case.example()
        self.weights, self.spellings = SEEDED, {"zoo": module}
        self.reference = self.to_numpy(_in_type(torch.float64, module, self.inputs))

    def make_peer(self, name: str, model: nn.Module) -> Engine:
        return partial(model, *self.inputs)

    def to_numpy(self, output: Any) -> Any:
        return _first(output).numpy()

    def measure(self) -> Any:
        torch.set_num_threads(self.threads)
        return super().measure()


class OperatorOnGpu(CudaTrial):
    case: OperatorCase
    round_seconds = 0.01

    def load(self) -> None:
        module, examples = self.source = self.case.example()
        self.inputs = tuple(x.cuda() for x in examples)
        self.weights, self.spellings = SEEDED, {"zoo": copy.deepcopy(module).cuda()}
        allow_tf32("fp32")
        self.reference = self.to_numpy(_in_type(torch.float32, self.spellings["zoo"], self.inputs))
        allow_tf32("default")

    def make_doccc(self) -> Engine:
        super().make_doccc()
        return self._engine_of(self.model)

    def make_peer(self, name: str, model: nn.Module) -> Engine:
        return self._engine_of(model if name == EAGER else self.compiled(model, name))

    def to_numpy(self, output: Any) -> Any:
        result = _first(output)
        return (result.float() if result.is_floating_point() else result).contiguous().cpu().numpy()

    def host_seconds(self) -> None:
        return None

    def _engine_of(self, function: Callable[..., Any]) -> Engine:
        if self.case.model in SIZED_BY_DATA:
            return partial(function, *self.inputs)
        return Replay(function, self.inputs)


def _first(output: Any) -> Tensor:
    """Only a sort's values are checked, since each engine orders the indices of equal ones its own way."""
    return output[0] if isinstance(output, tuple) else output


def _in_type(dtype: Any, module: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
    return copy.deepcopy(module).to(dtype)(*(x.to(dtype) if x.is_floating_point() else x for x in inputs))


def main() -> int:
    parser = benchmark.parser(__doc__, "NAME")
    arguments = parser.parse_intermixed_args()
    try:
        names = arguments.cases or DEFINITIONS[arguments.target]
        cases = [OperatorCase.named(arguments.target, name) for name in names]
    except ValueError as error:
        parser.error(str(error))
    on_gpu = arguments.target == "cuda"
    trial, peers = (OperatorOnGpu, (EAGER, TORCH_COMPILE)) if on_gpu else (OperatorOnCpu, (EAGER,))
    records = benchmark.run("operators", cases, trial, peers, arguments)
    ratios = {each["model"]: each["ratio"] for each in records if each.get("ratio")}
    if of_operators := [ratio for name, ratio in ratios.items() if name in OPERATORS]:
        mean, least = geometric_mean(of_operators), min(of_operators)
        print(f"Of {len(of_operators)} operators: geometric mean {mean:.2f}x, least {least:.2f}x.")
    return benchmark.exit_status(records)
