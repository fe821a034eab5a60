"""What the host does between kernels: loops, branches, and sizes that the data decide.

Kernels know none of it. They see a loop's counter as one more dimension, and what a loop carries or
gathers as ordinary buffers, which are subviews that the host moves. Every scalar that the host reads is
an I64.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from doccc.ir.expr import Buffer
from doccc.ir.index import Dim, Index
from doccc.ir.nests import Source

SUBVIEW_ALIGNMENT = 16  # bytes; kernels may count on it, as they do for any other buffer


@dataclass(frozen=True)
class Subview:
    """`buffer` is the part of `base` that starts `offset` elements in, at the dimensions of the moment.

    Subviews that one block touches must not overlap. A base is written only through its subviews.
    """

    buffer: Buffer
    base: Buffer
    offset: Index


@dataclass(frozen=True)
class Block:
    """Regions that run one after the other, by their positions in the program."""

    regions: range


@dataclass(frozen=True)
class Repeat:
    """Runs `body` with `counter` going from 0 up to but excluding `count`.

    It ends sooner if `condition` is zero before an iteration. `trips` becomes the number that were run.
    """

    counter: Dim
    count: Index
    body: tuple[Step, ...]
    condition: Buffer | None = None
    trips: Dim | None = None
    source: Source | None = field(default=None, compare=False, kw_only=True)


@dataclass(frozen=True)
class Stream(Repeat):
    """A loop over chunks that do not depend on each other, so that they may run at once.

    Together they fill each buffer that leaves the loop. Whatever else a chunk writes is its own.
    `parts` names inputs that nothing has read before, each with a length n: chunk c reads only its elements
    from c * n up to (c + 1) * n, and those parts cover it.
    """

    parts: tuple[tuple[str, Index], ...] = ()


@dataclass(frozen=True)
class Branch:
    condition: Buffer
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]


@dataclass(frozen=True)
class Define:
    """Sets `dim` to the nearest value in its range to `scalar`."""

    dim: Dim
    scalar: Buffer


Step: TypeAlias = Block | Repeat | Branch | Define


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Every step at any depth, in the order of the text."""
    for step in steps:
        yield step
        if isinstance(step, Repeat):
            yield from walk(step.body)
        elif isinstance(step, Branch):
            yield from walk(step.then + step.otherwise)


def blocks_in(steps: Iterable[Step]) -> list[Block]:
    return [step for step in walk(steps) if isinstance(step, Block)]


def streams_in(steps: Iterable[Step]) -> dict[int, Stream]:
    """The stream loop around each region that has one, by the region's position."""
    loops = (step for step in walk(steps) if isinstance(step, Stream))
    return {position: loop for loop in loops for block in blocks_in(loop.body) for position in block.regions}


def scalar_of(step: Step) -> Buffer | None:
    """What the host reads at this step."""
    if isinstance(step, Block):
        return None
    return step.scalar if isinstance(step, Define) else step.condition


def dims_set_by(steps: Iterable[Step]) -> tuple[Dim, ...]:
    found: list[Dim | None] = []
    for step in walk(steps):
        if isinstance(step, Repeat):
            found += [step.counter, step.trips]
        elif isinstance(step, Define):
            found.append(step.dim)
    return tuple(dim for dim in dict.fromkeys(found) if dim)


def joined_blocks(steps: Iterable[Step]) -> tuple[Step, ...]:
    """The steps with one block in the place of each run of them, and none that is empty."""
    joined: list[Step] = []
    for step in steps:
        if isinstance(step, Block) and joined and isinstance(last := joined[-1], Block):
            joined[-1] = Block(range(last.regions.start, step.regions.stop))
        elif not isinstance(step, Block) or step.regions:
            joined.append(step)
    return tuple(joined)


def map_blocks(steps: Iterable[Step], change: Callable[[Block], Block]) -> tuple[Step, ...]:
    """Changes the blocks in the order of the text, and drops those that become empty."""

    def changed(step: Step) -> Step:
        if isinstance(step, Repeat):
            return replace(step, body=map_blocks(step.body, change))
        if isinstance(step, Branch):
            return Branch(step.condition, map_blocks(step.then, change), map_blocks(step.otherwise, change))
        return change(step) if isinstance(step, Block) else step

    return tuple(step for step in map(changed, steps) if not isinstance(step, Block) or step.regions)
