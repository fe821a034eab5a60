"""What the CPU's recipes do with sliding windows: telling taps from channels, and sharing loads."""

from doccc.backend_cpu.lanes import short_factors
from doccc.ir.addressing import stride
from doccc.ir.expr import Load
from doccc.ir.index import Axis
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import reindex
from doccc.schedule.windows import find_windows

_MOST_TAPS = 15
_LONGEST_RUN = 8  # each window takes a register for its total, and one for an input


def with_taps_apart(nest: Nest, taps: int) -> Nest:
    """Splits a last reduced axis that runs over `taps` whole pixels, as it does where there is no padding."""
    if len(nest.over) != 2 or nest.over[-1].extent % taps != 0:
        return nest
    outer, both = nest.over
    tap, channel = Axis(f"{both.name}_tap", taps), Axis(f"{both.name}_channel", both.extent // taps)
    addresses = [read.address for read in nest.reads if isinstance(read, Load)]
    if not any(stride(a, both) == 1 and stride(a, x) == channel.extent for a in addresses for x in nest.axes):
        return nest
    return reindex(nest, {both: tap * channel.extent + channel}, nest.axes, (outer, tap, channel))


def slides_along(nest: Nest, axis: Axis) -> bool:
    """Whether neighbours along `axis` share at least half of a short last axis of taps.

    Those that share less are bound by memory, which is faster to read a window at a time.
    Products of bytes or of int16 are bound by widening their filters instead, which any neighbours share.
    """
    taps = nest.over[-1].extent if nest.over else None
    if not isinstance(taps, int) or taps > _MOST_TAPS:
        return False
    loads = (read for read in nest.reads if isinstance(read, Load))
    windows = (window for read in loads for window in find_windows(read, [axis], nest.over[-1:])[1])
    widens = nest.combiner is Op.ADD and short_factors(nest.value) is not None
    return any(2 * window.stride <= taps or widens for window in windows)


def run_length(extent: int) -> int:
    """How many windows, of `extent` in a row, to reduce together. Those left over go one at a time."""

    def loads(length: int) -> int:
        runs, others = divmod(extent, length)
        return runs * (length + 2) + others * 3  # for a row of three taps

    return min(range(1, _LONGEST_RUN + 1), key=loads)
