"""Operators that only move elements, by maps of their indices."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

from doccc.errors import InputError
from doccc.frontend.graph import Graph, Point, Tensor
from doccc.frontend.sizes import (
    Shape,
    axis_of,
    broadcast,
    equal,
    is_empty,
    is_negative,
    or_empty,
    replaced,
    require,
    require_equal,
    text,
)
from doccc.ir.addressing import ravel, unravel, within
from doccc.ir.expr import Expr, holds, index_value, where
from doccc.ir.index import Index, bounds, ceil_div, is_nonnegative, maximum, minimum, product, total
from doccc.ir.types import DType

# A concatenation is a map that chooses among its parts, or else a chain of updates by such maps.
_MOST_CHOSEN_PARTS = 32


def reshape(x: Tensor, shape: Sequence[Index]) -> Tensor:
    """One size may be -1, and is then inferred."""
    complaint = f"cannot reshape {text(x.shape)} to {text(shape)}"
    if -1 in shape:
        others = [size for size in shape if size != -1]
        require(len(others) == len(shape) - 1 and not is_empty(others), complaint)
        old, new = _without_common(x.shape, others)
        shape = [product(old) // product(new) if size == -1 else size for size in shape]
    if tuple(shape) == x.shape:
        return x
    old, new = _without_common(x.shape, shape)
    if not (is_empty(shape) and is_empty(x.shape)):
        require_equal(product(old), product(new), complaint)
    return x.graph.map(shape, lambda i: x[reshaped_point(i, tuple(shape), x.shape)], x.dtype)


def _without_common(a: Sequence[Index], b: Sequence[Index]) -> tuple[list[Index], list[Index]]:
    """Two lists of factors with the equal ones cancelled: the index algebra cannot divide by a sum."""
    left, right = list(a), []
    for size in b:
        match = next((other for other in left if equal(other, size)), None)
        if match is None:
            right.append(size)
        else:
            left.remove(match)
    return left, right


def reshaped_point(point: Point, new: Shape, old: Shape) -> Point:
    """Maps each shortest run of axes onto a run of equal size, which keeps the indices simple."""
    if not new or not old:
        return (0,) * len(old)
    runs = ((n, o) for n in range(1, len(new) + 1) for o in range(1, len(old) + 1))
    n, o = next((n, o) for n, o in runs if equal(product(new[:n]), product(old[:o])))
    return unravel(ravel(point[:n], new[:n]), old[:o]) + reshaped_point(point[n:], new[n:], old[o:])


def flatten(x: Tensor, first: int = 0, last: int = -1) -> Tensor:
    shape = x.shape or (1,)
    first, stop = axis_of(first, len(shape)), axis_of(last, len(shape)) + 1
    return reshape(x, (*shape[:first], product(shape[first:stop]), *shape[stop:]))


def is_unit(size: Index) -> bool:
    """Whether a size is 1, where that decides a rank."""
    is_fixed = isinstance(size, int) or bounds(size)[0] > 1
    require(is_fixed, f"the rank depends on whether {text(size)} is 1; name the axes to squeeze")
    return size == 1


def squeeze(x: Tensor, axes: Iterable[int]) -> Tensor:
    dropped = {axis_of(axis, x.rank) for axis in axes}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    rank, sizes = x.rank + len(axes), iter(x.shape)
    added = {axis_of(axis, rank) for axis in axes}
    require(len(added) == len(axes), f"the axes {list(axes)} repeat")
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, shaped to broadcast along one axis of a tensor of `rank`."""
    return reshape(vector, (product(vector.shape), *[1] * (rank - 1 - axis_of(axis, rank))))


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    order = [axis_of(axis, x.rank) for axis in order]
    require(sorted(order) == list(range(x.rank)), f"{order} is no permutation of {x.rank} axes")
    shape = [x.shape[axis] for axis in order]
    return x.graph.map(shape, lambda i: x[[i[order.index(axis)] for axis in range(x.rank)]], x.dtype)


def swap(x: Tensor, a: int, b: int) -> Tensor:
    order = list(range(x.rank))
    order[a], order[b] = order[b], order[a]
    return permute(x, order)


def expand(x: Tensor, shape: Sequence[Index]) -> Tensor:
    """Broadcasts `x` and `shape` against each other."""
    shape = broadcast(x.shape, shape)
    return x if shape == x.shape else x.graph.map(shape, x.stretched, x.dtype)


def strided(x: Tensor, axis: int, start: Index, count: Index, step: int = 1) -> Tensor:
    """`count` elements along `axis`, which must all exist."""
    shape = replaced(x.shape, axis, count)
    return x.graph.map(shape, lambda i: x[replaced(i, axis, start + i[axis] * step)], x.dtype)


