"""Runs regions one chunk at a time, under a host loop whose counter their kernels take as a dimension.

Neighbours share a loop as long as each chunk reads only what the same chunk wrote. A buffer that no other
region uses then shrinks to one chunk.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from doccc.ir.addressing import atoms_of
from doccc.ir.control import Block, Branch, Repeat, Step, Stream
from doccc.ir.expr import Buffer, Gather, Load
from doccc.ir.index import (
    Atom,
    Axis,
    Dim,
    Index,
    axes_of,
    ceil_div,
    is_nonnegative,
    maximum,
    minimum,
    product,
    substitute,
    upper,
)
from doccc.ir.nests import Nest
from doccc.ir.program import Program, Region, Remark
from doccc.ir.transform import map_accesses, restate
from doccc.passes.blocks import crossing_buffers
from doccc.passes.stream_directives import Cut


@dataclass(frozen=True)
class _Slab:
    """Chunk n keeps to the n-th run of `width` positions along one dimension of a buffer."""

    dimension: int
    width: Index


@dataclass
class _Loop:
    """`written` has None for a buffer that the chunks do not fill slab by slab."""

    counter: Dim
    count: Index
    positions: range
    written: dict[str, _Slab | None] = field(default_factory=dict)


def form_stream_loops(program: Program, cuts: Sequence[Cut | None]) -> Program:
    builder = _Builder(program, cuts)
    control = builder.steps(program.steps, is_outermost=True)
    if not builder.loops:
        return program
    counters = tuple(loop.counter for loop in builder.loops)
    signature = replace(program.signature, inner_dims=program.signature.inner_dims + counters)
    program = replace(program, signature=signature, control=control, regions=tuple(builder.regions))
    crossing, regions = crossing_buffers(program), builder.regions
    for loop in builder.loops:
        own = {name: slab for name, slab in loop.written.items() if slab and name not in crossing}
        for position in loop.positions:
            regions[position] = _shrunk(regions[position], own, loop.counter)
    return program.with_regions(regions, remarks=builder.remarks)


class _Builder:
    def __init__(self, program: Program, cuts: Sequence[Cut | None]) -> None:
        self.regions = list(program.regions)
        self.loops: list[_Loop] = []
        self.remarks: list[Remark] = []
        self._program, self._cuts = program, cuts
        taken = {dim.name for dim in program.signature.all_dims}
        self._names = (name for n in itertools.count() if (name := f"chunk{n}") not in taken)

    def steps(self, steps: Iterable[Step], is_outermost: bool = False) -> tuple[Step, ...]:
        result: list[Step] = []
        for step in steps:
            if isinstance(step, Block):
                result += self._block(step, is_outermost)
            elif isinstance(step, Repeat):
                result.append(replace(step, body=self.steps(step.body)))
            elif isinstance(step, Branch):
                result.append(Branch(step.condition, self.steps(step.then), self.steps(step.otherwise)))
            else:
                result.append(step)
        return tuple(result)

    def _block(self, block: Block, is_outermost: bool) -> Iterator[Step]:
        for is_cut, run in itertools.groupby(block.regions, lambda position: bool(self._cuts[position])):
            positions = list(run)
            if not is_cut:
                yield Block(range(positions[0], positions[-1] + 1))
                continue
            first = len(self.loops)
            for position in positions:
                self._add(position, self.loops[-1] if position != positions[0] else None)
            for loop in self.loops[first:]:
                parts = tuple(self._parts(loop)) if is_outermost else ()
                yield Stream(loop.counter, loop.count, (Block(loop.positions),), parts=parts)

    def _add(self, position: int, loop: _Loop | None) -> None:
        """Puts a region into `loop`, which ends just before it, or else into a new one."""
        region, cut = self.regions[position], self._cuts[position]
        assert cut
        count = ceil_div(cut.axis.extent, cut.size)
        message = f"runs in up to {upper(count)} chunks of {cut.size}"
        if loop and (reason := _obstacle(loop, _chunked(region, cut, loop.counter), count)):
            loop, message = None, f"{message}, in a new stream loop: {reason}"
        elif loop:
            message += ", in the stream loop of the region before it"
        if loop is None:
            loop = _Loop(Dim(next(self._names), 0, upper(count) - 1), count, range(position, position))
            self.loops.append(loop)
        loop.positions = range(loop.positions.start, position + 1)
        region = self.regions[position] = _chunked(region, cut, loop.counter)
        stores = (nest for nest in region.nests if not nest.buffer.is_private)
        loop.written |= {nest.buffer.name: _slab_of(nest, loop.counter) for nest in stores}
        source = next((nest.source for nest in region.nests if nest.source), None)
        self.remarks.append(Remark("passed", "schedule", message, source))

    def _parts(self, loop: _Loop) -> Iterator[tuple[str, Index]]:
        """The inputs that nothing has read before, and that the chunks read in consecutive parts."""
        earlier = {b.name for region in self.regions[: loop.positions.start] for b in region.buffers}
        earlier |= {subview.base.name for subview in self._program.subviews}
        earlier |= self._program.mutable
        reads = [read for n in loop.positions for nest in self.regions[n].nests for read in nest.reads]
        for port in (port for port in self._program.signature.inputs if port.storage not in earlier):
            own = [read for read in reads if read.buffer.name == port.storage]
            slabs = {
                _slab_of(read, loop.counter) if read.buffer.shape == port.shape else None for read in own
            }
            if len(slabs) == 1 and (slab := slabs.pop()) and product(port.shape[: slab.dimension]) == 1:
                length, *inner = port.shape[slab.dimension :]
                if ceil_div(length, slab.width) == loop.count:
                    yield port.storage, slab.width * product(inner)


def _chunked(region: Region, cut: Cut, counter: Dim) -> Region:
    start, extent = counter * cut.size, cut.axis.extent
    is_even = extent % cut.size == 0
    inner = Axis(cut.axis.name, cut.size if is_even else maximum(minimum(cut.size, extent - start), 1))
    axes = dict.fromkeys(axis for nest in region.nests for axis in nest.all_axes)
    order = [inner if axis is cut.axis else axis for axis in axes]
    return Region(tuple(restate(nest, {cut.axis: start + inner}, order) for nest in region.nests))


def _obstacle(loop: _Loop, region: Region, count: Index) -> str | None:
    if count != loop.count:
        return "the region before it has another number of chunks"
    for read in (read for nest in region.nests for read in nest.reads if read.buffer.name in loop.written):
        slab = loop.written[read.buffer.name]
        if slab is None or not _keeps_to(read, slab, loop.counter):
            return "each of its chunks needs the results of other chunks"
    return None


def _slab_of(access: Nest | Load | Gather, counter: Dim) -> _Slab | None:
    def at(chunk: int, index: Index) -> Index:
        values: dict[Atom, Index] = {counter: chunk}
        return substitute(index, values)

    slabs = (_Slab(dimension, at(1, index) - at(0, index)) for dimension, index in enumerate(access.indices))
    return next(
        (slab for slab in slabs if not axes_of(slab.width) and _keeps_to(access, slab, counter)), None
    )


def _keeps_to(access: Nest | Load | Gather, slab: _Slab, counter: Dim) -> bool:
    if isinstance(access, Gather) and access.dimension == slab.dimension:
        return False
    inside = access.indices[slab.dimension] - counter * slab.width
    # A short last chunk keeps to whatever a whole one does.
    whole = {a: Axis(a.name, upper(a.extent)) for a in axes_of(inside) if counter in atoms_of(a.extent)}
    inside = substitute(inside, whole)
    return is_nonnegative(inside) and is_nonnegative(slab.width - 1 - inside)


def _shrunk(region: Region, slabs: dict[str, _Slab], counter: Dim) -> Region:
    def shrink(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        shape, moved = list(buffer.shape), list(indices)
        if slab := slabs.get(buffer.name):
            shape[slab.dimension] = slab.width
            moved[slab.dimension] -= counter * slab.width
        return replace(buffer, shape=tuple(shape)), tuple(moved)

    return Region(tuple(map_accesses(nest, shrink) for nest in region.nests))
