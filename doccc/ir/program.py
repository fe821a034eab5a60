"""Statements, regions and programs.

Until regions are scheduled, their bodies are plain sequences of nests. Until storage is assigned, each buffer
is written by one nest, which either writes all of it or is an update of another buffer.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Literal, TypeAlias

from doccc.ir.addressing import extents, unravel, volume
from doccc.ir.control import Block, Step, Subview
from doccc.ir.expr import Buffer, Gather, Load, Space, load
from doccc.ir.fourier import Fourier, as_fourier
from doccc.ir.index import Axis, Index
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.kinds import (
    Attention,
    Contraction,
    Kind,
    Rows,
    as_attention,
    as_contraction,
    as_rows,
    is_window,
)
from doccc.ir.nests import Nest, Source, merged_sources
from doccc.ir.recurrences import Recurrence
from doccc.ir.signature import Signature
from doccc.ir.threads import ThreadLayout
from doccc.ir.traversal import substitute_axes
from doccc.ir.types import Array


class LoopKind(Enum):
    SERIAL = "serial"
    PARALLEL = "parallel"  # its steps are shared out among CPU threads or GPU blocks
    PIPELINED = "pipelined"  # serial, but copies into shared memory run ahead of the step that uses them
    RECURRENT = "recurrent"  # serial, and a step reads what other threads stored to memory in earlier ones
    CLUSTER = "cluster"  # its steps run at once on a cluster's blocks, which then add up their sums
    CHOSEN = "chosen"  # only the step that the data choose runs
    # The kinds below are those of a region that holds loops of the user's own.
    INDEPENDENT = (
        "independent"  # its recipe decides how to share out its steps, which touch nothing in common
    )
    SHARED = "shared"  # its steps are independent too, and a GPU block's threads may take one each
    CONDITIONAL = "conditional"  # serial, and it ends once its flag is zero before a step


@dataclass(frozen=True)
class Loop:
    """The fields after `body` each belong to one kind of loop."""

    axis: Axis
    kind: LoopKind
    body: tuple[Stmt, ...]
    # A local. A serial loop is skipped if it is zero. It holds a chosen loop's step, or -1 for none.
    only_if: Load | None = None
    layout: ThreadLayout | None = None  # how a block's threads share each step of a parallel loop on a GPU
    stages: int = 1  # the steps of a pipelined or a persistent loop whose shared tiles exist at once
    unrolled: bool = False  # whether a pipelined loop is written out in full


@dataclass(frozen=True)
class Coordinate:
    """Where a tile lies in a tensor: its `position` along some of the tensor's axes, taken as one range."""

    axes: tuple[Axis, ...]
    position: Index

    @property
    def mapping(self) -> dict[Axis, Index]:
        return dict(zip(self.axes, unravel(self.position, extents(self.axes)), strict=True))


@dataclass(frozen=True)
class Tile:
    """A nest that a matrix instruction carries out, or else the back end's primitive of that name.

    It means what `nest` means. `arguments` are named choices that change no value, such as a register block.

    A copy by TMA also has `coordinates`. Its `body` then loads from a tensor along the tensor's own axes, so
    the emitter can read the tensor's sizes and strides from it, and the tile's corner from the coordinates.

    The tile of a primitive stands alone in a parallel loop, and its microkernel does one step's share of the
    whole nest. Several such loops in a row carry the nest out together, and pass values in `scratch`.
    """

    instruction: MatrixInstruction | str
    body: Nest
    arguments: tuple[tuple[str, tuple[Index, ...]], ...] = ()
    coordinates: tuple[Coordinate, ...] = ()
    scratch: tuple[Buffer, ...] = ()

    @cached_property
    def nest(self) -> Nest:
        """The body at its coordinates. Past the end of any of them, a copy gives zeros."""
        if not self.coordinates:
            return self.body
        source = self.body.value
        assert isinstance(source, Load), "a tile with coordinates copies from a tensor"
        inside = (volume(each.axes) - 1 - each.position for each in self.coordinates)
        bounded = load(source.buffer, source.indices, (*source.guard, *inside), source.fill.value)
        mapping = {axis: index for each in self.coordinates for axis, index in each.mapping.items()}
        return replace(self.body, value=substitute_axes(bounded, mapping))


