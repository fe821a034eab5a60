"""Runs the float program on the user's samples, and chooses each activation's scheme from what it sees."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from doccc.ir.control import Block
from doccc.ir.expr import Space
from doccc.ir.nests import Nest
from doccc.ir.program import Program, Region
from doccc.ir.signature import Port
from doccc.ir.transform import Names, axes_for, define
from doccc.ir.types import Array
from doccc.options import Scheme
from doccc.passes.quantizer.activations import Activation
from doccc.passes.quantizer.search import choose_scheme
from doccc.passes.quantizer.statistics import Statistics

RunSamples = Callable[[Program], Iterable[Sequence[Array]]]
"""Gives a program's outputs for each sample."""


def calibrate(
    program: Program,
    activations: Sequence[Activation],
    run_samples: RunSamples,
    forced: Collection[str],
    pads_any_code: bool,
) -> dict[str, Scheme]:
    """The schemes, by their activations' keys. The layers named in `forced` are quantized at any error."""
    seen = [Statistics(activation.width) for activation in activations]
    for outputs in run_samples(_with_taps(program, activations)):
        for activation, statistics, values in zip(activations, seen, outputs, strict=False):
            statistics.add(values.reshape(-1, activation.width))
    schemes = {}
    for activation, statistics in zip(activations, seen, strict=True):
        is_forced = any(layer.nest.buffer.name in forced for layer in activation.layers)
        if statistics.low.any() or statistics.high.any():  # Zeros alone give no range.
            constants = program.constants
            schemes[activation.key] = choose_scheme(
                activation, statistics, constants, pads_any_code, is_forced
            )
    return schemes


def _with_taps(program: Program, activations: Sequence[Activation]) -> Program:
    """The program with a copy of each activation, channels last, ahead of its own outputs."""
    names = Names(program)
    taps = [_tap(activation, names.fresh("tap")) for activation in activations]
    ports = tuple(Port(tap.buffer.name, tap.buffer.shape, tap.buffer.dtype, tap.buffer.name) for tap in taps)
    signature = replace(program.signature, outputs=ports + program.signature.outputs)
    regions = (*program.regions, *(Region((tap,)) for tap in taps))
    control = program.control and (*program.control, Block(range(len(program.regions), len(regions))))
    return replace(program, signature=signature, regions=regions, control=control)


def _tap(activation: Activation, name: str) -> Nest:
    axes = axes_for(activation.buffer.shape)
    rows, channels = activation.split(axes)
    return define(name, [*rows, *channels], activation.buffer[axes], Space.GLOBAL)
