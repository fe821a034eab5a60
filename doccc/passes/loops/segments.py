"""Hands a straight run of nests to the passes for pure programs, which fuse it and store it in place again.

Each store gives its buffer a new version: a whole one is a plain nest, and a partial one is an update. A
buffer that the run changes is an input that it writes, as state is. If the storage passes would have to copy
one, the run is cut in two instead. A single store never needs a copy, so a time loop makes none.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace

from doccc.analysis.liveness import fills, has_check, names_read
from doccc.errors import InputError
from doccc.ir.addressing import extents
from doccc.ir.expr import Buffer, Space, update
from doccc.ir.index import Axis, Dim
from doccc.ir.interpreter import fold
from doccc.ir.nests import Nest
from doccc.ir.program import Program, Region, Remark
from doccc.ir.signature import Port, Role, Signature
from doccc.ir.transform import replace_buffers, replace_buffers_in
from doccc.ir.types import Array
from doccc.ir.updates import copy_of, may_read_in_place
from doccc.passes.canonical import canonical_region
from doccc.passes.copies import copied_buffer
from doccc.passes.loops.in_place import through_temporary
from doccc.passes.loops.rewriting import Fresh

Optimizer = Callable[[Program], Program]
"""From a front end's pure nests to canonical regions."""

_SMALL_COPY = 64  # bytes


class Segments:
    """It gathers the constants and the remarks of all the runs."""

    def __init__(self, program: Program, fresh: Fresh) -> None:
        self.constants = dict(program.constants)
        self.remarks: list[Remark] = []
        self.temporaries: set[str] = set()  # that one region fills, for others of its run
        self._fresh = fresh

    def regions(
        self, nests: Sequence[Nest], live: Set[str], dims: Sequence[Dim], run: Optimizer
    ) -> list[Region]:
        """The nests can each run in place. `live` names the buffers that are needed after them."""
        nests = [part for nest in nests for part in _as_stores(nest, self._fresh)]
        if len(nests) == 1 and _looks_overlapping(nests[0]):
            region, copies = canonical_region(Region(tuple(nests)), self._fresh.names)
            self.constants |= {copy.buffer.name: fold(copy, self.constants) for copy in copies}
            return [region]
        cuts = (max(position, 1) for position, nest in enumerate(nests) if _looks_overlapping(nest))
        cut = next(cuts, 0)
        if not cut:
            before = as_pure(nests, live, dims, self.constants, self._fresh)
            after = run(before)
            if after.control:
                raise InputError("a function with loops or stores in place cannot be streamed")
            if len(nests) == 1 or not _adds_copies(nests, after):
                return self._adopted(before, after)
            cut = len(nests) // 2
        first, second = nests[:cut], nests[cut:]
        needed = live | names_read(second) | {nest.buffer.name for nest in second if not fills(nest)}
        return self.regions(first, needed, dims, run) + self.regions(second, live, dims, run)

    def _adopted(self, before: Program, after: Program) -> list[Region]:
        """What the passes have added has a name that is new only within the run."""
        ports = before.signature.storages - {
            port.storage for port in before.signature.outputs if port.replaces
        }
        renamed: dict[str, Buffer] = {}
        for buffer in (buffer for region in after.regions for buffer in region.parameters):
            array = after.constants.get(buffer.name)
            is_old = buffer.name in ports if array is None else array is self.constants.get(buffer.name)
            if not is_old and buffer.name not in renamed:
                renamed[buffer.name] = replace(buffer, name=self._fresh.name("b"))
                if array is not None:
                    self.constants[renamed[buffer.name].name] = array
                elif buffer.name not in after.mutable:
                    self.temporaries.add(renamed[buffer.name].name)
        self.remarks += after.remarks
        return [Region(replace_buffers_in(region.body, renamed)) for region in after.regions]


def _as_stores(nest: Nest, fresh: Fresh) -> list[Nest]:
    """An update cannot reduce, as one does that sums some of a matrix's rows."""
    return through_temporary(nest, fresh) if nest.combiner and not _as_whole(nest) else [nest]


