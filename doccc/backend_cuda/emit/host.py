"""Prints the tables of doccc/host/plan.h, which tell the engine how to launch each plan's kernels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from doccc.backend_cuda.chip import Chip
from doccc.backend_cuda.constants import FAULT_KERNEL_THREADS, HOPPER
from doccc.backend_cuda.dependent_launch import LaunchRole
from doccc.backend_cuda.emit.kernel import Emitted
from doccc.backend_cuda.emit.specialized import tma_copies
from doccc.backend_cuda.recipes.gemv import Gemv
from doccc.backend_cuda.recipes.packed import PackedTiles
from doccc.backend_cuda.recipes.packed_gemv import staged_bytes
from doccc.backend_cuda.recipes.tma import panel_width, tensor_map_of
from doccc.codegen.arena import print_arena
from doccc.codegen.c_index import c_index
from doccc.codegen.c_text import Writer
from doccc.codegen.flow import c_within, print_flow
from doccc.codegen.launches import Kernel, Launch
from doccc.codegen.memory import MemoryPlan, Place
from doccc.ir.addressing import dims_in
from doccc.ir.control import streams_in
from doccc.ir.index import Axis, Dim, Index
from doccc.ir.program import Program, Tile
from doccc.ir.signature import Signature
from doccc.ir.types import DType

_ELEMENTS = {
    DType.F16: "kF16",
    DType.BF16: "kBF16",
    DType.TF32: "kTF32",
    DType.E4M3: "kByte",
    DType.U8: "kByte",
    DType.I8: "kByte",
}


@dataclass(frozen=True)
class Executable:
    """One function on one architecture. `modules` holds the kernels of each fat binary, by its symbol."""

    chip: Chip
    label: str
    program: Program
    steps: Sequence[tuple[Launch, LaunchRole]]
    modules: Mapping[str, Sequence[Emitted]]
    memory: MemoryPlan
    checks: Sequence[range]  # of each step

    @property
    def fault_module(self) -> str | None:
        """The module that also holds the kernel of doccc/device/faults.cuh, if any step can fault."""
        return next(iter(self.modules)) if any(self.checks) else None


def lengths_on_device(signature: Signature) -> set[Dim]:
    """The lengths of the state's caches, which the engine keeps there as 32-bit integers."""
    return {dim for dim in signature.lengths if dim.high < (1 << 31) - 1}


def host_source(functions: Sequence[Sequence[Executable]], weight_bytes: int) -> str:
    out, executables = Writer(), list(chain(*functions))
    out.line('#include "doccc/host/plan.h"')
    out.line('#include "doccc/index.h"')
    for symbol in ("doccc_weights", *(symbol for e in executables for symbol in e.modules)):
        out.line(f'extern "C" const unsigned char {symbol}[];')
    with out.block("namespace doccc"):
        _array(out, "Plan plans", [_PlanWriter(out, executable).write() for executable in executables])
        check_count = sum(len(checks) for executable in executables for checks in executable.checks)
        members = ("plans", len(functions), len(functions[0]), "doccc_weights", weight_bytes, check_count)
        out.line(f"const Library kLibrary = {_braced(members)};")
    return out.text()


def _braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(str(item).lower() if isinstance(item, bool) else str(item) for item in items) + "}"


def _bit_set(positions: Iterable[int]) -> str:
    return f"{sum({1 << position % 64 for position in positions}):#x}u"


def _array(out: Writer, declaration: str, rows: Sequence[str]) -> None:
    with out.block(f"static const {declaration}[] =", "};"):
        for row in rows or ["{}"]:  # C++ has no empty arrays
            out.line(row + ",")


