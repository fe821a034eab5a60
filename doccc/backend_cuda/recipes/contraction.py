"""What the contraction recipes share: the grid of tiles, the steps along the depth, and packed weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from doccc.backend_cuda.instructions import narrow_type
from doccc.backend_cuda.recipes.common import VECTOR_BYTES, contiguous_types, with_some
from doccc.ir.addressing import dims_in, extents, is_multiple, ravel, volume
from doccc.ir.expr import Buffer, Expr, Space, load
from doccc.ir.index import Axis, Index, axes_of, ceil_div, substitute, upper
from doccc.ir.kinds import Contraction, is_constant
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.products import multiplied
from doccc.ir.program import Region
from doccc.ir.transform import define
from doccc.ir.traversal import axes_in, indices_in, postorder
from doccc.ir.types import DType
from doccc.schedule.tiling import Span, grid, tile_count, tiled, tiled_operand

COLUMN_UNIT = 32
PACKED_VECTORS = (2, 4, 8, 16)  # the runs of neighbouring columns that packed weights can give a lane
_SMALLEST_PRODUCT = 32


def tiled_contraction(region: Region) -> Contraction | None:
    """The region's anchor, if tiles pay for it. For a GEMV they do only if its weights are narrow."""
    found = region.contraction
    if found is None or upper(volume((*found.columns, *found.depth))) < _SMALLEST_PRODUCT:
        return None
    return found if found.rows or (narrow_type(found.nest) and has_weights(found)) else None


def has_weights(contraction: Contraction) -> bool:
    """Whether the right factor is known at build time, for every size of the named dimensions."""
    right = contraction.right
    indices = [index for node in postorder(right) for index in indices_in(node)]
    sizes = extents((*axes_in(right), *contraction.batch, *contraction.depth))
    return is_constant(right) and not dims_in(*indices, *sizes)


def held_as(factor: Expr, dtype: DType) -> DType:
    """The type of a factor's tile. Floats are both held as `dtype`, but bytes each keep their own sign."""
    return dtype if dtype.is_float else factor.dtype


def epilogue_vector(region: Region, contraction: Contraction) -> int:
    """How many neighbouring columns a thread should hold, for its stores to be whole vectors."""
    last = contraction.columns[-1]
    sizes = {dtype.size for dtype in contiguous_types(region.nests, last, stores_only=True)}
    if sizes == {1} and last.extent % column_unit(VECTOR_BYTES) == 0:
        return VECTOR_BYTES
    size = min(sizes, default=8)
    crops = (nest for nest in region.nests if last in axes_of(*nest.guard))
    starts = [substitute(ravel(nest.indices, nest.buffer.shape), {last: 0}) for nest in crops]
    widths = (n for n in (8, 4) if n * size <= VECTOR_BYTES)
    return next((n for n in widths if all(is_multiple(each, n) for each in (last.extent, *starts))), 2)


def column_unit(vector: int) -> int:
    """What a tile's columns must be a multiple of, for each of a row's four lanes to hold whole vectors."""
    return max(COLUMN_UNIT, 4 * vector)


def operand_row(column: Index, vector: int) -> Index:
    """The row of the right operand's tile that gives `column` of the sums.

    The hardware hands a lane two columns in every eight. Weights are packed so that those are neighbours in
    the result, and the epilogue stores whole vectors straight from its registers.
    """
    group = 4 * vector
    return column // group * group + column % vector // 2 * 8 + column % group // vector * 2 + column % 2


