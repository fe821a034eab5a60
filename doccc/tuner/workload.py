"""A workload is a region as the tuner knows it: read from text, in canonical form, with names of its own."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from doccc.errors import CompileError, InputError
from doccc.ir.addressing import atoms_of, extents, volume
from doccc.ir.buckets import ShapeBucket
from doccc.ir.expr import Space
from doccc.ir.index import Dim, bounds, upper
from doccc.ir.nests import Nest
from doccc.ir.parser import parse
from doccc.ir.program import Program, Region
from doccc.ir.signature import Port, Signature
from doccc.ir.transform import Names, anonymous, indices_of, may_fault
from doccc.ir.verifier import verify
from doccc.passes.canonical import canonical_region
from doccc.tuner.messages import Part
from doccc.tuner.request import nameless_text

_LARGEST_DIM = 1 << 27
_LARGEST_INDEX = 1 << 48  # far from where 64-bit arithmetic would wrap, and mislead the verifier


@dataclass(frozen=True)
class Workload:
    """`origins` has, for each buffer, its position in the text that was read. A constant has none."""

    text: str
    region: Region
    signature: Signature
    origins: tuple[int | None, ...]

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:16]

    @cached_property
    def refusal(self) -> str | None:
        """Why the region must not be built and run on made-up data, if there is a reason."""
        dims, region = self.signature.all_dims, self.region
        if region.recurrence:
            return "it is a recurrence, whose first state other regions must store"
        if region.loops:
            return "it holds the user's own loops, which keep their default schedule"
        if region.rows:
            return f"it is a {region.kind.value}, which keeps its default schedule"
        if any(map(may_fault, region.nests)):
            return "it gathers, or divides integers, which made-up data would turn into faults"
        if not all(nest.buffer.is_private or _fills_buffer(nest) for nest in region.nests):
            return "it updates a buffer in place, so its result is not its own"
        if any(dim.high > _LARGEST_DIM for dim in dims) or _largest_index(region) > _LARGEST_INDEX:
            return "it has a range or an index that is too large to run"
        inputs = (buffer for buffer in region.inputs if buffer.space is Space.GLOBAL)
        ports = tuple(Port(buffer.name, buffer.shape, buffer.dtype, buffer.name) for buffer in inputs)
        constants = {buffer.name: np.empty(0) for buffer in region.inputs if buffer.space is Space.CONSTANT}
        try:
            verify(
                Program(Signature(dims, ports, ()), (region,), constants), exact_at=points_of(self.signature)
            )
        except CompileError as error:
            return str(error)
        return None


def _fills_buffer(nest: Nest) -> bool:
    is_read = any(read.buffer.name == nest.buffer.name for read in nest.reads)
    return not is_read and upper(volume(nest.axes)) >= upper(nest.buffer.size)


def _largest_index(region: Region) -> int:
    indices = [index for nest in region.nests for index in (*indices_of(nest), *extents(nest.all_axes))]
    parts = (operand for atom in atoms_of(*indices) for operand in atom.operands)
    return max((abs(end) for part in (*indices, *parts) for end in bounds(part)), default=0)


def points_of(signature: Signature) -> list[dict[Dim, int]]:
    """The sizes at which regions are run: all the smallest that are not zero, the middle, and the largest.

    A dimension that the program sets may be a loop's counter, so it stays one below the loop's length.
    """

    def sizes(dim: Dim) -> tuple[int, ...]:
        shift = int(dim in signature.inner_dims)
        least, most = min(max(dim.low + shift, 1), dim.high + shift), dim.high + shift
        return least - shift, math.isqrt(least * most) - shift, dim.high

    dims = signature.all_dims
    return [{dim: sizes(dim)[point] for dim in dims} for point in range(3 if dims else 1)]


def part_of(sizes: ShapeBucket, dims: Sequence[Dim]) -> Part:
    return tuple((tuple(map(dims.index, measure)), low, high) for measure, low, high in sizes)


def sizes_of(part: Part, dims: Sequence[Dim]) -> ShapeBucket:
    return tuple((tuple(dims[n] for n in positions), low, high) for positions, low, high in part)


@lru_cache(maxsize=4096)
def read_region(text: str) -> Program:
    """Raises InputError unless the text holds dimensions, and one region that has not been scheduled."""
    program = parse(text)
    if len(program.regions) != 1 or program.control or program.subviews or program.signature.storages:
        raise InputError("a region's text must hold only its dimensions, its buffers and the region")
    (region,) = program.regions
    if not (
        region.recurrence or region.loops or all(isinstance(statement, Nest) for statement in region.body)
    ):
        raise InputError("a region must not have been scheduled")
    is_idle = not (region.outputs or region.loops)  # Loops may hold only checks.
    if is_idle or any(buffer.space is not Space.GLOBAL for buffer in region.outputs):
        raise InputError("a region must write to memory, and not to a constant")
    if any(buffer.space is Space.SHARED for buffer in region.buffers):
        raise InputError("a region must not use shared memory")
    return program


@lru_cache(maxsize=4096)
def workload_of(text: str) -> Workload:
    program = read_region(text)
    signature, given = program.signature, program.regions[0]
    canonical = given if given.recurrence or given.loops else canonical_region(given, Names(program))[0]
    body, originals = anonymous(canonical.body)
    outside = [buffer.name for buffer in given.parameters]
    origins = tuple(outside.index(b.name) if b.space is Space.GLOBAL else None for b in originals.values())
    own_text = nameless_text(Region(body), signature.all_dims, signature.inner_dims)
    own = read_region(own_text)
    return Workload(own_text, own.regions[0], own.signature, origins)
