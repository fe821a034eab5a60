"""What each CUDA kernel does with the hardware, from its scheduled IR, its schedule and ptxas's report."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.emit.host import Executable
from doccc.backend_cuda.emit.kernel import Emitted
from doccc.backend_cuda.emit.nests import copy_lanes
from doccc.backend_cuda.emit.statements import is_copy
from doccc.backend_cuda.emit.values import Context, Values
from doccc.backend_cuda.instructions import FMA, WARPGROUP_INSTRUCTIONS
from doccc.backend_cuda.recipes.common import VECTOR_BYTES
from doccc.backend_cuda.recipes.grouped import GpuGrouped
from doccc.backend_cuda.recipes.split_factors import SplitFactors
from doccc.backend_cuda.schedule import SECTOR_BYTES
from doccc.codegen.backend import Account
from doccc.codegen.effort import MANY_POINTS, points_of
from doccc.codegen.launches import Launch
from doccc.codegen.packed import is_packed
from doccc.codegen.toolchain import Built
from doccc.ir.addressing import Guard, dims_in, evaluate, guard_of, ravel, stride
from doccc.ir.expr import Buffer, Load, Space
from doccc.ir.index import Atom, Axis, Index, substitute, upper
from doccc.ir.instructions import Fragment, MatrixInstruction
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Remark, statements_in, tiles_in
from doccc.ir.signature import Signature
from doccc.ir.threads import WARP, ThreadLayout

_WELL_COALESCED = 0.75
_BADLY_COALESCED = 0.25
_LARGE_BYTES = 1 << 20
_MANY_SPILLED_BYTES = 512


@dataclass(frozen=True)
class Usage:
    registers: int
    spill_stores: int
    spill_loads: int
    shared_bytes: int


@dataclass(frozen=True)
class _Access:
    """Each thread moves `width` bytes at once, and a warp uses `efficiency` of the sectors it touches."""

    buffer: Buffer
    verb: str
    width: int
    efficiency: float


def accounts_of(executable: Executable, built: Mapping[str, Built], signature: Signature) -> list[Account]:
    usages = parse_ptxas("".join(built[symbol].stderr for symbol in executable.modules))
    emitted = {each.kernel: each for module in executable.modules.values() for each in module}
    accesses = {kernel: list(_accesses(each)) for kernel, each in emitted.items()}
    accounts = []
    for launch, _ in executable.steps:
        each, usage = emitted[launch.kernel], usages.get(launch.kernel.name)
        remarks = (
            *_matrix(each, executable.chip),
            *_grouped(each, executable.chip),
            *_pipeline(each),
            *_memory(each, accesses[launch.kernel]),
            *_scattered_ports(launch, accesses[launch.kernel], signature),
            *_scattered_maps(each, accesses[launch.kernel]),
            *(_resources(each, usage) if usage else ()),
        )
        registers = usage.registers if usage else None
        chip = executable.chip
        accounts.append(Account(chip.arch, launch, each.source, remarks, chip.multiprocessors, registers))
    return accounts


def parse_ptxas(log: str) -> dict[str, Usage]:
    """Each kernel's usage by its name. ptxas leaves out a figure that is zero."""
    _, *parts = re.split(r"Compiling entry function '(\w+)'", log)
    units = ("registers", "bytes spill stores", "bytes spill loads", "bytes smem")
    return {
        name: Usage(*(int(found[1]) if (found := re.search(rf"(\d+) {unit}", text)) else 0 for unit in units))
        for name, text in zip(parts[::2], parts[1::2], strict=True)
    }


def _resources(emitted: Emitted, usage: Usage) -> Iterator[Remark]:
    spills = "no spills"
    if usage.spill_stores or usage.spill_loads:
        spills = f"{usage.spill_stores} bytes of spill stores and {usage.spill_loads} of spill loads"
    message = (
        f"{usage.registers} registers for each of {emitted.layout.block_threads} threads, {spills}, "
        f"and {usage.shared_bytes + emitted.shared_bytes:,} bytes of shared memory"
    )
    yield Remark("analysis", "resources", message, None)
    if usage.spill_loads >= _MANY_SPILLED_BYTES and points_of(emitted.kernel) >= MANY_POINTS:
        remedy = (
            "Raise its max_registers" if emitted.layout.max_registers else "Give it smaller tiles, or tune it"
        )
        message = f"each thread reloads {usage.spill_loads:,} bytes of spilled registers. {remedy}"
        yield Remark("missed", "resources", message, None)


