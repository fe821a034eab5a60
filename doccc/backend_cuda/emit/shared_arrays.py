"""Arrays in shared memory, through which a block's threads pass values to each other.

A shared buffer of one dimension is such an array. Any nest may load or store any of its elements. In the IR
statements run one after the other, so a barrier must stand between any two that conflict on an array.
"""

from collections.abc import Iterable, Sequence

from doccc.ir.expr import Buffer, Space
from doccc.ir.program import Loop, LoopKind, Stmt, nests_in


def is_shared_array(buffer: Buffer) -> bool:
    return buffer.space is Space.SHARED and len(buffer.shape) == 1


def shared_arrays(body: Iterable[Stmt]) -> list[Buffer]:
    return list(dict.fromkeys(nest.buffer for nest in nests_in(body) if is_shared_array(nest.buffer)))


def split_after_pipeline(body: Sequence[Stmt]) -> tuple[Sequence[Stmt], Sequence[Stmt]]:
    """The statements up to the end of a pipeline that comes before all arrays, if any; and the others."""
    for end, statement in enumerate(body, 1):
        if shared_arrays([statement]):
            break
        if isinstance(statement, Loop) and statement.kind is LoopKind.PIPELINED and shared_arrays(body[end:]):
            return body[:end], body[end:]
    return (), body


def between_barriers(body: Sequence[Stmt]) -> list[list[Stmt]]:
    """The statements in runs, in none of which an array is both read and written, but for within one loop.

    The nests that write one array in a run must write different elements of it.
    """
    runs: list[list[Stmt]] = [[]]
    read: set[Buffer] = set()
    written: set[Buffer] = set()
    for statement in body:
        reads, writes = _reads(statement), set(shared_arrays([statement]))
        assert isinstance(statement, Loop) or not reads & writes, "a nest cannot update a shared array"
        if reads & written or writes & read:
            runs.append([])
            read, written = set(), set()
        runs[-1].append(statement)
        read |= reads
        written |= writes
    return runs


def ends_with_barrier(loop: Loop) -> bool:
    """Whether one step of the loop can conflict with the next."""
    return not _reads(loop).isdisjoint(shared_arrays([loop]))


def _reads(statement: Stmt) -> set[Buffer]:
    accesses = (read for nest in nests_in([statement]) for read in nest.reads)
    return {read.buffer for read in accesses if is_shared_array(read.buffer)}
