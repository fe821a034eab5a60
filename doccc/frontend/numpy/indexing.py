"""Reading and writing `x[key]`, where the key may hold integers, slices, new axes, masks and index arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from doccc.frontend.graph import Point
from doccc.frontend.numpy import views
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.integers import position_in, slice_in
from doccc.frontend.numpy.values import (
    BOOL,
    INT,
    Array,
    Flat,
    Plane,
    Selection,
    Value,
    converted,
    described,
    dtype_of,
    element_of,
    is_number,
    joined,
    parts_of,
    real_part,
)
from doccc.frontend.ops import scalar, selection
from doccc.frontend.ops.indexing import from_end
from doccc.frontend.sizes import Shape, is_empty, require, text
from doccc.ir.addressing import ravel, stride
from doccc.ir.expr import Buffer, Expr, Gather, const, index_value, update, where
from doccc.ir.index import Axis, Index, axes_of, substitute
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import axes_for
from doccc.ir.types import DType


@dataclass(frozen=True)
class _Points:
    """The elements of `base` at the `coordinates`, which are given by axis.

    In `shape`, the coordinates' own axes start at `first`, among the axes of `base` that have none.
    """

    base: Array
    coordinates: dict[int, Array]
    shape: Shape
    first: int

    def gathers(self, point: Point) -> list[Gather]:
        """For each plane."""
        stop = self.first + len(self.shape) - (self.base.rank - len(self.coordinates))
        others = [axis for n, axis in enumerate(self.base.axes) if n not in self.coordinates]
        at = dict(zip(others, point[: self.first] + point[stop:], strict=True))
        positions = {
            self.base.axes[n]: from_end(real_part(x.stretched(point[self.first : stop])), self.base.shape[n])
            for n, x in self.coordinates.items()
        }
        return [_gather(plane, at, positions) for plane in self.base.planes]


def _gather(plane: Plane, at: dict[Axis, Index], positions: dict[Axis, Expr]) -> Gather:
    buffer, indices = plane
    origin = at | dict.fromkeys(positions, 0)
    (axis, position), *others = positions.items()
    moving = [n for n, index in enumerate(indices) if axis in axes_of(index)]
    step = stride(indices[moving[0]], axis) if len(moving) == 1 else None
    if not others and isinstance(step, int) and step > 0:
        return Gather(
            buffer, tuple(substitute(i, origin) for i in indices), moving[0], step, axis.extent, position
        )

    address = ravel(indices, buffer.shape)
    found: Expr = index_value(substitute(address, origin))
    is_inside: Expr = const(True, DType.BOOL)
    for axis, position in positions.items():
        step = stride(address, axis)
        require(
            step is not None, "an index array needs an array that strides describe: make a copy of it first"
        )
        found = found + position * index_value(step or 0)
        is_valid = scalar.both(
            scalar.less_equal(0, position), scalar.less(position, index_value(axis.extent))
        )
        is_inside = scalar.both(is_inside, is_valid)
    flat = Buffer(buffer.name, (buffer.size,), buffer.dtype, buffer.space)
    return Gather(flat, (0,), 0, 1, buffer.size, where(is_inside, found, -1))


def get_item(b: Builder, x: Array, key: Value, on_compaction: Callable[[], Exception] | None = None) -> Value:
    """With `on_compaction`, the result of a mask may be a selection."""
    if on_compaction and (mask := _whole_mask(x, key)):
        return Selection(b.copy(x), b.copy(mask), _mask_key(b, mask), on_compaction)
    found = _located(b, x, key)
    if isinstance(found, _Points):
        return b.array(found.shape, x.dtype, lambda i: joined(found.gathers(i)))
    is_view = found.rank or any(item is Ellipsis for item in items_of(key))
    if not is_view:
        return b.read(found)
    return b.copy(found) if isinstance(x, Flat) else found


def set_item(b: Builder, x: Array, key: Value, value: Value) -> None:
    if mask := _whole_mask(x, key):
        is_selected = isinstance(value, Selection) and value.key == _mask_key(b, mask)
        if is_selected or is_number(value):
            _write_where(b, x, mask, value.whole if is_selected else views.as_array(b, value, x.dtype))
            return
    found = _located(b, x, key)
    if isinstance(found, _Points):
        _scatter(b, found, value, None)
    else:
        views.assign(b, found, value)


def combine_at(b: Builder, x: Array, key: Value, value: Value, combiner: Op) -> None:
    """`ufunc.at`, in which an element that several indices point to takes all of their values."""
    found = _located(b, x, key)
    if not isinstance(found, _Points):
        first = b.array((), INT, lambda _: element_of(0, INT))
        found = _Points(views.with_axis(found, 0), {0: first}, found.shape, 0)
    _scatter(b, found, value, combiner)


def nonzero(b: Builder, mask: Array) -> tuple[Array, ...]:
    """Other calls may give the same arrays, so they must be copied before they are written."""

    def found() -> tuple[Array, ...]:
        (flags,) = b.tensors(b.copy(mask, BOOL))
        return tuple(map(b.result, selection.nonzero(flags)))

    return b.once(("nonzero", _mask_key(b, mask)), found)


def write_where(b: Builder, x: Array, mask: Array, values: Array) -> None:
    """Stores only where the mask is true. It and the values broadcast to `x`."""
    mask = views.broadcast_to(b, mask, x.shape)
    values = views.broadcast_to(b, values, mask.shape)
    _write_where(b, views.corner(x, values.shape), mask, values)


def _write_where(b: Builder, x: Array, mask: Array, values: Array) -> None:
    if mask.storage is x.storage:
        mask = b.copy(mask)

    def value(i: Point) -> Value:
        pairs = zip(parts_of(converted(values.stretched(i), x.dtype)), parts_of(x.at(i)), strict=True)
        return joined([where(real_part(mask.at(i)), new, old) for new, old in pairs])

    b.write(x, value)


def _whole_mask(x: Array, key: Value) -> Array | None:
    is_whole = isinstance(key, Array) and key.dtype == BOOL and key.shape == x.shape and x.rank
    return key if is_whole else None


def _mask_key(b: Builder, mask: Array) -> object:
    """Equal keys mean equal contents. A loop may write to the mask further on, so it is part of the key."""
    return mask, mask.storage.written, b.place.loops


def items_of(key: Value) -> tuple[Value, ...]:
    return key if isinstance(key, tuple) else (key,)


def _located(b: Builder, x: Array, key: Value) -> Array | _Points:
    items = [_normalized(b, item) for item in items_of(key)]
    used = sum(map(_axes_used, items))
    require(used <= x.rank, f"it has {used} indices, but the array has the shape {text(x.shape)}")
    require(sum(item is Ellipsis for item in items) <= 1, "an index can have only one ellipsis")

    coordinates: dict[int, Array] = {}
    axis, starts = 0, []
    for item in items:
        if item is None:
            x, axis = views.with_axis(x, axis), axis + 1
        elif item is Ellipsis:
            axis += x.rank - axis - sum(map(_axes_used, items[items.index(Ellipsis) + 1 :]))
        elif isinstance(item, slice):
            x, axis = views.strided(x, axis, *slice_in(b, item, x.shape[axis])), axis + 1
        elif isinstance(item, Array):
            starts.append(axis)
            for coordinate in _coordinates(b, item, x.shape[axis:]):
                coordinates[axis], axis = coordinate, axis + 1
        else:
            starts.append(axis)
            x = views.selected(x, axis, position_in(b, item, x.shape[axis]))
    if not coordinates:
        return x

    # As in NumPy, the coordinates' axes come first if anything lies between the integers and the arrays.
    places = [n for n, item in enumerate(items) if isinstance(item, Array) or is_number(item)]
    first = starts[0] if places[-1] - places[0] == len(places) - 1 else 0
    own = views.broadcast_shape(b, *(coordinate.shape for coordinate in coordinates.values()))
    others = [size for n, size in enumerate(x.shape) if n not in coordinates]
    return _Points(x, coordinates, (*others[:first], *own, *others[first:]), first)


def _normalized(b: Builder, item: Value) -> Value:
    if isinstance(item, list | tuple | range | Selection):
        item = views.as_array(b, item, INT if isinstance(item, Sequence) and not item else None)
    if isinstance(item, Array) and not item.rank:
        item = b.read(item)
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    kinds = "biu" if isinstance(item, Array) else "iu" if is_number(item) else ""
    require(kinds and dtype_of(item).kind in kinds, f"an array cannot be indexed by {described(item)}")
    return item


def _axes_used(item: Value) -> int:
    if isinstance(item, Array) and item.dtype == BOOL:
        return item.rank
    return 0 if item is None or item is Ellipsis else 1


def _coordinates(b: Builder, item: Array, sizes: Shape) -> tuple[Array, ...]:
    if item.dtype != BOOL:
        return (item,)
    for own, size in zip(item.shape, sizes, strict=False):
        b.same_size(own, size, f"a mask of shape {text(item.shape)} does not fit {text(sizes[: item.rank])}")
    return nonzero(b, item)


def _scatter(b: Builder, points: _Points, value: Value, combiner: Op | None) -> None:
    target = points.base
    values = views.as_array(b, value, target.dtype)
    while values.rank > len(points.shape) and values.shape[0] == 1:
        values = views.selected(values, 0, 0)

    def apart(x: Array) -> Array:
        return b.copy(x) if x.storage is target.storage else x

    values = views.broadcast_to(b, apart(values), points.shape)
    points = replace(points, coordinates={axis: apart(x) for axis, x in points.coordinates.items()})
    b.note_write(target)
    if is_empty(values.shape):
        return
    axes = axes_for(values.shape)
    for old, new in zip(points.gathers(axes), parts_of(values.at(axes)), strict=True):
        b.add(Nest(axes, old.buffer, old.indices, update(old, new, None, combiner), sources=b.sources))
