"""Cutting axes into rectangular blocks, inside which no index needs a division."""

from collections.abc import Sequence

from doccc.ir.index import Axis, Index, ceil_div, upper
from doccc.schedule.tiling import Span


def block_sizes(axes: Sequence[Axis], points: int, multiple: int = 1) -> tuple[int, ...]:
    """At most `points`: the inner axes whole, a part of the next, and one step of the rest.

    If the last axis is cut, its size is a `multiple`.
    """
    sizes: list[int] = []
    for axis in reversed(axes):
        extent = upper(axis.extent)
        sizes.append(even_size(extent, points, multiple if extent > points and not sizes else 1))
        points = points // sizes[-1] if sizes[-1] >= extent else 1
    return tuple(reversed(sizes))


def even_size(extent: int, limit: int, multiple: int = 1) -> int:
    """A size of about `limit` at most, which cuts `extent` into parts that are as equal as can be."""
    units, most = max(ceil_div(extent, multiple), 1), max(limit // multiple, 1)
    divisor = next(size for size in range(min(most, units), 0, -1) if units % size == 0)
    return multiple * (divisor if 2 * divisor >= most else ceil_div(units, ceil_div(units, most)))


def block_counts(axes: Sequence[Axis], sizes: Sequence[int]) -> list[Index]:
    pairs = zip(axes, sizes, strict=True)
    return [1 if size >= upper(axis.extent) > 0 else ceil_div(axis.extent, size) for axis, size in pairs]


def block_spans(axes: Sequence[Axis], sizes: Sequence[int], numbers: Sequence[Index]) -> list[Span]:
    def span(axis: Axis, size: int, number: Index) -> Span:
        if size == 1:
            return Span((axis,), number)
        return Span.tile((axis,), number, Axis(f"{axis.name}_in", size))

    return [span(*parts) for parts in zip(axes, sizes, numbers, strict=True)]


def inner_axes(spans: Sequence[Span]) -> tuple[Axis, ...]:
    return tuple(span.inner for span in spans if span.inner)
