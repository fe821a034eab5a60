"""Puts each region in canonical form, so that one computation has one text however it was spelled.

Afterwards every buffer outside a region is flat, no index divides an axis that could be split instead, axes
that always go together are one, and each constant lies in the order that its region reads it.
"""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from doccc.analysis.axes import joined, split_away_division
from doccc.ir.addressing import dims_in, extents, ravel, volume
from doccc.ir.expr import Apply, Const, Expr, Gather, Load, Space
from doccc.ir.index import Axis, Index, axes_of, substitute, upper
from doccc.ir.interpreter import fold
from doccc.ir.kinds import as_contraction, as_sum_of_products
from doccc.ir.nests import Nest
from doccc.ir.operations import COMMUTATIVE
from doccc.ir.printer import region_text
from doccc.ir.program import Program, Region
from doccc.ir.transform import (
    Names,
    anonymous,
    define,
    flatten_accesses,
    indices_of,
    map_loads,
    replace_buffers,
    restate,
)
from doccc.ir.traversal import indices_in, postorder, rewrite
from doccc.ir.updates import colliding_axes
from doccc.passes.layout import axis_order


def canonicalize(program: Program) -> Program:
    constants, names = dict(program.constants), Names(program)
    regions = []
    for region in program.regions:
        region, copies = canonical_region(region, names)
        constants |= {copy.buffer.name: fold(copy, constants) for copy in copies}
        regions.append(region)
    return program.with_regions(regions, constants)


def canonical_region(region: Region, names: Names) -> tuple[Region, list[Nest]]:
    """The region in canonical form, and the nests that fill the reordered constants that it now reads."""
    if region.loops:  # It is formed in canonical form.
        return region, []
    region = _flattened(region, Space.GLOBAL)
    if region.rows:  # A primitive always has the same three axes.
        return _flattened(region, Space.CONSTANT), []
    # Merging can turn the division of a sum into that of one axis, which then splits in its turn.
    region = _split(_merged(_split(region)))
    region, copies = _with_constants_in_order(region, names)
    return _renamed(_merged(_flattened(region, Space.CONSTANT))), copies


def region_hash(region: Region) -> str:
    """Equal for canonical regions that differ only in their buffers' names and their constants' values."""
    text = region_text(Region(anonymous(region.body)[0]))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _flattened(region: Region, space: Space) -> Region:
    return Region(
        tuple(flatten_accesses(nest, lambda buffer: buffer.space is space) for nest in region.nests)
    )


def _restated(region: Region, mapping: Mapping[Axis, Index], order: Sequence[Axis]) -> Region:
    return Region(tuple(restate(nest, mapping, order) for nest in region.nests))


def _split(region: Region) -> Region:
    """Splits axes until division vanishes, and sorts them.

    A factor that repeats along an axis uses only some of its parts, which then have other roles than the
    axis had. Where fusion relied on those roles, the division stays.
    """
    axes = dict.fromkeys(axis for nest in region.nests for axis in nest.all_axes)
    digits = split_away_division([index for nest in region.nests for index in indices_of(nest)], axes)
    order = [digit for parts in digits.values() for digit in parts if digit.extent != 1]
    units = dict.fromkeys((axis for axis in axes if axis.extent == 1), 0)
    split = _restated(region, {**joined(digits), **units}, order)
    if _reduces_within_tiles(region) and not _reduces_within_tiles(split):
        split = _restated(region, units, [axis for axis in axes if axis not in units])
    return _restated(split, {}, axis_order(split))


def _with_constants_in_order(region: Region, names: Names) -> tuple[Region, list[Nest]]:
    order = axis_order(region)
    copies: dict[Expr, Nest] = {}

    def reorder(access: Load) -> Expr:
        axes = [axis for axis in order if axis in axes_of(access.address)]
        is_static = not dims_in(access.address, *extents(axes))
        if access.buffer.space is not Space.CONSTANT or access.guard or not is_static:
            return access
        is_in_order = access.address == ravel(axes, extents(axes)) and volume(axes) == access.buffer.size
        if is_in_order or upper(volume(axes)) > upper(access.buffer.size):
            return access
        if access not in copies:
            copies[access] = define(names.fresh("c"), axes, access, Space.CONSTANT, access.buffer.dtype)
        return copies[access].buffer[axes]

    return Region(tuple(map_loads(nest, reorder) for nest in region.nests)), list(copies.values())


