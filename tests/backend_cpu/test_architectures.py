"""Choosing the architectures, and libraries on CPUs other than this one."""

import pytest

import doccc
from doccc.backend_cpu.backend import CpuBackend
from doccc.backend_cpu.chip import chips_for
from doccc.frontend import import_model
from doccc.options import ImportOptions, Options
from doccc.passes.pipeline import optimize
from doccc.schedule.scheduler import schedule
from tests.backend_cpu.cases import SAMPLE, TOLERANCES
from tests.backend_cpu.support import build_client, on_x86, outputs_of, require, run_client
from tests.support.cases import combined, convolution, errors_over, linear

DOCCC_UNSUPPORTED_DEVICE = 4


@pytest.mark.parametrize(
    ("archs", "names"),
    [
        (("x86-64-v3", "zen4", "haswell"), ["x86-64-v4+bf16", "x86-64-v3"]),
        (("icelake", "skylake_avx512", "alderlake"), ["x86-64-v4+vnni", "x86-64-v4", "x86-64-v3+vnni"]),
        (("neoverse_v1", "cortex_a72"), ["aarch64+dotprod", "aarch64"]),
    ],
)
def test_a_processor_stands_for_its_best_level(archs, names):
    assert [chip.name for chip in chips_for(archs)] == names


@on_x86
def test_weights_that_were_set_aside_for_one_architecture_reach_the_library(tmp_path, monkeypatch):
    model, libraries = combined({"": linear(9, 70, 100)})[0], []
    for most in (1 << 30, 0):
        monkeypatch.setattr("doccc.schedule.packing._MOST_HELD_BYTES", most)
        doccc.compile(model, arch=["x86-64-v4", "x86-64-v3"], precision="bf16", output=tmp_path / "m.so")
        libraries.append((tmp_path / "m.so").read_bytes())
    assert libraries[0] == libraries[1]


@pytest.mark.parametrize("cores", [2, 16, 32])
def test_the_default_has_a_step_for_each_core_of_the_building_machine(monkeypatch, cores):
    monkeypatch.setattr("doccc.backend_cpu.chip.usable_cores", lambda: cores)
    backend = CpuBackend(Options("cpu"))
    model = combined({"": convolution((1, 256, 14, 14), 256, (3, 3), "pads=[1, 1, 1, 1]")})[0]
    program = optimize(import_model(model, None, ImportOptions()), backend.limits, backend.multiply)
    last = schedule(program, *backend.architectures).program.regions[-1].body[-1]
    assert last.axis.extent >= cores


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "sm_90a"}, "no architecture 'sm_90a'"),
        ({"arch": "nehalem"}, "no architecture 'nehalem'"),
        ({"arch": ["aarch64", "x86-64-v3"]}, "cannot serve both"),
        ({"precision": "tf32"}, "CPUs have no tf32"),
    ],
)
def test_what_no_cpu_can_do_is_refused(options, message):
    with pytest.raises(doccc.InputError, match=message):
        doccc.compile(combined({"": linear(2, 3, 4)})[0], **options)


@on_x86
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_neon_library_is_right_under_emulation(tmp_path, precision):
    require("qemu-aarch64", "aarch64-linux-gnu-g++")
    model, inputs, answers = combined(SAMPLE)
    client = build_client(tmp_path, model, ["aarch64-linux-gnu-gcc"], archs=("aarch64",), precision=precision)
    result = run_client(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", client, "2"], inputs)

    assert not errors_over(TOLERANCES[precision], outputs_of(result, answers), answers)


@on_x86
def test_a_cpu_runs_the_plan_that_it_can_and_is_refused_if_there_is_none(tmp_path):
    require("qemu-x86_64")
    model, inputs, answers = combined({"": linear(9, 20, 30)})
    client = build_client(tmp_path, model, archs=("x86-64-v3", "x86-64-v4"))
    with_avx2 = run_client(["qemu-x86_64", "-cpu", "max,-avx512f", client, "1"], inputs)
    without = run_client(["qemu-x86_64", "-cpu", "Nehalem", client, "1"], inputs)

    assert not errors_over(1e-5, outputs_of(with_avx2, answers), answers)
    assert without.returncode == DOCCC_UNSUPPORTED_DEVICE
    assert "lacks the instructions of x86-64-v4 and x86-64-v3" in without.stderr.decode()
