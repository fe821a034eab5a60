"""The CUDA target: its options and its build."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

from doccc.backend_cuda.chip import Chip, chip_named
from doccc.backend_cuda.constants import HOPPER, INCLUDE, PACKED_STRIP, SIDE_STREAMS
from doccc.backend_cuda.dependent_launch import concurrent_groups, unchanged_inputs, with_roles
from doccc.backend_cuda.emit.host import Executable, host_source, lengths_on_device
from doccc.backend_cuda.emit.kernel import emit_kernel
from doccc.backend_cuda.merging import merge_kernels
from doccc.backend_cuda.recipes import RECIPES
from doccc.backend_cuda.remarks import accounts_of
from doccc.codegen.backend import Compile, Emission, Objects, label_of
from doccc.codegen.faults import Checks
from doccc.codegen.launches import launches_of
from doccc.codegen.memory import Weights, plan_memory
from doccc.codegen.toolchain import Built, Toolchain, Unit
from doccc.errors import CompileError
from doccc.ir.control import blocks_in
from doccc.ir.index import ceil_div
from doccc.ir.types import DType
from doccc.options import Options
from doccc.passes.precision import MULTIPLY
from doccc.runtime.gpu import list_gpus
from doccc.schedule.architecture import Architecture
from doccc.schedule.plan import Plan

_WITHOUT_A_GPU = ("sm_90a", "sm_80")
# nvcc takes about as long to start as to build one kernel, so a unit holds several.
_FEWEST_KERNELS_IN_A_UNIT = 2
_MOST_UNITS = 8
_LAUNCH_COST = 1 << 23


class CudaBackend:
    def __init__(self, options: Options) -> None:
        self.toolchain = Toolchain()
        # What stays in floating point among 8-bit layers would otherwise take most of the time.
        self.multiply = MULTIPLY.get(options.precision, DType.F16) if options.precision else None
        chips = map(chip_named, options.archs or _default_archs(self.toolchain))
        self._chips = sorted(chips, key=lambda chip: (-chip.capability, not chip.is_hopper))
        self.architectures: Sequence[Architecture[Chip]] = [
            Architecture(
                chip.arch,
                chip,
                RECIPES,
                packs_alike=True,
                prefers_unsigned=False,
                fuses_crops=True,
                replays_steps=True,
                packed_strip=PACKED_STRIP,
                launch_cost=_LAUNCH_COST,
                merge_kernels=merge_kernels,
            )
            for chip in self._chips
        ]
        self.limits = replace(self.architectures[0], other_chips=self._chips[1:])

    @property
    def archs(self) -> tuple[str, ...]:
        return tuple(chip.arch for chip in self._chips)

    @property
    def key(self) -> str:
        return f"{self.archs} {self.toolchain.nvcc_version} {self.toolchain.cxx} {self.toolchain.cxx_version}"

    def device(self, arch: str) -> str | None:
        """Only the first visible GPU counts."""
        chip = chip_named(arch)
        for gpu in list_gpus()[:1]:
            major, minor = gpu.capability
            if chip.capability <= 10 * major + minor <= chip.highest_capability:
                return gpu.name
        return None

    def build(self, functions: Sequence[Sequence[Plan]], compile_units: Compile) -> Objects:
        self._check_nvcc()
        weights, checks = Weights(), Checks()
        executables = [
            [
                _executable(plan, chip, label_of(chip.arch, number), weights, checks)
                for plan, chip in zip(plans, self._chips, strict=True)
            ]
            for number, plans in enumerate(functions)
        ]
        modules = {symbol: _device_unit(e, symbol) for e in chain(*executables) for symbol in e.modules}
        tables = host_source(executables, weights.size)
        engine = Unit('#include "doccc/host/engine.cc"\n', includes=(INCLUDE, self.toolchain.cuda_include))
        # The tables go first, since a deep model's take longest.
        built_tables, built_engine, *binaries = compile_units(
            [Unit(tables, flags=("-O1",), includes=(INCLUDE,)), engine, *modules.values()]
        )

        built = dict(zip(modules, binaries, strict=True))
        blobs = {symbol: binary.path for symbol, binary in built.items()}
        return Objects(
            files=[built_tables.path, built_engine.path],
            blobs={"doccc_weights": weights.pieces, **blobs},
            functions=[_emission(own, built, checks) for own in executables],
        )

    def _check_nvcc(self) -> None:
        for chip in self._chips:
            if chip.capability > HOPPER and chip.arch not in self.toolchain.nvcc_archs:
                raise CompileError(
                    f"nvcc does not know {chip.arch}: install a newer CUDA toolkit, or build for sm_80, "
                    "whose PTX runs on any later GPU"
                )


def _default_archs(toolchain: Toolchain) -> tuple[str, ...]:
    """Those of this machine's GPUs. One that is newer than nvcc runs the PTX of sm_80."""

    def arch_for(major: int, minor: int) -> str:
        own = f"sm_{major}{minor}"
        if own == "sm_90":
            return "sm_90a"
        return own if own in toolchain.nvcc_archs else "sm_80"

    served = (gpu.capability for gpu in list_gpus() if gpu.capability >= (8, 0))
    return tuple(dict.fromkeys(arch_for(*capability) for capability in served)) or _WITHOUT_A_GPU


def _emission(executables: Sequence[Executable], built: Mapping[str, Built], checks: Checks) -> Emission:
    return Emission(
        workspace_bytes=max(executable.memory.arena_bytes for executable in executables),
        accounts=[account for e in executables for account in accounts_of(e, built, e.program.signature)],
        memory=[executable.memory for executable in executables],
        checks=checks.numbered(numbers for executable in executables for numbers in executable.checks),
    )


def _executable(plan: Plan, chip: Chip, label: str, weights: Weights, checks: Checks) -> Executable:
    launches, inputs = launches_of(plan), unchanged_inputs(plan.program)
    groups = [
        group
        for block in blocks_in(plan.program.steps)
        for group in with_roles(
            concurrent_groups([launch for launch in launches if launch.region in block.regions], inputs)
        )
    ]
    memory = plan_memory(
        [[launch for launch, _ in group] for group in groups], plan.program, weights, SIDE_STREAMS
    )
    growing = lengths_on_device(plan.program.signature)
    kernels = [emit_kernel(kernel, growing) for kernel in dict.fromkeys(launch.kernel for launch in launches)]
    count = min(ceil_div(len(kernels), _FEWEST_KERNELS_IN_A_UNIT), _MOST_UNITS)
    modules = {f"doccc_{label}_{number}": kernels[number::count] for number in range(count)}
    steps = [step for group in groups for step in group]
    tests = {emitted.kernel: emitted.tests for emitted in kernels}
    numbers = checks.add(plan.program, (launch for launch, _ in steps), tests)
    return Executable(chip, label, plan.program, steps, modules, memory, numbers)


def _device_unit(executable: Executable, symbol: str) -> Unit:
    chip, kernels = executable.chip, executable.modules[symbol]
    headers = ["kernel.cuh", "packed_row.cuh", "warpgroup.cuh"] if chip.is_hopper else ["kernel.cuh"]
    if symbol == executable.fault_module:
        headers.append("faults.cuh")
    preamble = "".join(f'#include "doccc/device/{header}"\n' for header in headers)
    source = "\n".join((preamble, *(kernel.source for kernel in kernels)))
    return Unit(source, "cuda", chip.nvcc_flags, (INCLUDE,))
