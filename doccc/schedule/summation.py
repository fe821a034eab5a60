"""Splitting a reduction into parts, which keeps a long floating-point sum from drifting.

Each addition rounds to the precision of the running total, so the error of one chain of additions grows with
its length, and in proportion to it where the terms are alike. No recipe therefore lets a chain grow long. It
sums the terms in short blocks, and adds up many blocks in float64. The order depends only on the schedule.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from doccc.ir.addressing import Guard, guard_of, volume
from doccc.ir.expr import Load, Space, cast, const
from doccc.ir.index import Axis, axes_of, ceil_div, minimum, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import Op, identity
from doccc.ir.program import Loop, LoopKind, Region, Stmt
from doccc.ir.transform import define, padded_terms, reindex, result_of
from doccc.ir.traversal import axes_in
from doccc.ir.types import DType
from doccc.schedule.cutting import block_counts, block_sizes, inner_axes
from doccc.schedule.tiling import Span, grid, mapping_of

BLOCK = 16
"""The terms in each block of a sum that is too long for one chain, as in PyTorch's cascade summation."""

SHORT_CHAIN = 2 * BLOCK
ROW_CHAIN = 64  # PyTorch has no cascade in a softmax either, and an unsplit sum shares a loop with its terms
POOL_CHAIN = 128  # up to 11 by 11 taps, which neighbouring windows then load together
LONG_CHAIN = 1024


def longest_chain(region: Region) -> int:
    """How many terms the region's sums may add one after another.

    Frameworks sum a filter's window in one chain too, and rounded factors err more than a long chain does.
    """
    anchor = region.nests[0]
    if anchor.multiply in (DType.TF32, DType.F16, DType.BF16):
        return LONG_CHAIN
    if _has_overlapping_windows(anchor):
        return LONG_CHAIN if anchor.sums_products else POOL_CHAIN
    return ROW_CHAIN if region.row_axes else SHORT_CHAIN


def _has_overlapping_windows(nest: Nest) -> bool:
    """Whether it reads each element at least twice, which a sum that is merely padded does not."""
    loads = (read for read in nest.reads if isinstance(read, Load) and nest.over)
    return any(upper(volume(axes_in(read))) >= 2 * upper(read.buffer.size) for read in loads)


def rounded_terms(nest: Nest) -> int:
    """The most terms that the nest adds with rounding, which is none unless it is a floating-point sum."""
    return upper(volume(nest.over)) if nest.combiner is Op.ADD and nest.value.dtype.is_float else 0


def split(nest: Nest, name: str, terms: int, multiple: int = 1) -> tuple[Axis, Nest]:
    """An axis that numbers parts of at most `terms` terms, and the reduction of the part that it names.

    Parts are rectangles, and begin at a `multiple` along the last reduced axis.
    """
    sizes = block_sizes(nest.over, terms, multiple)
    part, numbers = grid(name, *block_counts(nest.over, sizes))
    spans = []
    for axis, size, number in zip(nest.over, sizes, numbers, strict=True):
        # Where the extent is open, a short sum must not pay for the whole of a part.
        inner = Axis(f"{axis.name}_in", minimum(size, axis.extent)) if size > 1 else None
        spans.append(Span((axis,), number * size, inner))
    one = reindex(replace(nest, accumulates=True), mapping_of(spans), nest.axes, inner_axes(spans))
    tails = (condition for span in spans for condition in span.guard)
    return part, replace(one, accumulates=False, guard=guard_of((*one.guard, *tails)))


def in_strips(nest: Nest, terms: int) -> list[Stmt]:
    """Combines each part's result with the nest's buffer in turn."""
    assert nest.combiner
    strip, one = split(nest, "strip", terms)
    start = const(identity(nest.combiner, nest.value.dtype), nest.value.dtype)
    loop = Loop(strip, LoopKind.SERIAL, (replace(one, accumulates=True),))
    return [Nest(nest.axes, nest.buffer, nest.indices, start), loop]


def side_by_side(nest: Nest, terms: int, multiple: int) -> list[Nest]:
    """Stores the results of all parts in a local, and then reduces that."""
    part, one = split(nest, "part", terms, multiple)
    partial = into_local(f"{nest.buffer.name}_parts", replace(one, axes=(*nest.axes, part)))
    final = replace(nest, value=result_of(partial), over=(part,), guard=_result_guard(one), multiply=None)
    return [partial, final]


def across_kernels(nest: Nest, count: int) -> tuple[list[Nest], Nest]:
    """The nests that store the results of `count` parts in memory, and the one that then combines them."""
    part, step = Axis("share", count), Axis("step", ceil_div(volume(nest.over), count))
    span = Span.tile(nest.over, part, step)
    axes = (part, *nest.axes)
    terms = padded_terms(nest, span.mapping, span.guard)
    share = define("partial", axes, terms, over=(step,), combiner=nest.combiner)
    stored = define("parts", axes, result_of(share), Space.GLOBAL)
    return [share, stored], replace(nest, value=result_of(stored), over=(part,), multiply=None)


def in_blocks(
    nest: Nest, terms: int, multiple: int = 1, within: Callable[[Nest], list[Stmt]] = lambda nest: [nest]
) -> list[Stmt]:
    """Adds each block's sum to a running total, which is a float64 unless the blocks are few.

    `within` gives the statements that sum one block.
    """
    block, one = split(nest, f"{nest.buffer.name}_step", terms, multiple)
    partial = into_local(f"{nest.buffer.name}_block", one)
    dtype = DType.F64 if upper(block.extent) > BLOCK else nest.value.dtype
    result = replace(nest, guard=_result_guard(nest))
    return summed_over(block, within(partial), partial, result, dtype)


def summed_over(axis: Axis, body: Sequence[Stmt], partial: Nest, result: Nest, dtype: DType) -> list[Stmt]:
    """Runs `body` at each step of `axis`, and sums in `dtype` what it leaves in the buffer of `partial`.

    The total is rounded once, and stored where `result` stores.
    """
    total = define(f"{result.buffer.name}_total", result.axes, const(0, dtype))
    value = result_of(total) + cast(result_of(partial), dtype)
    added = replace(total, value=value, guard=_result_guard(partial))
    rounded = cast(result_of(total), result.value.dtype)
    stored = Nest(result.axes, result.buffer, result.indices, rounded, guard=result.guard)
    return [total, Loop(axis, LoopKind.SERIAL, (*body, added)), stored]


def into_local(name: str, nest: Nest) -> Nest:
    """The nest, storing to a new local that has a dimension for each of its axes."""
    return replace(nest, buffer=define(name, nest.axes, nest.value).buffer, indices=nest.axes)


def _result_guard(nest: Nest) -> Guard:
    """The conditions that skip whole results, rather than some of their terms."""
    return tuple(condition for condition in nest.guard if axes_of(condition).isdisjoint(nest.over))
