"""What each CPU kernel does with the hardware, from its scheduled IR."""

from collections.abc import Iterator

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.emit.groups import groups_of
from doccc.backend_cpu.emit.tables import Variant
from doccc.backend_cpu.emit.vectors import lacks_vector_form
from doccc.backend_cpu.lanes import lane_stride, lane_type
from doccc.backend_cpu.recipes.microkernel import block_rows_of
from doccc.backend_cpu.recipes.transposes import TRANSPOSE
from doccc.codegen.backend import Account
from doccc.codegen.effort import MANY_POINTS, innermost
from doccc.codegen.launches import Kernel
from doccc.codegen.packed import is_packed
from doccc.ir.addressing import ravel, stride, volume
from doccc.ir.expr import Apply, Load, Space
from doccc.ir.index import upper
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.nests import Nest
from doccc.ir.program import Remark, Tile, tiles_in
from doccc.ir.traversal import dependence
from doccc.ir.types import DType
from doccc.schedule.packed_weights import PANEL

_CACHE_LINE = 64


def accounts_of(variant: Variant) -> list[Account]:
    chip, sources = variant.chip, variant.kernels
    remarks = {kernel: list(_remarks(kernel, chip, sources[kernel].scratch_bytes)) for kernel in sources}
    return [
        Account(chip.name, launch, sources[launch.kernel].text, remarks[launch.kernel], chip.cores)
        for launch in variant.launches
    ]


def _remarks(kernel: Kernel, chip: Chip, scratch_bytes: int) -> Iterator[Remark]:
    tiles = [(s, runs) for s, runs in innermost([kernel.loop]) if isinstance(s, Tile)]
    yield from (_matrix(tile, chip) for tile, _ in tiles if isinstance(tile.instruction, MatrixInstruction))
    transposed = [(tile.nest, runs) for tile, runs in tiles if tile.instruction == TRANSPOSE]
    if size := sum(runs * upper(volume(nest.axes)) * nest.buffer.dtype.size for nest, runs in transposed):
        yield Remark("analysis", "layout", f"transposes up to {size:,} bytes in registers", None)
    yield from _vectors(kernel, chip)
    yield from _slow_loops(kernel)
    if scratch_bytes:
        yield Remark("analysis", "resources", f"{scratch_bytes:,} bytes of scratch for each thread", None)


def _matrix(tile: Tile, chip: Chip) -> Remark:
    instruction = tile.instruction
    assert isinstance(instruction, MatrixInstruction)
    width = upper(tile.nest.axes[1].extent)
    columns = min(width, PANEL) if is_packed(tile) else width
    block = f"{block_rows_of(tile)}x{columns} {instruction.accumulator} sums"
    message = f"multiplies with {instruction.name}, keeping {block} in registers"
    if is_packed(tile):
        rows = "int8, with a scale for each block" if instruction.left is DType.I8 else "float32"
        message += f"; it unpacks {instruction.right.bits}-bit weights there, and its rows are {rows}"
    elif instruction.left is DType.F32 and chip.machine == "x86_64":
        needs = "--precision bf16" + " and --arch x86-64-v4+bf16" * (not chip.has_bf16_dot)
        message += f"; dot_bf16 would need {needs}"
    if instruction.left is DType.I16:
        extension = "vnni" if chip.machine == "x86_64" else "dotprod"
        message += f"; dot_i8 would need --arch {chip.name}+{extension}"
    return Remark("passed", "matrix", message, None)


def _vectors(kernel: Kernel, chip: Chip) -> Iterator[Remark]:
    """Tells of the loops that touch memory other than constants and scratch."""
    nests = (s for s, _ in innermost([kernel.loop]) if isinstance(s, Nest))
    in_memory = (n for n in nests if any(a.buffer.space is Space.GLOBAL for a in (n, *n.reads)))
    for group in groups_of(in_memory, chip):
        if group.dtype is None:
            has_lanes = all(map(lane_type, group.nests))
            reason = "no axis fills a vector" if has_lanes else "its types have no vectors"
            yield Remark("analysis", "vectorize", f"has a scalar loop: {reason}", None)
            continue
        lanes = chip.lanes(group.dtype)
        loads = (read for nest in group.nests for read in nest.reads if isinstance(read, Load))
        addresses = {
            "loads": [read.address for read in loads if read.buffer.space is Space.GLOBAL],
            "stores": [ravel(n.indices, n.buffer.shape) for n in group.nests if not n.buffer.is_private],
        }
        for verb in (verb for verb in addresses if addresses[verb]):
            done = f"{verb} vectors of {lanes} lanes"
            if all(lane_stride(address, group.axes[-1], lanes) in (0, 1) for address in addresses[verb]):
                yield Remark("passed", "vectorize", f"{done}, contiguous", None)
            else:
                yield Remark("analysis", "vectorize", f"{done}, some of them lane by lane", None)


def _slow_loops(kernel: Kernel) -> Iterator[Remark]:
    if any(tile.nest.sums_products for tile in tiles_in([kernel.loop])):
        return  # Its products take far longer than what goes on around them.
    for nest, runs in innermost([kernel.loop]):
        if not isinstance(nest, Nest):
            continue
        for node, axes in dependence(nest.value).items():
            points = runs * upper(volume(axis for axis in nest.all_axes if axis in axes))
            if isinstance(node, Apply) and lacks_vector_form(node) and points >= MANY_POINTS:
                message = f"computes {node.op.value} in {node.dtype} one element at a time"
                has_narrower = not lacks_vector_form(node, DType.F32)
                yield Remark("missed", "vectorize", message + ". In f32 it has vectors" * has_narrower, None)
        if runs * upper(volume(nest.axes)) >= MANY_POINTS and _transposes_singly(nest):
            message = (
                "transposes one element at a time, with a cache line for each. "
                "Tiles would need numbers, in at least half a vector along both axes"
            )
            yield Remark("missed", "layout", message, None)


def _transposes_singly(nest: Nest) -> bool:
    """Whether a map's innermost loop jumps through a tensor that is contiguous along another of its axes."""
    if nest.combiner or nest.update or len(nest.axes) < 2:
        return False
    *outer, last = nest.axes
    accesses: list[Nest | Load] = [nest, *(read for read in nest.reads if isinstance(read, Load))]
    for access in accesses:
        buffer, address = access.buffer, ravel(access.indices, access.buffer.shape)
        jumps = upper(stride(address, last) or 0) * buffer.dtype.size >= _CACHE_LINE
        if buffer.space is Space.GLOBAL and jumps and any(stride(address, axis) == 1 for axis in outer):
            return True
    return False
