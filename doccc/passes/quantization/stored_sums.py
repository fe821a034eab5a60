"""Stores a product's integer sums as floats, where all that another region does with them is convert them.

s = sum(a * w);  y = f32(s) * scale + ...   ->   s = f32(sum(a * w)) / 2**k;  y = s * 2**k * scale + ...

That is exact. It lets a 16-bit precision narrow the sums like any other result, as it should those of a
residual block's shortcut. The power of two keeps the largest possible sum within float16.
"""

import math
from dataclasses import replace

from doccc.ir.addressing import volume
from doccc.ir.expr import Load, cast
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
    kept = program.pinned
    for region in program.regions:
        product = region.nests[0]
        copies = (
            nest for nest in region.nests if product.multiplies_bytes and nest.value is result_of(product)
        )
        for store in copies:
            if not (store.buffer.is_private or store.buffer.name in kept):
                program = _with_floats(program, store, upper(volume(product.over))) or program
    return program


def _with_floats(program: Program, store: Nest, depth: int) -> Program | None:
    """None if a reader needs the integers."""
    name = store.buffer.name
    unit = 2.0 ** math.ceil(math.log2(max(depth, 1) * _LARGEST_PRODUCT / _LARGEST_STORED))
    floats = replace(store.buffer, dtype=DType.F32)

    def converted(nest: Nest) -> Nest:
        if nest.buffer.name == name:
            return replace(nest, buffer=floats, value=cast(nest.value, DType.F32) * (1 / unit))
        reads = (read for read in nest.reads if isinstance(read, Load) and read.buffer == store.buffer)
        values = {cast(read, DType.F32): floats[read.indices] * unit for read in reads if not read.guard}
        return replace(nest, value=replace_nodes(nest.value, values)) if values else nest

    regions = [Region(tuple(map(converted, region.nests))) for region in program.regions]
    reads = (read for region in regions for nest in region.nests for read in nest.reads)
    needs_integers = any(read.buffer.name == name and read.buffer != floats for read in reads)
    return None if needs_integers else program.with_regions(regions)
