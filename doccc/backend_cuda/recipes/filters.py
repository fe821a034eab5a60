"""Reorders a depthwise filter that arrives with the call, as the canonical form does a constant one."""

from doccc.backend_cuda.recipes.common import flat_copy
from doccc.ir.addressing import stride, volume
from doccc.ir.expr import Load, Space
from doccc.ir.index import axes_of, upper
from doccc.ir.kinds import as_sum_of_products, is_window
from doccc.ir.nests import Nest
from doccc.ir.program import Region
from doccc.ir.transform import map_loads, result_of

_FEWEST_PRODUCTS = 1 << 21  # that repay a further kernel
_FEWEST_USES = 32  # of each weight


def with_filter_in_order(region: Region) -> tuple[Nest | None, Region]:
    """The nest that copies the filter with its channels last, if that pays, and the region that reads it.

    Threads take neighbouring channels, so otherwise each of them would load from a cache line of its own.
    """
    anchor, *epilogue = region.nests
    products = as_sum_of_products(anchor)
    if not (products and anchor.axes and is_window(products.left)):
        return None, region
    weights, count = products.right, upper(volume(anchor.all_axes))
    if not isinstance(weights, Load) or weights.guard or weights.buffer.space is not Space.GLOBAL:
        return None, region
    axes = [axis for axis in (*anchor.over, *anchor.axes) if axis in axes_of(weights.address)]
    pays = count >= max(_FEWEST_PRODUCTS, _FEWEST_USES * upper(volume(axes)))
    if not pays or stride(weights.address, anchor.axes[-1]) in (0, 1):
        return None, region

    copy = flat_copy("filter", axes, weights, weights.buffer.dtype)
    anchor = map_loads(anchor, lambda read: result_of(copy) if read is weights else read)
    return copy, Region((anchor, *epilogue))