def slice_bounds(size: Index, start: Index, stop: Index, step: int) -> tuple[Index, Index]:
    """The first position of a slice and its length. Negative bounds count from the end; all are clamped."""
    require(step != 0, "a slice's step is zero")
    start, stop = (bound + size if is_negative(bound) else bound for bound in (start, stop))
    if step > 0:
        start, stop = (minimum(maximum(bound, 0), size) for bound in (start, stop))
        return start, maximum(ceil_div(stop - start, step), 0)
    start, stop = minimum(maximum(start, 0), size - 1), minimum(maximum(stop, -1), size - 1)
    return start, maximum(ceil_div(start - stop, -step), 0)


def sliced(x: Tensor, axis: int, start: Index, stop: Index, step: int = 1) -> Tensor:
    axis = axis_of(axis, x.rank)
    if step == 1 and x.graph.scopes.proves(start, stop - start, x.shape[axis] - stop):
        return strided(x, axis, start, stop - start)
    start, count = slice_bounds(x.shape[axis], start, stop, step)
    return strided(x, axis, start, count, step if count != 1 else 1)


def position_of(x: Tensor, axis: int, index: Index) -> Index | None:
    """`index`, which may count from the end; None unless it exists at every value of the dimensions."""
    size = x.shape[axis]
    return next((at for at in (index, index + size) if x.graph.scopes.proves(at, size - 1 - at)), None)


def select(x: Tensor, axis: int, index: Index) -> Tensor:
    axis = axis_of(axis, x.rank)
    position = position_of(x, axis, index)
    if position is None:
        raise InputError(f"the index {text(index)} may lie outside an axis of size {text(x.shape[axis])}")
    return x.graph.map(replaced(x.shape, axis), lambda i: x[(*i[:axis], position, *i[axis:])], x.dtype)


