"""Building and inspecting updates: nests whose result is another buffer, but for the points they store."""

from collections.abc import Iterable
from dataclasses import replace

from doccc.ir.addressing import extents, ravel, stride, within
from doccc.ir.expr import Buffer, Const, Gather, Load, Update, holds, where
from doccc.ir.index import Axis, Index, axes_of, is_nonnegative, substitute
from doccc.ir.nests import Nest, Source
from doccc.ir.transform import axes_for, guarded, may_fault
from doccc.ir.traversal import accesses, postorder, substitute_axes, with_operands


def updating(name: str, axes: Iterable[Axis], update: Update, sources: tuple[Source, ...] = ()) -> Nest:
    """The nest that gives the buffer `name` the contents of the update's destination, once updated."""
    assert update.old, "the first part of a buffer has no destination to say where it lies"
    buffer = Buffer(name, update.old.buffer.shape, update.old.buffer.dtype)
    return Nest(tuple(axes), buffer, update.old.indices, update, sources=sources)


def with_destination(nest: Nest, destination: Buffer) -> Nest:
    """The same update of another buffer, whose shape is that of the result."""
    update = nest.update
    assert update
    old = destination[nest.indices]
    if isinstance(at := update.old, Gather):
        old = Gather(destination, nest.indices, at.dimension, at.step, at.limit, at.position)
    return replace(nest, value=with_operands(update, (update.new, update.mask, old)))


def copy_of(source: Buffer, name: str, sources: tuple[Source, ...] = ()) -> Nest:
    axes = axes_for(source.shape)
    return Nest(axes, Buffer(name, source.shape, source.dtype), axes, source[axes], sources=sources)


def colliding_axes(scatter: Nest) -> tuple[Axis, ...]:
    """The axes along which only the positions tell a scatter's points apart."""
    return tuple(axis for axis in scatter.axes if axis not in axes_of(*scatter.indices))


def as_select(nest: Nest) -> Nest | None:
    """The update of a strided box as a map, which chooses between the new and the old at each element."""
    update = nest.update
    if not (update and isinstance(update.old, Load)) or may_fault(nest):
        return None
    elements = axes_for(nest.buffer.shape, "e")
    mapping: dict[Axis, Index] = {}
    inside: list[Index] = []
    for element, index in zip(elements, nest.indices, strict=True):
        if not axes_of(index):
            inside += [element - index, index - element]
            continue
        axis, *others = axes_of(index)
        step = stride(index, axis)
        if others or axis in mapping or not isinstance(step, int) or step < 1:
            return None
        offset = element - substitute(index, {axis: 0})
        mapping[axis] = offset // step
        inside += [*within([offset // step], [axis.extent]), -(offset % step)]
    mapping |= {axis: 0 for axis in nest.axes if axis not in mapping}
    new = guarded(substitute_axes(update.new, mapping), inside, 0)
    value = where(holds(inside), new, update.old.buffer[elements])
    axes = axes_for(extents(elements))
    value = substitute_axes(value, dict(zip(elements, axes, strict=True)))
    return Nest(axes, nest.buffer, axes, value, sources=nest.sources)


def malformed_update(nest: Nest) -> str | None:
    """How the nest breaks the rules for updates, if it does."""
    *inner, _ = postorder(nest.value)
    if any(isinstance(node, Update) for node in inner):
        return "has an update inside its value"
    if not (update := nest.update):
        return None
    if nest.combiner:
        return "both reduces and updates"
    is_masked = not (isinstance(update.mask, Const) and update.mask.value)
    if not nest.scatter and (update.combiner or is_masked):
        return "has a combiner or a mask, but is no scatter"
    if old := update.old:
        is_alike = (old.buffer.shape, old.buffer.dtype) == (nest.buffer.shape, nest.buffer.dtype)
        if not is_alike or old.indices != nest.indices or (isinstance(old, Load) and old.guard):
            return f"does not store where it reads {old.buffer.name}"
    return None


def reads_what_it_overwrites(nest: Nest) -> bool:
    """Whether, in place, one point of an update might read an element that another point stores."""
    if not (destination := nest.destination):
        return False
    reads = (read for read in nest.reads if read.buffer.name == destination.name)
    return not all(may_read_in_place(read, nest) for read in reads)


def may_read_in_place(read: Load | Gather, nest: Nest) -> bool:
    """Whether `read` finds an old value, even if its buffer is the one that `nest` stores to."""
    if (scatter := nest.scatter) and scatter.old:
        return read is scatter.old and read not in accesses(scatter.new, scatter.mask)
    if nest.combiner or not isinstance(read, Load):
        return False
    address = ravel(nest.indices, nest.buffer.shape)
    pairs = [(read.address, address)]
    if read.buffer.shape == nest.buffer.shape:
        pairs += zip(read.indices, nest.indices, strict=True)
    return read.address == address or any(_never_meet(a, b) for a, b in pairs)


def _never_meet(a: Index, b: Index) -> bool:
    """Whether two indices differ at any two points of a nest."""
    elsewhere = substitute(b, {axis: Axis(f"{axis.name}_other", axis.extent) for axis in axes_of(b)})
    return is_nonnegative(a - elsewhere - 1) or is_nonnegative(elsewhere - a - 1)
