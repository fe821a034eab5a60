"""This machine's peak arithmetic and bandwidth, measured on the spot."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from doccc.errors import Error
from doccc.options import TargetName


@dataclass(frozen=True)
class Peaks:
    flops_per_second: Mapping[str, float]  # by the type that is multiplied
    bytes_per_second: float


@dataclass(frozen=True)
class Unknown:
    """Stands for a figure that this machine cannot give."""

    reason: str


def measure_peaks(target: TargetName, arithmetics: Iterable[str]) -> Peaks | Unknown:
    try:
        from doccc.profile import probes

        bandwidth = probes.bytes_per_second(target)
        return Peaks({name: probes.flops_per_second(target, name) for name in arithmetics}, bandwidth)
    except (ImportError, MemoryError, Error) as error:
        return Unknown(f"the libraries that measure them could not be built or run: {error}")
