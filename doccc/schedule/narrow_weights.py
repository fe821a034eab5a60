"""Stores the weights of a product of bytes two to a byte, where they take no more than 16 levels.

This comes after packing, so the codes lie in the order that the kernel reads, whatever its recipe. The kernel
finds the very same bytes in a buffer that is filled just before it reads them. That is a panel in a step's
own scratch, or else the whole layer in the workspace, which a kernel of its own fills.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

from doccc.ir.addressing import guard_of, is_multiple
from doccc.ir.expr import Buffer, Expr, Gather, Load, Space, apply, cast, holds, load, where
from doccc.ir.index import Axis, Index, bounds, substitute, upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Loop, Program, Region, Stmt, Tile, tiles_in
from doccc.ir.quantized import holds_codes
from doccc.ir.transform import Names, define, map_nests, replace_buffers_in
from doccc.ir.traversal import replace_nodes
from doccc.ir.types import DType
from doccc.schedule.architecture import Architecture
from doccc.schedule.bucket_defaults import within_bucket
from doccc.schedule.delegation import delegated
from doccc.schedule.plan import Plan, Variant
from doccc.schedule.scheduler import with_own_buffers

_FEWEST_WEIGHTS = 1 << 14  # Fewer would save about what the code to widen them takes.
_LEVELS = 16
_LONGEST_RUN = 1024  # where no panel decides it, so that neighbouring threads take a byte's two halves
_MOST_REPEATS = 4  # of widening each panel in scratch, which cost about one pass through the workspace


def narrow_weights(plan: Plan, arch: Architecture[Any]) -> Plan:
    """Takes a plan whose constants are packed. If it gives another, that one has more constants to pack."""
    narrower = _Narrower(plan.program, arch)
    pairs = [narrower.region(*pair) for pair in zip(plan.program.regions, plan.variants, strict=True)]
    regions = tuple(region for region, _ in pairs)
    if regions == plan.program.regions:
        return plan
    program = replace(plan.program, regions=regions)
    return replace(plan, program=program, variants=tuple(variants for _, variants in pairs))


@dataclass(frozen=True)
class _Halves:
    """`weights` counted from `lowest`. The first half of each `run` shares its bytes with the second."""

    weights: Buffer
    lowest: int
    run: int

    @property
    def packing(self) -> Nest:
        flat = replace(self.weights, shape=(self.weights.size,))
        number, byte = Axis("number", flat.size // self.run), Axis("byte", self.run // 2)
        low, high = (
            cast(flat[number * self.run + half + byte] - self.lowest, DType.U8) for half in (0, byte.extent)
        )
        return define("halves", (number, byte), apply(Op.OR, low, apply(Op.SHL, high, 4)), Space.CONSTANT)

    def at(self, number: Index, half: Index, byte: Index) -> Expr:
        both = self.packing.buffer[number, byte]
        code = where(holds(guard_of([half - 1])), apply(Op.SHR, both, 4), apply(Op.AND, both, _LEVELS - 1))
        return cast(code, self.weights.dtype.value_type) + self.lowest


class _Panel(NamedTuple):
    """The weights that one turn of a kernel's loops reads."""

    start: Index
    length: int


class _Narrower:
    def __init__(self, program: Program, arch: Architecture[Any]) -> None:
        self._constants, self._arch, self._names = program.constants, arch, Names(program)
        reads = (read for nest in program.nests for read in nest.reads)
        self._tables = {read.buffer.name for read in reads if isinstance(read, Gather)}

    def region(self, region: Region, variants: Sequence[Variant]) -> tuple[Region, tuple[Variant, ...]]:
        statements = iter(region.body)
        bodies = [self._narrowed(Region(tuple(islice(statements, each.loops))), each) for each in variants]
        counts = (sum(isinstance(statement, Loop) for statement in body) for body in bodies)
        changed = (replace(each, loops=count) for each, count in zip(variants, counts, strict=True))
        return Region(sum(bodies, ())), tuple(changed)

    def _narrowed(self, kernels: Region, variant: Variant) -> tuple[Stmt, ...]:
        halves = None if variant.schedule.keeps_weights_packed else self._halves(kernels)
        if halves is None:
            return kernels.body
        panel = _panel(kernels, halves.weights) if self._arch.widens_in_steps else None
        if panel:  # also in the workspace, so that the variants for few rows and for many share one copy
            halves = replace(halves, run=panel.length)
        if panel and _is_seldom_read(within_bucket(kernels, variant.sizes), halves):
            body = tuple(_in_scratch(kernels.body, halves, panel.start))
        else:
            body = _in_workspace(kernels.body, halves, self._arch, variant.schedule.max_registers)
        own = {buffer.name: buffer for buffer in kernels.buffers}
        return with_own_buffers(Region((halves.packing, *body)), own, self._names)

    def _halves(self, kernels: Region) -> _Halves | None:
        """The weights of a product of bytes, if they fit. Those that a gather shares are left to it."""
        weights = max(filter(holds_codes, kernels.buffers), key=lambda each: upper(each.size), default=None)
        if not weights or weights.name in self._tables or not any(map(_sums_bytes, tiles_in(kernels.body))):
            return None
        values = self._constants[weights.name]
        lowest, run = int(values.min()), math.gcd(values.size, _LONGEST_RUN)
        fits = run > 1 and int(values.max()) - lowest < _LEVELS
        return _Halves(weights, lowest, run) if fits and values.size >= _FEWEST_WEIGHTS else None


