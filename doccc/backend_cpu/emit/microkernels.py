"""Prints a Tile as a call of its microkernel, in doccc/cpu/multiply.h or transpose.h."""

from collections.abc import Sequence

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.emit.few_queries import print_dot_products, print_weighted_sums
from doccc.backend_cpu.emit.packed import print_packed
from doccc.backend_cpu.emit.prefetch import next_rows_prefetch, print_left_prefetch, print_result_prefetches
from doccc.backend_cpu.emit.scalars import element
from doccc.backend_cpu.emit.scope import Scope, loops
from doccc.backend_cpu.lanes import conditions_at, lane_element, least, limits_of
from doccc.backend_cpu.recipes.attention_steps import DOT_PRODUCTS, WEIGHTED_SUMS
from doccc.backend_cpu.recipes.microkernel import block_rows_of
from doccc.backend_cpu.recipes.transposes import INTERLEAVE, TRANSPOSE, transposed_lanes
from doccc.codegen.c_text import C_TYPES
from doccc.codegen.packed import is_packed
from doccc.ir.addressing import dims_in, ravel, stride, volume
from doccc.ir.expr import Load
from doccc.ir.index import Index, axes_of, ceil_div, substitute, upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.nests import Nest
from doccc.ir.products import unwidened
from doccc.ir.program import Tile

_LINE_BYTES = 64
_UNKNOWN_TAIL = -1
_INLINE = "__attribute__((always_inline))"


def print_tile(scope: Scope, tile: Tile, earlier: Sequence[Nest], later: Sequence[Nest], chip: Chip) -> None:
    """The `earlier` and `later` nests are those around the tile in its step."""
    nest = tile.nest
    outside = [condition for condition in nest.guard if axes_of(condition).isdisjoint(nest.all_axes)]
    with scope.block(f"if ({scope.guard(outside)})" if outside else "") as body:
        if tile.instruction == TRANSPOSE:
            _transpose(body, nest)
        elif tile.instruction == INTERLEAVE:
            _interleave(body, nest)
        elif tile.instruction == DOT_PRODUCTS:
            print_dot_products(body, nest, chip)
        elif tile.instruction == WEIGHTED_SUMS:
            print_weighted_sums(body, nest, chip)
        elif is_packed(tile):
            ends, _ = limits_of(nest.axes[0], conditions_at(nest.axes[0], (), nest.guard))
            print_packed(body, tile, least(ends), _tail_rows(ends, block_rows_of(tile)))
        else:
            _multiply(body, tile, earlier, later, chip)


def _transpose(scope: Scope, nest: Nest) -> None:
    square = nest.axes[-2:]
    assert isinstance(nest.value, Load)
    with loops(scope, nest.axes[:-2], tuple(c for c in nest.guard if axes_of(c).isdisjoint(square))) as body:
        parameters = ", ".join(f"int64_t {axis.name}" for axis in square)
        for name, access in (("source", nest.value), ("target", nest)):
            with body.block(f"auto {name} = [&]({parameters})", square, end="};") as inner:
                inner.line(f"return &{element(inner, access.buffer, access.indices)};")
        ends = (least(limits_of(axis, conditions_at(axis, (), nest.guard))[0]) for axis in square)
        sizes = ", ".join(map(body.index, ends))
        lane = lane_element(nest.buffer.dtype, transposed_lanes(nest.buffer.dtype))
        body.line(f"doccc::transpose<{C_TYPES[lane]}>({sizes}, source, target);")


def _interleave(scope: Scope, nest: Nest) -> None:
    *outer, column, pack = nest.axes
    assert isinstance(nest.value, Load)
    with loops(scope, outer, nest.guard) as body:

        def start(access: Load | Nest) -> str:
            indices = tuple(substitute(index, {column: 0, pack: 0}) for index in access.indices)
            return f"&{element(body, access.buffer, indices)}"

        assert stride(nest.value.address, pack) == column.extent, "the rows follow each other"
        width = body.index(column.extent)
        function = "interleave_pair" if nest.buffer.dtype.bits >= 32 else f"interleave<{pack.extent}>"
        body.line(f"doccc::{function}({start(nest.value)}, {width}, {start(nest)});")


