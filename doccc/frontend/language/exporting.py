"""Exports a transformers model as the function `decode`, and its encoder as `encode`, which share state."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from doccc.errors import InputError
from doccc.frontend.graph import Graph, Tensor
from doccc.frontend.language.contexts import check_growth, chosen_context, ranges_for, when_full
from doccc.frontend.language.steps import Decode, Encode
from doccc.frontend.ops import caches, updates
from doccc.frontend.sizes import Shape, SizeMismatchError, require
from doccc.frontend.torch.exporting import NarrowerRangeError, exported
from doccc.frontend.torch.importer import Boundary, import_exported
from doccc.ir.expr import holds
from doccc.ir.index import Atom, Dim, upper
from doccc.ir.program import Program
from doccc.ir.signature import Growth, Port, Role, Signature
from doccc.ir.types import DType
from doccc.options import ImportOptions, Options
from doccc.runtime.language import LanguageRecord, SpeechRecord

# Tracing takes a size of 0 or 1 for a constant, and equal sizes for one.
_EXAMPLE_SIZES = {"tokens": 2, "past": 3, "source": 5}


def context_of(config: Any, wanted: int | None) -> int:
    decoder = config.get_text_config(decoder=True)
    return chosen_context(lambda name: getattr(decoder, name, None), wanted)


def functions_of(model: Any, record: LanguageRecord, options: Options) -> dict[str, Program]:
    context = record.context
    ranges = ranges_for(options.importing, context)
    storage = _cache_type(model, options)
    with _for_export(model), _with_first_rotations(model), _with_traceable_experts(model):
        if not model.config.is_encoder_decoder:
            return {"decode": _decoder(Decode(model, storage), ranges, context, ())}
        encode = _encoder(model, ranges, record.speech)
        decode = _decoder(Decode(model, storage), ranges, context, encode.signature.state)
    return {"decode": decode, "encode": _emptying(encode, decode)}


def _cache_type(model: Any, options: Options) -> Any:
    """None keeps the model's own. Beside quantized weights, a long float32 cache is most of what is read."""
    is_narrowed = options.weights and options.precision != "fp32" and model.dtype == torch.float32
    return torch.float16 if is_narrowed else None


