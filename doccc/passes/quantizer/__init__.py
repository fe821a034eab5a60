"""Quantizes a float model: `--precision int8` or `fp8`, and the directives that ask for them.

The pass only adds the roundings, to the activations and the constant weights of sums of products.
`passes/quantization` then makes 8-bit arithmetic of them, as it does for a model that arrives quantized.
Each result keeps its name, so that `doccc check` can compare it with the float program's.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from doccc.ir.addressing import volume
from doccc.ir.control import Block
from doccc.ir.expr import Space
from doccc.ir.index import upper
from doccc.ir.kinds import as_contraction
from doccc.ir.nests import Nest, Source
from doccc.ir.program import Program, Remark
from doccc.options import Scheme
from doccc.passes.algebra.graph import Graph
from doccc.passes.blocks import in_each_block
from doccc.passes.quantizer.activations import Activation, Layer, activations_of
from doccc.passes.quantizer.calibration import RunSamples, calibrate
from doccc.passes.quantizer.rounding import apply_scheme
from doccc.passes.quantizer.schemes import SIGNED_CODES

Directed = Mapping[tuple[Source, ...], str]
"""The precisions that directives give to sums of products, by their nests' sources."""

_NARROWEST_GAIN = 16  # With fewer columns or less depth, scaling rows costs more than bytes save.


@dataclass
class Quantizer:
    """`precision` is that of the layers that no directive selects.

    The `schemes` are filled in from what `run_samples` gives. Without that, they may be a library's own.
    """

    precision: str | None
    run_samples: RunSamples | None = None
    schemes: dict[str, Scheme] = field(default_factory=dict)


def quantize(program: Program, quantizer: Quantizer, directed: Directed, pads_any_code: bool) -> Program:
    """`pads_any_code` says that the target pads a convolution with any zero point as fast as with 0."""
    remarks: list[Remark] = []
    blocks = [step.regions for step in program.steps if isinstance(step, Block)]
    outside_loops = {program.regions[position].nests[0].buffer.name for block in blocks for position in block}
    chosen = {
        layer.nest.buffer.name: own for layer, own in _chosen(program, quantizer.precision, directed, remarks)
    }
    forced = {nest.buffer.name for nest in program.nests if nest.sources in directed}
    observed = _activations(program, {name: own for name, own in chosen.items() if name in outside_loops})
    if quantizer.run_samples and observed:
        quantizer.schemes = calibrate(program, observed, quantizer.run_samples, forced, pads_any_code)
    program = program.with_regions(program.regions, remarks=remarks)
    return in_each_block(
        program, partial(_quantized, chosen=chosen, forced=forced, schemes=quantizer.schemes)
    )


def _chosen(
    program: Program, precision: str | None, directed: Directed, remarks: list[Remark]
) -> Iterator[tuple[Layer, str]]:
    """The layers that may be quantized, with their precisions."""
    graph = Graph(program, allows_fp16=False)
    layers = [layer for layer in map(Layer.of, program.nests) if layer]
    for layer in layers:
        nest = layer.nest
        own = directed.get(nest.sources, precision)
        if own is None or own not in SIGNED_CODES:
            continue
        if not np.isfinite(layer.matrix(program.constants)).all():
            remarks.append(_kept_wide(nest, "its weights are not all finite"))
        elif layer is not layers[0] and nest.sources not in directed and _is_head(graph, nest):
            remarks.append(_kept_wide(nest, "it is the model's head, whose errors nothing averages out"))
        else:
            yield layer, own


def _is_head(graph: Graph, nest: Nest) -> bool:
    """Whether its sums reach the outputs through no other product, and with no other data mixed in."""
    reached, waiting = {nest.buffer.name: nest}, [nest]
    while waiting:
        for reader in graph.readers(waiting.pop()):
            if reader.buffer.name not in reached:
                reached[reader.buffer.name] = reader
                waiting.append(reader)
                reads = (read.buffer for read in reader.reads if read.buffer.space is not Space.CONSTANT)
                if as_contraction(reader) or any(buffer.name not in reached for buffer in reads):
                    return False
    return any(map(graph.is_pinned, reached.values()))


def _activations(program: Program, chosen: Mapping[str, str]) -> list[Activation]:
    layers = (Layer.of(nest) for nest in program.nests if nest.buffer.name in chosen)
    return activations_of((layer, chosen[layer.nest.buffer.name]) for layer in layers if layer)


def _quantized(
    program: Program, chosen: Mapping[str, str], forced: set[str], schemes: Mapping[str, Scheme]
) -> Program:
    graph, remarks = Graph(program, allows_fp16=False), []
    for activation in _activations(program, chosen):
        scheme = schemes.get(activation.key, Scheme("rows"))
        layers = []
        for layer in activation.layers:
            if reason := _why_not(layer, scheme, layer.nest.buffer.name in forced):
                remarks.append(_kept_wide(layer.nest, reason))
            else:
                remarks.append(_described(layer.nest, activation.precision, scheme))
                layers.append((layer, activation.precision))
        for remaining in activations_of(layers):
            apply_scheme(graph, remaining, scheme)
    result = graph.program()
    return result.with_regions(result.regions, remarks=remarks)


def _why_not(layer: Layer, scheme: Scheme, is_forced: bool) -> str | None:
    if scheme.scaling == "none":
        return f"on the samples, 8 bits would add an error of {scheme.error:.0%} to its result"
    if scheme.error is not None:
        return None
    if not (layer.has_rows and as_contraction(layer.nest)):
        return "its rows overlap, so its scale must come from samples (--calibrate), outside any loop"
    narrowest = min(upper(volume(layer.columns)), upper(volume(layer.nest.over)))
    return "it is too small to gain" if narrowest < _NARROWEST_GAIN and not is_forced else None


def _kept_wide(nest: Nest, reason: str) -> Remark:
    return Remark("analysis", "precision", f"stays in floating point: {reason}", nest.source)


def _described(nest: Nest, precision: str, scheme: Scheme) -> Remark:
    scales = "static scales" if scheme.scaling == "static" else "a scale for each row, found at run time"
    error = "" if scheme.error is None else f", which adds an error of about {scheme.error:.1%} to its result"
    return Remark("passed", "precision", f"runs in {precision} with {scales}{error}", nest.source)
