"""Gives every buffer its place: with the caller, among the weights, or in one arena that buffers share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from doccc.ir.expr import Buffer, Space
from doccc.ir.program import Signature
from doccc.ir.types import Array

ALIGNMENT = 256


@dataclass(frozen=True)
class Place:
    """`offset` is a byte offset in the weights or the arena, or a position among the inputs or outputs."""

    home: Literal["input", "output", "weights", "arena"]
    offset: int


@dataclass(frozen=True)
class MemoryPlan:
    places: Mapping[str, Place]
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
            self.size += _aligned(data.nbytes)
        return self.offsets[name]


def plan_memory(
    phases: Sequence[Iterable[Buffer]], signature: Signature, constants: Mapping[str, Array], weights: Weights
) -> MemoryPlan:
    """`phases` lists the buffers in use at each moment. One phase ends wholly before the next one begins.

    Buffers are sized for the largest dimensions, and placed largest first at the lowest offset that is free
    for their whole life.
    """
    places = {port.storage: Place("input", n) for n, port in enumerate(signature.inputs)}
    places.update({port.storage: Place("output", n) for n, port in enumerate(signature.outputs)})
    lives: dict[str, range] = {}
    sizes: dict[str, int] = {}
    for moment, buffers in enumerate(phases):
        for buffer in buffers:
            if buffer.space is Space.CONSTANT:
                places[buffer.name] = Place("weights", weights.add(buffer.name, constants[buffer.name]))
            elif buffer.name not in places:
                lives[buffer.name] = range(lives.get(buffer.name, [moment])[0], moment + 1)
                sizes[buffer.name] = _aligned(buffer.most_bytes)

    taken: list[set[tuple[int, int]]] = [set() for _ in phases]
    arena_bytes = 0
    for name in sorted(lives, key=lambda name: -sizes[name]):
        offset = 0
        for start, end in sorted(set().union(*(taken[moment] for moment in lives[name]))):
            if offset + sizes[name] <= start:
                break
            offset = max(offset, end)
        for moment in lives[name]:
            taken[moment].add((offset, offset + sizes[name]))
        places[name] = Place("arena", offset)
        arena_bytes = max(arena_bytes, offset + sizes[name])
    return MemoryPlan(places, arena_bytes)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
