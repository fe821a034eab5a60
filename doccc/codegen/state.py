"""Lays out the state that a library's functions share in one block, and prints doccc/state.h's tables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from doccc.codegen.linking import Blob
from doccc.codegen.memory import aligned
from doccc.errors import InputError
from doccc.ir.index import upper
from doccc.ir.signature import Port, Signature
from doccc.ir.types import Array

_INITIAL_SYMBOL = "doccc_initial_state"


def shared_state(signatures: Mapping[str, Signature]) -> tuple[Port, ...]:
    """One port for each name. A cache's is that of the first function that takes its length."""
    ports: dict[str, Port] = {}
    owners: dict[str, str] = {}
    for function, signature in signatures.items():
        for port in signature.state:
            first, owner = ports.setdefault(port.name, port), owners.setdefault(port.name, function)
            if difference := _difference(first, port, owner, function):
                raise InputError(f"functions share state of one name, but {port.name!r} {difference}")
            if first.growth and not first.growth.length:
                ports[port.name] = port
    return tuple(ports.values())


def state_blobs(state: Sequence[Port]) -> dict[str, Blob]:
    """The first values of the tensors that do not start as zeros."""
    pieces = list(_initial_values(state).values())
    return {_INITIAL_SYMBOL: pieces} if pieces else {}


def state_tables(state: Sequence[Port]) -> Iterator[str]:
    """No table may be empty, so it ends with one entry more."""
    sizes = [port.buffer.most_bytes for port in state]
    offsets = list(accumulate(map(aligned, sizes), initial=0))
    initial = _initial_values(state)
    slots = []
    for port, offset, size in zip(state, offsets, sizes, strict=False):
        first = f"{_INITIAL_SYMBOL} + {initial[port.name][0]}" if port.name in initial else "nullptr"
        runs, step = _runs_of(port)
        slots.append(f"{{{offset}, {size}, {first}, {'true' if port.growth else 'false'}, {runs}, {step}}}, ")
    yield f'extern "C" const unsigned char {_INITIAL_SYMBOL}[];'
    yield f"const int state_count = {len(state)};"
    yield f"const StateSlot state_slots[] = {{{''.join(slots)}{{}}}};"
    yield f"const size_t state_bytes = {offsets[-1]};"


def _runs_of(port: Port) -> tuple[int, int]:
    """How many parts of a tensor grow side by side, and the bytes that each grows by."""
    if port.growth is None:
        return 1, 0
    axis, shape = port.growth.axis, [upper(size) for size in port.shape]
    return math.prod(shape[:axis]), math.prod(shape[axis + 1 :]) * port.dtype.size


def _difference(a: Port, b: Port, a_owner: str, b_owner: str) -> str | None:
    def spelled(port: Port) -> str:
        growth = f", a cache along axis {port.growth.axis}," if port.growth else ""
        return f"{port.dtype}{list(port.shape)}{growth}"

    def first_values(port: Port) -> bytes:
        return b"" if port.initial is None else port.initial.tobytes()

    if spelled(a) != spelled(b):
        return (
            f"is {spelled(a)} in {a_owner!r} and {spelled(b)} in {b_owner!r}. Rename one, or make them alike"
        )
    if a is not b and first_values(a) != first_values(b):
        return f"starts with other values in {b_owner!r} than in {a_owner!r}. Rename one, or make them alike"
    return None


def _initial_values(state: Sequence[Port]) -> dict[str, tuple[int, Array]]:
    """Each with its offset in the blob."""
    values = {port.name: port.initial for port in state if port.initial is not None}
    offsets = accumulate((array.nbytes for array in values.values()), initial=0)
    return {name: (offset, array) for (name, array), offset in zip(values.items(), offsets, strict=False)}
