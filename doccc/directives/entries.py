"""Directives as checked data."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from doccc.errors import InputError

VERSION = 1

# These shape the regions themselves, which all of a library's architectures and sizes share.
SHARED_KEYS = ("fuse", "precision", "weights", "stream")

Parameter = bool | int | tuple[int, ...]
Ranges = Mapping[str, tuple[int, int]]
Nodes = Sequence[Sequence[str]]
"""The names of each region's source nodes, with the regions in the order that they run."""


@dataclass(frozen=True)
class Split:
    """A stream loop over one axis of a region's first output. With one chunk there is no loop."""

    axis: int
    chunks: int


@dataclass(frozen=True)
class Entry:
    """One [[region]] table. `part` picks one of the regions that `match` selects, in the order that they run.

    `number` counts from one. `origin` is for errors alone: it must not reach the library or its cache key.
    """

    number: int
    origin: str = field(repr=False, compare=False)
    match: str
    part: int | None = None
    function: str | None = None
    arch: str | None = None
    dims: Ranges = field(default_factory=dict)
    fuse: bool | None = None
    precision: str | None = None
    weights: str | None = None
    stream: Split | None = None
    recipe: str | None = None
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    max_registers: Mapping[str, int] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"entry {self.number} (match = {self.match!r})"

    @property
    def table(self) -> dict[str, Any]:
        """As a file would give it."""
        given = {key: value for key, value in asdict(self).items() if value not in (None, {})}
        return {key: value for key, value in given.items() if key not in ("number", "origin")}

    @property
    def shapes_regions(self) -> bool:
        return self.fuse is False or any(
            each is not None for each in (self.precision, self.weights, self.stream)
        )

    def matches(self, name: str) -> bool:
        """A name with brackets in it may be given as it is."""
        return name == self.match or fnmatchcase(name, self.match)

    def selects(self, nodes: Nodes) -> list[int]:
        """The positions of its regions. One with no node is matched by "*" alone."""
        positions = [n for n, names in enumerate(nodes) if any(map(self.matches, names or [""]))]
        return positions if self.part is None else positions[self.part : self.part + 1]

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.origin}: {self.title}: {cause}")
