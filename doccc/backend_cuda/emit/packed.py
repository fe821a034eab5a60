"""Prints a Tile of quantized weights as calls of its microkernel, in packed.cuh or packed_row.cuh."""

from collections.abc import Mapping

from doccc.backend_cuda.constants import PACKED_RUN
from doccc.backend_cuda.emit.values import Context, Values
from doccc.backend_cuda.recipes.packed_gemv import stages_weights
from doccc.codegen.c_text import C_TYPES
from doccc.codegen.packed import c_format, c_weights, choices_of
from doccc.ir.expr import Expr, Load
from doccc.ir.index import Axis
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.kinds import is_constant
from doccc.ir.program import Tile
from doccc.ir.traversal import accesses, substitute_axes


def emit_prefetches(context: Context, offsets: Mapping[Tile, int]) -> None:
    """They read only constants, so they come before the kernel waits for its inputs.

    `offsets` says where each tile's shared memory starts.
    """
    out, earlier = context.out, None
    for tile, offset in offsets.items():
        if stages_weights(tile):
            if earlier and choices_of(earlier)["holds_back"]:
                out.line(f"{_block(earlier)}::hold_back_copies({_shared(offsets[earlier])});")
            out.line(f"{_block(tile)}::start_copies({_weights(context, tile)}, {_shared(offset)});")
            earlier = tile
        elif choices_of(tile)["prefetch"]:
            (own,) = dict(tile.arguments)["slice"]
            out.line(f"{_block(tile)}::prefetch({_weights(context, tile)}, {context.index(own)});")


def emit_packed(context: Context, tile: Tile, shared_offset: int) -> None:
    instruction, nest, out = tile.instruction, tile.nest, context.out
    assert isinstance(instruction, MatrixInstruction)
    (row, _), (block, inner) = nest.axes, nest.over

    run, lane = Axis("run", block.extent * inner.extent // PACKED_RUN), Axis("v", PACKED_RUN)
    runs_in_block = inner.extent // PACKED_RUN
    place = {block: run // runs_in_block, inner: run % runs_in_block * PACKED_RUN + lane}
    left, values = substitute_axes(_factors(tile)[0], place), Values(context, lane, ())
    with out.block(f"auto left = [&]({context.index_type} {row}, {context.index_type} {run})", "};"):
        if isinstance(left, Load) and (vector := values.vector_load(left)):
            out.line(f"return {vector};")
        else:
            values.prepare(left)
            out.line(f"doccc::Lanes<float, {PACKED_RUN}> lanes;")
            with context.loop(lane):
                out.line(f"lanes.elements[v] = {values.value(left)};")
            out.line("return lanes;")

    options = f"{C_TYPES[instruction.left]}, {choices_of(tile)['parts']}, {context.layout.vector}"
    out.line(f"{_block(tile)}::multiply<{options}>(")
    out.line(f"    {nest.buffer.name}, {_weights(context, tile)},")
    out.line(f"    left, {_shared(shared_offset)});")


def _factors(tile: Tile) -> tuple[Expr, Expr]:
    """The row's element and the weight."""
    left, weight = sorted(tile.nest.value.operands, key=is_constant)
    return left, weight


def _block(tile: Tile) -> str:
    assert isinstance(tile.instruction, MatrixInstruction)
    choices = choices_of(tile)
    names = ("panels", "split", "slices") if stages_weights(tile) else ("rows", "panels", "split", "slices")
    sizes = (c_format(tile), *(str(choices[name]) for name in names))
    return f"{tile.instruction.microkernel}<{', '.join(sizes)}>"


def _shared(offset: int) -> str:
    return f"doccc::shared_memory() + {offset}"


def _weights(context: Context, tile: Tile) -> str:
    """With the number of panels from the tile's first to the last of all."""
    (panels,) = dict(tile.arguments)["panels_left"]
    return f"{c_weights(accesses(_factors(tile)[1]), tile.nest, context.index)}, {context.index(panels)}"
