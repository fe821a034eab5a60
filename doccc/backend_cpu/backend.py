"""The CPU target, as the pipeline sees it."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from doccc.backend_cpu.chip import Chip, chips_for, host_name, host_runs
from doccc.backend_cpu.emit.kernel import print_kernel
from doccc.backend_cpu.emit.tables import WEIGHTS_SYMBOL, Variant, print_tables
from doccc.backend_cpu.recipes.attention import FlashAttention
from doccc.backend_cpu.recipes.blocks import Blocks
from doccc.backend_cpu.recipes.contraction import Panels
from doccc.backend_cpu.recipes.fft import Fft
from doccc.backend_cpu.recipes.gemv import Gemv
from doccc.backend_cpu.recipes.grouped import CpuGrouped
from doccc.backend_cpu.recipes.loops import Loops
from doccc.backend_cpu.recipes.packed import Packed
from doccc.backend_cpu.recipes.primitives import Compact, Scan, Sort
from doccc.backend_cpu.recipes.scatter import Scatter
from doccc.backend_cpu.recipes.split_k import CpuSplitK
from doccc.backend_cpu.recipes.swapped import SwappedPanels
from doccc.backend_cpu.recipes.winograd import Winograd
from doccc.backend_cpu.recipes.winograd_1d import Winograd1d
from doccc.backend_cpu.recipes.winograd_bytes import ByteWinograd
from doccc.backend_cpu.remarks import accounts_of
from doccc.codegen.backend import Compile, Emission, Objects, label_of
from doccc.codegen.faults import Checks
from doccc.codegen.launches import launches_of
from doccc.codegen.memory import Weights, plan_memory
from doccc.codegen.toolchain import Toolchain, Unit
from doccc.errors import InputError
from doccc.ir.index import ceil_div
from doccc.ir.types import DType
from doccc.options import Options
from doccc.passes.precision import MULTIPLY
from doccc.schedule.architecture import Architecture
from doccc.schedule.plan import Plan
from doccc.schedule.recipe import Schedule

INCLUDE = Path(__file__).parent / "include"
RECIPES: tuple[type[Schedule[Any]], ...] = (
    Loops,
    Sort,
    Scan,
    Compact,
    Scatter,
    Fft,
    FlashAttention,
    Winograd,
    Winograd1d,
    ByteWinograd,
    CpuGrouped,
    Packed,
    Gemv,
    CpuSplitK,
    SwappedPanels,
    Panels,
    Blocks,
)

_KERNEL_FLAGS = ("-fno-math-errno", "-fno-strict-aliasing", "-ffp-contract=fast", "-Wno-psabi")
_KERNELS = """\
#include "doccc/cpu/kernel.h"

namespace simd = doccc::simd;

namespace {label} {{
{kernels}}}
"""
_UNIT_CHARACTERS = 40_000  # about two seconds of compiling


class CpuBackend:
    def __init__(self, options: Options) -> None:
        if options.precision in ("tf32", "fp8"):
            takes = "the cpu target takes fp32, fp16, bf16 or int8"
            raise InputError(f"CPUs have no {options.precision}: {takes}")
        self.multiply = MULTIPLY.get(options.precision, DType.F32)
        self.chips = chips_for(options.archs)
        self.architectures: Sequence[Architecture[Chip]] = [
            Architecture(
                chip.name,
                chip,
                RECIPES,
                rounds_rows=True,
                keeps_sums=True,
                stacks_vectors=True,
                widens_in_steps=True,
            )
            for chip in self.chips
        ]
        self.limits = self.architectures[0]
        self.toolchain = Toolchain(self.chips[0].machine)

    @property
    def archs(self) -> tuple[str, ...]:
        return tuple(chip.name for chip in self.chips)

    @property
    def key(self) -> str:
        chips = [(chip.name, chip.l1, chip.l2, chip.cores) for chip in self.chips]
        return f"{chips} {self.toolchain.cxx[1:]} {self.toolchain.cxx_version}"

    def device(self, arch: str) -> str | None:
        return host_name() if any(chip.name == arch and host_runs(chip) for chip in self.chips) else None

    def build(self, functions: Sequence[Sequence[Plan]], compile_units: Compile) -> Objects:
        self.toolchain.require_release(oldest_gcc=11, oldest_clang=14)
        weights, checks = Weights(), Checks()
        variants = [
            [
                _variant(plan, chip, label_of(chip.level, number), weights, checks)
                for plan, chip in zip(plans, self.chips, strict=True)
            ]
            for number, plans in enumerate(functions)
        ]
        engine = ('#include "doccc/cpu/engine.h"\n', print_tables(variants))
        units = [unit for variant in chain(*variants) for unit in _kernel_units(variant)]
        units += [Unit(text, includes=(INCLUDE,)) for text in engine]
        files = [built.path for built in compile_units(units)]
        return Objects(files, {WEIGHTS_SYMBOL: weights.pieces}, [_emission(own, checks) for own in variants])


def _emission(variants: Sequence[Variant], checks: Checks) -> Emission:
    return Emission(
        workspace_bytes=max(variant.memory.arena_bytes + variant.scratch_bytes for variant in variants),
        accounts=[account for variant in variants for account in accounts_of(variant)],
        memory=[variant.memory for variant in variants],
        checks=checks.numbered(numbers for variant in variants for numbers in variant.checks),
    )


def _variant(plan: Plan, chip: Chip, label: str, weights: Weights, checks: Checks) -> Variant:
    program, launches = plan.program, launches_of(plan)
    dims = {dim: position for position, dim in enumerate(program.signature.all_dims)}
    distinct = dict.fromkeys(launch.kernel for launch in launches)
    memory = plan_memory([[launch] for launch in launches], program, weights)
    kernels = {kernel: print_kernel(kernel, dims, chip) for kernel in distinct}
    numbers = checks.add(program, launches, {kernel: source.tests for kernel, source in kernels.items()})
    return Variant(chip, label, program, launches, kernels, memory, numbers)


def _kernel_units(variant: Variant) -> Iterator[Unit]:
    """Units of like size. How many there are must not depend on the jobs, or the library would too."""
    texts = sorted((source.text for source in variant.kernels.values()), key=len, reverse=True)
    size = sum(map(len, texts))
    count = min(len(texts), 1 if size < _UNIT_CHARACTERS // 8 else 2 * ceil_div(size, 2 * _UNIT_CHARACTERS))
    for first in range(count):
        source = _KERNELS.format(label=variant.label, kernels="\n".join(texts[first::count]))
        yield Unit(source, flags=(*variant.chip.flags, *_KERNEL_FLAGS), includes=(INCLUDE,))
