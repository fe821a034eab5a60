"""Prints one kernel, with the struct of its arguments."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from doccc.backend_cuda.emit.loops import LoopPrinter
from doccc.backend_cuda.emit.nests import exchanged_bytes
from doccc.backend_cuda.emit.ping_pong import PingPong
from doccc.backend_cuda.emit.specialized import Specialized, tma_copies
from doccc.backend_cuda.emit.statements import Statements
from doccc.backend_cuda.emit.stationary import Stationary
from doccc.backend_cuda.emit.values import Context
from doccc.backend_cuda.recipes.tma import tensor_map_of
from doccc.backend_cuda.schedule import CudaRecipe, entry_registers
from doccc.codegen.c_index import c_index
from doccc.codegen.c_text import C_TYPES, Writer
from doccc.codegen.faults import Test
from doccc.codegen.launches import Kernel
from doccc.ir.addressing import dims_in
from doccc.ir.index import Axis, Dim, Index
from doccc.ir.threads import ThreadLayout


@dataclass(frozen=True)
class Emitted:
    """The arguments are, in order: tensor maps, buffers, fault words, lengths, sizes, the role, and divisors.

    `lengths` are the dimensions that it takes by their addresses on the device.
    """

    kernel: Kernel
    layout: ThreadLayout
    source: str
    shared_bytes: int
    lengths: tuple[Dim, ...]
    sizes: tuple[Index, ...]
    divisors: tuple[Index, ...]
    tests: tuple[Test, ...]


def emit_kernel(kernel: Kernel, growing: Set[Dim] = frozenset()) -> Emitted:
    """It reads the `growing` dimensions from memory, where its arguments then stay the same."""
    assert isinstance(kernel.schedule, CudaRecipe)
    loop, layout = kernel.loop, kernel.loop.layout
    assert layout, "the parallel loop of a CUDA kernel has a thread layout"
    context = Context(layout, kernel.index_type, kernel.schedule.quick)
    if layout.producers:
        kind = PingPong if layout.takes_turns else Stationary if layout.period else Specialized
        specialized = kind(context, loop)
        specialized.emit_kernel()
        shared_bytes = specialized.shared_bytes
    elif kernel.schedule.runs_loops:
        printer = LoopPrinter(context)
        _bind_block(context, loop.axis)
        printer.emit_kernel(loop.body)
        shared_bytes = printer.shared_bytes
    else:
        statements = Statements(context)
        statements.reserve(exchanged_bytes(layout, kernel.region.nests))
        _bind_block(context, loop.axis)
        statements.emit_block(loop.body)
        context.out.line("launch.finish_in_last_block();")
        shared_bytes = statements.shared_bytes
    mapped = (size for copy in tma_copies(loop.body) for size in tensor_map_of(copy).sizes)
    is_patched_anyway = not growing.isdisjoint(dims_in(*mapped))
    sizes = _Sizes(context.sizes, frozenset() if is_patched_anyway else growing)
    source = _framed(kernel, context, sizes)
    arguments = tuple(sizes.lengths), tuple(sizes.passed), tuple(context.divisors)
    return Emitted(kernel, layout, source, shared_bytes, *arguments, context.fault_words.tests)


class _Sizes:
    """The names of a kernel's sizes: those that are `passed`, and those `derived` from its `lengths`."""

    def __init__(self, names: Mapping[Index, str], growing: Set[Dim]) -> None:
        self.derived = {size: name for size, name in names.items() if not growing.isdisjoint(dims_in(size))}
        self.passed = {size: name for size, name in names.items() if size not in self.derived}
        self.lengths: dict[Dim, str] = {}
        for dim in dims_in(*self.derived):
            if dim in growing:
                self.lengths.setdefault(dim, f"length{len(self.lengths)}")
            else:
                self.passed.setdefault(dim, f"dim{len(self.passed)}")

    def name_of(self, dim: Axis | Dim) -> str:
        return self.lengths[dim] if isinstance(dim, Dim) and dim in self.lengths else self.passed[dim]


def _bind_block(context: Context, axis: Axis) -> None:
    """Each step of the parallel loop is a block, or else a cluster, in which a block has a rank."""
    blocks = context.layout.split
    if blocks == 1:
        context.bind_block(axis, "doccc::block_index()")
        return
    context.rank = rank = Axis("rank", blocks)
    context.bind_block(axis, f"doccc::block_index() / {blocks}")
    context.bind(rank, f"doccc::block_index() % {blocks}")


def _framed(kernel: Kernel, context: Context, named: _Sizes) -> str:
    out, layout = Writer(), context.layout
    members = {
        buffer.name: f"{'' if buffer in kernel.region.outputs else 'const '}{C_TYPES[buffer.dtype]}*"
        for buffer in kernel.parameters
    }
    members["fault"] = "int*"
    sizes = dict.fromkeys(named.passed.values(), context.index_type)
    lengths = dict.fromkeys(named.lengths.values(), "const int*")
    divisors = dict.fromkeys(context.divisors.values(), "doccc::Divisor")
    with out.block(f"struct {kernel.name}_arguments", "};"):
        for number in range(len(tma_copies(kernel.loop.body))):
            out.line(f"doccc::TensorMap map{number};")
        for name, c_type in (
            members | lengths | dict.fromkeys((*sizes, "role"), "int64_t") | divisors
        ).items():
            out.line(f"{c_type} {name};")
    out.line()
    macro, bound = (
        ("DOCCC_LIMITED_KERNEL", entry_registers(layout))
        if layout.max_registers
        else ("DOCCC_KERNEL", layout.resident)
    )
    with out.block(f"{macro}({kernel.name}, {kernel.name}_arguments, {layout.block_threads}, {bound})"):
        for name, c_type in (members | sizes | divisors).items():
            out.line(f"[[maybe_unused]] {c_type} const {name} = arguments.{name};")
        out.line(f"const {context.index_type} thread = doccc::thread_index();")
        out.line("const doccc::DependentLaunch launch{int(arguments.role)};")
        out.line("launch.start();")
        for name in lengths:  # No kernel writes them, so they need no wait.
            out.line(f"const {context.index_type} {name} = *arguments.{name};")
        for size, name in named.derived.items():
            out.line(f"[[maybe_unused]] const {context.index_type} {name} = {c_index(size, named.name_of)};")
        for line in (*context.head.text().splitlines(), *context.out.text().splitlines()):
            out.line(line)
    return out.text()
