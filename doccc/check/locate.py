"""Finds the first region of a library that is wrong.

The model is taken through the passes again, with the options that the library records. Each of those regions
is interpreted on what the library's own kernels left in memory, and compared with what the next one writes.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from doccc.ir.accuracy import error_of
from doccc.ir.control import Block
from doccc.ir.index import Atom
from doccc.ir.interpreter import Machine
from doccc.ir.nests import Source
from doccc.ir.program import Program, Region
from doccc.ir.types import Array
from doccc.passes.canonical import region_hash

_FORGIVEN_STEPS = 0.64  # the root mean square by which codes may differ, at any tolerance

Peek = Callable[[int, int, Array], Array]
"""Runs the library to the end of a region, and gives its nth output, which is like the given array."""


@dataclass(frozen=True)
class Finding:
    region: int | None
    sources: Sequence[Source]
    reason: str


def first_wrong_region(
    program: Program,
    hashes: Sequence[str],
    peek: Peek,
    inputs: Sequence[Array],
    dims: Mapping[str, int],
    tolerance: float,
    has_codes: bool,
    unstored: Container[int],
) -> Finding | None:
    """`program` is the model's canonical one, and `hashes` are those of the library's regions.

    The results of the regions in `unstored` never reach memory, so a fault in one shows in its reader.
    """
    machine = machine_for(program, inputs, dims)
    subviews = {subview.buffer.name for subview in program.subviews}  # what a loop carries has no fixed place
    for position, region in straight_regions(program):
        if region_hash(region) not in hashes[position : position + 1]:
            reason = (
                "it is not what this model compiles to: another model, or another doccc, built the library"
            )
            return Finding(position, region.sources, reason)
        before = {b.name: machine.view(b).copy() for b in region.outputs if b.name in program.mutable}
        machine.execute(region.body)
        machine.forget(buffer for buffer in region.buffers if buffer.is_private)
        for number, buffer in enumerate(region.outputs):
            if buffer.name in subviews or position in unstored:
                continue
            wanted = machine.view(buffer)
            actual = machine.memory[buffer.name] = peek(position, number, wanted)
            if buffer.name in before:  # Its other elements may have no value yet.
                is_new = _bits(wanted) != _bits(before[buffer.name])
                actual, wanted = actual[is_new], wanted[is_new]
            if (error := _error(actual, wanted, tolerance, has_codes)) > tolerance:
                reason = f"on the same inputs, its kernel and the model's arithmetic differ by {error:.1e}"
                return Finding(position, region.sources, reason)
    return None


def _bits(array: Array) -> Array:
    return array.view(f"u{array.itemsize}")


def first_misread_node(
    imported: Program,
    values: Mapping[str, Sequence[Array]],
    inputs: Sequence[Array],
    dims: Mapping[str, int],
    tolerance: float,
    has_codes: bool,
) -> Source | None:
    """The first node of which a result in the framework is none of those that the front end computes for it.

    Each node goes on from the framework's values, since a code that rounds the other way would spread.
    """
    machine = machine_for(imported, inputs, dims)
    regions = [region for _, region in straight_regions(imported)]
    unfinished = {region.source for region in imported.regions[len(regions) :]}
    for source, own in groupby(regions, key=_source_of):
        results: list[Array] = []
        for region in own:
            machine.execute(region.body)
            results += map(machine.view, region.outputs)
        for wanted in values.get(source.name, ()) if source and source not in unfinished else ():
            alike = [y for y in reversed(results) if (y.shape, y.dtype) == (wanted.shape, wanted.dtype)]
            right = next((y for y in alike if _error(y, wanted, tolerance, has_codes) <= tolerance), None)
            if right is not None:
                right[...] = wanted
            elif alike:
                return source
    return None


def _source_of(region: Region) -> Source | None:
    return region.source


def _error(actual: Array, wanted: Array, tolerance: float, has_codes: bool) -> float:
    if has_codes and wanted.dtype.kind in "iu" and wanted.itemsize <= 2:
        return error_of(actual.astype(float), wanted.astype(float), least_size=_FORGIVEN_STEPS / tolerance)
    return error_of(actual, wanted)


def straight_regions(program: Program) -> Iterator[tuple[int, Region]]:
    """The regions before the first loop or branch."""
    first = program.steps[0]
    return ((n, program.regions[n]) for n in (first.regions if isinstance(first, Block) else ()))


def machine_for(program: Program, inputs: Sequence[Array], dims: Mapping[str, int]) -> Machine:
    signature = program.signature
    given = {port.storage: array for port, array in zip(signature.inputs, inputs, strict=True)}
    values: dict[Atom, int] = {dim: dims[dim.name] for dim in signature.dims}
    return Machine({**program.constants, **given}, values, program.subviews)
