"""What a `for` can run over."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from doccc.frontend.numpy import indexing, views
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.integers import fixed_integer, fixed_size
from doccc.frontend.numpy.values import UNKNOWN, Array, Selection, Value, described
from doccc.frontend.sizes import require
from doccc.ir.index import Index

MOST_UNROLLED = 256


@dataclass(frozen=True)
class Series:
    """`item(k)` for each k below `count`, which may be negative. If it `is_listed`, k must be a constant.

    `lists` are those that it runs over, each with the length that it had.
    """

    count: Index
    item: Callable[[Index], Value]
    is_listed: bool = False
    lists: tuple[tuple[list[Value], int], ...] = ()

    def check_lengths(self) -> None:
        complaint = "a list changes its length while this loop runs over it: use a while loop with a position"
        require(all(len(items) == length for items, length in self.lists), complaint)


def series_of(b: Builder, value: Value) -> Series:
    if isinstance(value, Series):
        return value
    if value is UNKNOWN:
        return Series(2, lambda _: UNKNOWN)
    if isinstance(value, range):
        return Series(len(value), lambda k: b.integer(value.start + value.step * k))
    if isinstance(value, Array | Selection):
        x = views.as_array(b, value)
        require(x.rank, "an array with no axes has no items")
        return Series(x.shape[0], lambda k: indexing.get_item(b, x, b.integer(k)))
    require(isinstance(value, Iterable), f"{described(value)} has no items to run over")
    is_stored = isinstance(value, tuple | list | dict | str)
    require(
        is_stored, f"it cannot run over {described(value)}, but only over ranges, arrays, tuples and lists"
    )
    items = value if isinstance(value, list) else list(value)
    return Series(len(items), lambda k: items[fixed_size(b, k)], True, ((items, len(items)),))


def unrolled_count(b: Builder, series: Series) -> int:
    count = fixed_integer(b, b.integer(series.count), "this loop decides a shape or a list, so its length")
    require(count <= MOST_UNROLLED, f"its {count} steps must be unrolled, and the limit is {MOST_UNROLLED}")
    return count


def items_of(b: Builder, value: Value) -> list[Value]:
    if isinstance(value, tuple | list):
        return list(value)
    series = series_of(b, value)
    return [series.item(k) for k in range(unrolled_count(b, series))]
