"""Orders each nest's axes for the smallest strides, and a temporary's dimensions as its reader wants them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from doccc.analysis.liveness import Place, live_before, names_used
from doccc.ir.addressing import mean_stride, ravel, stride
from doccc.ir.expr import Buffer, Gather, Load
from doccc.ir.fourier import as_fourier
from doccc.ir.imperative import Body
from doccc.ir.index import Axis, Index, axes_of, upper
from doccc.ir.nests import Nest
from doccc.ir.transform import reindex
from doccc.passes.loops.rewriting import redirected


def in_stride_order(nest: Nest) -> Nest:
    """The store orders the nest's own axes, and its reads order those that it reduces. All go forwards."""
    if _has_fixed_order(nest):
        return nest
    stored = ravel(nest.indices, nest.buffer.shape)
    addresses = [read.address for read in nest.reads if isinstance(read, Load)]
    read = max(addresses, key=lambda address: len(axes_of(address) & set(nest.over)), default=0)
    backwards = [axis for axis in nest.axes if _goes_backwards([stored], axis)]
    backwards += [axis for axis in nest.over if _goes_backwards(addresses, axis)]
    if backwards:
        nest = reindex(nest, {axis: axis.extent - 1 - axis for axis in backwards}, nest.axes, nest.over)
    axes = sorted(nest.axes, key=lambda axis: -mean_stride(stored, axis))
    over = sorted(nest.over, key=lambda axis: -mean_stride(read, axis))
    is_whole = set(nest.indices) == set(nest.axes) and len(nest.indices) == len(nest.axes)
    in_order = sorted(axes, key=nest.indices.index) if is_whole else axes
    return replace(nest, axes=tuple(in_order), over=tuple(over))


def _goes_backwards(addresses: Iterable[Index], axis: Axis) -> bool:
    steps = [stride(address, axis) for address in addresses if axis in axes_of(address)]
    return bool(steps) and all(step is not None and upper(step) < 0 for step in steps)


def _has_fixed_order(nest: Nest) -> bool:
    return bool(nest.update or nest.primitive or as_fourier(nest))


def order_temporaries(body: Body, place: Place) -> Body:
    """Goes backwards, so that the order of the results spreads to all that they are made from."""
    free = _reorderable(body, place)
    for position in reversed(range(len(body))):
        if not isinstance(nest := body[position], Nest):
            continue
        nest = in_stride_order(nest)
        body = (*body[:position], nest, *body[position + 1 :])
        depth = {axis: number for number, axis in enumerate(nest.all_axes)}
        for read in () if nest.combiner else nest.reads:
            if read.buffer.name not in free:
                continue
            free.remove(read.buffer.name)
            depths = [max((depth[axis] for axis in axes_of(index)), default=-1) for index in read.indices]
            order = sorted(range(len(depths)), key=depths.__getitem__)
            mirrored = [any(_goes_backwards([index], axis) for axis in nest.axes) for index in read.indices]
            if order != sorted(order) or any(mirrored):
                body = redirected(body, partial(_rearranged, read.buffer.name, order, mirrored))
    return tuple(in_stride_order(each) if isinstance(each, Nest) else each for each in body)


def _rearranged(
    name: str, order: list[int], mirrored: list[bool], buffer: Buffer, indices: tuple[Index, ...]
) -> tuple[Buffer, tuple[Index, ...]]:
    if buffer.name != name:
        return buffer, indices
    moved = zip(indices, buffer.shape, mirrored, strict=True)
    indices = tuple(size - 1 - index if is_mirrored else index for index, size, is_mirrored in moved)
    return replace(buffer, shape=tuple(buffer.shape[d] for d in order)), tuple(indices[d] for d in order)


def _reorderable(body: Body, place: Place) -> set[str]:
    """The buffers that only this body's own nests know of, and load from in one shape."""
    fixed = set(place.live | live_before(body))
    shapes: defaultdict[str, set[Buffer]] = defaultdict(set)
    for statement in body:
        if not isinstance(statement, Nest) or _has_fixed_order(statement):
            fixed |= names_used((statement,))
            continue
        fixed |= {read.buffer.name for read in statement.reads if isinstance(read, Gather)}
        for access in (statement, *statement.reads):
            shapes[access.buffer.name].add(access.buffer)
    return {name for name, views in shapes.items() if len(views) == 1} - fixed
