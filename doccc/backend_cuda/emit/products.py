"""Prints a product of two tiles as a call of its instruction's microkernel.

A microkernel takes whole tiles and no indices, so the nest must say just what the microkernel does.
"""

from doccc.backend_cuda.instructions import FRAGMENT_RUN
from doccc.backend_cuda.recipes.contraction import operand_row
from doccc.codegen.c_text import C_TYPES
from doccc.errors import CompileError
from doccc.ir.expr import Load, Space
from doccc.ir.index import Axis, Index, axes_of, substitute
from doccc.ir.instructions import Fragment, MatrixInstruction
from doccc.ir.nests import Nest
from doccc.ir.products import unwidened
from doccc.ir.program import Stmt, Tile
from doccc.ir.threads import ROWS_OF_A_WARP


def is_asynchronous(statement: Stmt) -> bool:
    """Whether it starts a warpgroup's products, which read shared memory while the threads go on."""
    instruction = statement.instruction if isinstance(statement, Tile) else None
    return isinstance(instruction, MatrixInstruction) and instruction.fragment is Fragment.WARPGROUP


def is_in_order(product: Nest) -> bool:
    """Whether the right operand's tile has its columns in their own order, which packed weights need not."""
    right = unwidened(product.value.operands[1])
    return isinstance(right, Load) and product.axes[1] in right.indices


def product_call(tile: Tile, column_run: int, *extra: str) -> str:
    """A lane's accumulators hold `column_run` neighbouring columns."""
    nest, instruction = tile.nest, tile.instruction
    left, right = map(unwidened, nest.value.operands)
    assert isinstance(instruction, MatrixInstruction)
    assert isinstance(left, Load)
    assert isinstance(right, Load)

    (row, column), (depth,) = nest.axes, nest.over
    is_of_warp = instruction.fragment is Fragment.WARP
    right_tile, right_at = _rows_of_warp(right, row) if is_of_warp else (right.buffer.name, right.indices)
    has_depth_last = right_at == (operand_row(column, column_run), depth)
    has_columns_last = right_at == (depth, column) and column_run == FRAGMENT_RUN
    takes_descriptors = is_asynchronous(tile) and left.buffer.space is Space.SHARED
    has_rows_last = left.indices == (depth, row) and takes_descriptors
    serves_all_warps = is_of_warp and left.buffer.shape[0] == ROWS_OF_A_WARP
    left_tile, left_at = _taps_of(left, row, depth) if takes_descriptors else (left.buffer.name, left.indices)
    has_left = left_at == (row % ROWS_OF_A_WARP if serves_all_warps else row, depth) or has_rows_last
    may_overwrite = takes_descriptors and instruction.left.is_half
    is_guarded = nest.guard or left.guard or right.guard
    is_whole = (nest.accumulates or may_overwrite) and nest.indices == nest.axes and not is_guarded
    if not (is_whole and has_left and (has_depth_last or has_columns_last)):
        raise CompileError(f"invalid IR: {instruction.name} cannot compute {nest.buffer.name} as written")

    options = [C_TYPES[instruction.left]]
    if instruction.left.is_integer:
        options = [f"doccc::Bytes<{C_TYPES[instruction.left]}, {C_TYPES[instruction.right]}>"]
    if is_of_warp:
        options.append(str(has_depth_last).lower())
    elif takes_descriptors and any(flags := (has_rows_last, has_columns_last, not nest.accumulates)):
        options += (str(flag).lower() for flag in flags)
    arguments = ", ".join((nest.buffer.name, left_tile, right_tile, *extra))
    return f"{instruction.microkernel}<{', '.join(options)}>({arguments});"


def _taps_of(left: Load, row: Axis, depth: Axis) -> tuple[str, tuple[Index, ...]]:
    """The left operand and its indices. Where taps share that tile, as if each had a copy of its own."""
    width = left.buffer.shape[1]
    dilation = substitute(left.indices[0], {row: 0, depth: width})
    if width == depth.extent or left.indices != (row + depth // width * dilation, depth % width):
        return left.buffer.name, left.indices
    return f"doccc::taps_of<{row.extent}, {dilation}>({left.buffer.name})", (row, depth)


def _rows_of_warp(right: Load, row: Axis) -> tuple[str, tuple[Index, ...]]:
    """The right operand and its indices. Where each warp has rows of its own in that tile, only those."""
    if row not in axes_of(*right.indices):
        return right.buffer.name, right.indices
    count = right.buffer.shape[0] // (row.extent // ROWS_OF_A_WARP)
    own_row = right.indices[0] - row // ROWS_OF_A_WARP * count
    return f"doccc::rows_of_warp<{count}>({right.buffer.name})", (own_row, right.indices[1])