class _PlanWriter:
    def __init__(self, out: Writer, executable: Executable) -> None:
        self._out = out
        self._executable = executable
        self._dims: dict[Axis | Dim, str] = {
            dim: f"frame.dims[{n}]" for n, dim in enumerate(executable.program.signature.all_dims)
        }
        self._streams = streams_in(executable.program.steps)
        self._kernels: dict[Kernel, tuple[int, Emitted]] = {}
        self._printed: set[Dim] = set()
        self._launcher_dims: dict[Kernel, set[Dim]] = {}  # those that its grid and its arguments follow

    def write(self) -> str:
        """Prints the plan's tables, and returns its own initializer."""
        out, chip, modules, steps = (
            self._out,
            self._executable.chip,
            self._executable.modules,
            self._executable.steps,
        )
        label = self._executable.label
        with out.block(f"namespace {label}"):
            counts = self._counts()
            kernels: list[str] = []
            for module, emitted in ((n, e) for n, group in enumerate(modules.values()) for e in group):
                self._kernels[emitted.kernel] = len(kernels), emitted
                layout = emitted.layout
                sizes = (layout.block_threads, emitted.shared_bytes, layout.split)
                kernels.append(_braced((f'"{emitted.kernel.name}"', module, *sizes, layout.fragments)))
                self._printed = self._launcher_dims[emitted.kernel] = set()
                self._launcher(emitted)
            self._printed = set()
            fault_kernel = "kNoKernel"
            if symbol := self._executable.fault_module:
                fault_kernel = str(len(kernels))
                module = list(modules).index(symbol)
                kernels.append(_braced(('"doccc_faults"', module, FAULT_KERNEL_THREADS, 0, 1, False)))
            _array(out, "unsigned char* const modules", list(modules))
            _array(out, "Kernel kernels", kernels)
            parts = self._parts()
            _array(out, "Part parts", parts)
            pairs = zip(steps, self._executable.checks, strict=True)
            _array(out, "Step steps", [self._step(launch, checks) for (launch, _), checks in pairs])
            with (
                out.block("static void describe(int step, const Frame& frame, Launch& launch)"),
                out.block("switch (step)"),
            ):
                for position, (launch, role) in enumerate(steps):
                    pointers = (
                        self._pointer(self._executable.memory.places[b.name]) for b in launch.arguments
                    )
                    arguments = ", ".join(("frame", "launch", str(role.value), *pointers))
                    out.line(f"case {position}: return {launch.kernel.name}({arguments});")
            self._streams_weights([launch for launch, _ in steps])
        memory, launches = self._executable.memory, [launch for launch, _ in steps]
        flow = print_flow(out, label, self._executable.program, launches, memory)
        arena = print_arena(out, label, memory, self._executable.program.signature)
        tables = (("modules", modules), ("kernels", kernels), ("steps", steps), ("parts", parts))
        counted = (item for name, table in tables for item in (f"{label}::{name}", len(table)))
        served = (f'"{chip.arch}"', chip.capability, chip.highest_capability)
        functions = (f"{label}::{name}" for name in ("describe", "streams_weights"))
        return _braced((counts, *served, *counted, flow, arena, fault_kernel, *functions))

    def _streams_weights(self, launches: Sequence[Launch]) -> None:
        def any_runs(chosen: Iterable[Launch]) -> str:
            buckets = dict.fromkeys(launch.sizes for launch in chosen)
            return " || ".join(f"({c_within(sizes, self._index)})" for sizes in buckets) or "false"

        def uses_tma(launch: Launch) -> bool:
            return bool(tma_copies(launch.kernel.loop.body) or staged_bytes(launch.kernel.loop.body))

        gemvs = any_runs(each for each in launches if isinstance(each.kernel.schedule, Gemv | PackedTiles))
        with_tma = any_runs(each for each in launches if uses_tma(each))
        with self._out.block("static bool streams_weights([[maybe_unused]] const Frame& frame)"):
            self._out.line(f"return ({gemvs}) && !({with_tma});")

    def _counts(self) -> str:
        program = self._executable.program
        signature = program.signature
        sizes = [str(port.buffer.most_bytes) for port in signature.inputs + signature.outputs]
        _array(self._out, "size_t most_bytes", sizes)
        lengths = lengths_on_device(signature)
        _array(self._out, "bool is_length", [str(dim in lengths).lower() for dim in signature.dims])
        tables = (f"{self._executable.label}::{name}" for name in ("most_bytes", "is_length"))
        counted = (signature.dims, signature.inner_dims, signature.inputs, signature.outputs, program.regions)
        return _braced((*map(len, counted), *tables))

    def _step(self, launch: Launch, checks: range) -> str:
        # Code for an earlier chip has no instruction with which to wait, even when a later chip runs it.
        starts_early = self._executable.chip.capability >= HOPPER
        loop = self._streams.get(launch.region)
        counter = list(self._dims).index(loop.counter) if loop else "kNoCounter"
        return _braced((launch.region, self._dependencies(launch), starts_early, counter, checks.start))

    def _dependencies(self, launch: Launch) -> str:
        signature = self._executable.program.signature
        places = [self._executable.memory.places[buffer.name] for buffer in launch.arguments]
        firsts = {"input": 0, "output": len(signature.inputs)}
        buffers = (firsts[place.home] + place.offset for place in places if place.home in firsts)
        dims = self._launcher_dims[launch.kernel] | set(dims_in(*(place.shift for place in places)))
        if not dims.isdisjoint(signature.inner_dims):  # which may follow any of the caller's
            dims = set(signature.dims)
        return _braced(map(_bit_set, (map(signature.dims.index, dims), buffers)))

    def _parts(self) -> list[str]:
        inputs = self._executable.program.signature.inputs
        rows = []
        for loop in dict.fromkeys(self._streams.values()):
            lengths = dict(loop.parts)
            for position, port in ((n, port) for n, port in enumerate(inputs) if port.storage in lengths):
                size = self._index(lengths[port.storage] * port.dtype.size)
                function = f"[](const Frame& frame) -> size_t {{ return {size}; }}"
                rows.append(_braced((position, list(self._dims).index(loop.counter), function)))
        return rows

    def _index(self, index: Index) -> str:
        self._printed.update(dims_in(index))
        return c_index(index, self._dims.__getitem__)

    def _launcher(self, emitted: Emitted) -> None:
        out, kernel, layout = self._out, emitted.kernel, emitted.layout
        parameters = "".join(f", const char* {buffer.name}" for buffer in kernel.parameters)
        with out.block(
            f"static void {kernel.name}(const Frame& frame, Launch& launch, int role{parameters})"
        ):
            blocks = self._index(kernel.loop.axis.extent * layout.split)
            if layout.is_persistent:
                room = f"frame.multiprocessors * {layout.resident}"
                if layout.period > 1:
                    room = f"larger({room} / {layout.period}, 1) * {layout.period}"
                blocks = f"smaller({blocks}, {room})"
            out.line(f"launch.kernel = {self._kernels[kernel][0]};")
            out.line(f"launch.blocks = {blocks};")
            out.line("if (launch.blocks == 0) return;")
            for copy in tma_copies(kernel.loop.body):
                out.line(self._tensor_map(copy))
            lengths = (f"frame.lengths + {list(self._dims).index(dim)}" for dim in emitted.lengths)
            for name in (*(buffer.name for buffer in kernel.parameters), "frame.fault", *lengths):
                out.line(f"launch.pointer({name});")
            for value in (*map(self._index, emitted.sizes), "role"):
                out.line(f"launch.integer({value});")
            for value in map(self._index, emitted.divisors):
                out.line(f"launch.divisor({value});")

    def _tensor_map(self, copy: Tile) -> str:
        def listed(indices: Iterable[Index]) -> str:
            return _braced(map(self._index, indices))

        tensor, tile, source = tensor_map_of(copy), copy.nest.buffer, copy.nest.reads[0].buffer
        data = f"{source.name} + {self._index(tensor.offset * source.dtype.size)}"
        element = f"Element::{_ELEMENTS[tile.dtype]}"
        box = (panel_width(tile) * tile.dtype.size, tile.shape[0])
        described = _braced((data, element, listed(tensor.sizes), listed(tensor.strides), *box))
        if im2col := tensor.im2col:
            windows = _braced(map(listed, (im2col.lower, im2col.upper, im2col.step)))
            return f"launch.window_map({described}, {windows});"
        return f"launch.box_map({described});"

    def _pointer(self, place: Place) -> str:
        shift = f" + ({self._index(place.shift)})" if place.shift else ""
        if place.home in ("input", "output"):
            return f"frame.{place.home}s[{place.offset}]{shift}"
        if place.home == "arena":
            return f"frame.arena + frame.slot_starts[{place.offset}]{shift}"
        return f"frame.weights + {place.offset}{shift}"
