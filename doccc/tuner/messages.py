"""What a build asks the tuner, and what it is told. These are version 1 of the HTTP API: only add to them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from doccc.options import TargetName

Count = Annotated[int, Meta(ge=0, lt=1 << 53)]
Name = Annotated[str, Meta(max_length=200)]
Hash = Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]
Amount = Annotated[float, Meta(ge=0, le=1e9)]

Part = tuple[tuple[tuple[Count, ...], Count, Count], ...]
"""For some products of a region's dimensions: the factors' positions, and a range. All else has any size."""


class Record(Struct, frozen=True):
    """A schedule, as a directive would give it."""

    recipe: Name
    parameters: dict[str, bool | int | tuple[int, ...]]


class Chip(Struct, frozen=True):
    """With no `device`, the tuner takes its own, or else the one that it last heard of."""

    arch: Name
    device: Name | None = None


class Use(Struct, frozen=True):
    """One place in the program at which a region runs, `runs` times in a call.

    `buffers` and `dims` number those of the region's text, in its order, across the whole program.
    """

    region: Count
    buffers: tuple[Count, ...]
    dims: tuple[Count, ...] = ()
    runs: Count = 1


class Request(Struct, frozen=True):
    """A whole program: each distinct region once, as IR text, and where it runs."""

    target: TargetName
    chips: Annotated[tuple[Chip, ...], Meta(min_length=1, max_length=16)]
    ir_version: int
    regions: tuple[str, ...]
    program: tuple[Use, ...]


class Result(Struct, frozen=True, omit_defaults=True):
    """`gain` is the default's time over the schedule's, on the region where it was measured.

    With no `schedule`, nothing has beaten the default, and the build takes its own.
    """

    source: Literal["tuned", "transferred"]
    schedule: Record | None
    gain: Amount
    sizes: Part = ()
    neighbour: Hash | None = None
    distance: Amount | None = None


class RegionAnswer(Struct, frozen=True):
    """`hash` is that of the canonical form. `refusal` says why the region cannot be measured."""

    hash: Hash
    results: tuple[Result, ...] = ()
    refusal: str | None = None


class ChipAnswer(Struct, frozen=True):
    device: Name | None
    regions: tuple[RegionAnswer, ...]


class Answer(Struct, frozen=True):
    """Chips and regions are in the request's order. `measured` counts the candidates timed for it."""

    chips: tuple[ChipAnswer, ...]
    measured: Count = 0
    warnings: tuple[str, ...] = ()


class Job(Struct, frozen=True):
    """A search. `spent` is how many of its seconds have passed."""

    id: Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]
    state: Literal["queued", "running", "done", "failed"]
    spent: Amount = 0
    answer: Answer | None = None
    error: str | None = None


class Refusal(Struct, frozen=True):
    detail: str