def _multiply(scope: Scope, tile: Tile, earlier: Sequence[Nest], later: Sequence[Nest], chip: Chip) -> None:
    instruction, block_rows = tile.instruction, block_rows_of(tile)
    assert isinstance(instruction, MatrixInstruction)
    nest, (row, column) = tile.nest, tile.nest.axes
    left, right = map(unwidened, nest.value.operands)
    assert isinstance(left, Load)
    assert isinstance(right, Load)
    depth = nest.over[:-1] if instruction.packing > 1 else nest.over
    first = {axis: 0 for axis in nest.all_axes if axis not in (row, *depth)}
    left_address, right_address = substitute(left.address, first), substitute(right.address, first)
    row_offset = substitute(left_address, dict.fromkeys(depth, 0))
    depth_offset = left_address - row_offset
    assert row not in axes_of(depth_offset), "a recipe stages a left operand whose rows differ in shape"

    ends, _ = limits_of(row, conditions_at(row, (), nest.guard))
    tail = _tail_rows(ends, block_rows)
    vectors = upper(column.extent) // instruction.columns

    target = ravel(nest.indices, nest.buffer.shape)
    corner = scope.index(substitute(target, {row: 0, column: 0}))
    accumulator = (
        f"{{{nest.buffer.name} + ({corner}), {stride(target, row)}, {str(nest.accumulates).lower()}}}"
    )
    step_bytes = upper(volume((column, *nest.over[len(depth) :]))) * right.buffer.dtype.size
    blocks = ceil_div(least(ends), block_rows)
    ahead = next_rows_prefetch(scope, nest, right, blocks, earlier, chip) or _prefetch(
        scope, nest, right, step_bytes, blocks
    )
    count = scope.index(least(ends))

    # A lambda that g++ does not inline takes the block's address, and its accumulators then stay in memory.
    with scope.block(f"auto row_offset = [&](int64_t {row.name}) {_INLINE}", [row], end="};") as body:
        body.line(f"return {body.index(row_offset)};")
    with (
        scope.block(f"auto walk = [&](auto& block) {_INLINE}", end="};") as body,
        loops(body, depth, nest.guard) as body,
    ):
        operands = f"{body.index(depth_offset)}, &{right.buffer.name}[{body.index(right_address)}]"
        if left.guard:  # It fails only for the second half of the pair that ends an odd depth.
            assert instruction.packing == 2, "only a pair has a step for its first half"
            is_whole = body.guard(substitute(condition, {nest.over[-1]: 1}) for condition in left.guard)
            body.line(f"if ({is_whole}) block.step({operands});")
            body.line(f"else block.template step<{instruction.microkernel}FirstHalf>({operands});")
        else:
            body.line(f"block.step({operands});")
    with scope.block(f"auto prefetch_row = [&](int64_t {row.name}) {_INLINE}", [row], end="};") as body:
        print_result_prefetches(body, nest, later, chip)
        print_left_prefetch(body, nest, substitute(row_offset, {row: row + block_rows}), depth, chip)
    function = f"doccc::multiply<{instruction.microkernel}, {block_rows}, {vectors}, {tail}>"
    scope.line(
        f"{function}({left.buffer.name}, {count}, {accumulator}, {ahead}, row_offset, walk, prefetch_row);"
    )


def _tail_rows(ends: Sequence[Index], block_rows: int) -> int:
    """The rows of a last, partial block, where the tile's rows stop at one of `ends`.

    The microkernel has a narrower block for a known tail, and masks a full one for an unknown tail.
    """
    tails = {end % block_rows for end in ends} - {0}
    if not tails:
        return 0
    tail, *others = tails
    return tail if isinstance(tail, int) and not others else _UNKNOWN_TAIL


def _prefetch(scope: Scope, nest: Nest, right: Load, step_bytes: int, blocks: Index) -> str:
    """Panels lie in the order of their use, so the next one is fetched while `blocks` go over this one."""
    panel: Index = volume((*nest.over, nest.axes[1]))
    if right.buffer.is_private or panel == right.buffer.size:
        return "doccc::Prefetch<0>{}"
    # Where the caller decides the rows, each step makes enough requests for a single block.
    is_open = bool(dims_in(blocks))
    requests = ceil_div(step_bytes, _LINE_BYTES * (1 if is_open else upper(blocks)))
    start = scope.index(substitute(right.address, dict.fromkeys(nest.all_axes, 0)) + panel)
    divisor = f"{requests} * doccc::larger({scope.index(blocks if is_open else upper(blocks))}, 1)"
    spacing = f"{step_bytes - 1} / ({divisor}) + 1"
    return f"doccc::Prefetch<{requests}>{{uintptr_t(&{right.buffer.name}[{start}]), {spacing}}}"
