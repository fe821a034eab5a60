"""Products of bytes with each instruction, against the interpreter."""

import re
import subprocess

import numpy as np
import pytest

from doccc.ir.interpreter import run
from doccc.ir.verifier import verify
from doccc.options import Options
from tests.backend_cpu.support import on_x86, require, require_chip, require_or_emulate, run_on_arm
from tests.support.byte_layers import (
    LAYERS,
    MORE_LAYERS,
    OPEN_LAYERS,
    convolution,
    product,
    requantized_product,
    roundings,
)
from tests.support.handwritten import any_inputs, compiled, joined, wrong_outputs
from tests.support.planning import plan_for

# Its rows end in a partial run of windows, and its filters are signed.
STRIDED = {"a strided depthwise layer in runs": convolution("u8", "i8", 37, 1, 1, 3, stride=2, groups=16)}
# A zero point has been taken from its filters.
CENTRED = {"a depthwise layer of int16": convolution("i8", "i16", 9, 1, 1, 3, stride=2, groups=21)}
STACKED = {
    "one stack of rows": convolution("u8", "i8", 16, 1, 1, 3, groups=48),
    "a stack and two more rows": convolution("u8", "i8", 9, 1, 1, 5, groups=37),
    "two stacks, mostly of padding": convolution("u8", "i8", 3, 1, 1, 7, groups=16),
}
CODES = {
    "zero points that are no codes": roundings(("u8", 40001, 0, 255), ("i8", -300, -128, 127)),
    "whole vectors of padding": re.sub(
        r"[xd]\[i\]", r"\g<0> if i < 5 else 6", roundings(("i8", -128, -128, 127))
    ),
}
TRANSPOSED = {"whole squares of a transposed factor": product("u8", "i8", 9, 96, 91, "input", "j, k")}
FILTERS = {
    "patches that overhang": convolution("u8", "i8", 15, 64, 60, 3),
    "groups of signed pixels": convolution("i8", "u8", 12, 48, 32, 3, groups=2, zero=-9),
}


@pytest.mark.parametrize("arch", ["x86-64-v4+vnni", "x86-64-v3"])
def test_scheduled_layers_are_exact_and_keep_their_weights_in_bytes(arch):
    program = joined(LAYERS | MORE_LAYERS)
    plan = plan_for(program, Options(archs=(arch,)))
    scheduled, inputs = plan.program, any_inputs(program)

    verify(scheduled)
    assert not wrong_outputs(program, run(scheduled, inputs), run(program, inputs))
    before, after = (sum(array.nbytes for array in p.constants.values()) for p in (program, scheduled))
    assert after < 1.3 * before


@pytest.mark.parametrize(
    ("arch", "instruction", "layers"),
    [
        (
            "x86-64-v4+vnni",
            "dot_i8",
            LAYERS | MORE_LAYERS | OPEN_LAYERS | TRANSPOSED | STRIDED | STACKED | CODES,
        ),
        ("x86-64-v4", "dot_i16", LAYERS),
        ("x86-64-v3+vnni", "dot_i8", LAYERS | STRIDED | CENTRED | STACKED),
        ("x86-64-v3", "dot_i16", LAYERS | STRIDED | CENTRED | OPEN_LAYERS | CODES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_kernels_are_exact(arch, instruction, layers, monkeypatch):
    require_or_emulate(arch, monkeypatch)
    program = joined(layers)
    library = compiled(program, arch=arch)

    assert f"multiplies with {instruction}" in str(library.report)
    for size in (lambda dim: dim.high, lambda dim: dim.high // 2, lambda dim: dim.low):
        inputs = any_inputs(program, size)
        assert not wrong_outputs(program, library(*inputs), run(program, inputs))


def assembly(layers, arch):
    require("objdump")
    library = compiled(joined(layers), arch=arch)
    return subprocess.check_output(["objdump", "--disassemble", library.path], text=True)


@on_x86
def test_avx512_transposes_bytes_in_whole_vectors():
    code = assembly(TRANSPOSED, "x86-64-v4+vnni")

    assert "vpdpbusd" in code
    assert "vpinsrb" not in code


@on_x86
def test_vnni_sums_three_rows_of_a_depthwise_window_at_once():
    code = assembly({"": STACKED["one stack of rows"]}, "x86-64-v4+vnni")

    assert "vpdpbusd" in code
    assert "vpdpwssd" not in code


@on_x86
def test_filters_of_int16_are_multiplied_in_halves_of_lanes():
    assert "vpmaddwd" in assembly(CENTRED, "x86-64-v3")


@on_x86
def test_whole_vectors_of_codes_are_narrowed_together():
    code = assembly({"": requantized_product(8, 16, 64)}, "x86-64-v4+vnni")

    assert "vpackuswb" in code
    assert "vpmovdb" not in code


def test_winograd_gives_the_direct_sums_from_weights_that_stay_bytes():
    require_chip("x86-64-v3")
    program = joined(FILTERS)
    library, inputs = compiled(program, arch="x86-64-v3"), any_inputs(program)
    plan = plan_for(program, Options(archs=("x86-64-v3",)))

    assert [variant.schedule.recipe for (variant,) in plan.variants].count("winograd_bytes") == len(FILTERS)
    assert not wrong_outputs(program, library(*inputs), run(program, inputs))
    before, after = (sum(array.nbytes for array in p.constants.values()) for p in (program, plan.program))
    assert after < 1.3 * before


@pytest.mark.parametrize(("channels", "recipe"), [(1824, "winograd_bytes"), (1840, "panels")])
def test_winograd_takes_only_sums_that_cannot_overflow(channels, recipe):
    program = joined({"": convolution("u8", "i8", 12, channels, 16, 3, zero=255)})
    program.constants["w_0"][...] = -128
    plan = plan_for(program, Options(archs=("x86-64-v3",)), cores=1)
    inputs = [np.full_like(x, 255) for x in any_inputs(program)]

    assert recipe in [variant.schedule.recipe for (variant,) in plan.variants]
    assert (run(plan.program, inputs)[1] == -128 * 255 * 9 * channels).all()


@pytest.mark.parametrize(
    ("arch", "layers"), [("aarch64+dotprod", LAYERS), ("aarch64", LAYERS | FILTERS)], ids=["dotprod", "plain"]
)
def test_neon_kernels_are_exact_under_emulation(arch, layers, tmp_path):
    program = joined(layers)
    inputs = any_inputs(program)
    expected = run(program, inputs)
    assert not wrong_outputs(program, run_on_arm(tmp_path, program, arch, inputs, expected), expected)
