"""Products of named dimensions, whose ranges say at which sizes a schedule applies."""

import math
from collections.abc import Mapping

from doccc.ir.index import Dim, Index, product

TIMES = " * "

Measure = tuple[Dim, ...]
"""The product of these dimensions. Often there is just one."""

Sizes = tuple[tuple[Measure, int, int], ...]
"""Inclusive ranges of some measures. All else may have any size."""


def name_of(measure: Measure) -> str:
    return TIMES.join(dim.name for dim in measure)


def index_of(measure: Measure) -> Index:
    """A dimension that has only one size is that number."""
    return product(dim.low if dim.low == dim.high else dim for dim in measure)


def lies_within(point: Mapping[Dim, int], sizes: Sizes) -> bool:
    return all(low <= math.prod(point[dim] for dim in measure) <= high for measure, low, high in sizes)
