"""Has each product with quantized weights bring those of the next into L2.

A kernel's own prefetch comes too late if its blocks find no room until the kernel before has ended.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from doccc.backend_cuda.constants import BUFFER_ALIGNMENT
from doccc.backend_cuda.instructions import PREFETCH
from doccc.backend_cuda.merging.kernels import Kernel
from doccc.backend_cuda.recipes.common import round_up
from doccc.backend_cuda.recipes.packed import MOST_PREFETCHED_BYTES
from doccc.codegen.packed import choices_of, is_packed
from doccc.ir.expr import Buffer
from doccc.ir.index import Axis, ceil_div, minimum, upper
from doccc.ir.program import Loop, Stmt, Tile, nests_in, tiles_in
from doccc.ir.transform import define, replace_buffers_in


def looking_ahead(kernels: Sequence[Kernel]) -> list[Kernel]:
    result = list(kernels)
    products = [n for n, kernel in enumerate(kernels) if _prefetches(kernel)]
    for earlier, later in pairwise(products):
        weights = [nest.buffer for nest in nests_in(kernels[later].packing)]
        if sum(buffer.most_bytes for buffer in weights) <= MOST_PREFETCHED_BYTES:
            result[earlier] = _with_prefetches(result[earlier], kernels[later].packing, weights)
            result[later] = _without_prefetches(result[later])
    return result


def _prefetches(kernel: Kernel) -> bool:
    tiles = tiles_in([kernel.loop] if kernel.loop else [])
    return any(is_packed(tile) and choices_of(tile)["prefetch"] for tile in tiles)


def _with_prefetches(kernel: Kernel, packing: Sequence[Stmt], weights: Sequence[Buffer]) -> Kernel:
    """It packs the weights again under other names. Equal constants are merged later."""
    assert kernel.loop
    twins = {buffer.name: replace(buffer, name=f"{buffer.name}_ahead") for buffer in weights}
    tiles = (tile for twin in twins.values() for tile in _share_of(twin, kernel.loop.axis))
    loop = replace(kernel.loop, body=(*tiles, *kernel.loop.body))
    return replace(
        kernel, loop=loop, packing=kernel.packing + replace_buffers_in(packing, twins), is_new=True
    )


def _share_of(buffer: Buffer, block: Axis) -> Iterator[Tile]:
    """The last blocks' shares overlap, so that none passes the buffer's end."""
    unit = BUFFER_ALIGNMENT // buffer.dtype.size
    size = upper(buffer.size) // unit * unit
    if share := round_up(ceil_div(size, upper(block.extent)), unit):
        first = replace(buffer, shape=(buffer.size,))[minimum(block * share, size - share)]
        tile = define(f"prefetched_{first.dtype}", (), first)
        yield Tile(PREFETCH, tile, (("bytes", (share * buffer.dtype.size,)),))


def _without_prefetches(kernel: Kernel) -> Kernel:
    def changed(statement: Stmt) -> Stmt:
        if isinstance(statement, Loop):
            return replace(statement, body=tuple(map(changed, statement.body)))
        if is_packed(statement):
            return replace(
                statement, arguments=tuple((dict(statement.arguments) | {"prefetch": (0,)}).items())
            )
        return statement

    assert kernel.loop
    return replace(kernel, loop=replace(kernel.loop, body=tuple(map(changed, kernel.loop.body))), is_new=True)
