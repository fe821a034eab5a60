"""Prints the tables of doccc/cpu/model.h."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.emit.kernel import KernelSource
from doccc.codegen.arena import print_arena
from doccc.codegen.c_index import NameOf, c_index
from doccc.codegen.c_text import Writer
from doccc.codegen.flow import print_flow
from doccc.codegen.launches import Kernel, Launch
from doccc.codegen.memory import MemoryPlan
from doccc.ir.index import Axis, Dim
from doccc.ir.program import Program

WEIGHTS_SYMBOL = "doccc_weights"


@dataclass(frozen=True)
class Variant:
    """All that runs one function on one chip."""

    chip: Chip
    label: str
    program: Program
    launches: Sequence[Launch]
    kernels: Mapping[Kernel, KernelSource]
    memory: MemoryPlan
    checks: Sequence[range]  # of each launch

    @property
    def scratch_bytes(self) -> int:
        return max((source.scratch_bytes for source in self.kernels.values()), default=0)


def print_tables(functions: Sequence[Sequence[Variant]]) -> str:
    out = Writer()
    out.line('#include "doccc/cpu/model.h"')
    out.line('#include "doccc/index.h"')
    out.line("using doccc::Place;")
    out.line(f'extern "C" const unsigned char {WEIGHTS_SYMBOL}[];')
    entry_points = []
    for number, variants in enumerate(functions):
        for variant in variants:
            with out.block(f"namespace {variant.label}"):
                out.line(f"constexpr doccc::Plan plan = {_print_variant(out, variant)};")
        plans = (f"{variant.label}::plan" for variant in variants)
        out.line(f"static const doccc::Plan plans{number}[] = {{{', '.join(plans)}}};")
        program = variants[0].program
        entry_points.append(f"{{plans{number}, {len(program.regions)}, {len(program.signature.outputs)}}}")
    out.line(f"static const doccc::EntryPoint functions[] = {{{', '.join(entry_points)}}};")
    archs = " and ".join(variant.chip.name for variant in functions[0])
    most_checks = max((len(checks) for variant in chain(*functions) for checks in variant.checks), default=0)
    fields = f'"{archs}", {len(functions[0])}, functions, {len(functions)}, {most_checks}, {WEIGHTS_SYMBOL}'
    out.line(f"const doccc::Model doccc::model = {{{fields}}};")
    return out.text()


def _print_variant(out: Writer, variant: Variant) -> str:
    """Prints what the variant's doccc::Plan points to, and gives its initializer. No table may be empty."""

    def name_of(dim: Axis | Dim) -> str:
        return f"dims[{variant.program.signature.all_dims.index(dim)}]"

    for kernel, source in variant.kernels.items():
        out.line(f"doccc::Kernel {source.symbol};")
        steps = c_index(kernel.loop.axis.extent, name_of)
        out.line(f"static int64_t {source.symbol}_steps(const int64_t* dims) {{ return {steps}; }}")
    with out.block("static const Place arguments[] =", "};"):
        for launch in variant.launches:
            places = (variant.memory.places[buffer.name] for buffer in launch.arguments)
            out.line(" ".join(f"{{Place::{place.home}, {place.offset}}}," for place in places))
        out.line("{},")
    movers = [_print_mover(out, variant, number, name_of) for number in range(len(variant.launches))]
    count = 0
    with out.block("static const doccc::Launch launches[] =", "};"):
        for launch, checks, mover in zip(variant.launches, variant.checks, movers, strict=True):
            symbol = variant.kernels[launch.kernel].symbol
            numbers = f"{count}, {launch.region}, {checks.start}, {len(checks)}"
            out.line(f"{{{symbol}, {symbol}_steps, {numbers}, {mover}}},")
            count += len(launch.arguments)
        out.line("{},")
    flow = print_flow(out, "flow", variant.program, variant.launches, variant.memory)
    arena = print_arena(out, "arena", variant.memory, variant.program.signature)
    tables = f"launches, {flow}, arguments, {count}"
    return f"{{doccc::Level::{variant.chip.level}, {tables}, {arena}, {variant.scratch_bytes}}}"


def _print_mover(out: Writer, variant: Variant, number: int, name_of: NameOf) -> str:
    """Prints one launch's `move_windows`, if it needs one, and gives its name."""
    shifts = [variant.memory.places[buffer.name].shift for buffer in variant.launches[number].arguments]
    if not any(shifts):
        return "nullptr"
    name = f"move_windows_{number}"
    with out.block(f"static void {name}(void** arguments, void* const* places, const int64_t* dims)"):
        for n, shift in enumerate(shifts):
            if shift:
                out.line(f"arguments[{n}] = static_cast<char*>(places[{n}]) + ({c_index(shift, name_of)});")
    return name
