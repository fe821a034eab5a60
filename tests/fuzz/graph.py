"""A random graph: lines of PyTorch, with their weights and the calls to make."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import torch

FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
"""Steps name floating-point types only so, which lets the reference put float64 in their place."""


class Rounding(Enum):
    """How far a right implementation of a step may be from its exact result."""

    NONE = auto()  # It only moves values.
    RESULT = auto()  # It rounds its result.
    TERMS = auto()  # It adds terms that may cancel, so it is as if its operands were rounded too.
    CONVOLUTION = auto()  # The same, but CUDA may round the operands to tf32.
    EAGER = auto()  # It must give eager's very bits, as a comparison or a cast of known bits must.


@dataclass(frozen=True)
class Step:
    """Statements that define `name`, and change no other value of the graph."""

    name: str
    text: str
    rounding: Rounding

    @cached_property
    def code(self):
        return compile(self.text, self.name, "exec")

    def operands(self, values):
        return {name: values[name] for name in self.code.co_names if name in values and name != self.name}

    def apply(self, operands, floats=FLOATS):
        scope = {"torch": torch, "F": torch.nn.functional, "inf": torch.inf, **floats, **operands}
        exec(self.code, scope)
        return scope[self.name]


@dataclass(frozen=True)
class Plant:
    """One element of one input that is replaced by a NaN, an infinity or an outlier."""

    input: str
    position: tuple[int, ...]
    value: float

    def into(self, inputs):
        planted = inputs[self.input].clone()
        planted[self.position] = self.value
        return inputs | {self.input: planted}


@dataclass(frozen=True)
class Call:
    clean: dict[str, torch.Tensor]
    plant: Plant | None = None

    @property
    def inputs(self):
        return self.plant.into(self.clean) if self.plant else self.clean

    def __str__(self):
        shapes = ", ".join(f"{name}{list(x.shape)}" for name, x in self.clean.items())
        plant = self.plant
        return f"{shapes}, {plant.input}{list(plant.position)} = {plant.value:g}" if plant else shapes


@dataclass(frozen=True)
class Dimension:
    name: str
    low: int
    high: int


@dataclass(frozen=True)
class Input:
    shape: tuple[int | Dimension, ...]
    description: str

    @property
    def open_axes(self):
        return {axis: size for axis, size in enumerate(self.shape) if isinstance(size, Dimension)}


@dataclass(frozen=True)
class Graph:
    """The first call is the example that is traced. `dtypes` are those of all values in eager PyTorch."""

    seed: int
    inputs: dict[str, Input]
    weights: dict[str, torch.Tensor]
    steps: list[Step]
    outputs: list[str]
    dtypes: dict[str, torch.dtype]
    exact: set[str]  # the values whose bits every right implementation agrees on
    calls: list[Call]

    def run(self, inputs, weights=None, apply=Step.apply):
        values = (weights or self.weights) | inputs
        for step in self.steps:
            values[step.name] = apply(step, step.operands(values))
        return [values[name] for name in self.outputs]

    def __str__(self):
        lines = []
        for name, port in self.inputs.items():
            sizes = (size if isinstance(size, int) else f"{size.low}..{size.high}" for size in port.shape)
            lines.append(f"# {name}: {self.dtypes[name]}[{', '.join(map(str, sizes))}], {port.description}")
        if self.weights:
            lines.append("# " + ", ".join(f"{name}{list(w.shape)}" for name, w in self.weights.items()))
        return "\n".join([*lines, *(step.text for step in self.steps), f"return {', '.join(self.outputs)}"])
