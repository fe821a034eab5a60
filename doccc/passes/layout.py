"""Orders each region's axes, and the dimensions of the buffers between regions.

A layout is applied by permuting a buffer's dimensions everywhere, so that buffers stay row-major and later
stages see only addresses. A region writes in the order that it reads, with its columns innermost, unless a
contraction that reads the result wants its depth there. Inputs, outputs and gathered tables keep their order.
Of several regions that write one buffer, the first decides.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace

from doccc.ir.addressing import atoms_of, mean_stride, ravel
from doccc.ir.expr import Buffer, Expr, Gather, Load, Space
from doccc.ir.index import Axis, Index, Quotient, Remainder, axes_of, substitute, upper
from doccc.ir.kinds import Contraction, as_sum_of_products
from doccc.ir.nests import Nest
from doccc.ir.products import BYTES
from doccc.ir.program import Program, Region, Remark
from doccc.ir.transform import map_accesses
from doccc.ir.updates import colliding_axes

_BYTES_IN_A_DOT_PRODUCT = 4


def choose_layouts(program: Program) -> Program:
    fixed = program.tables | program.updated | program.signature.storages | _reshaped(program)
    wanted, digits = _depth_dimensions(program), _digit_dimensions(program)
    orders: dict[str, list[int]] = {}
    regions = []
    remarks: list[Remark] = []
    for region in program.regions:
        rank = {axis: position for position, axis in enumerate(axis_order(_permuted(region, orders)))}
        for nest in region.nests:
            remarks += _conversions_of_loads(nest, fixed, wanted)
            if nest.buffer.space is Space.GLOBAL and nest.buffer.name not in orders:
                order = _dimension_order(nest, rank, wanted[nest.buffer.name])
                for high, low in digits[nest.buffer.name]:
                    order.remove(low)
                    order.insert(order.index(high) + 1, low)
                remarks += _conversions_of_store(nest, order, nest.buffer.name in fixed)
                if nest.buffer.name not in fixed:
                    orders[nest.buffer.name] = order
        regions.append(_permuted(region, orders))
    return program.with_regions(regions, remarks=remarks)


def _reshaped(program: Program) -> set[str]:
    """The buffers that nests see in several shapes."""
    views = {access.buffer for nest in program.nests for access in (nest, *nest.reads)}
    counts = Counter(buffer.name for buffer in views if buffer.space is Space.GLOBAL)
    return {name for name, count in counts.items() if count > 1}


def axis_order(region: Region) -> list[Axis]:
    """All the region's axes, outermost first, for the smallest strides in what it reads most."""
    axes = list(dict.fromkeys(axis for nest in region.nests for axis in nest.all_axes))
    attention = region.attention
    contraction = attention.scores if attention else region.contraction
    columns = contraction.columns if contraction else region.row_axes
    head_columns = attention.values.columns if attention else ()

    loads = _loads_by_importance(region, contraction)
    if transform := region.fourier:  # The frequency takes the place of the time.
        renamed = {transform.time_axes[-1]: transform.frequency}
        loads = [substitute(address, renamed) for address in loads]
    gathered_rows = [] if contraction else _gathered_rows(region)
    stores = [ravel(nest.indices, nest.buffer.shape) for nest in region.nests if not nest.buffer.is_private]

    # An order that suits the loads of a gather's positions would cut across the rows that it fetches.
    # So those rows count for more than any load does, unless the load has more axes than they have.
    row_rank = max((len(axes_of(row)) for row in gathered_rows), default=0)
    wider_count = sum(len(axes_of(address)) > row_rank for address in loads)
    wider_loads, other_loads = loads[:wider_count], loads[wider_count:]
    addresses = [*wider_loads, *gathered_rows, *other_loads, *stores]
    along_rows = {axis for row in gathered_rows for axis in _contiguous_axes(row)} - axes_of(*wider_loads)

    def depth_in_nest(axis: Axis) -> tuple[bool, bool, bool, list[float]]:
        """Its role decides first. After that, the first address that tells two axes apart does."""
        closeness = [-_stride_or_infinity(address, axis) for address in addresses]
        return axis in head_columns, axis in columns, axis in along_rows, closeness

    order = sorted(axes, key=depth_in_nest)
    return _in_order_of_stores(order, region.nests[0]) if region.nests[0].scatter else order


def _in_order_of_stores(order: Sequence[Axis], scatter: Nest) -> list[Axis]:
    """Points that may meet must keep their order, so their axes only trade places with the others."""
    colliding = colliding_axes(scatter)
    next_colliding = iter(colliding)
    return [next(next_colliding) if axis in colliding else axis for axis in order]


def _loads_by_importance(region: Region, contraction: Contraction | None) -> list[Index]:
    """The loads' addresses: a contraction's left factor, then those with the most axes, then the largest."""

    def importance(load: Load) -> tuple[bool, int, int]:
        is_left_factor = contraction is not None and load is contraction.left
        return is_left_factor, len(axes_of(load.address)), upper(load.buffer.size)

    reads = (read for nest in region.nests for read in nest.reads)
    loads = (read for read in reads if isinstance(read, Load) and read.buffer.space is Space.GLOBAL)
    return [load.address for load in sorted(loads, key=importance, reverse=True)]


def _gathered_rows(region: Region) -> list[Index]:
    """The addresses of the gathers that fetch whole rows, as an embedding does."""
    gathers = (read for nest in region.nests for read in nest.reads if isinstance(read, Gather))
    addresses = (ravel(gather.indices, gather.buffer.shape) for gather in gathers)
    return [address for address in addresses if _contiguous_axes(address)]


def _contiguous_axes(address: Index) -> list[Axis]:
    return [axis for axis in axes_of(address) if mean_stride(address, axis) == 1]


def _stride_or_infinity(address: Index, axis: Axis) -> float:
    """An axis that an address does not use goes outside those that it does."""
    return mean_stride(address, axis) if axis in axes_of(address) else math.inf


def _depth_dimensions(program: Program) -> Mapping[str, set[int]]:
    """For each buffer, the dimensions that its first contraction sums over and uses for nothing else.

    The three bytes of a pixel fill no dot product, so an image stays in planes, and its taps fill them.
    """
    wanted: defaultdict[str, set[int]] = defaultdict(set)
    for region in reversed(program.regions):
        products = region.attention.scores if region.attention else as_sum_of_products(region.nests[0])
        if products is None or not products.columns:
            continue
        factors: tuple[Expr, ...] = (products.left, products.right) if region.attention else (products.left,)
        for factor in (factor for factor in factors if isinstance(factor, Load)):
            used = map(axes_of, factor.indices)
            summed = {d for d, axes in enumerate(used) if axes and axes <= set(products.depth)}
            length = math.prod(upper(factor.buffer.shape[d]) for d in summed)
            is_too_short = factor.dtype in BYTES and length < _BYTES_IN_A_DOT_PRODUCT
            wanted[factor.buffer.name] = set() if is_too_short else summed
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
