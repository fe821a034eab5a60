"""Stores a product's integer sums as floats, where all that another region does with them is convert them.

s = sum(a * w);  y = f32(s) * scale + ...   ->   s = f32(sum(a * w)) / 2**k;  y = s * 2**k * scale + ...

That is exact. It lets a 16-bit precision narrow the sums like any other result, as it should those of a
residual block's shortcut. The power of two keeps the largest possible sum within float16.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from doccc.ir.addressing import volume
from doccc.ir.expr import Buffer, Load, cast
from doccc.ir.index import upper
from doccc.ir.nests import Nest
from doccc.ir.program import Program, Region
from doccc.ir.transform import result_of
from doccc.ir.traversal import replace_nodes
from doccc.ir.types import DType

_LARGEST_PRODUCT = 255 * 255
_LARGEST_STORED = 2**15


def store_sums_as_floats(program: Program) -> Program:
    """Takes and gives a fused program."""
    stored = dict(_stored_sums(program))
    regions = [_with_floats(region, stored) for region in program.regions]
    # A read that is left as it was needs the integers.
    reads = (read.buffer for region in regions for nest in region.nests for read in nest.reads)
    needed = {buffer.name for buffer in reads if buffer.dtype is not DType.F32}
    if not needed.isdisjoint(stored):
        stored = {name: unit for name, unit in stored.items() if name not in needed}
        regions = [_with_floats(region, stored) for region in program.regions]
    return program.with_regions(regions) if stored else program


def _stored_sums(program: Program) -> Iterator[tuple[str, float]]:
    """The name of each buffer that only copies a product's sums, and the power of two to divide them by."""
    kept = program.pinned
    for region in program.regions:
        product = region.nests[0]
        if not product.multiplies_bytes:
            continue
        largest = max(upper(volume(product.over)), 1) * _LARGEST_PRODUCT
        for nest in region.nests:
            if nest.value is result_of(product) and not (nest.buffer.is_private or nest.buffer.name in kept):
                yield nest.buffer.name, 2.0 ** math.ceil(math.log2(largest / _LARGEST_STORED))


def _with_floats(region: Region, units: Mapping[str, float]) -> Region:
    def converted(nest: Nest) -> Nest:
        if unit := units.get(nest.buffer.name):
            return replace(nest, buffer=_floats(nest.buffer), value=cast(nest.value, DType.F32) * (1 / unit))
        reads = (read for read in nest.reads if isinstance(read, Load) and not read.guard)
        values = {
            cast(read, DType.F32): _floats(read.buffer)[read.indices] * units[read.buffer.name]
            for read in reads
            if read.buffer.name in units
        }
        return replace(nest, value=replace_nodes(nest.value, values)) if values else nest

    is_touched = any(buffer.name in units for buffer in region.buffers)
    return Region(tuple(map(converted, region.nests))) if is_touched else region


def _floats(buffer: Buffer) -> Buffer:
    return replace(buffer, dtype=DType.F32)
