"""Brings a contraction's factors into the form that a microkernel reads.

The left factor is read where it lies if it can be. The right one is packed in the order of its use, unless it
is so narrow that it already lies so. Where it meets few rows, each step packs its own part in scratch.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.recipes.blocks import in_advance
from doccc.backend_cpu.recipes.microkernel import Microkernel
from doccc.backend_cpu.recipes.transposes import INTERLEAVE, with_transposes
from doccc.ir.addressing import Guard, dims_in, extents, guard_of, is_multiple, mean_stride, stride, volume
from doccc.ir.expr import Expr, Load, Space, cast
from doccc.ir.folding import is_static
from doccc.ir.index import Axis, Index, axes_of, ceil_div, substitute, upper
from doccc.ir.kinds import Contraction, is_constant
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Stmt, Tile
from doccc.ir.transform import define, guarded, reindex, result_of
from doccc.ir.traversal import accesses, axes_in, substitute_axes
from doccc.ir.types import DType
from doccc.schedule.tiling import grid
from doccc.schedule.windows import find_windows

_LINE_BYTES = 64
_SHORT_ROW_BYTES = 256
_FEW_ROWS = 64
_LARGE_FACTOR = 1 << 16  # elements
_FEWEST_COLUMNS_TO_TURN, _LEAST_DEPTH_TO_TURN = 128, 64


@dataclass(frozen=True)
class Operand:
    """A plain load, and the statements that must run before it: once, or `in_step` before each chunk."""

    value: Expr
    preparation: tuple[Stmt, ...] = ()
    in_step: tuple[Stmt, ...] = ()


def plain_left(name: str, contraction: Contraction, microkernel: Microkernel) -> Operand:
    """A padded, converted or computed factor is stored first: once, not once for each tap of a window.

    For dot products, the last axis of the depth is contiguous. Integers have room after it for a whole step.
    """
    left, last = contraction.left, contraction.depth[-1]
    is_transposed = _is_worth_transposing(contraction)
    if _is_plain(contraction, microkernel) and not is_transposed:
        return Operand(left)
    value, windows = find_windows(left, contraction.nest.axes, contraction.depth)
    if microkernel.pack and any(window.tap is last and window.dilation != 1 for window in windows):
        value, windows = find_windows(left, contraction.nest.axes, contraction.depth[:-1])
    positions: dict[Axis, Index] = {
        axis: axis for axis in contraction.nest.all_axes if axis in axes_in(value)
    }
    positions.update({window.axis: window.position for window in windows})
    address = next((read.address for read in accesses(value) if isinstance(read, Load)), 0)
    axes = sorted(positions, key=lambda axis: (is_transposed and axis is last, -mean_stride(address, axis)))
    if microkernel.pack:
        inner = next((window.axis for window in windows if window.tap is last), last)
        axes = [*(axis for axis in axes if axis is not inner), inner]
        positions.setdefault(inner, inner)
    if value.dtype.is_integer:
        staged = define(name, axes, cast(value, microkernel.left), Space.GLOBAL)
        shape = (*extents(axes[:-1]), axes[-1].extent + _overhang(last, microkernel))
        staged = replace(staged, buffer=replace(staged.buffer, shape=shape))
    else:
        staged = define(name, axes, value, Space.GLOBAL, microkernel.left)
    return Operand(staged.buffer[[positions[axis] for axis in axes]], in_advance(staged, microkernel.chip))


def _overhang(axis: Axis, microkernel: Microkernel) -> Index:
    """How far the last step along an axis of the depth passes its end."""
    if is_multiple(axis.extent, microkernel.step):
        return 0
    return ceil_div(axis.extent, microkernel.step) * microkernel.step - axis.extent


def _is_worth_transposing(contraction: Contraction) -> bool:
    """Whether many panels would each meet a new cache line of the left factor at every step of the depth."""
    if len(contraction.depth) > 1 or upper(volume(contraction.columns)) < _FEWEST_COLUMNS_TO_TURN:
        return False
    (depth,) = contraction.depth
    loads = (read for read in accesses(contraction.left) if isinstance(read, Load))
    is_across = any(mean_stride(read.address, depth) * read.buffer.dtype.size > _LINE_BYTES for read in loads)
    return is_across and upper(depth.extent) >= _LEAST_DEPTH_TO_TURN


def _is_plain(contraction: Contraction, microkernel: Microkernel) -> bool:
    left, last = contraction.left, contraction.depth[-1]
    if not isinstance(left, Load) or left.guard or left.buffer.dtype is not microkernel.left:
        return False
    if left.dtype.is_integer and _overhang(last, microkernel) != 0:
        return False
    along_depth = left.address - substitute(left.address, dict.fromkeys(contraction.depth, 0))
    if not axes_of(along_depth) <= set(contraction.depth):
        return False
    return not microkernel.pack or stride(left.address, last) == 1


def in_steps(
    left: Expr, right: Expr, depth: Sequence[Axis], microkernel: Microkernel
) -> tuple[Expr, Expr, list[Axis]]:
    """The factors and the depth, where each step of the depth is what one instruction covers.

    A last step that passes the end is padded with zeros in the right factor. A left factor of floats is
    padded too, since its next element belongs to another window or row, and may be a NaN.
    """
    if not microkernel.pack:
        return left, right, list(depth)
    last = depth[-1]
    packs = Axis(f"{last.name}_packs", ceil_div(last.extent, microkernel.step))
    position = packs * microkernel.step + microkernel.pack[0]
    exists = [last.extent - 1 - position]
    left, right = (substitute_axes(factor, {last: position}) for factor in (left, right))
    left = guarded(left, exists, 0) if left.dtype.is_float else left
    return left, guarded(right, exists, 0), [*depth[:-1], packs]


def is_streamed(contraction: Contraction) -> bool:
    """Whether a large right factor meets so few rows that it should not pass through memory to be packed."""
    right, size = contraction.right, upper(volume((*contraction.depth, *contraction.columns)))
    if (
        not isinstance(right, Load)
        or is_constant(right)
        or not right.dtype.is_float
        or not contraction.columns
    ):
        return False
    lies_along_columns = stride(right.address, contraction.columns[-1]) == 1
    return lies_along_columns and upper(volume(contraction.rows)) <= _FEW_ROWS and size >= _LARGE_FACTOR


def lies_as_panels(contraction: Contraction, width: int, microkernel: Microkernel) -> bool:
    """Whether a right factor in memory has whole panels, and packing them would gain nothing."""
    right, (column, *others) = contraction.right, contraction.columns
    if not isinstance(right, Load) or right.guard or is_constant(right) or microkernel.pack or others:
        return False
    pitch = stride(right.address, contraction.depth[-1])
    is_short = upper(column.extent) * right.buffer.dtype.size <= _SHORT_ROW_BYTES
    is_dense = pitch == column.extent and is_short
    has_panels = stride(right.address, column) == 1 and is_multiple(column.extent, width)
    return is_dense and has_panels and right.buffer.dtype is microkernel.right


def packed(
    name: str,
    value: Expr,
    outer: Sequence[Axis],
    inner: Sequence[Axis],
    microkernel: Microkernel,
    used: Iterable[Index] = (),
) -> Operand:
    """`value` stored along those of the `outer` axes that it uses, and all the `inner` ones.

    At run time, only the part where the guard `used` holds is stored.
    """
    axes = [*(axis for axis in outer if axis in axes_in(value)), *inner, *microkernel.pack]
    nest = replace(define(name, axes, value, Space.GLOBAL, microkernel.right), guard=guard_of(used))
    if is_static(nest) and is_constant(value):
        nest = define(name, axes, value, Space.CONSTANT, microkernel.right)
    elif microkernel.pack and len(inner) > 1:
        return Operand(result_of(nest), (_interleaved(nest, len(inner) + 1, microkernel.chip),))
    return Operand(result_of(nest), in_advance(nest, microkernel.chip))


def packed_in_step(
    value: Expr, guard: Guard, panel: Axis, inner: Sequence[Axis], microkernel: Microkernel
) -> Operand:
    """One step's panels in scratch, with zeros where the `guard` fails.

    They are filled a row of the factor at a time, as it lies in memory. Only a last panel needs masks.
    """
    *depth, column = inner
    nest = define("panels", (panel, *inner), value, dtype=microkernel.right)
    rows = replace(nest, axes=(*depth, panel, column))
    is_whole = guard_of(substitute(condition, {column: column.extent - 1}) for condition in guard)
    is_begun = guard_of(substitute(condition, {column: 0}) for condition in guard)
    tails = (
        replace(nest, value=guarded(value, guard, 0), guard=guard_of((*is_begun, -1 - condition)))
        for condition in is_whole
        if condition not in is_begun
    )
    return Operand(result_of(nest), in_step=(replace(rows, guard=is_whole), *tails))


def _interleaved(nest: Nest, rank: int, chip: Chip) -> Loop:
    """Packs one panel of `rank` dimensions in each step: first with its depth whole, and then interleaved."""
    outer, (*others, packs, column, pack) = nest.axes[:-rank], nest.axes[-rank:]
    step, numbers = grid("step", *extents(outer))
    nest = reindex(nest, dict(zip(outer, numbers, strict=True)), nest.axes[-rank:], ())
    size = pack.extent
    whole = Axis("whole_depth", packs.extent * size)
    plain = reindex(nest, {packs: whole // size, pack: whole % size}, (*others, whole, column), ())
    plain = replace(define(f"{nest.buffer.name}_plain", plain.axes, plain.value), guard=plain.guard)
    interleaved = Tile(INTERLEAVE, replace(nest, value=plain.buffer[(*others, packs * size + pack, column)]))
    return Loop(step, LoopKind.PARALLEL, (*with_transposes([plain], chip), interleaved))


def has_fixed_filters(contraction: Contraction, sums: DType = DType.F32) -> bool:
    """Whether it is a product with `sums` of that type, and weights that can be transformed at build time."""
    nest, right = contraction.nest, contraction.right
    if not (isinstance(right, Load) and right.buffer.space is Space.CONSTANT) or contraction.has_gather:
        return False
    if dims_in(right.address, *extents(contraction.batch + contraction.columns + contraction.depth)):
        return False
    return nest.value.dtype is sums and upper(volume(nest.all_axes)) > 0
