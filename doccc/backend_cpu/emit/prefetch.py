"""Asks early for memory that is walked in an order which the processor's own prefetcher does not follow."""

from collections.abc import Iterable, Iterator
from itertools import product

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.emit.scope import Scope
from doccc.backend_cpu.lanes import lane_stride
from doccc.backend_cpu.recipes.windows import find_windows
from doccc.ir.addressing import ravel
from doccc.ir.expr import Buffer, Load
from doccc.ir.index import Axis, Index, axes_of, substitute
from doccc.ir.program import Nest

Place = tuple[Buffer, Index]

_LONGEST_STRIDE = 2


def new_places(nests: Iterable[Nest], pixel: Axis, chip: Chip) -> Iterator[Place]:
    """The vectors that a point of a stencil is the first to touch, in buffers too large for the cache."""
    for nest in nests:
        places = [(nest.buffer, ravel(nest.indices, nest.buffer.shape))]
        for read in (read for read in nest.reads if isinstance(read, Load)):
            places += [(read.buffer, address) for address in _newly_read(read, nest, pixel)]
        for buffer, address in places:
            is_vector = lane_stride(address, nest.axes[-1], chip.lanes(nest.value.dtype)) == 1
            is_large = not buffer.is_private and buffer.most_bytes > chip.l2
            if is_vector and is_large and pixel in axes_of(address):
                yield buffer, address


def _newly_read(read: Load, nest: Nest, pixel: Axis) -> Iterator[Index]:
    """Earlier windows have read all but the last taps, if they move alike along each axis."""
    _, windows = find_windows(read, [pixel], nest.over[-1:])
    count = min(windows[0].stride, _LONGEST_STRIDE) if windows else 1
    for taps in product(*([tap.extent - 1 - back for back in range(count)] for tap in nest.over)):
        yield substitute(read.address, dict(zip(nest.over, taps, strict=True)))


def print_prefetches(scope: Scope, places: Iterable[Place]) -> None:
    for buffer, address in dict.fromkeys(places):
        scope.line(f"doccc::prefetch({buffer.name}, {scope.index(address)});")
