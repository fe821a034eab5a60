"""Which nests over constants can be worked out at build time. The front ends and the passes agree on it."""

from doccc.ir.addressing import dims_in, extents, volume
from doccc.ir.expr import Apply, Gather, Load, Space
from doccc.ir.fourier import as_fourier
from doccc.ir.index import upper
from doccc.ir.nests import Nest
from doccc.ir.operations import COMPARISONS, Op
from doccc.ir.quantized import is_narrow
from doccc.ir.transform import indices_of
from doccc.ir.traversal import axes_in, postorder
from doccc.ir.types import DType

LARGEST_GROWN_CONSTANT = 1 << 22  # elements; folding trades file size for run time
MOST_FOLDED_ELEMENTS = 1 << 28
_MOST_FOLDED_PRODUCTS = 1 << 38

_CONVERSIONS = {Op.CAST, Op.ROUND_F16, Op.ROUND_BF16}
_DECODING = {*_CONVERSIONS, *COMPARISONS, Op.ADD, Op.SUB, Op.MUL, Op.AND, Op.WHERE}


def is_static(nest: Nest) -> bool:
    """Whether no named dimension changes it."""
    return not dims_in(*indices_of(nest), *extents(nest.all_axes))


def grows(nest: Nest) -> bool:
    return upper(nest.buffer.size) > max(1, _elements_read(nest))


def dequantizes(nest: Nest, is_table: bool = False) -> bool:
    """Whether it is a cheap map that makes constant bytes or 4-bit values larger, as dequantization does.

    Such a map is not folded. Its readers repeat it instead, so that the library holds only the small form.
    The codes of a table that gathers read may also have 16 bits, which no product takes as they are.
    """
    buffers = {read.buffer for read in nest.reads}
    has_wide_codes = is_table and any(buffer.dtype in (DType.I16, DType.U16) for buffer in buffers)
    if nest.combiner or not (has_wide_codes or any(map(is_narrow, buffers))):
        return False
    if any(buffer.space is not Space.CONSTANT for buffer in buffers):
        return False
    for node in postorder(nest.value):
        if isinstance(node, Gather) or (isinstance(node, Apply) and node.op not in _DECODING):
            return False
    return upper(nest.buffer.size) * nest.buffer.dtype.bits > sum(map(_bits_read, nest.reads))


def is_affordable(nest: Nest) -> bool:
    """Whether the interpreter can fold it in little more time and memory than its operands take."""
    most, points = max(MOST_FOLDED_ELEMENTS, _elements_read(nest)), upper(volume(nest.all_axes))
    if transform := as_fourier(nest):
        return upper(volume(transform.rows)) * transform.length <= most
    if nest.sums_products:
        arrays = (nest.axes, *map(axes_in, nest.value.operands))  # the products are never all made at once
        return points <= _MOST_FOLDED_PRODUCTS and all(upper(volume(axes)) <= most for axes in arrays)
    return points <= most


def _bits_read(read: Load | Gather) -> int:
    """A slice reads only a part of its buffer."""
    return min(upper(read.buffer.size), upper(volume(axes_in(read)))) * read.buffer.dtype.bits


def _elements_read(nest: Nest) -> int:
    return sum(upper(read.buffer.size) for read in nest.reads)
