"""The least that a canonical region must compute and move, as formulas over the named dimensions.

A schedule may do more: it pads tiles and reads operands again. Winograd's recipe multiplies less.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from doccc.codegen.formulas import formula_of
from doccc.ir.addressing import atoms_of, dims_in, volume
from doccc.ir.control import Block, Branch, Repeat, Step, Stream, streams_in
from doccc.ir.expr import Apply, Buffer, Expr, Space
from doccc.ir.fourier import as_fourier
from doccc.ir.index import Atom, Dim, Index, maximum, minimum, substitute, total
from doccc.ir.kinds import Kind
from doccc.ir.loops import usual_points
from doccc.ir.nests import Nest
from doccc.ir.operations import ROUNDINGS, Op
from doccc.ir.program import Program, Region
from doccc.ir.traversal import axes_in, dependence, postorder
from doccc.ir.types import DType
from doccc.runtime.formulas import Formula

_MOVES = (Op.CAST, Op.WHERE, *ROUNDINGS.values())


def operations(region: Region, dims: Sequence[Dim]) -> Formula:
    """Floating-point operations and products of bytes, each function counting as one.

    Each counts once for each point of the axes that it depends on, so a map inside a contraction's operand
    is not multiplied by the other operand's size.
    """
    if region.loops:
        return _sum(
            _formula(points * _arithmetic_in(nest), dims) for nest, points in usual_points(region.body, {})
        )
    counts: list[Index] = []
    around = (region.recurrence.row, region.recurrence.time) if region.recurrence else ()
    if transform := region.fourier:  # by convention 5 n log2 n, and half of that for a real signal
        is_real = transform.has_real_samples or transform.is_one_sided
        each = (2.5 if is_real else 5) * transform.length * math.log2(transform.length)
        counts.append(volume(transform.rows) * round(each))
    for nest in (nest for nest in region.nests if not as_fourier(nest)):
        for node, axes in dependence(nest.value).items():
            if isinstance(node, Apply) and node.dtype.is_float and node.op not in _MOVES:
                counts.append(volume({*around, *axes}))
        if nest.multiplies_bytes:
            counts.append(2 * volume(nest.all_axes))
        elif (nest.combiner or nest.primitive) and nest.value.dtype.is_float:
            counts.append(volume((*around, *nest.all_axes)))
    return _sum(_formula(count, dims) for count in counts)


def _arithmetic_in(nest: Nest) -> int:
    applied = (node for node in postorder(nest.value) if isinstance(node, Apply) and node.op not in _MOVES)
    return sum(node.dtype.is_float for node in applied) + bool(nest.combiner and nest.value.dtype.is_float)


def traffic(region: Region, kind: Kind, dims: Sequence[Dim]) -> Formula:
    """Bytes: what is read of each input, once, and each output. Weights count as they are packed."""
    if region.loops:
        return _sum(_formula(buffer.size * buffer.dtype.size, dims) for buffer in region.parameters)
    reads: defaultdict[str, dict[Expr, Formula]] = defaultdict(dict)
    sizes = {buffer.name: buffer.dtype.size for buffer in region.inputs}
    for nest in region.nests:
        for read in (read for read in nest.reads if read.buffer.name in sizes):
            reads[read.buffer.name][read] = _formula(
                read.buffer.size if nest.primitive else volume(axes_in(read)), dims
            )
            if read.buffer.space is Space.CONSTANT and nest.multiply and kind is Kind.CONTRACTION:
                sizes[read.buffer.name] = min(read.buffer.dtype.size, nest.multiply.size)
    loads = (
        ["*", sizes[buffer.name], ["min", _sum(reads[buffer.name].values()), _formula(buffer.size, dims)]]
        for buffer in region.inputs
    )
    stores = (_formula(_stored(region, buffer) * buffer.dtype.size, dims) for buffer in region.outputs)
    return _sum((*loads, *stores))


def _stored(region: Region, output: Buffer) -> Index:
    """An update stores only some of its buffer's elements."""
    points = total(volume(nest.axes) for nest in region.nests if nest.buffer.name == output.name)
    return output.size if region.recurrence else minimum(points, output.size)


def over_chunks(
    measure: Callable[[Sequence[Dim]], Formula], dims: Sequence[Dim], loop: Stream | None
) -> Formula:
    """What `measure` gives for a region, summed over the chunks of its stream loop if it has one."""
    if loop is None:
        return measure(dims)
    name, each = loop.counter.name, measure((*dims, loop.counter))

    def at(chunk: Formula, formula: Formula) -> Formula:
        if isinstance(formula, list):
            return [formula[0], *(at(chunk, operand) for operand in formula[1:])]
        return chunk if formula == name else formula

    count = _formula(loop.count, dims)
    before_last: Formula = ["max", ["+", count, -1], 0]  # those chunks are all alike
    return ["+", ["*", before_last, at(0, each)], ["*", ["min", count, 1], at(before_last, each)]]


def runs(program: Program) -> list[Formula | None]:
    """How often a call runs each region. None where the data decide that, or the region's size.

    All the chunks of a stream loop make one run.
    """
    chunks = {loop.counter for loop in streams_in(program.steps).values()}
    found = set(program.signature.inner_dims) - chunks

    def counts(steps: Iterable[Step], count: Index | None) -> Iterator[Index | None]:
        for step in steps:
            if isinstance(step, Block):
                sizes = (_size(program.regions[n]) for n in step.regions)
                yield from (count if found.isdisjoint(atoms_of(size)) else None for size in sizes)
            elif isinstance(step, Branch):
                yield from counts(step.then + step.otherwise, None)
            elif isinstance(step, Stream):
                yield from counts(step.body, count)
            elif isinstance(step, Repeat):
                is_known = not (step.condition or program.signature.is_found(step.count))
                yield from counts(step.body, count * step.count if is_known and count else None)

    return [None if count is None else formula_of(count) for count in counts(program.steps, 1)]


def _size(region: Region) -> Index:
    if region.loops:
        return total(points for _, points in usual_points(region.body, {}))
    return volume(region.nests[0].all_axes)


def arithmetic(region: Region, kind: Kind) -> DType:
    """The type whose peak bounds the region. Only contractions have instructions for narrow factors."""
    anchor = region.nests[0]
    if anchor.multiply and kind in (Kind.CONTRACTION, Kind.ATTENTION):
        return anchor.multiply
    if anchor.multiplies_bytes and kind is Kind.CONTRACTION:
        return DType.I8
    return DType.F64 if anchor.value.dtype is DType.F64 else DType.F32


def _sum(terms: Iterable[Formula]) -> Formula:
    terms = list(terms)
    known = sum(term for term in terms if isinstance(term, int))
    others = [term for term in terms if not isinstance(term, int)]
    return ["+", known, *others] if others else known


def _formula(index: Index, dims: Sequence[Dim]) -> Formula:
    """A dimension other than the caller's `dims` is set by the data, and counts at its largest.

    A count that falls as a loop's counter rises can be negative there, where the loop has already ended.
    """
    inner: dict[Atom, Index] = {dim: dim.high for dim in dims_in(index) if dim not in dims}
    return formula_of(maximum(substitute(index, inner), 0) if inner else index)
