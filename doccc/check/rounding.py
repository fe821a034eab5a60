"""Measures the error that doccc's own quantization adds to each layer.

A layer is interpreted twice on the float model's values, as it was and as it is quantized. So each error is
the layer's own, with none of those that it inherits.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from doccc.check.locate import machine_for
from doccc.ir.codes import Rounding
from doccc.ir.control import Block
from doccc.ir.interpreter import Machine, follow
from doccc.ir.nests import Nest, Source
from doccc.ir.program import Program
from doccc.ir.traversal import postorder
from doccc.ir.types import Array

_QUANTIZING_STAGES = ("quantize", "weights")


@dataclass(frozen=True)
class AddedError:
    """`error` is relative to the size of the layer's sums."""

    region: int | None
    node: Source
    error: float


class QuantizingStages:
    """Observes the pipeline, and keeps the programs before and after each stage that quantizes.

    `code_counts` says among how many integer codes the model's own roundings of activations choose.
    """

    def __init__(self) -> None:
        self.pairs: list[tuple[Program, Program]] = []
        self.code_counts: set[float] = set()
        self._previous: Program | None = None

    def __call__(self, name: str, program: Program) -> Program:
        if name in _QUANTIZING_STAGES and self._previous and self._previous.nests != program.nests:
            self.pairs.append((self._previous, program))
        if name == "normalize":  # by which those of weights are folded
            roundings = map(Rounding.of, postorder(*(nest.value for nest in program.nests)))
            self.code_counts = {each.high - each.low + 1 for each in roundings if each}
        self._previous = program
        return program

    def added_errors(
        self, final: Program, inputs: Sequence[Array], dims: Mapping[str, int]
    ) -> list[AddedError]:
        """The largest first. `final` is the canonical program."""
        anchors = {source: n for n, region in enumerate(final.regions) for source in region.nests[0].sources}
        errors = (each for pair in self.pairs for each in _layer_errors(*pair, inputs, dims))
        found = [AddedError(anchors.get(node), node, error) for node, error in errors]
        return sorted(found, key=lambda each: -each.error)


def _layer_errors(
    before: Program, after: Program, inputs: Sequence[Array], dims: Mapping[str, int]
) -> Iterator[tuple[Source, float]]:
    exact = machine_for(before, inputs, dims)
    quantized = {nest.buffer.name: nest for nest in after.nests}
    for nest in _outside_loops(before, exact):
        changed = quantized.get(nest.buffer.name, nest)
        if nest.sums_products and nest.source and changed != nest:
            rounded = Machine({**exact.memory, **after.constants}, exact.values, after.subviews)
            rounded.forget([nest.buffer])
            _compute(rounded, changed, quantized)
            yield nest.source, _relative_error(rounded.view(nest.buffer), exact.view(nest.buffer))


def _outside_loops(program: Program, machine: Machine) -> Iterator[Nest]:
    """Runs the program, and gives each nest that lies in no loop or branch once it has run."""
    for step in program.steps:
        if not isinstance(step, Block):
            follow([step], program, machine)
            continue
        for region in (program.regions[position] for position in step.regions):
            machine.execute(region.body)
            yield from region.nests


def _compute(machine: Machine, nest: Nest, nests: Mapping[str, Nest]) -> None:
    """Runs a nest, after those that it needs and that the float program lacks."""
    for read in nest.reads:
        if read.buffer.name not in machine.memory:
            _compute(machine, nests[read.buffer.name], nests)
    machine.execute([nest])


def _relative_error(result: Array, reference: Array) -> float:
    result, reference = result.astype(np.float64), reference.astype(np.float64)
    is_finite = np.isfinite(result) & np.isfinite(reference)
    size = np.linalg.norm(reference[is_finite])
    return float(np.linalg.norm(result[is_finite] - reference[is_finite]) / size) if size else 0.0
