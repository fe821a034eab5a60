"""Prints the tables of doccc/cpu/model.h."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from doccc.backend_cpu.chip import Chip
from doccc.backend_cpu.emit.kernel import KernelSource
from doccc.codegen.c_index import c_index
from doccc.codegen.c_text import Writer
from doccc.codegen.launches import Kernel, Launch
from doccc.codegen.memory import MemoryPlan
from doccc.ir.index import Axis, Dim

WEIGHTS_SYMBOL = "doccc_weights"


@dataclass(frozen=True)
class Variant:
    """All that runs the model on one chip."""

    chip: Chip
    launches: Sequence[Launch]
    kernels: Mapping[Kernel, KernelSource]
    memory: MemoryPlan

    @property
    def scratch_bytes(self) -> int:
        return max((source.scratch_bytes for source in self.kernels.values()), default=0)


def print_tables(
    variants: Sequence[Variant], dims: Sequence[Dim], region_count: int, weight_bytes: int
) -> str:
    out = Writer()
    out.line('#include "doccc/cpu/model.h"')
    out.line('#include "doccc/index.h"')
    out.line("using doccc::Place;")
    out.line(f'extern "C" const unsigned char {WEIGHTS_SYMBOL}[];')
    plans = [_print_variant(out, variant, dims) for variant in variants]
    out.line(f"static const doccc::Plan plans[] = {{{', '.join(plans)}}};")
    archs = " and ".join(variant.chip.name for variant in variants)
    fields = f'"{archs}", plans, {len(plans)}, {region_count}, {WEIGHTS_SYMBOL}, {weight_bytes}'
    out.line(f"const doccc::Model doccc::model = {{{fields}}};")
    return out.text()


def _print_variant(out: Writer, variant: Variant, dims: Sequence[Dim]) -> str:
    """Prints what the variant's doccc::Plan points to, and gives its initializer. No table may be empty."""

    def name_of(dim: Axis | Dim) -> str:
        return f"dims[{dims.index(dim)}]"

    level = variant.chip.level
    for kernel, source in variant.kernels.items():
        out.line(f"doccc::Kernel {source.symbol};")
        steps = c_index(kernel.loop.axis.extent, name_of)
        out.line(f"static int64_t {source.symbol}_steps(const int64_t* dims) {{ return {steps}; }}")
    with out.block(f"static const Place arguments_{level}[] =", "};"):
        for launch in variant.launches:
            places = (variant.memory.places[buffer.name] for buffer in launch.arguments)
            out.line(" ".join(f"{{Place::{place.home}, {place.offset}}}," for place in places))
        out.line("{},")
    count = 0
    with out.block(f"static const doccc::Launch launches_{level}[] =", "};"):
        for launch in variant.launches:
            symbol = variant.kernels[launch.kernel].symbol
            out.line(f"{{{symbol}, {symbol}_steps, {count}, {launch.region}}},")
            count += len(launch.arguments)
        out.line("{},")
    tables = f"launches_{level}, {len(variant.launches)}, arguments_{level}, {count}"
    return f"{{doccc::Level::{level}, {tables}, {variant.memory.arena_bytes}, {variant.scratch_bytes}}}"
