"""Which nests over constants can be worked out at build time. The front ends and the passes agree on it."""

from doccc.ir.addressing import dims_in, extents, volume
from doccc.ir.index import upper
from doccc.ir.program import Nest
from doccc.ir.transform import indices_of
from doccc.ir.traversal import axes_in

LARGEST_GROWN_CONSTANT = 1 << 22  # elements; folding trades file size for run time
MOST_FOLDED_ELEMENTS = 1 << 28
_MOST_FOLDED_PRODUCTS = 1 << 38


def is_static(nest: Nest) -> bool:
    """Whether no named dimension changes it."""
    return not dims_in(*indices_of(nest), *extents(nest.all_axes))


def grows(nest: Nest) -> bool:
    return upper(nest.buffer.size) > max(1, _elements_read(nest))


def is_affordable(nest: Nest) -> bool:
    """Whether the interpreter can fold it in little more time and memory than its operands take."""
    most, points = max(MOST_FOLDED_ELEMENTS, _elements_read(nest)), upper(volume(nest.all_axes))
    if nest.sums_products:
        arrays = (nest.axes, *map(axes_in, nest.value.operands))  # the products are never all made at once
        return points <= _MOST_FOLDED_PRODUCTS and all(upper(volume(axes)) <= most for axes in arrays)
    return points <= most


def _elements_read(nest: Nest) -> int:
    return sum(upper(read.buffer.size) for read in nest.reads)