def _merged(region: Region) -> Region:
    order = axis_order(region)
    for outer, inner in itertools.permutations(order, 2):
        if _go_together(region, outer, inner):
            both = Axis(f"{outer.name}_{inner.name}", outer.extent * inner.extent)
            mapping = {outer: both // inner.extent, inner: both % inner.extent}
            return _merged(
                _restated(region, mapping, [both if a is inner else a for a in order if a is not outer])
            )
    return region


def _go_together(region: Region, outer: Axis, inner: Axis) -> bool:
    """Whether the region depends on the two axes only through `outer * inner.extent + inner`."""
    colliding = colliding_axes(region.nests[0]) if region.nests[0].scatter else ()
    if outer in colliding and (outer, inner) not in itertools.pairwise(colliding):
        return False  # A scatter's stores would come in another order.
    for nest in region.nests:
        if (outer in nest.axes, outer in nest.over) != (inner in nest.axes, inner in nest.over):
            return False
    both = Axis("both", outer.extent * inner.extent)
    for nest in region.nests:
        used = (
            node.guard if isinstance(node, Load) and node.buffer.is_private else indices_in(node)
            for node in postorder(nest.value)
        )
        stored = () if nest.buffer.is_private else nest.indices
        for index in (*stored, *nest.guard, *itertools.chain.from_iterable(used)):
            joint = substitute(substitute(index, {outer: 0}), {inner: both})
            if substitute(joint, {both: outer * inner.extent + inner}) != index:
                return False
    return True


def _renamed(region: Region) -> Region:
    """Names axes and locals by position, and sorts the operands of commutative operations."""
    order = axis_order(region)
    ranged = {axis for nest in region.nests for axis in nest.axes}
    counters = {"i": itertools.count(), "r": itertools.count()}
    prefixes = {axis: "i" if axis in ranged else "r" for axis in order}
    renamed = {
        axis: Axis(f"{prefix}{next(counters[prefix])}", axis.extent) for axis, prefix in prefixes.items()
    }
    region = _restated(region, renamed, list(renamed.values()))
    private = (buffer for buffer in region.buffers if buffer.is_private)
    locals_ = {buffer.name: replace(buffer, name=f"local_{n}") for n, buffer in enumerate(private)}
    nests = (replace_buffers(nest, locals_) for nest in region.nests)
    return Region(tuple(replace(nest, value=_sorted_operands(nest.value)) for nest in nests))


def _sorted_operands(value: Expr) -> Expr:
    keys: dict[Expr, str] = {}

    def sort(node: Expr) -> Expr:
        if isinstance(node, Apply) and node.op in COMMUTATIVE:
            node = Apply(node.op, tuple(sorted(node.arguments, key=keys.__getitem__)), node.dtype)
        parts = [_label(node), *map(str, indices_in(node)), *(keys[operand] for operand in node.operands)]
        # Operations first, then values from the region, from memory, and constants last.
        keys[node] = parts[0][0] + hashlib.sha256(" ".join(parts).encode()).hexdigest()
        return node

    return rewrite(value, sort)


def _label(node: Expr) -> str:
    if isinstance(node, Load | Gather):
        buffer = node.buffer
        kind = {Space.LOCAL: f"1{buffer.name}", Space.GLOBAL: "2", Space.CONSTANT: "3"}[buffer.space]
        return f"{kind} {buffer.dtype} {buffer.shape}"
    return f"4 {node.value}" if isinstance(node, Const) else f"0 {node.op if isinstance(node, Apply) else ''}"


def _reduces_within_tiles(region: Region) -> bool:
    """Whether the region is attention, or reduces rows along just the columns or channels of its anchor."""
    if region.attention:
        return True
    products = region.contraction or as_sum_of_products(region.nests[0])
    if products is None or not region.row_axes or any(map(as_contraction, region.nests[1:])):
        return False
    return set(region.row_axes) == set(products.columns or products.batch)
