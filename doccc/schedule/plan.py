"""A scheduled program, with the schedules that its regions were given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from doccc.ir.buckets import ShapeBucket
from doccc.ir.program import Program
from doccc.schedule.recipe import Schedule


@dataclass(frozen=True)
class Variant:
    """A region's schedule at some sizes, and how many of the region's parallel loops are its own.

    It has none if it was `merged_into` the kernel of the region at that position. A merged kernel may pass a
    region's result on without storing it.
    """

    schedule: Schedule[Any]
    source: str
    sizes: ShapeBucket
    loops: int
    evidence: Mapping[str, object]
    merged_into: int | None = field(default=None, kw_only=True)
    is_stored: bool = field(default=True, kw_only=True)


@dataclass(frozen=True)
class Plan:
    """A program scheduled for one architecture. At any sizes, exactly one of a region's variants runs."""

    arch: str
    program: Program
    variants: tuple[tuple[Variant, ...], ...]