@dataclass(frozen=True)
class Depth:
    """The depth in steps of `width`. A step stays within one value of the `outer` axes."""

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    width: int

    @property
    def chunks(self) -> Index:
        return ceil_div(volume(self.inner), self.width)

    @property
    def steps(self) -> Index:
        return volume(self.outer) * self.chunks

    @property
    def axis(self) -> Axis:
        return Axis("k", self.width)

    def spans(self, step: Index) -> list[Span]:
        outer = [Span(self.outer, step // self.chunks)] if self.outer else []
        return [*outer, *self.inner_spans(step % self.chunks if self.outer else step)]

    def inner_spans(self, chunk: Index) -> list[Span]:
        return [Span.tile(self.inner, chunk, self.axis)]

    @property
    def halo(self) -> int:
        """The rows that a left factor's tile has beyond those of the sums."""
        return 0

    def in_left_tile(self, row: Axis) -> tuple[Index, Index]:
        """Where that tile holds the factor for a row of the sums, along `axis`."""
        return row, self.axis


class Tiling:
    """One block's view of a contraction region: `rows` by `columns` sums, and the nests that follow them.

    Tiles are numbered by batch, row and column. With `rows_first`, the batch comes after the rows.
    """

    def __init__(
        self,
        region: Region,
        contraction: Contraction,
        rows: int,
        columns: int,
        vector: int,
        rows_first: bool = False,
    ) -> None:
        self.contraction = contraction
        self.vector = vector
        row_axes, nests = with_some(contraction.rows, region.nests)
        items, down = volume(contraction.batch), tile_count(row_axes, rows)
        across = tile_count(contraction.columns, columns)
        if rows_first:
            self.block, (row, batch, column) = grid("block", down, items, across)
        else:
            self.block, (batch, row, column) = grid("block", items, down, across)
        self.i, self.j = Axis("i", rows), Axis("j", columns)
        self.batch = Span(contraction.batch, batch)
        self.rows = Span.tile(row_axes, row, self.i)
        self.columns = Span.tile(contraction.columns, column, self.j)
        anchor, *self.epilogue = tiled(nests, [self.batch, self.rows, self.columns])
        self.accumulator = anchor.buffer

    def within(self, nest: Nest) -> Nest:
        """The tile's part of another nest over the contraction's results."""
        return tiled([nest], [self.batch, self.rows, self.columns])[0]

    def left(self, depth: Sequence[Span]) -> Expr:
        return tiled_operand(self.contraction.left, [self.batch, self.rows, *depth])

    def right(self, depth: Sequence[Span]) -> Expr:
        return tiled_operand(self.contraction.right, [self.batch, self.columns, *depth])

    def product(self, left: Expr, right: Expr, k: Axis) -> Nest:
        axes = (self.i, self.j)
        term, multiply = multiplied(left, right), self.contraction.nest.multiply
        return Nest(axes, self.accumulator, axes, term, (k,), Op.ADD, True, multiply)

    def packed_weights(self, depth: Depth, dtype: DType) -> tuple[Nest, Buffer]:
        """The nest that packs the right factor, and its result as [step][column][depth], for any tile."""
        contraction, vector = self.contraction, self.vector
        unit = column_unit(vector)
        units = tile_count(contraction.columns, unit)
        sizes = {"batch": volume(contraction.batch), "outer": volume(depth.outer), "chunk": depth.chunks}
        sizes |= {"group": units * (unit // (4 * vector)), "pair": vector // 2, "lane": 4, "half": 2}
        axes = [Axis(name, size) for name, size in sizes.items()]
        batch, outer, chunk, group, pair, lane, half = axes
        column = (group * 4 + lane) * vector + pair * 2 + half
        spans = [Span(contraction.batch, batch), Span(contraction.columns, column), Span(depth.outer, outer)]
        value = tiled_operand(contraction.right, [*spans, *depth.inner_spans(chunk)])
        space = Space.CONSTANT if has_weights(contraction) else Space.GLOBAL
        packing = define("packed", [*axes, depth.axis], value, space, dtype)
        shape = (batch.extent * depth.steps, units * unit, depth.axis.extent)
        return packing, replace(packing.buffer, shape=shape)

    def weights(self, packed: Buffer, depth: Depth, step: Index) -> Expr:
        position = (self.batch.start * depth.steps + step, self.columns.position, depth.axis)
        return load(packed, position, [packed.shape[1] - 1 - self.columns.position])