def _adds_copies(nests: Sequence[Nest], after: Program) -> bool:
    def copied_bytes(own: Iterable[Nest]) -> int:
        return sum(
            nest.buffer.most_bytes for nest in own if copied_buffer(nest) and not nest.buffer.is_private
        )

    has_copies = any(remark.origin == "storage" for remark in after.remarks)
    alone = (region.nests[0] for region in after.regions if len(region.nests) == 1)
    return has_copies and copied_bytes(alone) > copied_bytes(nests) + _SMALL_COPY


def _looks_overlapping(nest: Nest) -> bool:
    """Whether it takes the loops around a map to show that it does not overwrite its own operands."""
    own = (read for read in nest.reads if read.buffer.name == nest.buffer.name)
    return not (nest.scatter or nest.combiner) and not all(may_read_in_place(read, nest) for read in own)


def as_pure(
    nests: Sequence[Nest], live: Set[str], dims: Sequence[Dim], constants: Mapping[str, Array], fresh: Fresh
) -> Program:
    versions: dict[str, Buffer] = {}
    inputs: dict[str, Buffer] = {}
    updated: set[str] = set()  # the inputs that a partial store changes
    barriers: set[str] = set()
    pure: list[Nest] = []
    for position, nest in enumerate(nests):
        name, whole = nest.buffer.name, _as_whole(nest)
        needed = (*(read.buffer for read in nest.reads), *(() if whole else (nest.buffer,)))
        inputs |= {b.name: b for b in needed if b.space is Space.GLOBAL and b.name not in versions | inputs}
        if not whole and name not in versions:
            updated.add(name)
        current = replace_buffers(whole or nest, versions)
        if not (whole or nest.scatter):
            current = replace(current, value=update(current.buffer[nest.indices], current.value))
        versions[name] = replace(nest.buffer, name=fresh.name("v"))
        pure.append(replace(current, buffer=versions[name]))
        if whole and _outlives_an_operand(nest, nests[position + 1 :]):
            barriers.add(versions[name].name)

    kept = live | updated | {nest.buffer.name for nest in nests if has_check(nest) and not nest.is_check}
    sources = {nest.buffer.name: nest.sources for nest in nests}
    outputs = []
    for name, last in ((name, last) for name, last in versions.items() if name in kept):
        storage, replaces = (fresh.name("next"), name) if name in inputs else (name, "")
        outputs.append(Port(name, last.shape, last.dtype, storage, replaces=replaces))
        pure.append(copy_of(last, storage, sources[name]))
    roles = {port.replaces: Role.WRITTEN for port in outputs}
    ports = (Port(name, b.shape, b.dtype, name, roles.get(name, Role.READ)) for name, b in inputs.items())
    empty = Program(Signature(tuple(dims), tuple(ports), tuple(outputs)), (), barriers=frozenset(barriers))
    return empty.with_nests(pure, constants)


def _as_whole(nest: Nest) -> Nest | None:
    """The nest with an axis for each dimension of its buffer, if it stores at just those."""
    if not fills(nest):
        return None
    pairs = enumerate(zip(nest.indices, nest.buffer.shape, strict=True))
    axes = tuple(Axis(f"unit{n}", 1) if (index, size) == (0, 1) else index for n, (index, size) in pairs)
    own = tuple(axis for axis in axes if isinstance(axis, Axis))
    is_whole = len(set(own)) == len(axes) and extents(own) == nest.buffer.shape and set(nest.axes) <= set(own)
    return replace(nest, axes=own, indices=own) if is_whole else None


def _outlives_an_operand(nest: Nest, later: Sequence[Nest]) -> bool:
    """Whether its result is read after an operand has changed, so that it must not be computed later."""
    operands = names_read([nest]) - {nest.buffer.name}
    changes = (position for position, other in enumerate(later) if other.buffer.name in operands)
    return nest.buffer.name in names_read(later[next(changes, len(later)) :])
