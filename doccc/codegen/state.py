"""Lays out a library's state in one block, and prints the tables of doccc/state.h."""

from collections.abc import Callable, Iterator
from itertools import accumulate

from doccc.codegen.linking import Blob
from doccc.codegen.memory import aligned
from doccc.ir.index import Index
from doccc.ir.program import Signature
from doccc.ir.types import Array

_INITIAL_SYMBOL = "doccc_initial_state"


def state_blobs(signature: Signature) -> dict[str, Blob]:
    """The first values of the tensors that do not start as zeros."""
    pieces = list(_initial_values(signature).values())
    return {_INITIAL_SYMBOL: pieces} if pieces else {}


def state_tables(signature: Signature, c_index: Callable[[Index], str]) -> Iterator[str]:
    """No table may be empty, so each ends with one entry more."""
    sizes = [port.buffer.most_bytes for port in signature.state]
    offsets = list(accumulate(map(aligned, sizes), initial=0))
    initial = _initial_values(signature)
    slots = []
    for port, offset, size in zip(signature.state, offsets, sizes, strict=False):
        first = f"{_INITIAL_SYMBOL} + {initial[port.storage][0]}" if port.storage in initial else "nullptr"
        slots.append(f"{{{offset}, {size}, {first}, {'true' if port.growth else 'false'}}}, ")
    yield f'extern "C" const unsigned char {_INITIAL_SYMBOL}[];'
    yield f"const StateSlot state_slots[] = {{{''.join(slots)}{{}}}};"
    yield f"const size_t state_bytes = {offsets[-1]};"

    lengths = {port.growth.length: port.growth.next for port in signature.state if port.growth}
    flags = "".join(f"{'true' if dim in lengths else 'false'}, " for dim in signature.dims)
    yield f"const bool is_state_length[] = {{{flags}false}};"
    steps = (f" lengths[{signature.dims.index(dim)}] = {c_index(new)};" for dim, new in lengths.items())
    yield f"void compute_next_lengths(const int64_t* dims, int64_t* lengths) {{{''.join(steps)} }}"


def _initial_values(signature: Signature) -> dict[str, tuple[int, Array]]:
    """Each with its offset in the blob."""
    values = {port.storage: port.initial for port in signature.state if port.initial is not None}
    offsets = accumulate((array.nbytes for array in values.values()), initial=0)
    return {name: (offset, array) for (name, array), offset in zip(values.items(), offsets, strict=False)}