def _sums_bytes(tile: Tile) -> bool:
    return isinstance(tile.instruction, MatrixInstruction) and tile.instruction.accumulator is DType.I32


def _in_workspace(
    body: Sequence[Stmt], halves: _Halves, arch: Architecture[Any], max_registers: int
) -> tuple[Stmt, ...]:
    number, byte = halves.packing.axes
    axes = (number, Axis("half", 2), byte)
    widening = define("widened", axes, halves.at(*axes), Space.GLOBAL, halves.weights.dtype)
    kernel = delegated([Region((widening,))], arch.recipes, arch.chip, max_registers)
    return *kernel, *replace_buffers_in(body, {halves.weights.name: widening.buffer})


def _in_scratch(body: Sequence[Stmt], halves: _Halves, start: Index) -> Iterator[Stmt]:
    """Widens the run at `start` before the first statement that reads it."""
    weights, (_, byte) = halves.weights, halves.packing.axes
    panel = Buffer("widened", (halves.run,), weights.dtype, Space.LOCAL)

    def from_panel(nest: Nest) -> Nest:
        reads = _loads(nest, weights)
        moved: dict[Expr, Expr] = {read: load(panel, [read.address - start], read.guard) for read in reads}
        return replace(nest, value=replace_nodes(nest.value, moved))

    first = _first_reader(body, weights)
    for statement in body:
        if statement is first:
            for half in range(2):
                place, value = (half * byte.extent + byte,), halves.at(start // halves.run, half, byte)
                yield Nest((byte,), panel, place, value, guard=guard_of([weights.size - 1 - start]))
        if isinstance(statement, Loop):
            yield replace(statement, body=tuple(_in_scratch(statement.body, halves, start)))
        else:
            yield from map_nests([statement], from_panel)


def _panel(kernels: Region, weights: Buffer) -> _Panel | None:
    """None unless the panels are equal runs of the weights."""
    reads = [(nest, read) for nest in kernels.nests for read in _loads(nest, weights)]
    starts = [substitute(read.address, dict.fromkeys(nest.all_axes, 0)) for nest, read in reads]
    start = min(starts, key=lambda each: bounds(each)[0])
    run = 1 + max(upper(read.address - start) for _, read in reads)
    is_whole = run % 2 == 0 and weights.size % run == 0 and is_multiple(start, run)
    return _Panel(start, run) if is_whole and all(isinstance(each - start, int) for each in starts) else None


def _is_seldom_read(kernels: Region, halves: _Halves) -> bool:
    read = _panels_read(kernels.body, halves.weights) * halves.run
    return read <= _MOST_REPEATS * upper(halves.weights.size)


def _panels_read(body: Sequence[Stmt], weights: Buffer) -> int:
    loops = (statement for statement in body if isinstance(statement, Loop))
    inside = sum(upper(loop.axis.extent) * _panels_read(loop.body, weights) for loop in loops)
    return inside + (_first_reader(body, weights) is not None)


def _first_reader(body: Sequence[Stmt], weights: Buffer) -> Stmt | None:
    """Among the statements that are no loops."""
    plain = (statement for statement in body if not isinstance(statement, Loop))
    return next(
        (each for each in plain if _loads(each.nest if isinstance(each, Tile) else each, weights)), None
    )


def _loads(nest: Nest, buffer: Buffer) -> list[Load]:
    return [read for read in nest.reads if isinstance(read, Load) and read.buffer.name == buffer.name]
