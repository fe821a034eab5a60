"""Which nests over constants can be worked out at build time. The front ends and the passes agree on it."""

from doccc.ir.addressing import dims_in, extents, volume
from doccc.ir.expr import Apply, Buffer, Gather, Space
from doccc.ir.fourier import as_fourier
from doccc.ir.index import upper
from doccc.ir.nests import Nest
from doccc.ir.operations import COMPARISONS, Op
from doccc.ir.quantized import is_narrow
from doccc.ir.transform import indices_of
from doccc.ir.traversal import axes_in, postorder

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


def dequantizes(nest: Nest) -> bool:
    """Whether it is a cheap map that makes constant bytes or 4-bit values larger, as dequantization does.

    Such a map is not folded. Its readers repeat it instead, so that the library holds only the small form.
    """
    buffers = {read.buffer for read in nest.reads}
    if nest.combiner or not any(map(is_narrow, buffers)):
        return False
    if any(buffer.space is not Space.CONSTANT for buffer in buffers):
        return False
    for node in postorder(nest.value):
        if isinstance(node, Gather) or (isinstance(node, Apply) and node.op not in _DECODING):
            return False
    return _bits_in(nest.buffer) > sum(map(_bits_in, buffers))


def is_affordable(nest: Nest) -> bool:
    """Whether the interpreter can fold it in little more time and memory than its operands take."""
    most, points = max(MOST_FOLDED_ELEMENTS, _elements_read(nest)), upper(volume(nest.all_axes))
    if transform := as_fourier(nest):
        return upper(volume(transform.rows)) * transform.length <= most
    if nest.sums_products:
        arrays = (nest.axes, *map(axes_in, nest.value.operands))  # the products are never all made at once
        return points <= _MOST_FOLDED_PRODUCTS and all(upper(volume(axes)) <= most for axes in arrays)
    return points <= most


def _bits_in(buffer: Buffer) -> int:
    return upper(buffer.size) * buffer.dtype.bits


def _elements_read(nest: Nest) -> int:
    return sum(upper(read.buffer.size) for read in nest.reads)