def split(x: Tensor, axis: int, sizes: Sequence[Index]) -> list[Tensor]:
    axis = axis_of(axis, x.rank)
    require_equal(total(sizes), x.shape[axis], f"cannot split {text(x.shape[axis])} into {text(sizes)}")
    starts = accumulate(sizes, initial=0)
    return [strided(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def flip(x: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.rank)
    return strided(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def tile(x: Tensor, repeats: Sequence[Index]) -> Tensor:
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    return x.graph.map(shape, lambda i: x[[j % size for j, size in zip(i, x.shape, strict=True)]], x.dtype)


def unfold(x: Tensor, axis: int, size: Index, step: int) -> Tensor:
    """The windows along `axis`, with the elements of each in a new last axis."""
    axis = axis_of(axis, x.rank)
    shape = (*replaced(x.shape, axis, or_empty((x.shape[axis] - size) // step + 1)), size)
    return x.graph.map(shape, lambda i: x[replaced(i[:-1], axis, i[axis] * step + i[-1])], x.dtype)


def diagonal(x: Tensor, offset: int, rows: int, columns: int) -> Tensor:
    """A diagonal of the axes `rows` and `columns`, as the last axis."""
    pair = [axis_of(rows, x.rank), axis_of(columns, x.rank)]
    matrices = permute(x, [axis for axis in range(x.rank) if axis not in pair] + pair)
    *others, height, width = matrices.shape
    top, left = max(-offset, 0), max(offset, 0)
    length = maximum(minimum(height - top, width - left), 0)
    return x.graph.map([*others, length], lambda i: matrices[(*i[:-1], i[-1] + top, i[-1] + left)], x.dtype)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis = axis_of(axis, first.rank)
    for part in parts:
        complaint = f"cannot join {text(first.shape)} and {text(part.shape)} along axis {axis}"
        require(part.rank == first.rank, complaint)
        for own, wanted in zip(replaced(part.shape, axis), replaced(first.shape, axis), strict=True):
            require_equal(own, wanted, complaint)
    lengths = [part.shape[axis] for part in parts]
    starts = list(accumulate(lengths, initial=0))
    graph, shape = first.graph, replaced(first.shape, axis, starts[-1])
    if len(parts) > _MOST_CHOSEN_PARTS and not is_empty(shape):
        if all(graph.known(part) is not None for part in parts):
            return graph.constant(np.concatenate([graph.known(part) for part in parts], axis))
        groups = [
            (replaced([0] * first.rank, axis, starts[n]), concat(parts[n : n + _MOST_CHOSEN_PARTS], axis))
            for n in range(0, len(parts), _MOST_CHOSEN_PARTS)
        ]
        return graph.in_parts(
            shape, [(corner, group) for corner, group in groups if not is_empty(group.shape)]
        )

    def value(i: Point) -> Expr:
        result: Expr | None = None
        for number, part in reversed(list(enumerate(parts))):
            if not is_empty(part.shape):
                position = i[axis] - starts[number]
                inside = within([position], [lengths[number]])
                element = part.load(replaced(i, axis, position), inside)
                result = element if result is None else where(holds(inside), element, result)
        assert result is not None
        return result

    return graph.map(shape, value, first.dtype)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(part, [axis]) for part in parts], axis)


def pad(x: Tensor, before: Sequence[Index], after: Sequence[Index], fill: Tensor | float = 0) -> Tensor:
    """Pads with a constant. A negative amount crops."""
    shape = [maximum(a + size + b, 0) for a, size, b in zip(before, x.shape, after, strict=True)]

    def value(i: Point) -> Expr:
        point = [j - start for j, start in zip(i, before, strict=True)]
        inside = within(point, x.shape)
        if isinstance(fill, Tensor):
            return where(holds(inside), x.load(point, inside), fill.stretched(i))
        return x.load(point, inside, fill)

    return x.graph.map(shape, value, x.dtype)


def crop_and_pad(x: Tensor, before: Sequence[Index], after: Sequence[Index], mode: str) -> Tensor:
    """As `pad_from_edges`, but negative amounts crop first, so that the new edge is the one that repeats."""
    cropped = pad(x, [minimum(n, 0) for n in before], [minimum(n, 0) for n in after])
    return pad_from_edges(cropped, [maximum(n, 0) for n in before], [maximum(n, 0) for n in after], mode)


def pad_from_edges(x: Tensor, before: Sequence[Index], after: Sequence[Index], mode: str) -> Tensor:
    """Pads with the tensor's own elements: `edge`, `reflect`, `symmetric` or `wrap`."""
    require(mode in ("edge", "reflect", "symmetric", "wrap"), f"there is no padding mode {mode!r}")
    shape = [or_empty(a + size + b) for a, size, b in zip(before, x.shape, after, strict=True)]
    require(is_empty(shape) or not is_empty(x.shape), "an empty tensor has no edge to pad from")
    for axis, size in enumerate(x.shape):
        if not is_nonnegative(size - shape[axis]):
            x = never_empty(x, axis)

    def source(position: Index, size: Index) -> Index:
        if not within([position], [size]):
            return position
        if mode == "symmetric":
            phase = position % (2 * size)
            return minimum(phase, 2 * size - 1 - phase)
        if mode == "reflect":
            phase = position % maximum(2 * size - 2, 1)
            return minimum(phase, 2 * size - 2 - phase)
        return position % size if mode == "wrap" else minimum(maximum(position, 0), size - 1)

    return x.graph.map(
        shape, lambda i: x[[source(j - a, n) for j, a, n in zip(i, before, x.shape, strict=True)]], x.dtype
    )


def never_empty(x: Tensor, axis: int) -> Tensor:
    """`x`, or a fault at run time if the axis is empty."""
    axis = axis_of(axis, x.rank)
    if is_empty(x.shape) or is_nonnegative(x.shape[axis] - 1):
        return x
    shape = replaced(x.shape, axis, maximum(x.shape[axis], 1))
    return x.graph.map(shape, lambda i: x.gather(i, axis, index_value(i[axis])), x.dtype)


def depth_to_space(x: Tensor, block: int, channels_first: bool) -> Tensor:
    """Spreads channels over blocks of pixels. `channels_first` says which varies slowest among them."""
    *batch, depth, height, width = x.shape
    channels = depth // block**2
    require(channels * block**2 == depth, f"{text(depth)} channels do not fill blocks of {block}x{block}")

    def value(i: Point) -> Expr:
        c, pixel = i[-3], i[-2] % block * block + i[-1] % block
        source = c * block**2 + pixel if channels_first else pixel * channels + c
        return x[(*i[:-3], source, i[-2] // block, i[-1] // block)]

    return x.graph.map([*batch, channels, height * block, width * block], value, x.dtype)


def space_to_depth(x: Tensor, block: int, channels_first: bool) -> Tensor:
    """The inverse of `depth_to_space`."""
    *batch, channels, height, width = x.shape
    require(height % block == width % block == 0, f"blocks of {block}x{block} do not tile {text(x.shape)}")

    def value(i: Point) -> Expr:
        c, pixel = (
            unravel(i[-3], [channels, block**2])
            if channels_first
            else unravel(i[-3], [block**2, channels])[::-1]
        )
        return x[(*i[:-3], c, i[-2] * block + pixel // block, i[-1] * block + pixel % block)]

    return x.graph.map([*batch, channels * block**2, height // block, width // block], value, x.dtype)


def triangle(x: Tensor, diagonal: Index, upper: bool) -> Tensor:
    side = 1 if upper else -1
    return x.graph.map(x.shape, lambda i: x.load(i, [(i[-1] - i[-2] - diagonal) * side]), x.dtype)


def vector_of(graph: Graph, sizes: Sequence[Index]) -> Tensor:
    """Sizes as a tensor."""
    if all(isinstance(size, int) for size in sizes):
        return graph.constant(sizes, DType.I64)

    def value(i: Point) -> Expr:
        result = index_value(sizes[0])
        for position, size in enumerate(sizes[1:], 1):
            result = where(holds([i[0] - position]), index_value(size), result)
        return result

    return graph.map([len(sizes)], value, DType.I64)
