"""Gives every buffer its place: with the caller, among the weights, or in one arena that buffers share."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from doccc.codegen.launches import Launch
from doccc.ir.control import Block, Branch, Repeat, Step, Stream, scalar_of
from doccc.ir.expr import Buffer, Space
from doccc.ir.index import Index, ceil_div
from doccc.ir.program import Program
from doccc.ir.types import Array

ALIGNMENT = 256  # as kSlotAlignment in doccc/arena.h


@dataclass(frozen=True)
class Place:
    """`offset` is a byte offset in the weights, or a position among the inputs, the outputs or the slots.

    A subview, or a buffer of one chunk, lies `shift` bytes further on.
    """

    home: Literal["input", "output", "weights", "arena"]
    offset: int
    shift: Index = 0


@dataclass(frozen=True)
class Slot:
    """Room in the arena. At each call it starts above its `supports`, which are earlier slots."""

    bytes: Index
    most_bytes: int
    supports: tuple[int, ...]


@dataclass(frozen=True)
class MemoryPlan:
    """`arena_bytes` is enough at the largest dimensions."""

    places: Mapping[str, Place]
    slots: Sequence[Slot]
    arena_bytes: int


class Weights:
    """The constants of all of a library's plans, one after the other in order of first use."""

    def __init__(self) -> None:
        self.offsets: dict[str, int] = {}
        self.pieces: list[tuple[int, memoryview]] = []
        self.size = 0

    def add(self, name: str, data: Array) -> int:
        if name not in self.offsets:
            self.offsets[name] = self.size
            self.pieces.append((self.size, np.ascontiguousarray(data).reshape(-1).view(np.uint8).data))
            self.size += aligned(data.nbytes)
        return self.offsets[name]


def plan_memory(
    phases: Sequence[Sequence[Launch]], program: Program, weights: Weights, chunks_at_once: int = 1
) -> MemoryPlan:
    """`phases` groups the launches that may run at once. One ends wholly before the next one begins.

    At the largest dimensions, buffers are placed largest first at the lowest offset that is free for their
    whole life. At smaller ones they keep that order, and close up. Each of a stream loop's chunks that run at
    once has a block for its own buffers.
    """
    signature = program.signature
    places = {port.storage: Place("input", n) for n, port in enumerate(signature.inputs)}
    places.update({port.storage: Place("output", n) for n, port in enumerate(signature.outputs)})
    bases = {subview.buffer.name: subview.base for subview in program.subviews}
    timeline = _Timeline(phases, program.steps)
    lives: dict[str, range] = {}
    sizes: dict[str, int] = {}
    formulas: dict[str, Index] = {}  # of the sizes that the caller's dimensions decide
    for moment, buffers in enumerate(timeline.moments):
        for buffer in (bases.get(buffer.name, buffer) for buffer in buffers):
            if buffer.space is Space.CONSTANT:
                offset = weights.add(buffer.name, program.constants[buffer.name])
                places[buffer.name] = Place("weights", offset)
            elif buffer.name not in places:
                lives[buffer.name] = range(lives.get(buffer.name, [moment])[0], moment + 1)
                sizes[buffer.name] = aligned(buffer.most_bytes)
                if not signature.is_found(buffer.size):
                    formulas[buffer.name] = buffer.size * buffer.dtype.size
    carried = program.mutable if program.is_imperative else ()
    lives = {name: timeline.through_loops(life, name in carried) for name, life in lives.items()}

    within_blocks: dict[str, tuple[str, Index]] = {}
    for loop, span in timeline.streams:
        own = {name: life for name, life in lives.items() if life[0] in span and life[-1] in span}
        offsets, size = _packed(own, sizes)
        block = f"{loop.counter}"
        lives = {name: life for name, life in lives.items() if name not in own} | {block: span}
        sizes[block] = size * chunks_at_once
        within_blocks |= {name: (block, loop.counter % chunks_at_once * size + offsets[name]) for name in own}
    offsets, arena_bytes = _packed(lives, sizes)
    order = sorted(offsets, key=lambda name: (offsets[name], sizes[name]))
    numbers = {name: number for number, name in enumerate(order)}
    supports = _supports(lives, numbers)
    slots = [Slot(formulas.get(name, sizes[name]), sizes[name], supports[name]) for name in numbers]
    places |= {name: Place("arena", number) for name, number in numbers.items()}
    for name, (block, shift) in within_blocks.items():
        places[name] = Place("arena", numbers[block], shift)
    for subview in (subview for subview in program.subviews if subview.base.name in places):
        places[subview.buffer.name] = replace(
            places[subview.base.name], shift=subview.offset * subview.base.dtype.size
        )
    return MemoryPlan(places, slots, arena_bytes)


def _packed(lives: Mapping[str, range], sizes: Mapping[str, int]) -> tuple[dict[str, int], int]:
    """Each buffer's offset, and the bytes that they take together."""
    taken: defaultdict[int, set[tuple[int, int]]] = defaultdict(set)
    offsets: dict[str, int] = {}
    for name in sorted(lives, key=lambda name: -sizes[name]):
        offset = 0
        for start, end in sorted(set().union(*(taken[moment] for moment in lives[name]))):
            if offset + sizes[name] <= start:
                break
            offset = max(offset, end)
        for moment in lives[name]:
            taken[moment].add((offset, offset + sizes[name]))
        offsets[name] = offset
    return offsets, max((offset + sizes[name] for name, offset in offsets.items()), default=0)


def _supports(lives: Mapping[str, range], numbers: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """For each buffer, the numbers of those that lie next below it at some moment. They rise with offsets."""
    alive: defaultdict[int, list[str]] = defaultdict(list)
    for name in numbers:
        for moment in lives[name]:
            alive[moment].append(name)
    below: dict[str, set[int]] = {name: set() for name in numbers}
    for names in alive.values():
        for lower, higher in pairwise(names):
            below[higher].add(numbers[lower])
    return {name: tuple(sorted(found)) for name, found in below.items()}


class _Timeline:
    """The buffers in use at each moment, with every loop's body written out once."""

    def __init__(self, phases: Sequence[Sequence[Launch]], steps: Iterable[Step]) -> None:
        self.moments: list[list[Buffer]] = []
        self.streams: list[tuple[Stream, range]] = []
        self._loops: list[range] = []  # each after those inside it
        self._phases = phases
        self._add(steps)

    def through_loops(self, life: range, is_carried: bool) -> range:
        """A buffer that enters or leaves a loop lives through all of it, since its body runs again.

        So does one inside it that `is_carried`, and so may hold values from an earlier iteration.
        """
        for loop in self._loops:
            ends = (life[0] in loop, life[-1] in loop)
            if any(ends) and (is_carried or not all(ends)):
                life = range(min(life.start, loop.start), max(life.stop, loop.stop))
        return life

    def _add(self, steps: Iterable[Step]) -> None:
        for step in steps:
            start = len(self.moments)
            if scalar := scalar_of(step):
                self.moments.append([scalar])
            if isinstance(step, Block):
                phases = (phase for phase in self._phases if phase[0].region in step.regions)
                self.moments += ([b for launch in phase for b in launch.arguments] for phase in phases)
            elif isinstance(step, Branch):
                self._add(step.then + step.otherwise)
            elif isinstance(step, Repeat):
                self._add(step.body)
                self._loops.append(range(start, len(self.moments)))
                if isinstance(step, Stream):
                    self.streams.append((step, self._loops[-1]))


def aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT
