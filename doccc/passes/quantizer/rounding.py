"""Spells out an activation's scheme as the ordinary IR that a quantized model would bring."""

from dataclasses import replace

import numpy as np

from doccc.ir.addressing import extents
from doccc.ir.codes import decoded, encoded
from doccc.ir.expr import Buffer, Expr, Gather, Load, apply, cast, const, load
from doccc.ir.index import Axis, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import axes_for, replace_buffers
from doccc.ir.types import Array, DType
from doccc.options import Scheme
from doccc.passes.algebra.graph import Graph
from doccc.passes.algebra.pooling import has_no_empty_window
from doccc.passes.quantizer.activations import Activation, Layer
from doccc.passes.quantizer.schemes import (
    SIGNED_CODES,
    SMALLEST_PEAK,
    by_rows,
    largest_code,
    means_of,
    steps_of,
)


def apply_scheme(graph: Graph, activation: Activation, scheme: Scheme) -> None:
    _Rounder(graph, activation, scheme).apply()


class _Rounder:
    """The layers come to read the data's levels: their rounded quotients by their channels' steps."""

    def __init__(self, graph: Graph, activation: Activation, scheme: Scheme) -> None:
        self._graph = graph
        self._activation = activation
        self._scheme = scheme
        self._steps = steps_of(scheme, activation.width)
        self._dtype = SIGNED_CODES[activation.precision]
        self._axes = axes_for(activation.buffer.shape)
        self._producer = graph.producer(activation.buffer[self._axes])
        # The rounding will be part of the producer's kernel, so it must not bring a layer's name there.
        origin = self._producer or activation.layers[0].nest
        self._origins = [replace(origin, sources=origin.sources[-1:])]

    def apply(self) -> None:
        graph, axes = self._graph, self._axes
        others = self._sharing_readers()
        if self._scheme.scaling == "rows":
            levels = self._row_levels()
        elif others is not None and (pool := self._max_pool()):
            levels = self._pooled_levels(pool)
        else:
            levels = self._static_levels(self._activation.buffer)
        for layer in self._activation.layers:
            self._quantize(layer, levels)
        if others:
            restored = graph.add(axes, levels[axes] * self._by_channel(self._steps, axes), self._origins)
            for name in others:
                graph.update(replace_buffers(graph[name], {self._activation.buffer.name: restored}))

    def _sharing_readers(self) -> list[str] | None:
        """The tensor's other readers, if they can do with its codes, so that only those are stored.

        A ReLU's results lose little in bytes. A signed residual stream would gather errors layer by layer.
        """
        graph, producer = self._graph, self._producer
        if not producer or graph.is_pinned(producer):
            return None
        own = {layer.nest.buffer.name for layer in self._activation.layers}
        others = [reader for reader in graph.readers(producer) if reader.buffer.name not in own]
        is_unsigned = self._scheme.scaling == "static" and self._dtype.is_integer and self._scheme.zero == 0
        if others and not (is_unsigned and all(map(_may_read_codes, others))):
            return None
        return [reader.buffer.name for reader in others]

    def _static_levels(self, data: Buffer) -> Buffer:
        axes = axes_for(data.shape)
        dtype = self._dtype if self._dtype.is_float else DType.U8
        quotient = data[axes] * self._by_channel(1 / self._steps, axes)
        level = _level(quotient, self._scheme.zero, dtype)
        return self._graph.add(axes, level, self._origins, dtype if dtype.is_float else None)

    def _row_levels(self) -> Buffer:
        graph, axes = self._graph, self._axes
        rows, channels = self._activation.split(axes)
        quotient = self._activation.buffer[axes] * self._by_channel(1 / self._steps, axes)
        largest = graph.add(rows, apply(Op.ABS, quotient), self._origins, over=channels, combiner=Op.MAX)
        scale = apply(Op.MAX, largest[rows], SMALLEST_PEAK) * (1 / largest_code(self._dtype))
        scales = graph.add(rows, scale, self._origins)[rows]
        return graph.add(axes, _level(quotient * (1 / scales), 0, self._dtype) * scales, self._origins)

    def _max_pool(self) -> Nest | None:
        """The tensor's producer, if that is a max pool that may as well take the largest of codes."""
        graph, pool, channels = self._graph, self._producer, self._activation.channels
        if not pool or pool.combiner is not Op.MAX or self._dtype.is_float:
            return None
        window = pool.value
        if not (isinstance(window, Load) and graph.private_producer(window)):
            return None
        if pool.buffer != self._activation.buffer or len(window.indices) != len(pool.axes):
            return None
        keeps_channels = all(
            window.indices[d] is pool.axes[d] and window.buffer.shape[d] == pool.buffer.shape[d]
            for d in channels
        )
        return pool if keeps_channels and has_no_empty_window(graph, pool, window) else None

    def _pooled_levels(self, pool: Nest) -> Buffer:
        """Rounds before the pool, whose input is larger than its result."""
        window = pool.value
        assert isinstance(window, Load)
        mapped = self._graph[window.buffer.name]
        self._origins = [replace(mapped, sources=mapped.sources[-1:])]
        levels = load(self._static_levels(window.buffer), window.indices, window.guard, window.fill.value)
        self._origins = [pool]
        return self._graph.add(pool.axes, levels, [pool], over=pool.over, combiner=Op.MAX)

    def _quantize(self, layer: Layer, levels: Buffer) -> None:
        graph, nest = self._graph, layer.nest
        channels = layer.channel_matrix()
        weights = layer.matrix(graph.constants.arrays) * self._steps[channels]
        codes, scales = by_rows(weights, self._dtype)
        rounded = cast(self._table(codes, layer.weight_axes), DType.F32) * self._table(scales, layer.columns)
        data = load(levels, layer.data.indices, layer.data.guard)
        means = means_of(self._scheme)
        if means is None:
            graph.update(replace(nest, value=data * rounded))
            return
        # The weights' rounding errors times the data's means are a bias, which is taken off.
        missed = (weights - codes.astype(np.float32) * scales) * (means / self._steps)[channels]
        sums = graph.add(nest.axes, data * rounded, [nest], over=nest.over)
        value = sums[nest.axes] + self._table(missed.sum(axis=1, dtype=np.float32), layer.columns)
        graph.update(replace(nest, value=value, over=(), combiner=None, allows_tf32=False))

    def _by_channel(self, values: Array, axes: tuple[Axis, ...]) -> Expr:
        if (values == values[0]).all():
            return const(values[0], DType.F32)
        return self._table(values, tuple(self._activation.split(axes)[1]))

    def _table(self, values: Array, axes: tuple[Axis, ...]) -> Expr:
        return self._graph.constants.given(values.reshape([upper(size) for size in extents(axes)]))[axes]


def _level(quotient: Expr, zero: int, dtype: DType) -> Expr:
    if dtype.is_float:
        return cast(quotient, dtype)
    offset = const(zero, dtype)
    return decoded(encoded(quotient, offset, dtype), offset, const(1, DType.F32))


def _may_read_codes(reader: Nest) -> bool:
    """A layer that was left in floating point must keep its data so."""
    is_gather = any(isinstance(read, Gather) for read in reader.reads)
    return not (is_gather or reader.update or reader.sums_products)
