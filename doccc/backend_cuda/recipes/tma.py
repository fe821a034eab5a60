"""Copies by TMA, as a recipe writes them in the IR and as the emitter reads them back.

A copy holds nothing but its load and its coordinates, which the interpreter runs. The emitter works out the
tensor map and the corner from those two, so the hardware reads the elements that the interpreter read.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from doccc.backend_cuda.recipes.common import shared_copy
from doccc.backend_cuda.recipes.tensor_maps import TensorMap, as_strided, as_windows
from doccc.errors import CompileError
from doccc.ir.expr import Buffer, Expr, Load
from doccc.ir.index import Axis, Index, axes_of, substitute, upper
from doccc.ir.program import Coordinate, Tile
from doccc.ir.types import DType
from doccc.schedule.tiling import Span

TILED, IM2COL = "tma_tiled", "tma_im2col"
_WIDEST_SWIZZLE = 128  # bytes


def tma_copy(name: str, factor: Expr, tensor: TensorMap, dtype: DType, spans: Sequence[Span]) -> Tile:
    """Fills a shared tile with the part of `factor` that `spans` cover.

    The spans are those of the batch, the tile's rows, any taps, and the tile's columns, in that order. The
    factor is contiguous along the last: its depth if it is K-major, and its own rows if it is MN-major.
    """
    return _copy(IM2COL if tensor.im2col else TILED, name, factor, dtype, spans)


def packed_copy(name: str, packed: Buffer, step: Index, columns: Span, k: Axis) -> Tile:
    """Fills a shared tile with one step's weights, which are packed as [step][column][depth]."""
    axes = [Axis(*each) for each in zip(("slice", "column", "depth"), packed.shape, strict=True)]
    spans = [Span((axes[0],), step), replace(columns, axes=(axes[1],)), Span((axes[2],), 0, k)]
    return _copy(TILED, name, packed[axes], packed.dtype, spans)


def _copy(mode: str, name: str, factor: Expr, dtype: DType, spans: Sequence[Span]) -> Tile:
    tile_axes = [span.inner for span in spans if span.inner]
    coordinates = tuple(Coordinate(span.axes, span.position) for span in spans if span.axes or span.inner)
    return Tile(mode, shared_copy(name, tile_axes, factor, dtype), coordinates=coordinates)


@lru_cache(maxsize=256)
def tensor_map_of(copy: Tile) -> TensorMap:
    """The tensor that `copy` reads, with the corner of its tile as the `position`."""
    nest, source = copy.body, copy.body.value
    row, column = nest.axes
    *outer, inner = copy.coordinates
    place = next(n for n, each in enumerate(outer) if row in axes_of(each.position))
    rows, taps = outer[place], [axis for each in outer[place + 1 :] for axis in each.axes]

    # TMA moves along the tile's rows and columns one element at a time, and along nothing else.
    starts = {each: each.position for each in copy.coordinates}
    starts[rows] -= row
    starts[inner] -= column
    is_box = axes_of(*starts.values()).isdisjoint(nest.axes) and nest.indices == nest.axes and not nest.guard

    tensor = None
    if is_box and isinstance(source, Load):
        if copy.instruction == IM2COL:
            tensor = as_windows(source, rows.axes, taps, *inner.axes)
        else:
            tensor = as_strided(source, rows.axes, inner.axes)
    if tensor is None:
        raise CompileError(f"invalid IR: TMA cannot make the copy that fills {nest.buffer.name}")

    corner: dict[Axis, Index] = {}
    for each, start in starts.items():
        corner |= Coordinate(each.axes, start).mapping
    position = tuple(substitute(index, corner) for index in tensor.position)
    return replace(
        tensor, position=position if tensor.im2col else (starts[inner], starts[rows], *position[2:])
    )


def panel_width(tile: Buffer) -> int:
    """The columns in each panel of a `doccc::SharedTile`. One request to TMA fills one panel."""
    row_bytes = upper(tile.shape[1]) * tile.dtype.size
    return math.gcd(row_bytes, _WIDEST_SWIZZLE) // tile.dtype.size
