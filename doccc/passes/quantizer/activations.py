"""Finds the products of activations and constant weights, and the tensors that they would read as codes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from doccc.ir.addressing import evaluate, extents, ravel, volume
from doccc.ir.expr import Buffer, Load, Space
from doccc.ir.folding import is_static
from doccc.ir.index import Atom, Axis, axes_of, upper
from doccc.ir.interpreter import fold
from doccc.ir.kinds import rereads
from doccc.ir.nests import Nest
from doccc.ir.transform import define
from doccc.ir.traversal import axes_in
from doccc.ir.types import Array, DType
from doccc.passes.algebra.constants import used_axes, with_weights


@dataclass(frozen=True)
class Layer:
    """A sum of products. Each of the weights' `columns` gets a scale of its own."""

    nest: Nest
    data: Load
    weights: Load
    columns: tuple[Axis, ...]

    @staticmethod
    def of(nest: Nest) -> Layer | None:
        found = with_weights(nest) if nest.value.dtype is DType.F32 else None
        if found is None:
            return None
        data, weights = found[0].left, found[1]
        if not isinstance(data, Load) or data.buffer.space is Space.CONSTANT or data.buffer.dtype.size == 1:
            return None
        layer = Layer(nest, data, weights, used_axes(nest.axes, weights))
        is_plain = not (weights.guard or rereads(weights)) and is_static(layer._matrix)
        is_whole = axes_in(weights) >= set(nest.over) and upper(volume(nest.all_axes)) > 0
        return layer if is_plain and is_whole and layer.columns and data.fill.value == 0 else None

    @property
    def weight_axes(self) -> tuple[Axis, ...]:
        return self.columns + self.nest.over

    @property
    def channels(self) -> tuple[int, ...]:
        """The dimensions of the data along which a scale may vary, since the weights can take it over."""
        own = set(self.weight_axes) - axes_of(*self.data.guard)
        pairs = enumerate(zip(self.data.indices, self.data.buffer.shape, strict=True))
        return tuple(
            d for d, (index, size) in pairs if isinstance(size, int) and set() < axes_of(index) <= own
        )

    @property
    def has_rows(self) -> bool:
        """Whether each sum reads one row of the data, which can then have a scale of its own."""
        others = (index for d, index in enumerate(self.data.indices) if d not in self.channels)
        return axes_of(*others).isdisjoint(self.nest.over) and not self.data.guard

    @property
    def is_padded(self) -> bool:
        return bool(self.data.guard)

    def matrix(self, constants: Mapping[str, Array]) -> Array:
        """The weights in float32, as [columns, depth]."""
        return fold(self._matrix, constants).reshape(upper(volume(self.columns)), -1)

    def channel_matrix(self) -> Array:
        """The channel of the data that each weight meets, in a shape that broadcasts to `matrix`."""
        shape = [self.data.buffer.shape[d] for d in self.channels]
        channel = ravel([self.data.indices[d] for d in self.channels], shape)
        sizes = [upper(size) for size in extents(self.weight_axes)]
        grid: dict[Atom, Array] = dict(zip(self.weight_axes, np.indices(sizes, sparse=True), strict=True))
        if axes_of(channel).isdisjoint(self.columns):
            sizes[: len(self.columns)] = [1] * len(self.columns)
        return np.broadcast_to(evaluate(channel, grid), sizes).reshape(-1, upper(volume(self.nest.over)))

    @property
    def _matrix(self) -> Nest:
        return define("", self.weight_axes, self.weights, Space.CONSTANT)


@dataclass(frozen=True)
class Activation:
    """A tensor, and the layers that will share its codes. All dimensions but the channels are rows."""

    buffer: Buffer
    channels: tuple[int, ...]
    precision: str
    layers: tuple[Layer, ...] = ()

    @property
    def key(self) -> str:
        """A name that is the same whenever the model is compiled."""
        return self.layers[0].nest.buffer.name

    @property
    def width(self) -> int:
        return math.prod(upper(self.buffer.shape[d]) for d in self.channels)

    def split(self, axes: Sequence[Axis]) -> tuple[list[Axis], list[Axis]]:
        """Those of the rows, and those of the channels."""
        return [axis for d, axis in enumerate(axes) if d not in self.channels], [
            axes[d] for d in self.channels
        ]


def activations_of(layers: Iterable[tuple[Layer, str]]) -> list[Activation]:
    """Groups layers, each with its precision, by what they read."""
    groups: dict[Activation, list[Layer]] = {}
    for layer, precision in layers:
        groups.setdefault(Activation(layer.data.buffer, layer.channels, precision), []).append(layer)
    return [replace(activation, layers=tuple(own)) for activation, own in groups.items()]