class _KeepingResults(Boundary):
    """Of the encoder, whose results are state."""

    def outputs(self, graph: Graph, results: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        for name, result in results.items():
            open_axes = [axis for axis, size in enumerate(result.shape) if not isinstance(size, int)]
            require(len(open_axes) <= 1, f"{name} has more than one open size")
            growth = Growth(open_axes[0], None, result.shape[open_axes[0]]) if open_axes else None
            table = graph.input(name, tuple(map(upper, result.shape)), result.dtype, Role.STATE, growth)
            graph.write(table, updates.place(table, result, growth.axis if growth else 0, 0))
        return {}


class _ReadingState(Boundary):
    """Of the decoder. Its example `past` only brings a size, and `kept` is what the encoder left."""

    def __init__(self, kept: Sequence[Port], context: int) -> None:
        self._context = context
        self._kept = {f"kept_{n}": port for n, port in enumerate(kept)}

    def input(self, graph: Graph, name: str, shape: Shape, dtype: DType, role: Role) -> Tensor:
        if name == "past":
            (past,), (_, tokens) = shape, graph.inputs[0].shape
            graph.require(holds([self._context - past - tokens]), when_full(self._context))
            return graph.full(shape, 0, dtype)
        if (port := self._kept.get(name)) is None:
            return super().input(graph, name, shape, dtype, role)
        if port.growth is None:
            return graph.input(port.name, port.shape, dtype, Role.STATE)
        axis, length = port.growth.axis, shape[port.growth.axis]
        assert isinstance(length, Dim)
        table = graph.input(port.name, port.shape, dtype, Role.STATE, Growth(axis, length, length))
        return caches.filled_part(table, axis, length)


def _encoder(model: Any, ranges: Mapping[str, tuple[int, int]], speech: SpeechRecord | None) -> Program:
    sizes = _Sizes(ranges, model.device)
    if speech:
        source = sizes.example([1, len(speech.filters), _frames_heard(model)], torch.float32)
    else:
        source = sizes.example([1, "source"], torch.int64)
    return sizes.imported(Encode(model), (source,), _KeepingResults(), (model.main_input_name,))


def _frames_heard(model: Any) -> int:
    """The encoder's convolutions stride over a spectrogram's frames, and leave one for each position."""
    layers = model.get_encoder().modules()
    strides = (layer.stride[0] for layer in layers if isinstance(layer, torch.nn.Conv1d))
    return int(math.prod(strides) * model.config.max_source_positions)


def _decoder(
    module: Decode, ranges: Mapping[str, tuple[int, int]], context: int, kept: Sequence[Port]
) -> Program:
    sizes = _Sizes(ranges, module.model.device)

    def like(port: Port) -> Any:
        axis = port.growth.axis if port.growth else None
        shape = ["source" if n == axis else upper(size) for n, size in enumerate(port.shape)]
        return sizes.example(shape, getattr(torch, port.dtype.numpy.name))

    examples = (
        sizes.example([1, "tokens"], torch.int64),
        sizes.example(["past"], torch.bool),
        [*map(like, kept)],
    )
    try:
        program = sizes.imported(module, examples, _ReadingState(kept, context))
    except (SizeMismatchError, NarrowerRangeError) as error:
        raise InputError(
            f"{error}. A model that slices a table by position needs room in it for twice the context: "
            f"try --context {context // 2}"
        ) from error
    _check_every_length(program.signature, context)
    check_growth(program.signature)
    return program


def _check_every_length(signature: Signature, context: int) -> None:
    """A branch on the length leaves a condition, which must not end a generation halfway."""
    sizes: dict[Atom, Any] = {dim: np.arange(context) if dim.name == "past" else 1 for dim in signature.dims}
    for condition in signature.conditions:
        refused = np.flatnonzero(~condition.holds_at(sizes))
        if refused.size:
            raise InputError(
                f"the model's code takes another path after {refused[0]} tokens, so the context can hold no "
                f"more: {condition.text}"
            )


def _emptying(encode: Program, decode: Program) -> Program:
    """The encoder, which also empties the decoder's caches, since their tokens belong to the last source."""
    emptied = (
        replace(port, storage=f"emptied{n}", growth=Growth(port.growth.axis, None, 0))
        for n, port in enumerate(decode.signature.state)
        if port.growth and port.growth.next != port.growth.length
    )
    return replace(encode, signature=replace(encode.signature, inputs=(*encode.signature.inputs, *emptied)))


class _Sizes:
    """Makes the examples of one export, in whose shapes a name stands for a range."""

    def __init__(self, ranges: Mapping[str, tuple[int, int]], device: Any) -> None:
        self._ranges, self._device = ranges, device
        self._dims: dict[str, Any] = {}
        self._shapes = torch.export.ShapesCollection()

    def example(self, shape: Sequence[int | str], dtype: Any) -> Any:
        sizes = [_EXAMPLE_SIZES[size] if isinstance(size, str) else size for size in shape]
        example = torch.zeros(sizes, dtype=dtype, device=self._device)
        self._shapes[example] = {n: self._dim(size) for n, size in enumerate(shape) if isinstance(size, str)}
        return example

    def imported(
        self, module: Any, examples: tuple[Any, ...], boundary: Boundary, names: tuple[str, ...] | None = None
    ) -> Program:
        options = ImportOptions(
            dims={name: self._ranges[name] for name in self._dims},
            input_names=names,
            dynamic_shapes=self._shapes.dynamic_shapes(module, examples),
        )
        return import_exported(exported(module, examples, options, defers_guards=True), options, boundary)

    def _dim(self, name: str) -> Any:
        low, high = self._ranges[name]
        return self._dims.setdefault(
            name, torch.export.Dim(name, min=low, max=max(high, _EXAMPLE_SIZES[name] + 1))
        )


@contextlib.contextmanager
def _with_traceable_experts(model: Any) -> Iterator[None]:
    """`eager` loops over the experts that the data choose, so transformers' default takes its place."""
    if model.config._experts_implementation != "eager" or not model._can_set_experts_implementation():
        yield
        return
    model.set_experts_implementation(None)
    try:
        yield
    finally:
        model.set_experts_implementation("eager")


@contextlib.contextmanager
def _with_first_rotations(model: Any) -> Iterator[None]:
    """These kinds test the positions, but change their frequencies only past those that a context reaches."""
    changing = (m for m in model.modules() if getattr(m, "rope_type", None) in ("dynamic", "longrope"))
    rotations = {module: (module.rope_type, module.inv_freq) for module in changing}
    for module in rotations:
        module.rope_type, module.inv_freq = "default", module.original_inv_freq
    try:
        yield
    finally:
        for module, (kind, frequencies) in rotations.items():
            module.rope_type, module.inv_freq = kind, frequencies


@contextlib.contextmanager
def _for_export(model: Any) -> Iterator[None]:
    """In eval mode, and with an attention that can be traced. Only `eager` can cap its scores."""
    attention, modes = model.config._attn_implementation, {m: m.training for m in model.modules()}
    is_capped = getattr(model.config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    model.set_attn_implementation("eager" if is_capped or not model._supports_sdpa else "sdpa")
    model.eval()
    try:
        yield
    finally:
        model.set_attn_implementation(attention)
        for module, is_training in modes.items():
            module.training = is_training
