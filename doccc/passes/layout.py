"""Orders each region's axes, and the dimensions of the buffers between regions.

A layout is applied by permuting a buffer's dimensions everywhere, so that buffers stay row-major and later
stages see only addresses. A region writes in the order that it reads, with its columns innermost, unless a
contraction that reads the result wants its depth there. Inputs, outputs and gathered tables keep their order.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace

from doccc.ir.addressing import atoms_of, mean_stride, ravel
from doccc.ir.expr import Buffer, Expr, Gather, Load, Space
from doccc.ir.index import Axis, Index, Quotient, Remainder, axes_of, upper
from doccc.ir.program import Nest, Program, Region, Remark
from doccc.ir.transform import map_accesses
from doccc.passes.classify import as_attention, as_contraction, as_sum_of_products, row_axes


def choose_layouts(program: Program) -> Program:
    fixed = program.tables | program.signature.storages
    wanted, digits = _depth_dimensions(program), _digit_dimensions(program)
    orders: dict[str, list[int]] = {}
    regions = []
    remarks: list[Remark] = []
    for region in program.regions:
        rank = {axis: position for position, axis in enumerate(axis_order(_permuted(region, orders)))}
        for nest in region.nests:
            remarks += _conversions_of_loads(nest, fixed, wanted)
            if nest.buffer.space is Space.GLOBAL:
                order = _dimension_order(nest, rank, wanted[nest.buffer.name])
                for high, low in digits[nest.buffer.name]:
                    order.remove(low)
                    order.insert(order.index(high) + 1, low)
                remarks += _conversions_of_store(nest, order, nest.buffer.name in fixed)
                if nest.buffer.name not in fixed:
                    orders[nest.buffer.name] = order
        regions.append(_permuted(region, orders))
    return program.with_regions(regions, remarks=remarks)


def axis_order(region: Region) -> list[Axis]:
    """All the region's axes, outermost first, for the smallest strides in what it reads most."""
    anchor = region.nests[0]
    axes = list(dict.fromkeys(axis for nest in region.nests for axis in nest.all_axes))
    attention = as_attention(region)
    contraction = attention.scores if attention else as_contraction(anchor)
    inner = contraction.columns if contraction else row_axes(region)
    innermost = attention.values.columns if attention else ()

    loads = [read for nest in region.nests for read in nest.reads if isinstance(read, Load)]
    loads = [read for read in loads if read.buffer.space is Space.GLOBAL]
    leading = {contraction.left} if contraction else set()
    loads.sort(key=lambda read: (read not in leading, -len(axes_of(read.address)), -upper(read.buffer.size)))
    stores = [ravel(nest.indices, nest.buffer.shape) for nest in region.nests if not nest.buffer.is_private]
    tables = (read for nest in region.nests for read in nest.reads if isinstance(read, Gather))
    rows = (ravel(read.indices, read.buffer.shape) for read in tables)
    # Where whole rows are gathered, they come before the positions, which would put them across the grain.
    dense = [row for row in rows if not contraction and any(mean_stride(row, a) == 1 for a in axes_of(row))]
    widest = max(map(len, map(axes_of, dense)), default=0)
    wider = sum(len(axes_of(read.address)) > widest for read in loads)
    addresses = [*(r.address for r in loads[:wider]), *dense, *(r.address for r in loads[wider:]), *stores]
    along_rows = {axis for row in dense for axis in axes_of(row) if mean_stride(row, axis) == 1}
    along_rows -= axes_of(*addresses[:wider])

    def strides(axis: Axis) -> list[float]:
        # An axis that an address does not use goes outside those that it does.
        return [-mean_stride(a, axis) if axis in axes_of(a) else -float("inf") for a in addresses]

    return sorted(
        axes, key=lambda axis: (axis in innermost, axis in inner, axis in along_rows, strides(axis))
    )


