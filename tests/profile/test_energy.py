"""The energy meters, against stand-ins for NVML and for RAPL's files."""

import ctypes
import itertools
import subprocess
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pynvml
import pytest

from doccc.profile import energy
from doccc.profile.peaks import Unknown

# It knows one GPU, whose counter has passed 2^32 millijoules.
NVML = """
#include <string.h>
static int users, gpu;
int has_counter = 1;
int nvmlInitWithFlags(unsigned flags) { ++users; return 0; }
int nvmlShutdown(void) { --users; return 0; }
int count_users(void) { return users; }
int nvmlDeviceGetHandleByUUID(const char* uuid, void** device) {
  *device = &gpu;
  return strcmp(uuid, "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f") ? 6 : 0;
}
int nvmlDeviceGetTotalEnergyConsumption(void* device, unsigned long long* millijoules) {
  *millijoules = 5000000000500;
  return device == &gpu && users && has_counter ? 0 : 3;
}
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetUuid(char* uuid, int device) { for (int i = 0; i < 16; ++i) uuid[i] = i; return 0; }
"""


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    path = str(tmp_path / "libnvml.so")
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=NVML, text=True, check=True)
    library = ctypes.CDLL(path)
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(energy.gpu, "driver", lambda: library)
    monkeypatch.setattr(energy.gpu, "current_device", lambda: 0)
    return library


def measured(target):
    return energy.measure_energy(target, lambda count: count, 1)


def test_nvml_is_asked_for_the_gpu_that_cuda_uses(nvml):
    with energy._nvml_counter() as counter:
        assert counter() == 5_000_000_000.5
    assert nvml.count_users() == 0


def test_a_gpu_that_gives_no_figure_says_why(nvml, monkeypatch, tmp_path):
    assert measured("cuda") == Unknown("the energy counter did not move")
    ctypes.c_int.in_dll(nvml, "has_counter").value = 0
    assert (measured("cuda").reason.endswith("Not Supported"), nvml.count_users()) == (True, 0)
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "CDLL", lambda _: ctypes.CDLL(tmp_path / "absent.so"))
    assert "NVML cannot be loaded" in measured("cuda").reason


def test_rapl_adds_up_the_packages_across_a_wrap(tmp_path, monkeypatch):
    monkeypatch.setattr(energy, "_POWERCAP", tmp_path)
    assert "no RAPL counters" in measured("cpu").reason

    def write(file, *values):
        for zone, value in zip(("0", "0:0", "1"), values, strict=True):
            (tmp_path / f"intel-rapl:{zone}").mkdir(exist_ok=True)
            (tmp_path / f"intel-rapl:{zone}" / file).write_text(f"{value}\n")

    write("name", "package-0", "core", "package-1")
    write("max_energy_range_uj", *[10**7] * 3)
    assert "cannot read" in measured("cpu").reason
    write("energy_uj", 9 * 10**6, 0, 0)
    with energy._rapl_counter() as counter:
        write("energy_uj", 10**6, 7 * 10**6, 3 * 10**6)
        assert counter() == 2 + 3


def test_power_is_taken_between_the_counters_steps(monkeypatch):
    """Each reading takes a second of a made-up clock. The counter gains 700 J every seven: 100 W."""
    clock, has_watched = SimpleNamespace(now=0), threading.Event()
    readings = itertools.count(3)

    def counter():
        clock.now = next(readings)
        if clock.now > 25:
            has_watched.set()
        return clock.now // 7 * 700

    monkeypatch.setattr(energy, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(energy, "_POLL_SECONDS", 0)
    monkeypatch.setattr(energy, "_rapl_counter", lambda: nullcontext(counter))
    waits = iter((lambda: None, has_watched.wait))

    def time_calls(count):
        next(waits)()
        return count / 4

    assert energy.measure_energy("cpu", time_calls, 0.25) == energy.Energy(25, 100, "RAPL")