Stmt: TypeAlias = Nest | Loop | Tile


def nests_in(body: Iterable[Stmt]) -> Iterator[Nest]:
    for statement in body:
        if isinstance(statement, Loop):
            yield from nests_in(statement.body)
        else:
            yield statement.nest if isinstance(statement, Tile) else statement


def statements_in(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Each loop comes before the statements of its body."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from statements_in(statement.body)


def tiles_in(body: Iterable[Stmt]) -> Iterator[Tile]:
    return (statement for statement in statements_in(body) if isinstance(statement, Tile))


def scratch_in(body: Iterable[Stmt]) -> Iterator[Buffer]:
    return (buffer for tile in tiles_in(body) for buffer in tile.scratch)


@dataclass(frozen=True)
class Region:
    """The statements that become one kernel, and any that prepare its operands."""

    body: tuple[Stmt, ...]

    @cached_property
    def nests(self) -> tuple[Nest, ...]:
        return tuple(nests_in(self.body))

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """One view of each buffer that the region touches, in order of first use."""
        touched = (b for nest in self.nests for b in (*(read.buffer for read in nest.reads), nest.buffer))
        return tuple({buffer.name: buffer for buffer in (*touched, *scratch_in(self.body))}.values())

    @cached_property
    def parameters(self) -> tuple[Buffer, ...]:
        """The buffers that lie outside the region, in order of first use."""
        return tuple(buffer for buffer in self.buffers if not buffer.is_private)

    @cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        written = {buffer.name for buffer in (*(nest.buffer for nest in self.nests), *scratch_in(self.body))}
        return tuple(b for b in self.buffers if b.name in written and not b.is_private)

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        """What the region only reads, constants included."""
        return tuple(b for b in self.buffers if not b.is_private and b not in self.outputs)

    @cached_property
    def kind(self) -> Kind:
        """This and the roles of the axes, below, are those of a region that is not scheduled yet."""
        anchor = self.nests[0]
        if self.loops:
            return Kind.LOOPS
        if self.rows:
            return self.rows.kind
        if self.recurrence:
            return Kind.RECURRENCE
        if anchor.scatter:
            return Kind.SCATTER
        if self.attention:
            return Kind.ATTENTION
        if self.fourier:
            return Kind.FOURIER
        if self.contraction:
            return Kind.CONTRACTION
        if anchor.combiner and is_window(anchor.value):
            return Kind.STENCIL
        return Kind.REDUCTION if any(nest.combiner for nest in self.nests) else Kind.MAP

    @cached_property
    def attention(self) -> Attention | None:
        """The parts of a region of the kind ATTENTION."""
        return None if self.loops else as_attention(self.nests)

    @cached_property
    def contraction(self) -> Contraction | None:
        """The anchor of a region of the kind CONTRACTION."""
        found = None if self.attention or self.recurrence or self.loops else as_contraction(self.nests[0])
        return found.with_rows_along(self.row_axes) if found else None

    @cached_property
    def fourier(self) -> Fourier | None:
        """The anchor of a region of the kind FOURIER."""
        return as_fourier(self.nests[0])

    @cached_property
    def rows(self) -> Rows | None:
        """The problem of a region of the kind SORT, SCAN or COMPACTION."""
        return as_rows(self.nests[0])

    @cached_property
    def recurrence(self) -> Recurrence | None:
        """The loops of a region of the kind RECURRENCE."""
        match self.body:
            case (Loop(row, LoopKind.PARALLEL, (Loop(time, LoopKind.RECURRENT, step),), layout=None),):
                is_plain = all(isinstance(statement, Nest) for statement in step)
                return Recurrence(row, time, self.nests) if is_plain else None
        return None

    @cached_property
    def loops(self) -> tuple[Loop, ...]:
        """The outer loops of a region of the kind LOOPS, which are perfectly nested around all the rest."""
        match self.body:
            case (Loop(kind=LoopKind.INDEPENDENT) as outermost,):
                return outermost, *Region(outermost.body).loops
        return ()

    @cached_property
    def row_axes(self) -> tuple[Axis, ...]:
        """The axes that the region both reduces and ranges over, as a softmax or a normalization does."""
        ranged = {axis for nest in self.nests for axis in nest.axes}
        reduced = (nest.over for nest in self.nests if nest.over and set(nest.over) <= ranged)
        return next(reduced, ())

    @property
    def sources(self) -> tuple[Source, ...]:
        return merged_sources(self.nests)

    @property
    def source(self) -> Source | None:
        """The node that stands for the whole region."""
        return next((nest.source for nest in self.nests if nest.source), None)

    @property
    def node_names(self) -> list[str]:
        return list(dict.fromkeys(name for source in self.sources for name in source.names))

    def title(self, position: int) -> str:
        """How a message names the region, which lies at `position` in its program."""
        return f"region {position} ({self.source.name!r})" if self.source else f"region {position}"


@dataclass(frozen=True)
class Remark:
    """Something that a pass did (`passed`), refused to do (`missed`) or found out (`analysis`)."""

    kind: Literal["passed", "missed", "analysis"]
    origin: str
    message: str
    source: Source | None


@dataclass(frozen=True)
class Program:
    """Regions in an order in which they can run. Each output has storage of its own.

    With no `control`, each region runs once. `barriers` names the buffers at which a directive keeps two
    nodes apart. Several regions may write a buffer in `mutable`, each at some of its elements.

    A program that `is_imperative` has loops and stores as their author wrote them: see `ir/imperative.py`.
    """

    signature: Signature
    regions: tuple[Region, ...]
    constants: Mapping[str, Array] = field(default_factory=dict, compare=False)
    remarks: tuple[Remark, ...] = field(default=(), compare=False)
    control: tuple[Step, ...] = ()
    subviews: tuple[Subview, ...] = ()
    barriers: frozenset[str] = field(default=frozenset(), compare=False)
    mutable: frozenset[str] = frozenset()
    is_imperative: bool = False

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.control or (Block(range(len(self.regions))),)

    @property
    def nests(self) -> tuple[Nest, ...]:
        return tuple(nest for region in self.regions for nest in region.nests)

    @cached_property
    def pinned(self) -> frozenset[str]:
        """The buffers that must outlast fusion, read or not: ports, barriers, and the results of checks."""
        checks = {nest.buffer.name for nest in self.nests if nest.is_check}
        return self.signature.storages | self.barriers | checks

    @property
    def tables(self) -> set[str]:
        """The buffers that gathers read and primitives write. They must be in memory, in their own order."""
        gathers = (read for nest in self.nests for read in nest.operands if isinstance(read, Gather))
        results = {nest.buffer.name for nest in self.nests if nest.primitive}
        return {gather.buffer.name for gather in gathers} | results

    @property
    def updated(self) -> set[str]:
        """The destinations and the results of updates. They must exist in memory."""
        updates = (nest for nest in self.nests if nest.update)
        return {buffer.name for nest in updates for buffer in (nest.buffer, nest.destination) if buffer}

    @cached_property
    def _readers(self) -> Mapping[str, Sequence[Nest]]:
        readers: dict[str, list[Nest]] = {}
        for nest in self.nests:
            for name in {read.buffer.name for read in nest.reads}:
                readers.setdefault(name, []).append(nest)
        return readers

    def readers(self, nest: Nest) -> Sequence[Nest]:
        """The nests that read its result, in program order. For use before fusion, while names are unique."""
        return self._readers.get(nest.buffer.name, ())

    @property
    def node_names(self) -> list[list[str]]:
        return [region.node_names for region in self.regions]

    def with_regions(
        self,
        regions: Iterable[Region],
        constants: Mapping[str, Array] | None = None,
        remarks: Iterable[Remark] = (),
    ) -> Program:
        """This program with other regions, more constants and more remarks. Unused constants go."""
        regions = tuple(regions)
        known = {**self.constants, **(constants or {})}
        used = (b.name for region in regions for b in region.buffers if b.space is Space.CONSTANT)
        kept = {name: known[name] for name in used if name in known}
        return replace(self, regions=regions, constants=kept, remarks=(*self.remarks, *remarks))

    def with_nests(
        self,
        nests: Iterable[Nest],
        constants: Mapping[str, Array] | None = None,
        remarks: Iterable[Remark] = (),
    ) -> Program:
        """Like `with_regions`, before fusion: each nest is a region of its own."""
        return self.with_regions((Region((nest,)) for nest in nests), constants, remarks)