def _depth_dimensions(program: Program) -> Mapping[str, set[int]]:
    """For each buffer, the dimensions that its first contraction sums over and uses for nothing else."""
    wanted: defaultdict[str, set[int]] = defaultdict(set)
    for region in reversed(program.regions):
        products = as_sum_of_products(region.nests[0])
        if products is None or not products.columns:
            continue
        factors: tuple[Expr, ...] = (
            (products.left, products.right) if as_attention(region) else (products.left,)
        )
        for factor in (factor for factor in factors if isinstance(factor, Load)):
            used = map(axes_of, factor.indices)
            wanted[factor.buffer.name] = {
                d for d, axes in enumerate(used) if axes and axes <= set(products.depth)
            }
    return wanted


def _digit_dimensions(program: Program) -> Mapping[str, list[tuple[int, int]]]:
    """For each buffer, the pairs of dimensions that a window reads at x // n and at x % n.

    Side by side they need no division. Other readers can split an axis instead, but there x is a sum.
    """
    digits: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
    for nest in (nest for nest in program.nests if nest.combiner):
        for read in (read for read in nest.reads if isinstance(read, Load)):
            for (high, upper_digit), (low, digit) in itertools.permutations(enumerate(read.indices), 2):
                is_digit = isinstance(digit, Remainder) and len(axes_of(digit)) > 1
                if is_digit and digit not in set(atoms_of(upper_digit * read.buffer.shape[low] + digit)):
                    digits[read.buffer.name].append((high, low))
    return digits


def _dimension_order(store: Nest, rank: Mapping[Axis, int], innermost: set[int]) -> list[int]:
    def key(dimension: int) -> tuple[bool, int, int]:
        index = store.indices[dimension]
        digit = index.left if isinstance(index, Remainder) else index
        divisor = upper(digit.right) if isinstance(digit, Quotient) else 1  # n // 64 goes before n % 64
        return dimension in innermost, max((rank[axis] for axis in axes_of(index)), default=-1), -divisor

    return sorted(range(len(store.indices)), key=key)


def _permuted(region: Region, orders: Mapping[str, list[int]]) -> Region:
    def permute(buffer: Buffer, indices: tuple[Index, ...]) -> tuple[Buffer, tuple[Index, ...]]:
        order = orders.get(buffer.name, range(len(indices)))
        return replace(buffer, shape=tuple(buffer.shape[d] for d in order)), tuple(indices[d] for d in order)

    return Region(tuple(map_accesses(nest, permute) for nest in region.nests))


def _conversions_of_loads(nest: Nest, fixed: Set[str], wanted: Mapping[str, set[int]]) -> Iterator[Remark]:
    for buffer in dict.fromkeys(read.buffer for read in nest.reads if read.buffer.name in fixed):
        long = [d for d, size in enumerate(buffer.shape) if size != 1]
        if nest.combiner and long and (depth := wanted.get(buffer.name)) and long[-1] not in depth:
            message = (
                f"converts the layout of a {_spelled(buffer, long)} operand as it loads it "
                f"({buffer.most_bytes:,} bytes): the dimension that it sums over is not the last"
            )
            yield Remark("analysis", "layout", message, nest.source)


def _conversions_of_store(nest: Nest, order: Sequence[int], is_fixed: bool) -> Iterator[Remark]:
    buffer, source = nest.buffer, nest.source
    long = [d for d in order if buffer.shape[d] != 1]
    if long == sorted(long):
        return
    own, chosen = _spelled(buffer, sorted(long)), _spelled(buffer, long)
    size = f"{buffer.most_bytes:,} bytes"
    if is_fixed:
        yield Remark("analysis", "layout", f"converts {chosen} to {own} as it stores it ({size})", source)
    else:
        message = f"keeps its {own} result as {chosen}, which needs no conversion ({size})"
        yield Remark("passed", "layout", message, source)


def _spelled(buffer: Buffer, dimensions: Sequence[int]) -> str:
    return "x".join(str(upper(buffer.shape[d])) for d in dimensions)
