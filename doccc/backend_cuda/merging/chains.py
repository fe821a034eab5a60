"""Merges two kernels if each thread of the second reads only what the same thread of the first stored.

The two products of a gated layer are such a chain.
"""

from collections.abc import Sequence
from dataclasses import replace

from doccc.backend_cuda.merging.kernels import (
    Kernel,
    Temporaries,
    in_registers,
    last_store,
    readers_of,
    split_preloads,
    with_suffix,
)
from doccc.backend_cuda.recipes.packed_gemv import MOST_STAGED_BYTES, staged_bytes
from doccc.ir.expr import Buffer, Expr, Load, Space
from doccc.ir.nests import Nest
from doccc.ir.program import Stmt
from doccc.ir.transform import map_loads, map_nests, result_of


def chained(kernels: Sequence[Kernel], temporaries: Temporaries) -> list[Kernel]:
    result: list[Kernel] = []
    for kernel in kernels:
        if result and not result[-1].guests and (both := _chain(result[-1], kernel, temporaries)):
            result[-1] = both
        else:
            result.append(kernel)
    return result


def _chain(first: Kernel, second: Kernel, temporaries: Temporaries) -> Kernel | None:
    if not (first.loop and second.loop and first.has_threads_of(second)):
        return None
    if staged_bytes((*first.loop.body, *second.loop.body)) > MOST_STAGED_BYTES:
        return None
    store = last_store(first, second, temporaries)
    if not (store and first.loop.axis == second.loop.axis):
        return None
    passed, held = frozenset({store.buffer.name}), in_registers(store)
    body = with_suffix(_without_copies_of(store.buffer, second.loop.body), "_next")
    if not all(_reads_own(n, store) for n in readers_of(body, store.buffer)):
        return None

    def from_registers(nest: Nest) -> Nest:
        return map_loads(nest, lambda read: result_of(held) if read.buffer.name in passed else read)

    (early, rest), (next_early, next_rest) = split_preloads(first.loop.body[:-1]), split_preloads(body)
    merged = (*early, *next_early, *rest, held, *map_nests(next_rest, from_registers))
    return first.with_guest(second, replace(first.loop, body=merged), passed)


def _without_copies_of(buffer: Buffer, body: Sequence[Stmt]) -> Sequence[Stmt]:
    """Undoes the early loads of a buffer, which other threads may have made than those that need them."""
    locals_ = (nest for nest in readers_of(body, buffer) if nest.buffer.space is Space.LOCAL)
    copies = {result_of(nest): nest for nest in locals_ if isinstance(nest.value, Load) and not nest.combiner}
    rest = (statement for statement in body if statement not in copies.values())

    def original(read: Load) -> Expr:
        return copies[read].value if read in copies else read

    return map_nests(rest, lambda nest: map_loads(nest, original))


def _reads_own(reader: Nest, store: Nest) -> bool:
    reads = (read for read in reader.reads if read.buffer.name == store.buffer.name)
    is_same_element = all(isinstance(r, Load) and r.indices == store.indices and not r.guard for r in reads)
    return is_same_element and reader.axes == store.axes and set(store.guard) <= set(reader.guard)