def _matrix(emitted: Emitted, chip: Chip) -> Iterator[Remark]:
    products = [tile for tile in tiles_in([emitted.kernel.loop]) if tile.nest.sums_products]
    if isinstance(emitted.kernel.schedule, SplitFactors) and products:
        shape = "x".join(str(axis.extent) for axis in products[0].nest.all_axes)
        message = f"multiplies f32 tiles of {shape} with wgmma, as {len(products)} products of bf16 parts"
        yield Remark("passed", "matrix", message, None)
        return
    for tile in products:
        instruction = tile.instruction
        assert isinstance(instruction, MatrixInstruction)
        has_faster = instruction.fragment is Fragment.WARP and instruction.left in WARPGROUP_INSTRUCTIONS
        shape = "x".join(str(axis.extent) for axis in tile.nest.all_axes)
        done = f"multiplies {instruction.left} tiles of {shape} with {instruction.name}"
        if is_packed(tile):
            message = f"{done}; it unpacks {instruction.right.bits}-bit weights in registers"
            yield Remark("passed", "matrix", message, None)
        elif instruction == FMA:
            message = f"{done}; --precision tf32, fp16 or bf16 would let it use tensor cores"
            yield Remark("analysis", "matrix", message, None)
        elif has_faster and chip.is_hopper and len(products) == 1:
            needs = f"stored operands of its type, whose depth lies together in runs of {VECTOR_BYTES} bytes"
            yield Remark("passed", "matrix", f"{done}; wgmma would need {needs}", None)
        else:
            yield Remark("passed", "matrix", done, None)


def _grouped(emitted: Emitted, chip: Chip) -> Iterator[Remark]:
    schedule = emitted.kernel.schedule
    is_tallest = isinstance(schedule, GpuGrouped) and schedule.rows >= max(schedule.heights)
    multiplies = any(tile.nest.sums_products for tile in tiles_in([emitted.kernel.loop]))
    if is_tallest and multiplies and chip.is_hopper:
        message = (
            "multiplies its experts without TMA, and again for each group that ends within a tile, "
            "which takes several times as long as a dense product"
        )
        yield Remark("missed", "pipeline", message, None)


def _pipeline(emitted: Emitted) -> Iterator[Remark]:
    layout = emitted.layout
    for loop in statements_in([emitted.kernel.loop]):
        if not isinstance(loop, Loop) or loop.kind is not LoopKind.PIPELINED:
            continue
        steps = upper(loop.axis.extent)
        if loop.stages > 1 and (steps > 1 or layout.is_persistent):
            message = f"pipelines its loop of {steps} step{'s' * (steps != 1)}, {loop.stages} stages deep"
            message += ", from tile to tile" * layout.is_persistent
            message += f", on each of a cluster's {layout.split} blocks" * (layout.split > 1)
            yield Remark("passed", "pipeline", message, None)
        else:
            reason = "it has room for only one stage" if steps > 1 else "its whole depth is one step"
            yield Remark("analysis", "pipeline", f"is not pipelined: {reason}", None)


def _memory(emitted: Emitted, accesses: Sequence[_Access]) -> Iterator[Remark]:
    tiles = tiles_in([emitted.kernel.loop])
    if any(tile.nest.buffer.space is Space.SHARED for tile in tiles):
        yield Remark("passed", "vectorize", "loads its operands' tiles with TMA", None)
    for verb in ("loads", "stores"):
        if not (own := [access for access in accesses if access.verb == verb]):
            continue
        widths = " or ".join(map(str, sorted({access.width for access in own}, reverse=True)))
        done, worst = f"{verb} {widths} bytes a thread", min(access.efficiency for access in own)
        if worst >= _WELL_COALESCED:
            yield Remark("passed", "vectorize", f"{done}, coalesced", None)
        else:
            message = f"{done}, not coalesced: a warp uses as little as {worst:.0%} of the memory it touches"
            yield Remark("analysis", "vectorize", message, None)


