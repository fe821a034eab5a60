"""Shape buckets: the ranges of sizes at which one of a region's schedules applies."""

import math
from collections.abc import Mapping

from doccc.ir.index import Dim, Index, product

TIMES = " * "

DimProduct = tuple[Dim, ...]
"""The product of these dimensions. Often there is just one."""

ShapeBucket = tuple[tuple[DimProduct, int, int], ...]
"""Inclusive ranges of some products of dimensions. All else may have any size."""


def name_of(factors: DimProduct) -> str:
    return TIMES.join(dim.name for dim in factors)


def index_of(factors: DimProduct) -> Index:
    """A dimension that has only one size is that number."""
    return product(dim.low if dim.low == dim.high else dim for dim in factors)


def lies_within(point: Mapping[Dim, int], sizes: ShapeBucket) -> bool:
    return all(low <= math.prod(point[dim] for dim in factors) <= high for factors, low, high in sizes)
