"""The architectures that `--arch` names, and what recipes need to know of them."""

import os
import platform
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from archspec.cpu import TARGETS
from archspec.cpu.detect import detected_info

from doccc.cores import usable_cores
from doccc.errors import InputError
from doccc.ir.types import DType

_KIB = 1024


@dataclass(frozen=True)
class Chip:
    """`level` is the name in doccc/cpu/model.h. The cache sizes are one core's, in bytes."""

    name: str
    machine: str
    level: str
    flags: tuple[str, ...]
    features: frozenset[str]
    vector_bytes: int
    registers: int
    l1: int = 32 * _KIB
    l2: int = 1024 * _KIB
    cores: int = 8

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.value_type.size

    @property
    def has_bf16_dot(self) -> bool:
        return "avx512_bf16" in self.features

    @property
    def has_byte_dot(self) -> bool:
        return not self.features.isdisjoint({"avx512_vnni", "avx_vnni", "asimddp"})

    def extended(self, name: str, level: str, flag: str, feature: str) -> "Chip":
        """This chip with one more feature, which the compiler's `flag` allows."""
        features = self.features | {feature}
        return replace(self, name=name, level=level, flags=(*self.flags, flag), features=features)


_AVX2 = frozenset({"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe"})
_AVX512 = _AVX2 | {"avx512f", "avx512cd", "avx512dq", "avx512bw", "avx512vl"}
_V4_FLAGS = ("-march=x86-64-v4", "-mprefer-vector-width=512")

_V3 = Chip("x86-64-v3", "x86_64", "avx2", ("-march=x86-64-v3",), _AVX2, 32, 16, l2=512 * _KIB)
_V4 = Chip("x86-64-v4", "x86_64", "avx512", _V4_FLAGS, _AVX512, 64, 32)
_V4_VNNI = _V4.extended("x86-64-v4+vnni", "avx512_vnni", "-mavx512vnni", "avx512_vnni")
_ARM = Chip("aarch64", "aarch64", "neon", ("-march=armv8-a",), frozenset(), 16, 32, l1=64 * _KIB)

# The most demanding first. Every CPU with bfloat16 dot products has VNNI too.
CHIPS = (
    _V4_VNNI.extended("x86-64-v4+bf16", "avx512_bf16", "-mavx512bf16", "avx512_bf16"),
    _V4_VNNI,
    _V4,
    _V3.extended("x86-64-v3+vnni", "avx2_vnni", "-mavxvnni", "avx_vnni"),
    _V3,
    _ARM.extended("aarch64+dotprod", "neon_dotprod", "-march=armv8.2-a+dotprod", "asimddp"),
    _ARM,
)
_NAMES = ", ".join(chip.name for chip in CHIPS)
# A virtual machine may give every generation one name, and Arm's cores have none.
_MODEL_FACTS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")


def chips_for(archs: tuple[str, ...]) -> tuple[Chip, ...]:
    """The chips that `archs` name, the most demanding first; this machine's if they name none."""
    named = {_named(arch) for arch in archs}
    if len({chip.machine for chip in named}) > 1:
        raise InputError(f"one library cannot serve both x86-64 and aarch64: {', '.join(archs)}")
    return tuple(chip for chip in CHIPS if chip in named) or (host_chip(),)


def host_chip() -> Chip:
    chip = _best(platform.machine(), _host_features())
    if chip is None:
        raise InputError(f"this CPU has neither AVX2 nor NEON: build for another, one of {_NAMES}")
    return replace(chip, l1=_cache_bytes(0) or chip.l1, l2=_cache_bytes(2) or chip.l2, cores=usable_cores())


def host_runs(chip: Chip) -> bool:
    return chip.machine == platform.machine() and chip.features <= _host_features()


def host_name() -> str:
    """The processor's model, and how many cores this process may run on. The best schedule depends on both.

    Tuning stores file their results under this name, so its spelling must not change.
    """
    return f"{_host_model() or platform.machine()}, {len(os.sched_getaffinity(0))} cores"


@cache
def _host_features() -> set[str]:
    """These are the CPU's own. Those of its nearest named processor may lack some, such as bf16."""
    return set(detected_info().features)


@cache
def _host_model() -> str:
    try:
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return ""
    lines = (line.partition(":") for line in first_core.splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    return " ".join(facts[key] for key in _MODEL_FACTS if key in facts)


def _named(arch: str) -> Chip:
    """A processor's name, such as zen4, stands for the best level that it has."""
    chip = next((chip for chip in CHIPS if chip.name == arch), None)
    if chip is None and (processor := TARGETS.get(arch)):
        chip = _best(processor.family.name, set(processor.features))
    if chip is None:
        raise InputError(f"the cpu target has no architecture {arch!r}: give one of {_NAMES}")
    return chip


def _best(machine: str, features: set[str]) -> Chip | None:
    return next((chip for chip in CHIPS if chip.machine == machine and chip.features <= features), None)


def _cache_bytes(index: int) -> int | None:
    try:
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text()
        return int(size.strip().removesuffix("K")) * _KIB
    except (OSError, ValueError):
        return None
