"""Choosing the architectures, and libraries on CPUs other than this one."""

import pytest

import doccc
from doccc.backend_cpu.chip import chips_for
from tests.backend_cpu.cases import SAMPLE, TOLERANCES
from tests.backend_cpu.support import build_client, on_x86, outputs_of, require, run_client
from tests.backend_cuda.cases import combined, errors_over, linear

DOCCC_UNSUPPORTED_DEVICE = 4


@pytest.mark.parametrize(
    ("archs", "names"),
    [
        (("x86-64-v3", "zen4", "haswell"), ["x86-64-v4+bf16", "x86-64-v3"]),
        (("icelake",), ["x86-64-v4"]),
        (("neoverse_v1",), ["aarch64"]),
    ],
)
def test_a_processor_stands_for_its_best_level(archs, names):
    assert [chip.name for chip in chips_for(archs)] == names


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