def _scattered_ports(launch: Launch, accesses: Sequence[_Access], signature: Signature) -> Iterator[Remark]:
    """The order of an input or an output is the one layout that the user chooses."""
    names = {port.storage: port.name for port in (*signature.inputs, *signature.outputs)}
    storages = {p.name: a.name for p, a in zip(launch.kernel.parameters, launch.arguments, strict=True)}
    for access in accesses:
        name = names.get(storages[access.buffer.name])
        if name and access.efficiency < _BADLY_COALESCED and access.buffer.most_bytes >= _LARGE_BYTES:
            message = (
                f"{access.verb} {name!r} across its rows. "
                "Give it the dimension order of the tensors that it is computed with"
            )
            yield Remark("missed", "vectorize", message, None)


def _scattered_maps(emitted: Emitted, accesses: Sequence[_Access]) -> Iterator[Remark]:
    """A map does little but move data, so what it wastes of each sector it loses in time."""
    if any(nest.combiner or nest.update for nest in emitted.kernel.region.nests):
        return
    worst = min((a.efficiency for a in accesses if a.buffer.most_bytes >= _LARGE_BYTES), default=1)
    if worst < _BADLY_COALESCED and points_of(emitted.kernel) >= MANY_POINTS:
        message = (
            f"is a map that uses {worst:.0%} of the memory it touches: "
            "it skips elements, or transposes them in a way that the `transposes` recipe does not take"
        )
        yield Remark("missed", "layout", message, None)


def _accesses(emitted: Emitted) -> Iterator[_Access]:
    """The threads' own first load and store of each tensor. The rest are mostly a window's other taps."""
    if emitted.kernel.schedule.runs_loops:  # It has no tile whose first warp could stand for the rest.
        return
    firsts: dict[tuple[Buffer, str], tuple[Nest, Nest | Load]] = {}
    for nest in (s for s in statements_in([emitted.kernel.loop]) if isinstance(s, Nest)):
        for read in (read for read in nest.reads if isinstance(read, Load)):
            firsts.setdefault((read.buffer, "loads"), (nest, read))
        firsts.setdefault((nest.buffer, "stores"), (nest, nest))
    for (buffer, verb), (nest, access) in firsts.items():
        if buffer.space is Space.GLOBAL:
            yield _access(emitted.layout, nest, access, verb)


@lru_cache(maxsize=256)  # architectures share many kernels
def _access(layout: ThreadLayout, nest: Nest, access: Nest | Load, verb: str) -> _Access:
    """Places the first warp of the first block as the emitter does, and looks at its addresses."""
    buffer, thread = access.buffer, np.arange(WARP)
    address, guard = ravel(access.indices, buffer.shape), guard_of((*access.guard, *nest.guard))
    point: dict[Atom, Any] = defaultdict(int, {dim: dim.high for dim in dims_in(address)})
    if is_copy(nest):
        (row, column), lanes = nest.axes, copy_lanes(Context(layout, "int", quick=False), nest)
        is_whole = _is_whole(layout, column, lanes, address, guard)
        rows, chunks = upper(row.extent), upper(column.extent) // lanes
        point[row] = thread // chunks if is_whole else thread % rows
        point[column] = (thread % chunks if is_whole else thread // rows) * lanes
    else:
        lanes, is_whole, number = layout.vector, False, Axis("thread", layout.threads)
        point[number] = thread
        for axis in nest.all_axes:
            if layout.is_row(axis):
                point[axis] = evaluate(layout.row(number, 0), point)
            elif layout.is_column(axis):
                point[axis] = thread % layout.per_row * lanes
                is_whole = _is_whole(layout, axis, lanes, address, guard)
    width = buffer.dtype.size * (lanes if is_whole else 1)
    starts = set(np.atleast_1d(evaluate(address, point) * buffer.dtype.size).tolist())
    sectors = {(start - min(starts)) // SECTOR_BYTES for start in starts}
    # One sector is the least that any access costs, so a broadcast wastes nothing.
    efficiency = min(len(starts) * width / (len(sectors) * SECTOR_BYTES), 1) if len(sectors) > 1 else 1
    return _Access(buffer, verb, min(width, VECTOR_BYTES), efficiency)


def _is_whole(layout: ThreadLayout, column: Axis, lanes: int, address: Index, guard: Guard) -> bool:
    if stride(address, column) not in (1, None):  # spares the costly substitution
        return False
    lane = Axis("v", lanes)
    mapping = {column: Axis("vector", column.extent // lanes) * lanes + lane}
    guard = guard_of(substitute(condition, mapping) for condition in guard)
    return Values(Context(layout, "int", quick=False), lane, ()).is_whole(substitute(address, mapping), guard)
