"""The energy of a call, from a GPU's counter through NVML or from the CPU packages' through RAPL."""

import ctypes
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pynvml

from doccc.errors import DeviceError
from doccc.options import TargetName
from doccc.profile.peaks import Unknown
from doccc.runtime import gpu

_POWERCAP = Path("/sys/class/powercap")
_SECONDS = 1.0
_SETTLING_SECONDS = 0.4  # for the power to rise
_POLL_SECONDS = 0.005

Counter = Callable[[], float]
"""Reads joules since some fixed time."""


@dataclass(frozen=True)
class Energy:
    """Of the whole device while it runs calls back to back, with what it draws at rest."""

    joules_per_call: float
    watts: float
    meter: str


def measure_energy(
    target: TargetName, time_calls: Callable[[int], float], seconds_per_call: float
) -> Energy | Unknown:
    """`time_calls` makes so many calls, waits for them, and returns the seconds that they took."""
    meter, opened = ("NVML", _nvml_counter) if target == "cuda" else ("RAPL", _rapl_counter)
    settling = max(round(_SETTLING_SECONDS / seconds_per_call), 1)
    try:
        with opened() as counter:
            counter()  # a device that has no counter says so here
            # Calls made back to back are quicker than one that is waited for.
            count = max(round(_SECONDS * settling / time_calls(settling)), 1)
            watts, seconds = _watts_during(counter, lambda: time_calls(count))
    except _Unreadable as error:
        return Unknown(str(error))
    return Energy(watts * seconds / count, watts, meter)


class _Unreadable(Exception):
    """The text says why there is no figure."""


def _watts_during(counter: Counter, work: Callable[[], float]) -> tuple[float, float]:
    """A counter moves in steps, as much as 0.1 s apart, so power is taken from one step to another.

    A reading can take milliseconds. Another thread makes them, or the device would idle meanwhile.
    """
    done = threading.Event()

    def watch() -> list[tuple[float, float]]:
        steps, last = [], counter()
        while not done.wait(_POLL_SECONDS):
            if (joules := counter()) != last:
                steps.append((time.perf_counter(), last := joules))
        return steps

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            seconds = work()
        finally:
            done.set()
    steps = watching.result()
    if len(steps) < 2:
        raise _Unreadable("the energy counter did not move")
    (start, first), (end, last) = steps[0], steps[-1]
    return (last - first) / (end - start), seconds


@contextmanager
def _nvml_counter() -> Iterator[Counter]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise _Unreadable(f"NVML cannot be loaded: {error}") from error
    try:
        # NVML numbers its devices in another order than CUDA, and ignores CUDA_VISIBLE_DEVICES.
        device = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{_current_gpu()}")
        yield lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(device) / 1e3
    except pynvml.NVMLError as error:
        raise _Unreadable(f"NVML cannot read this GPU's energy: {error}") from error
    finally:
        pynvml.nvmlShutdown()


def _current_gpu() -> uuid.UUID:
    cuda, device, identity = gpu.driver(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda is None:
        raise DeviceError("there is no NVIDIA GPU, or no driver for it")
    if cuda.cuDeviceGet(ctypes.byref(device), gpu.current_device()) or cuda.cuDeviceGetUuid(identity, device):
        raise _Unreadable("the driver does not tell which GPU this is")
    return uuid.UUID(bytes=identity.raw)


@contextmanager
def _rapl_counter() -> Iterator[Counter]:
    # Other zones are parts of a package, or the whole platform. AMD's packages have Intel's name too.
    zones = [zone for zone in _POWERCAP.glob("intel-rapl:*") if _read(zone / "name").startswith("package")]
    if not zones:
        raise _Unreadable(f"this machine has no RAPL counters in {_POWERCAP}")
    ranges = {zone: int(_read(zone / "max_energy_range_uj")) for zone in zones}
    last = {zone: int(_read(zone / "energy_uj")) for zone in zones}
    microjoules = 0

    def read() -> float:
        nonlocal microjoules
        for zone in zones:
            now = int(_read(zone / "energy_uj"))
            microjoules += (now - last[zone]) % ranges[zone]  # it wraps around
            last[zone] = now
        return microjoules / 1e6

    yield read


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError as error:
        hint = " (most systems let only root read RAPL)" * isinstance(error, PermissionError)
        raise _Unreadable(f"cannot read {path}: {error.strerror}{hint}") from error
