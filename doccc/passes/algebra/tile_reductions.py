"""Starts the reduction of a wide product's rows inside the product, so that its results never go to memory.

min(f(a @ b), over=j)  ->  min(min(f(a @ b), over=the columns of one tile), over=tiles)

A nearest neighbour is an example. It keeps the answer, since it only groups the reduction's terms.
"""

from dataclasses import replace

from doccc.ir.addressing import volume
from doccc.ir.expr import Gather, Load
from doccc.ir.index import Axis, substitute, upper
from doccc.ir.kinds import as_contraction, is_window
from doccc.ir.nests import Nest
from doccc.ir.transform import axes_for, may_fault
from doccc.ir.traversal import replace_nodes, substitute_axes
from doccc.passes.algebra.graph import Graph

_WIDTHS = range(128, 47, -1)  # that a tile holds on every target, from the best
_LONGEST_HELD_ROW = 256
_FEWEST_RESULTS = 1 << 22  # of the product. Fewer stay in the cache.


def reduce_within_tiles(graph: Graph, nest: Nest) -> None:
    if len(nest.over) != 1 or upper(volume(nest.all_axes)) < _FEWEST_RESULTS or may_fault(nest):
        return
    (axis,) = nest.over
    length = axis.extent
    if (
        not isinstance(length, int)
        or length <= _LONGEST_HELD_ROW
        or as_contraction(nest)
        or is_window(nest.value)
    ):
        return
    width = next((width for width in _WIDTHS if length % width == 0), None)
    read = next((read for read in nest.reads if _is_whole_product(graph, nest, read)), None)
    if not (width and nest.combiner and isinstance(read, Load)):
        return

    product = graph[read.buffer.name]
    tile, column = Axis("tile", length // width), Axis("column", width)
    position = {axis: tile * width + column}
    indices = (substitute(index, position) for index in read.indices)
    axes = (*nest.axes, tile, column)
    terms = substitute_axes(product.value, dict(zip(product.axes, indices, strict=True)))
    tiled = replace(product, axes=axes, value=terms)
    found = as_contraction(tiled)
    if found is None or found.columns != (tile, column):
        return

    sums = graph.add(axes, tiled.value, (product,), product.buffer.dtype, product.over)
    value = substitute_axes(replace_nodes(nest.value, {read: sums[axes]}), position)
    partial = graph.add(axes[:-1], value, (nest,), over=(column,), combiner=nest.combiner)
    over = axes_for([tile.extent], "r")
    graph.update(replace(nest, value=partial[nest.axes + over], over=over))
    graph.remark(nest, f"reduces each {width} columns within the product that gives them")


def _is_whole_product(graph: Graph, nest: Nest, read: Load | Gather) -> bool:
    """Whether `read` is the only use of a product of two plain matrices of floats, and takes all of it."""
    if not isinstance(read, Load) or sum(other.buffer == read.buffer for other in nest.reads) > 1:
        return False
    product = graph.private_producer(read)
    found = as_contraction(product) if product and product.value.dtype.is_float else None
    if not (found and isinstance(found.left, Load) and isinstance(found.right, Load)) or is_window(
        found.nest.value
    ):
        return False
    return len(read.indices) == len(nest.all_axes) and set(read.indices) == set(nest.all_axes)
